"""The `hung` fault applies only to a started pipeline, and hides no other fault."""

import threading
from contextlib import closing

import pytest

from calib.harness import DaemonProcess, wait_until
from edge.app.config import load_config
from edge.daemon import loop
from edge.daemon.engine_supervisor import EngineSupervisor
from edge.rail.inspection import RailInspection


@pytest.fixture
def daemon(tmp_path, monkeypatch):
    """Yield a daemon whose loop has not started, and whose last heartbeat is always overdue."""
    monkeypatch.setattr(loop, "HANG_TIMEOUT_S", 0)
    config = load_config(DaemonProcess(tmp_path, instrument="avicon31", backend="cpu").config_path)
    config.state.mkdir()
    with (
        EngineSupervisor(config) as engines,
        closing(loop.Daemon(config, engines, RailInspection(config.instrument, engines))) as daemon,
    ):
        yield daemon


def test_slow_startup_is_neither_hung_nor_ready(daemon):
    status = daemon.get_status().to_dict()
    assert (status["state"], status["fault_codes"]) == ("fault", ["no_frames"])


def test_pipeline_blocked_in_first_iteration_is_hung_and_keeps_other_faults(daemon):
    blocked_event, stop_event = threading.Event(), threading.Event()

    def block_pipeline():
        blocked_event.set()
        stop_event.wait()
        return []

    daemon.post_task(block_pipeline)
    (thread := threading.Thread(target=daemon.run, args=[stop_event])).start()
    try:
        wait_until(blocked_event.is_set)
        assert daemon.get_status().to_dict()["fault_codes"] == ["hung", "no_frames"]
    finally:
        stop_event.set()
        thread.join()
