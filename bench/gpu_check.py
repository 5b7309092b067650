"""Run all checks that need a GPU within ten minutes, into one JSON file: make gpu-check

With the packages already installed: python -m bench.gpu_check [--out FILE] [PART...]

This needs no network, and flawd need not be installed. Each part runs in a separate process with a
timeout, and the file is rewritten after each, so a crash or a hang does not affect other parts.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from edge.bundle.detector import has_gpu

ROOT = Path(__file__).resolve().parents[1]
TOTAL_TIMEOUT_S = 570
PART_TIMEOUT_S = 240
RESERVED_PER_PART_S = 30
MAX_OUTPUT_LINES = 60  # lines of a part's output that are not metrics
PARTS = {
    "machine": "bench.gpu_machine",
    "rail": "bench.gpu_rail",
    "rail-alarm": "bench.gpu_daemon rail",
    "tests": "pytest -m gpu tests/edge/engine -v --tb=short -p no:cacheprovider",
    "excerpts": "bench.gpu_excerpts",
    "wheel": "bench.gpu_rows wheel",
    "wheel-verdict": "bench.gpu_daemon wheel",
    "ut-yolo": "bench.gpu_rows ut-yolo",
    "ut-yolo-batches": "bench.gpu_rows ut-yolo-batches",
    "faster-rcnn": "bench.gpu_rows faster-rcnn",
}


def run_module(arguments, timeout_s):
    """Return the exit status, or None on timeout, and the lines that the process printed."""
    paths = [str(ROOT), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
    with TemporaryFile() as output:
        child = subprocess.Popen(
            [sys.executable, "-u", "-m", *arguments],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = child.wait(timeout_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):  # no descendant may hold the GPU afterwards
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(0)
        return status, output.read().decode(errors="replace").splitlines()


def parse_metrics(line):
    with suppress(ValueError):
        return json.loads(line) if line.startswith("{") else None
    return None


def run_part(name, timeout_s):
    start_s = time.monotonic()
    status, lines = run_module(PARTS[name].split(), timeout_s)
    return {
        "result": {0: "passed", None: "timed out"}.get(status, "failed"),
        "exit_status": status,
        "seconds": round(time.monotonic() - start_s, 1),
        "metrics": [metrics for line in lines if (metrics := parse_metrics(line))],
        "output": [line for line in lines if line and not parse_metrics(line)][-MAX_OUTPUT_LINES:],
    }


def print_part_summary(name, part):
    print(f"{name}: {part['result']} after {part['seconds']:.0f} s", flush=True)
    for metrics in part["metrics"]:
        if "not_run" in metrics:
            print(f"  not run: {metrics['not_run']}")
    if part["result"] != "passed" and part["output"]:
        print(f"  {part['output'][-1]}")


def run_parts(names, output_path):
    """Return whether all parts passed."""
    deadline_s = time.monotonic() + TOTAL_TIMEOUT_S
    parts = {name: {"result": "not reached"} for name in names}
    record = {"time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), "passed": False}
    output_path.parent.mkdir(parents=True, exist_ok=True)

    def write_record():
        output_path.write_text(json.dumps(record | {"parts": parts}, indent=1) + "\n")

    write_record()
    for started_count, name in enumerate(names, 1):
        reserved_s = RESERVED_PER_PART_S * (len(names) - started_count)
        parts[name] = run_part(
            name, min(PART_TIMEOUT_S, deadline_s - time.monotonic() - reserved_s)
        )
        record["passed"] = all(part["result"] == "passed" for part in parts.values())
        write_record()
        print_part_summary(name, parts[name])
    print(f"{'Passed' if record['passed'] else 'Failed'}: see {output_path}")
    return record["passed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=ROOT / "work" / "gpu-check.json")
    parser.add_argument("--find-gpu", action="store_true", help="only check that a GPU is present")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(
            f"unknown PART {', '.join(sorted(unknown))}; expected any of {', '.join(PARTS)}"
        )
    if not has_gpu():
        sys.exit("gpu-check: this machine has no NVIDIA GPU, or its driver is not loaded")
    if not arguments.find_gpu and not run_parts(arguments.parts or list(PARTS), arguments.out):
        sys.exit(1)


if __name__ == "__main__":
    main()
