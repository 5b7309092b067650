"""Canary bundles, rollback and delayed GPU startup."""

from pathlib import Path

import pytest

from calib.harness import DaemonProcess, InstrumentClient, wait_until
from edge.app.config import load_config
from edge.bundle import canary
from edge.core.errors import EngineError, InputError
from edge.core.events import SystemChanged
from edge.daemon import engine_loader
from edge.daemon.engine_supervisor import EngineSupervisor
from edge.engine.tensorrt_loader import find_tensorrt_module_name
from edge.journal.reader import open_journal
from testkit.cli_runner import run_cli
from testkit.fake_cuda import create_fake_cuda_site
from testkit.rail_builders import simulate_rail


def get_bundle_name(engines):
    return engines.bundle_id.partition("-")[0]


@pytest.fixture
def config(tmp_path):
    return load_config(DaemonProcess(tmp_path, instrument="avicon31", backend="cpu").config_path)


@pytest.fixture
def flash(signer):
    return lambda engines, bundle_name: engines.activate_engine(
        engines.loader.prepare_flash(
            signer.create_bundle("rail", bundle_name).read_bytes(), bundle_name
        )
    )


def test_failed_bundle_is_removed_from_rollback_history(config, flash, monkeypatch):
    def raise_engine_error(images):
        raise EngineError("it broke")

    with EngineSupervisor(config) as engines:
        flash(engines, "good")
        flash(engines, "bad")
        monkeypatch.setattr(engines.detector.engine, "infer_batch", raise_engine_error)
        assert len(engines.detect_boxes(engines.detector.bundle.read_golden_frames()[:1])[0])
        assert (
            get_bundle_name(engines),
            "rolled back by itself" in engines.change_events[-1].text,
        ) == (
            "good",
            True,
        )
        bundle_names = []
        for _ in range(3):
            engines.activate_engine(engines.loader.prepare_rollback())
            bundle_names.append(get_bundle_name(engines))
    assert (bundle_names, list(config.state.glob("bundles/bad*"))) == (["rail", "good", "rail"], [])


@pytest.mark.parametrize("exit_kind", ["crash", "stop", "power cut", "crash after canary"])
def test_only_crash_during_canary_period_rolls_back(
    config, flash, tmp_path, monkeypatch, exit_kind
):
    monkeypatch.setattr(canary, "CANARY_IMAGE_COUNT", 5)
    engines = EngineSupervisor(config)
    flash(engines, "new")
    engines.detect_boxes(
        engines.detector.bundle.read_golden_frames()[: 6 if "after" in exit_kind else 2]
    )
    if exit_kind == "stop":
        engines.__exit__(None)
    if exit_kind == "power cut":
        (tmp_path / "boot").write_text("another")
        monkeypatch.setattr(canary, "BOOT_ID_PATH", tmp_path / "boot")
    restarted = EngineSupervisor(config)
    assert get_bundle_name(restarted) == ("rail" if exit_kind == "crash" else "new")
    if exit_kind == "crash":
        with pytest.raises(InputError, match="was removed"):
            restarted.loader.prepare_rollback()
    else:  # The restarted supervisor then crashes too.
        assert get_bundle_name(EngineSupervisor(config)) == (
            "new" if "after" in exit_kind else "rail"
        )


def test_crashed_bundle_rollback_survives_failed_write(config, flash, monkeypatch):
    flash(EngineSupervisor(config), "new")
    with monkeypatch.context() as patch:
        patch.setattr("edge.bundle.slots.write_atomically", raise_disk_full)
        engines = EngineSupervisor(config)
    engines.__exit__(None)
    assert (get_bundle_name(engines), get_bundle_name(EngineSupervisor(config))) == ("rail", "rail")


def raise_disk_full(*_):
    raise OSError("the disk is full")


def test_stop_on_full_disk_is_not_counted_as_crash(config, flash, monkeypatch):
    with EngineSupervisor(config) as engines:
        flash(engines, "new")
        monkeypatch.setattr(canary, "write_atomically", raise_disk_full)
    assert get_bundle_name(EngineSupervisor(config)) == "new"


def test_offline_rollback_removes_crashed_bundle(config, flash):
    flash(EngineSupervisor(config), "new")
    engine_loader.EngineLoader(config).replace_offline(None, "")
    with pytest.raises(InputError, match="was removed"):
        engine_loader.EngineLoader(config).prepare_rollback()


CRASHING_DETECTOR_SOURCE = """
import os
from edge.bundle.detector import BundleDetector
detect_boxes = BundleDetector.detect_boxes
def detect_or_abort(self, images, min_score=None):
    if min_score and self.bundle_id.startswith("new"):
        os.abort()
    return detect_boxes(self, images, min_score)
BundleDetector.detect_boxes = detect_or_abort
"""


def test_bundle_that_crashes_daemon_is_rolled_back_at_next_start(
    tmp_path, signer, register_cleanup
):
    (tmp_path / "sitecustomize.py").write_text(CRASHING_DETECTOR_SOURCE)
    device, environment = (
        DaemonProcess(tmp_path, instrument="avicon31", backend="cpu"),
        {"PYTHONPATH": str(tmp_path)},
    )
    run_cli("flash", signer.create_bundle("rail", "new"), "--config", device.config_path)
    register_cleanup(InstrumentClient(device.start(environment).link_address)).send(
        [simulate_rail(6000, cracks=[3000])]
    )
    assert device.process.wait(30) < 0
    register_cleanup(device.start(environment))
    assert wait_until(lambda: device.call_api("/api/alarms"))[0]["bundle"].startswith("rail-")


def test_gpu_installation_without_gpu_reports_fallback(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_loader, "is_installed_for_gpu", lambda: True)
    monkeypatch.setattr("edge.bundle.detector._GPU_DEVICES", ())
    with EngineSupervisor(
        load_config(DaemonProcess(tmp_path, instrument="avicon31").config_path)
    ) as engines:
        assert (engines.is_on_fallback, "without the GPU" in engines.change_events[0].text) == (
            True,
            True,
        )


BUILD_THREAD_CHECK_SOURCE = """
import sys, threading
from edge.engine import plan_cache as plans
build = plans.build_plan
def build_off_main_thread(*arguments):
    assert "run" not in sys.argv or threading.current_thread() is not threading.main_thread()
    return build(*arguments)
plans.build_plan = build_off_main_thread
"""


def test_cpu_serves_until_plan_is_built_off_the_pipeline_thread(tmp_path, register_cleanup):
    if not find_tensorrt_module_name():
        pytest.skip("TensorRT is not installed")
    site = create_fake_cuda_site(tmp_path / "site", BUILD_THREAD_CHECK_SOURCE)
    environment = {"PYTHONPATH": f"{site}:{Path(__file__).parents[3]}"}
    device = register_cleanup(DaemonProcess(tmp_path, instrument="avicon31").start(environment))
    register_cleanup(InstrumentClient(device.link_address)).send(
        [simulate_rail(6000, cracks=[3000])]
    )
    wait_until(lambda: device.call_api("/api/status")["engine"].startswith("tensorrt"), 200)
    assert (
        len(device.call_api("/api/alarms")),
        device.call_api("/api/status")["gpu_fallback"],
    ) == (
        1,
        False,
    )
    device.close()
    assert device.start(environment).call_api("/api/status")["engine"].startswith("tensorrt")
    with open_journal(device.journal_path) as reader:
        first, second = (change.text for change in reader.get_events_by_type(SystemChanged))
    assert ("without the GPU" in first, "the GPU took over" in second) == (True, True)
