"""Run JetPack 6's wheels on aarch64 Python 3.10 under qemu-user.

python -m bench.aarch64 [DIRECTORY]

The emulated installation scans the real flaw excerpts, and its findings must match the native ones.
It is then given the sysfs of an AGX Orin at 30 W, where importing ONNX Runtime aborts, and the
commands must exit with an error message.

This needs qemu-user-static and micromamba, but neither root nor binfmt. DIRECTORY caches the
downloads.
"""

import csv
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.figures import print_metrics
from edge.rail.bscan.projection import COLUMN_MM

ROOT = Path(__file__).resolve().parents[1]
EXCERPT_DIRECTORY = ROOT.parent / "shared" / "data" / "rail"
QEMU = "qemu-aarch64-static"
ORIN_CORE = "cortex-a76"  # QEMU 7's closest match to the Cortex-A78AE
CORE_COUNT, CORE_COUNT_AT_30_W = 12, 8
COMMAND_TIMEOUT_S = 900
# INT8 rounding differs on aarch64. That moves a box edge by up to one pixel, which changes the
# echoes used to size a flaw. All other fields must be equal.
TOLERANCES = (
    {"score": 0.02, "energy_db": 0.2}
    | dict.fromkeys(("position_mm", "from_landmark_mm", "depth_mm"), 2)
    | dict.fromkeys(("extent_mm", "length_mm", "height_mm"), COLUMN_MM)
)
CPUINFO = """processor\t: {core}
BogoMIPS\t: 62.50
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd42
CPU revision\t: 1

"""
CONFIG = """instrument = "avicon31"
state = "state"
link.address = "tcp-listen://127.0.0.1:7600"
"""


def run_command(*command, **options):
    """Run a setup command and return its stdout. Exit if it fails."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


class EmulatedJetson:
    """An emulated Python. QEMU resolves absolute paths, including /sys, in the sysroot first."""

    def __init__(self, directory):
        self._directory, self._prefix = directory, directory / "python"
        self._sysroot = self._prefix / "aarch64-conda-linux-gnu" / "sysroot"
        self._python = self._prefix / "bin" / "python-in-qemu"
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith("PYTHON")
        } | {"PYTHONNOUSERSITE": "1"}

    def install_flawd(self):
        if not self._sysroot.is_dir():
            run_command(
                *("micromamba", "create", "--yes", "--prefix", self._prefix, "--no-pyc"),
                *("--platform", "linux-aarch64", "--channel", "conda-forge"),
                *("python=3.10", "pip", "libstdcxx", "sysroot_linux-aarch64=2.34"),
            )
        # The script is also Python's sys.executable, so that its child processes are emulated too.
        libraries = f"LD_LIBRARY_PATH={self._prefix / 'lib'}"  # for libstdc++
        emulator = shlex.join([QEMU, "-cpu", ORIN_CORE, "-L", str(self._sysroot), "-E", libraries])
        interpreter = shlex.quote(str(self._prefix / "bin" / "python3.10"))
        self._python.write_text(
            f'#!/bin/sh\nulimit -c 0\nexec {emulator} -0 "$0" {interpreter} "$@"\n'
        )
        self._python.chmod(0o755)

        installer_directory = self._directory / "gathered"
        host_environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        }
        host_environment.setdefault("PIP_CACHE_DIR", str(self._directory / "pip"))
        run_command(
            ROOT / "systemd" / "gather",
            installer_directory,
            "aarch64",
            "3.10",
            env=host_environment,
        )
        (wheel,) = (installer_directory / "wheels").glob("flawd-*.whl")
        pip = (self._python, "-m", "pip", "--isolated", "install", "--no-index", "--no-compile")
        # Force a reinstall, because the wheel's code changes while its version does not.
        run_command(*pip, "--force-reinstall", "--no-deps", wheel, env=self._environment)
        run_command(*pip, "--find-links", wheel.parent, wheel, env=self._environment)

    def set_cores(self, online_count, power_mode):
        cpu = "sys/devices/system/cpu"
        files = {
            f"{cpu}/possible": f"0-{CORE_COUNT - 1}\n",
            f"{cpu}/present": f"0-{CORE_COUNT - 1}\n",
            f"{cpu}/online": f"0-{online_count - 1}\n",
            f"{cpu}/kernel_max": "255\n",
            "proc/cpuinfo": "".join(CPUINFO.format(core=core) for core in range(online_count)),
            "var/lib/nvpmodel/status": f"pmode:{power_mode:04}\n",
            "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MAXN >\n"
            "< POWER_MODEL ID=2 NAME=MODE_30W >\n",
        }
        for name, text in files.items():
            (self._sysroot / name).parent.mkdir(parents=True, exist_ok=True)
            (self._sysroot / name).write_text(text)

    def run_python(self, *arguments):
        """Run in an empty directory, so that the installed wheel is imported, not the checkout."""
        with TemporaryDirectory() as empty_directory:
            return subprocess.run(
                [self._python, *arguments],
                cwd=empty_directory,
                env=self._environment,
                capture_output=True,
                text=True,
                timeout=COMMAND_TIMEOUT_S,
            )

    def run_flawd(self, *arguments):
        return self.run_python(self._prefix / "bin" / "flawd", *arguments)


def list_flaw_excerpts():
    with (EXCERPT_DIRECTORY / "avicon31-labels.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["label"] == "flaw"]
    return [EXCERPT_DIRECTORY / "avicon31" / row["file"] for row in rows]


def find_differences(actual, expected):
    """Return the fields in which two events differ by more than TOLERANCES allows."""
    differences = {}
    for field in actual.keys() | expected.keys():
        pair = actual.get(field), expected.get(field)
        if field in TOLERANCES and None not in pair:
            is_equal = abs(pair[0] - pair[1]) <= TOLERANCES[field]
        else:
            is_equal = pair[0] == pair[1]
        if not is_equal:
            differences[field] = pair
    return differences


def compute_max_difference(field, pairs):
    differences = [abs(actual.get(field, 0) - expected.get(field, 0)) for actual, expected in pairs]
    return round(max(differences, default=0), 3)


def check_findings_match(jetson):
    jetson.set_cores(CORE_COUNT, power_mode=0)
    versions = jetson.run_python(
        "-c",
        "import platform as p, onnxruntime as o; print(p.machine(), p.python_version(), "
        "o.__version__)",
    )
    excerpts = list_flaw_excerpts()
    scan = ("scan", "--json", "--backend", "cpu", "--instrument", "avicon31", *excerpts)
    emulated = jetson.run_flawd(*scan)
    native = run_command(sys.executable, "-m", "edge", *scan, cwd=ROOT)
    emulated_events, native_events = (
        [json.loads(line) for line in stdout.splitlines()] for stdout in (emulated.stdout, native)
    )
    pairs = list(zip(emulated_events, native_events, strict=False))
    mismatches = [
        {"excerpt": Path(actual["source"]).name, **fields}
        for actual, expected in pairs
        if (fields := find_differences(actual, expected))
    ]
    alarm_counts = [
        sum(event["event"] == "alarm" for event in events)
        for events in (emulated_events, native_events)
    ]
    passed = (
        emulated.returncode == 0
        and len(emulated_events) == len(native_events)
        and alarm_counts[1]
        and not mismatches
    )
    print_metrics(
        row="real flaw excerpts, emulated against native",
        machine_python_onnxruntime=versions.stdout.split(),
        excerpts=len(excerpts),
        events=[len(emulated_events), len(native_events)],
        alarms=alarm_counts,
        max_difference={field: compute_max_difference(field, pairs) for field in TOLERANCES},
        mismatches=mismatches,
        errors=emulated.stderr[-500:],
        passed=bool(passed),
    )
    return bool(passed)


def check_offline_core_errors(jetson):
    jetson.set_cores(CORE_COUNT_AT_30_W, power_mode=2)
    bare_import = jetson.run_python("-c", "import onnxruntime")
    scan = jetson.run_flawd("scan", "--instrument", "avicon31", list_flaw_excerpts()[0])
    with TemporaryDirectory() as directory:
        config = Path(directory, "flawd.toml")
        config.write_text(CONFIG)
        doctor = jetson.run_flawd("doctor", "--config", config)
    message = f"{CORE_COUNT_AT_30_W} of {CORE_COUNT} cores online"
    names_cause = all(fragment in doctor.stdout for fragment in (message, "MODE_30W", "nvpmodel"))
    passed = (
        bare_import.returncode == -signal.SIGABRT
        and (doctor.returncode, doctor.stderr, names_cause) == (1, "", True)
        and (scan.returncode, message in scan.stderr) == (2, True)
    )
    print_metrics(
        row=message,
        bare_import={"status": bare_import.returncode, "output": bare_import.stderr.splitlines()},
        doctor={
            "status": doctor.returncode,
            "output": (doctor.stdout + doctor.stderr).splitlines(),
        },
        scan={"status": scan.returncode, "output": scan.stderr.splitlines()},
        passed=passed,
    )
    return passed


def main():
    if missing := [program for program in (QEMU, "micromamba") if not shutil.which(program)]:
        sys.exit(f"required programs are not on PATH: {', '.join(missing)}")
    if not EXCERPT_DIRECTORY.is_dir():
        sys.exit(f"the real excerpts are missing: {EXCERPT_DIRECTORY} is not a directory")
    start_s = time.monotonic()
    directory = Path(sys.argv[1]).resolve() if sys.argv[1:] else ROOT / "work" / "aarch64"
    jetson = EmulatedJetson(directory)
    jetson.install_flawd()
    passed = all([check_findings_match(jetson), check_offline_core_errors(jetson)])
    print_metrics(passed=passed, seconds=round(time.monotonic() - start_s))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
