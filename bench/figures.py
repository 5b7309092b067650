"""Read process metrics and print benchmark results as JSON lines."""

from __future__ import annotations

import json
import os
import platform
import re
from pathlib import Path

INSTRUCTION_SETS = (
    "avx2",
    "avx_vnni",
    "avx512f",
    "avx512_vnni",
    "avx512_bf16",
    "amx_int8",
    "asimddp",
)


def read_memory_mb(pid, field="VmRSS"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return round(next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000, 1)


def count_open_files(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def print_metrics(**metrics):
    print(json.dumps(metrics), flush=True)


def print_cpu_info():
    """Print the CPU model and its instruction sets. Dot-product ones about double INT8 speed."""
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model_match = re.search(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)
    print_metrics(
        cpu=model_match[1] if model_match else platform.machine(),
        cores=len(os.sched_getaffinity(0)),
        instructions=[flag for flag in INSTRUCTION_SETS if flag in cpuinfo.split()],
    )
