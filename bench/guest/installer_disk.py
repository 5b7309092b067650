"""Build the installer disk from the `gather` output of this checkout and of the first release."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from bench.guest.image import PYTHON_VERSION
from testkit.python_wheel_builder import write_wheel

CHECKOUT = Path(__file__).parents[2]
OLD_RELEASE = "9e6a60e"


def _run_gather(source_directory: Path, output_directory: Path) -> None:
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = [source_directory / "systemd/gather", output_directory, "x86_64", PYTHON_VERSION]
    result = subprocess.run(
        command, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    if result.returncode:
        raise SystemExit(f"gather failed in {source_directory}: {result.stderr}")


def build_installer_disk(directory: Path) -> Path:
    """Build a disk with the directories `old`, `new` and `gpu`, whose CUDA wheels are empty."""
    disk_root, old_source_directory, disk = (
        directory / "stick",
        directory / "old-tree",
        directory / "stick.img",
    )
    old_source_directory.mkdir()
    archive = subprocess.check_output(["git", "archive", OLD_RELEASE], cwd=CHECKOUT)
    subprocess.run(["tar", "-x", "-C", old_source_directory], input=archive, check=True)
    _run_gather(old_source_directory, disk_root / "old")
    _run_gather(CHECKOUT, disk_root / "new")
    shutil.copytree(disk_root / "new", disk_root / "gpu")
    (disk_root / "gpu/engine").write_text("jetpack-cu12\n")
    write_wheel(disk_root / "gpu/wheels", "pycuda", "2025.1")
    write_wheel(disk_root / "gpu/wheels", "cuda-bindings", "12.9")
    subprocess.run(
        ["mkfs.ext4", "-qF", "-d", disk_root, disk, "1G"], check=True, capture_output=True
    )
    shutil.rmtree(disk_root)
    return disk
