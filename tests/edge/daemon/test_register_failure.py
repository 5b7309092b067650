"""An exception before the journal write loses no alarm."""

import threading
from contextlib import ExitStack, closing, contextmanager

import pytest

from calib.harness import DaemonProcess, InstrumentClient, wait_until
from edge.app.config import load_config
from edge.core.events import RailAlarm
from edge.core.faults import FaultCode
from edge.core.messages import End
from edge.daemon.engine_supervisor import EngineSupervisor
from edge.daemon.loop import Daemon
from edge.journal import writer
from edge.journal.reader import open_journal
from edge.rail.inspection import RailInspection
from edge.register.live_matcher import LiveDefectMatcher, LiveRun
from testkit.rail_builders import simulate_rail, slice_by_position


@pytest.fixture
def device(tmp_path, buzzer):
    return DaemonProcess(tmp_path, instrument="avicon31", backend="cpu", outputs=[buzzer.settings])


@contextmanager
def run_daemon(device):
    """Run the daemon on a thread, so that a test can inject exceptions into it."""
    config, stop_event = load_config(device.config_path), threading.Event()
    config.state.mkdir(exist_ok=True)
    with ExitStack() as stack:
        engines, created = stack.enter_context(EngineSupervisor(config)), []

        def run_pipeline():
            inspection = RailInspection(config.instrument, engines)
            register = LiveDefectMatcher(config.journal)
            with closing(Daemon(config, engines, inspection, enricher=register)) as daemon:
                created.append(daemon)
                daemon.run(stop_event)

        (thread := threading.Thread(target=run_pipeline)).start()
        stack.callback(thread.join)
        stack.callback(stop_event.set)
        (daemon,) = wait_until(lambda: created)
        yield daemon, stack.enter_context(closing(InstrumentClient(device.link_address)))


def raise_error(*arguments):
    raise KeyError("injected failure")


def has_register_fault(daemon):
    return any(fault.code is FaultCode.REGISTER for fault in daemon.get_status().faults)


def assert_alarms_delivered(device, buzzer, expected_count):
    wait_until(lambda: len(buzzer.get_alarms()) == expected_count)
    with open_journal(device.journal_path) as journal:
        journalled_ids = {alarm.id for alarm in journal.get_events_by_type(RailAlarm)}
    assert journalled_ids == {alarm["id"] for alarm in buzzer.get_alarms()}


def test_register_error_keeps_alarms_and_shows_fault_until_next_run(device, buzzer, monkeypatch):
    with run_daemon(device) as (daemon, instrument):
        with monkeypatch.context() as patch:
            patch.setattr(LiveRun, "annotate_finding", raise_error)
            instrument.send([simulate_rail(9000, cracks=[2000, 6000]), End()])
            assert_alarms_delivered(device, buzzer, 2)
            wait_until(lambda: daemon.get_status().counts.get("ended"))
            assert has_register_fault(daemon)
        instrument.send([simulate_rail(4000, cracks=[2000]), End()])
        assert_alarms_delivered(device, buzzer, 3)
        wait_until(lambda: daemon.get_status().counts.get("ended") == 2)
        assert not has_register_fault(daemon)
        assert daemon.get_status().counts["coverage"] == 1


def test_register_error_on_resume_does_not_stop_daemon(device, buzzer, monkeypatch):
    echoes = simulate_rail(9000, cracks=[6000])
    with run_daemon(device) as (daemon, instrument):
        instrument.send([slice_by_position(echoes, 0, 3000)])
        wait_until(lambda: daemon.get_status().run)
    monkeypatch.setattr(LiveRun, "record_event", raise_error)
    with run_daemon(device) as (daemon, instrument):
        instrument.send([slice_by_position(echoes, 3000, 9000)])
        assert_alarms_delivered(device, buzzer, 1)
        assert has_register_fault(daemon)


def test_image_encoding_error_keeps_alarm(device, buzzer, monkeypatch):
    monkeypatch.setattr(writer, "encode_png", raise_error)
    with run_daemon(device) as (_, instrument):
        instrument.send([simulate_rail(4000, cracks=[2000])])
        assert_alarms_delivered(device, buzzer, 1)
