import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from edge.app.config import load_config
from edge.diagnostics import checks, machine
from edge.diagnostics.sandbox import parse_sandbox_settings

SYSTEMD_DIRECTORY = Path(__file__).parents[3] / "systemd"


@pytest.mark.slow
def test_unit_passes_verification_and_security_analysis(find_program, tmp_path):
    text = (SYSTEMD_DIRECTORY / "flawd.service").read_text()
    unit = tmp_path / "flawd.service"
    unit.write_text(
        text.replace("/opt/flawd/bin/flawd", str(Path(sys.executable).with_name("flawd")))
    )

    def run_systemd_analyze(*arguments):
        return subprocess.run(
            [find_program("systemd-analyze"), *arguments, unit],
            capture_output=True,
            text=True,
            check=True,
        )

    assert "flawd" not in run_systemd_analyze("verify").stderr
    assert (
        float(
            re.search(
                r"flawd.service: ([\d.]+)", run_systemd_analyze("security", "--offline=true").stdout
            )[1]
        )
        <= 3
    )


def test_unit_allows_hotplugged_devices_and_startup_after_damage():
    settings = parse_sandbox_settings((SYSTEMD_DIRECTORY / "flawd.service").read_text())
    names = {setting.partition("=")[0] for setting in settings}
    assert not names & {"PrivateDevices", "PrivateTmp", "StateDirectory", "SupplementaryGroups"}
    assert {"DevicePolicy=closed", "DeviceAllow=char-* rwm", "OOMPolicy=continue"} <= set(settings)


@pytest.mark.slow
def test_sysusers_creates_missing_device_groups(find_program, tmp_path):
    (tmp_path / "etc").mkdir()
    command = [
        find_program("systemd-sysusers"),
        f"--root={tmp_path}",
        SYSTEMD_DIRECTORY / "flawd.sysusers",
    ]
    subprocess.run(command, check=True)
    groups = re.findall(r"(?m)^(\w+):.*:flawd$", (tmp_path / "etc/group").read_text())
    assert set(groups) == {"dialout", "video", "render"}


@pytest.mark.slow
def test_prepare_creates_state_directory_and_initialises_cuda(find_program, tmp_path):
    source = "int cuInit(unsigned flags) { return 100; }"
    compiler = [find_program("cc"), "-shared", "-xc", "-o", tmp_path / "libcuda.so.1", "-"]
    subprocess.run(compiler, input=source, text=True, check=True)
    environment = os.environ | {"DESTDIR": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run(
        [SYSTEMD_DIRECTORY / "prepare"], env=environment, capture_output=True, text=True
    )
    assert "the GPU did not start: CUDA error 100" in result.stderr
    assert (tmp_path / "var/lib/flawd").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(("name", "task"), [("trolley", "rail"), ("cell", "wheel")])
def test_example_configurations_load_with_options_uncommented(tmp_path, name, task):
    text = (SYSTEMD_DIRECTORY / f"{name}.toml").read_text()
    (tmp_path / "full.toml").write_text(re.sub(r"(?m)^# (?!address)(?=\[\[|\w+ = )", "", text))
    assert {
        load_config(path).instrument.task
        for path in (SYSTEMD_DIRECTORY / f"{name}.toml", tmp_path / "full.toml")
    } == {task}


def test_doctor_detects_overheating_wrong_clock_full_disk_and_missing_gpu(tmp_path, monkeypatch):
    (tmp_path / "thermal_zone0").mkdir()
    (tmp_path / "thermal_zone0/temp").write_text("97000\n")
    monkeypatch.setattr(machine, "THERMAL", tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(machine.time, "time", lambda: 1000)
    settings = 'state = "."\nbackend = "tensorrt"\nstorage.keep_free_mb = 1e12\n'
    (tmp_path / "flawd.toml").write_text(
        settings + (SYSTEMD_DIRECTORY / "trolley.toml").read_text()
    )
    faults = {
        check.part
        for check in checks.run_checks(tmp_path / "flawd.toml", False)
        if check.level == "fault"
    }
    assert faults >= {"temperature", "clock", "disk", "CUDA", "daemon"}
