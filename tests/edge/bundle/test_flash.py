import io
import json
import os
import subprocess
import sys
import zipfile

import pytest

from calib.harness import DaemonProcess, InstrumentClient, wait_until
from edge.app.config import load_config
from edge.bundle import archive
from edge.daemon.engine_supervisor import EngineSupervisor
from testkit.cli_runner import run_cli
from testkit.live_trolley import LiveTrolley
from testkit.rail_builders import simulate_rail
from testkit.services import Signer, read_coverage_entries


def create_zip(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zip_file:
        for name, content in members.items():
            zip_file.writestr(name, content)
    return file.getvalue()


def get_active_bundle_name(device):
    return device.call_api("/api/status")["bundle"].partition("-")[0]


def test_invalid_bundles_are_rejected_while_active_engine_runs(
    tmp_path, signer, start_daemon, register_cleanup
):
    valid_content, offset = signer.create_bundle("rail", "good").read_bytes(), 100_000
    flaw_free_frame = archive.load_built_in_bundle("rail").manifest.golden[-1]
    cases = {
        "unsigned": valid_content[: -archive.TRAILER_BYTES],
        "does not trust": Signer(tmp_path, "stranger").sign_content(valid_content),
        "changed after signing": valid_content[:offset]
        + bytes([valid_content[offset] ^ 1])
        + valid_content[offset + 1 :],
        "truncated": valid_content[:offset],
        "is for wheel": signer.create_bundle("wheel", "other").read_bytes(),
        "not for avicon31": signer.create_bundle(
            "rail", "only", instruments=("egt60",)
        ).read_bytes(),
        "needs a newer flawd": signer.sign_content(create_zip({"manifest.json": '{"format": 4}'})),
        "unexpected archive member": signer.create_bundle(
            "rail", "escape", {"../escaped": b"x"}
        ).read_bytes(),
        "unpacked bytes": signer.sign_content(create_zip({"cpu-fp32.onnx": bytes(100 << 20)})),
        "golden frame 0": signer.create_bundle(
            "rail", "blind", threshold=1 - 1e-12, golden=[[(0, 0, 9, 9, 1, 0)], flaw_free_frame]
        ).read_bytes(),
        "must include a flaw": signer.create_bundle(
            "rail", "empty", golden=[flaw_free_frame]
        ).read_bytes(),
        "rejects the graph": signer.create_bundle(
            "rail", "junk", dict.fromkeys(["cpu-fp32.onnx", "cpu-int8.onnx"], b"junk")
        ).read_bytes(),
    }
    device = start_daemon()
    trolley = register_cleanup(LiveTrolley(device.link_address, 20, loop_m=50))
    for expected_message, content in cases.items():
        (tmp_path / "new.bundle").write_bytes(content)
        process = run_cli(
            "flash", tmp_path / "new.bundle", "--config", device.config_path, check=False
        )
        assert (process.returncode, process.stderr.count("\n")) == (2, 1)
        assert expected_message in process.stderr
    status = device.call_api("/api/status")
    assert (
        get_active_bundle_name(device),
        trolley.lost_intervals_mm,
        status["counts"].get("losses"),
    ) == (
        "rail",
        [],
        None,
    )
    wait_until(lambda: device.call_api("/api/alarms"))
    assert not [*tmp_path.rglob("escaped"), *device.state_directory.rglob("*.bundle")]


def test_flash_under_load_rollback_and_revocation(signer, start_daemon, register_cleanup):
    device, bundle = start_daemon(), signer.create_bundle("rail", "new")
    assert (
        "never been flashed"
        in run_cli("rollback", "--config", device.config_path, check=False).stderr
    )
    trolley = register_cleanup(LiveTrolley(device.link_address, 40, flaw_mm=2000, loop_m=50))
    wait_until(lambda: device.call_api("/api/alarms"))
    report = json.loads(run_cli("flash", bundle, "--config", device.config_path, "--json").stdout)
    assert report["engine"] == min(report["picture_ms"], key=report["picture_ms"].get)
    wait_until(lambda: device.call_api("/api/alarms")[0]["bundle"] == report["bundle"])
    for name in ("rail", "new"):
        run_cli("rollback", "--config", device.config_path)
        assert get_active_bundle_name(device) == name
    trolley.close()
    wait_until(
        lambda: device.call_api("/api/status")["counts"]["frames"] == trolley.sent_frame_count
    )
    assert {entry.reason for entry in read_coverage_entries(device.journal_path)} <= {None, "edge"}
    run_cli(
        "keys",
        "revoke",
        run_cli("keys", "list", "--config", device.config_path).stdout.strip(),
        "--config",
        device.config_path,
    )
    device.close()
    assert get_active_bundle_name(device.start()) == "rail"
    assert "does not trust" in device.log_path.read_text()


def test_flash_rejects_bundle_that_misses_reference_reflector(
    tmp_path, signer, start_daemon, register_cleanup
):
    device, simulated_rail = start_daemon(), simulate_rail(4000, cracks=[2000])
    (tmp_path / "known.toml").write_text(
        'reflectors = [{ name = "notch", position_mm = 2000, probes = ["F42"] }]'
    )
    run_cli("start", "--reference", tmp_path / "known.toml", "--config", device.config_path)
    register_cleanup(InstrumentClient(device.link_address)).send(
        simulated_rail.split_into_blocks(500)
    )
    wait_until(lambda: device.call_api("/api/alarms"))
    assert "passed" in run_cli("end", "--config", device.config_path).stdout
    # This manifest classifies base cracks as landmarks, and no golden frame exposes that.
    manifest = archive.load_built_in_bundle("rail").manifest
    flaws, landmarks = manifest.spec.classes[:10], manifest.spec.classes[10:]
    manifest_overrides = {
        "spec": manifest.spec.model_copy(update={"flaws": flaws, "landmarks": landmarks}),
        "golden": [[row for row in rows if row[5] < 10] for rows in manifest.golden],
    }
    assert (
        "reference check"
        in run_cli(
            "flash",
            signer.create_bundle("rail", "narrow", **manifest_overrides),
            "--config",
            device.config_path,
            check=False,
        ).stderr
    )
    run_cli("flash", signer.create_bundle("rail", "whole"), "--config", device.config_path)
    assert get_active_bundle_name(device) == "whole"


KILL_AT_FSYNC_SCRIPT = """
import os, sys
from edge.commands.cli import main
remaining_count = int(os.environ["STEPS"])
def wrap_with_kill(function):
    def call_or_kill(*arguments):
        global remaining_count
        remaining_count -= 1
        return function(*arguments) if remaining_count >= 0 else os.kill(os.getpid(), 9)
    return call_or_kill
os.fsync = wrap_with_kill(os.fsync)
main()
"""


@pytest.mark.slow
def test_kill_during_flash_leaves_old_or_new_bundle_active(tmp_path, signer):
    """Each write syncs before and after its rename, so this covers every on-disk state."""
    device, startup_results = DaemonProcess(tmp_path, instrument="avicon31", backend="cpu"), []
    run_cli("flash", signer.create_bundle("rail", "old"), "--config", device.config_path)
    command = [
        sys.executable,
        "-c",
        KILL_AT_FSYNC_SCRIPT,
        "flash",
        signer.create_bundle("rail", "new"),
        "--config",
        device.config_path,
    ]
    for fsync_count in range(8):
        assert (
            subprocess.run(command, env=os.environ | {"STEPS": str(fsync_count)}).returncode == -9
        )
        with EngineSupervisor(load_config(device.config_path)) as supervisor:
            startup_results.append(
                (supervisor.bundle_id.partition("-")[0], supervisor.change_events)
            )
        if startup_results[-1][0] == "new":
            break
    assert startup_results == [("old", [])] * (len(startup_results) - 1) + [("new", [])]
    assert len(startup_results) > 4


def test_plans_are_read_only_from_a_trusted_bundle(tmp_path, signer):
    from edge.bundle.keys import TrustStore

    path = signer.create_bundle("wheel", "planned", {"plans/a.plan": b"code"})
    assert archive.open_bundle(path).read_prebuilt_plans() == {}
    assert archive.open_bundle(path, TrustStore(tmp_path / "keys")).read_prebuilt_plans() == {
        "a.plan": b"code"
    }


def test_keygen_restricts_permissions_and_does_not_overwrite(tmp_path):
    run_cli("keygen", tmp_path / "mine")
    assert (tmp_path / "mine.key").stat().st_mode & 0o77 == 0
    assert "never overwritten" in run_cli("keygen", tmp_path / "mine", check=False).stderr
