"""Runs the install scripts and pip under DESTDIR, with stub wheels for the NVIDIA packages."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import metadata
from pathlib import Path

import pip
import pytest

from testkit.python_wheel_builder import write_wheel

SYSTEMD_DIRECTORY = Path(__file__).parents[2] / "systemd"
UNIT_FILES = (
    "etc/systemd/system/flawd.service",
    "etc/sysusers.d/flawd.conf",
    "etc/udev/rules.d/70-flawd.rules",
)
SMI_OUTPUT = "| NVIDIA-SMI 570.86    Driver Version: 570.86    CUDA Version: {}     |"
NO_DRIVER = "NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver."


class StagedInstallation:
    def __init__(self, directory):
        self.root = directory / "root"
        self.gather_directory = directory / "gathered"
        self._bin = directory / "bin"
        (self.root / "etc").mkdir(parents=True)
        self._bin.mkdir()
        self.set_driver_output(NO_DRIVER)
        # The test supplies the wheels, so gather's pip calls are only logged.
        self._write_script(
            "python3",
            f'[ "$2" = pip ] && echo "$@" >>{directory}/pip.log || exec {sys.executable} "$@"',
        )
        self.pip_log = directory / "pip.log"

    def _write_script(self, name, text):
        (self._bin / name).write_text(f"#!/bin/sh\n{text}\n")
        (self._bin / name).chmod(0o755)

    def set_driver_output(self, output):
        self._write_script("nvidia-smi", f"echo '{output}'; exit {9 if output == NO_DRIVER else 0}")

    def run_command(self, *command):
        environment = {"DESTDIR": str(self.root), "PATH": f"{self._bin}:{os.environ['PATH']}"}
        return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)

    def run_gather(self, *engine):
        return self.run_command(
            SYSTEMD_DIRECTORY / "gather", self.gather_directory, "x86_64", "3.10", *engine
        )

    def write_stub_wheels(self):
        """Write stub wheels, including a no-op flawd that declares the real GPU extras."""
        wheels, flawd_metadata = self.gather_directory / "wheels", metadata("flawd")
        extras = [f"Provides-Extra: {name}" for name in flawd_metadata.get_all("Provides-Extra")]
        requirements = [
            f"Requires-Dist: {requirement}"
            for requirement in flawd_metadata.get_all("Requires-Dist")
            if "-cu" in requirement
        ]
        script = {"flawd-1.dist-info/entry_points.txt": "[console_scripts]\nflawd = sys:exit\n"}
        write_wheel(wheels, "flawd", "1", extras + requirements, script)
        write_wheel(wheels, "pycuda", "2025.1")
        for cuda in (12, 13):
            write_wheel(wheels, "cuda-bindings", f"{cuda}.9")
            write_wheel(wheels, f"tensorrt-rtx-cu{cuda}", "1.7")
        source = Path(pip.__file__).parent
        with zipfile.ZipFile(wheels / "pip-0.whl", "w") as wheel:
            for path in source.rglob("*"):
                if path.suffix in (".py", ".pem"):
                    wheel.write(path, path.relative_to(source.parent))

    def run_install(self, *arguments):
        return self.run_command("bash", self.gather_directory / "install", *arguments)

    def get_release_directory(self):
        return (self.root / "opt/flawd").resolve()

    def read_unit_files(self):
        return [(self.root / name).read_text() for name in UNIT_FILES]

    def create_first_release(self):
        """Create a 0.1.1 installation, whose release has no copy of its unit files."""
        release = self.root / "opt/flawd-releases/first"
        for path in (release / "bin/flawd", *(self.root / name for name in UNIT_FILES)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"the first {path.name}")
        (release / "bin/flawd").chmod(0o755)
        (self.root / "opt/flawd").symlink_to(release)
        (self.root / "etc/flawd").mkdir()
        (self.root / "etc/flawd/flawd.toml").write_text(
            (SYSTEMD_DIRECTORY / "cell.toml").read_text()
        )


@pytest.fixture
def installation(tmp_path):
    return StagedInstallation(tmp_path)


@pytest.mark.parametrize(
    ("driver", "tegra", "engine", "extra"),
    [
        (SMI_OUTPUT.format("12.8"), None, "rtx", "rtx-cu12"),
        (SMI_OUTPUT.format("13.0"), None, "rtx", "rtx-cu13"),
        (SMI_OUTPUT.format("14.1"), None, "tensorrt", "tensorrt-cu13"),
        (SMI_OUTPUT.format("13.0"), None, "rtx-cu12", "rtx-cu12"),
        (NO_DRIVER, None, "tensorrt", "tensorrt-cu12"),
        (NO_DRIVER, "# R36 (release), REVISION: 4.3", "jetpack", "jetpack-cu12"),
        (NO_DRIVER, "# R39 (release), REVISION: 2.0", "jetpack", "jetpack-cu13"),
    ],
)
def test_gather_selects_packages_for_driver(installation, driver, tegra, engine, extra):
    installation.set_driver_output(driver)
    if tegra:
        (installation.root / "etc/nv_tegra_release").write_text(f"{tegra}\n")
    assert installation.run_gather(engine).returncode == 0
    assert f".whl[{extra}]" in installation.pip_log.read_text()
    assert extra in metadata("flawd").get_all("Provides-Extra")


def test_old_driver_is_rejected(installation):
    installation.run_gather("rtx-cu13")
    installation.set_driver_output(SMI_OUTPUT.format("12.4"))
    process = installation.run_install("trolley")
    assert (process.returncode, "use rtx-cu12" in process.stderr) == (2, True)
    installation.set_driver_output(SMI_OUTPUT.format("11.8"))
    assert "supports CUDA 11" in installation.run_install("trolley").stderr
    assert installation.run_gather("rtx").returncode == 2
    assert not installation.get_release_directory().exists()


def test_gpu_install_matches_driver_and_rejects_implicit_cpu_engine(installation):
    installation.set_driver_output(SMI_OUTPUT.format("12.8"))
    installation.run_gather("rtx")
    installation.write_stub_wheels()
    process = installation.run_install("trolley", "rtx")
    assert (process.returncode, process.stderr) == (0, "")
    packages = {
        path.stem
        for path in installation.get_release_directory().glob("lib/*/site-packages/*.dist-info")
    }
    assert packages == {"flawd-1", "pycuda-2025.1", "cuda_bindings-12.9", "tensorrt_rtx_cu12-1.7"}
    assert (installation.get_release_directory() / "share/flawd/engine").read_text() == "rtx-cu12\n"
    installation.run_gather()
    assert "installed engine is rtx-cu12" in installation.run_install("trolley").stderr
    assert "gathered for cpu" in installation.run_install("trolley", "rtx").stderr


def test_upgrade_keeps_configuration_and_reverts_without_python(installation):
    installation.create_first_release()
    first_release = installation.get_release_directory()
    expected_unit_files = installation.read_unit_files()
    installation.run_gather()
    installation.write_stub_wheels()
    process = installation.run_install("trolley")
    assert (process.returncode, "is still a cell" in process.stderr) == (0, True)
    assert installation.read_unit_files()[0] == (SYSTEMD_DIRECTORY / "flawd.service").read_text()
    assert installation.get_release_directory() != first_release

    (installation.get_release_directory() / "bin/python").unlink()
    revert = installation.root / "usr/local/sbin/flawd-revert"
    assert installation.run_command(revert, "--help").returncode == 2
    assert installation.run_command(revert).returncode == 0
    assert installation.get_release_directory() == first_release
    assert installation.read_unit_files() == expected_unit_files
    assert (installation.root / "etc/flawd/flawd.toml").read_text() == (
        SYSTEMD_DIRECTORY / "cell.toml"
    ).read_text()
    assert "no previous release" in installation.run_command(revert).stderr
    assert installation.get_release_directory() == first_release


def test_failed_install_changes_nothing(installation):
    installation.create_first_release()
    first_release = installation.get_release_directory()
    expected_unit_files = installation.read_unit_files()
    installation.run_gather()
    assert installation.run_install("cell").returncode != 0  # no wheels were written
    assert installation.get_release_directory() == first_release
    assert installation.read_unit_files() == expected_unit_files
    assert list(first_release.parent.iterdir()) == [first_release]
