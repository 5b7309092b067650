"""Recovery of the daemon from failures of its files, threads and outputs."""

import os
import resource
import socket
import sqlite3
import time
import tracemalloc
from contextlib import closing

import pytest

from calib.harness import DaemonProcess, InstrumentClient, find_free_port, wait_until
from edge.app.config import load_config
from edge.core.events import RailAlarm, SystemChanged
from edge.core.faults import FaultCode
from edge.core.messages import KeepAlive
from edge.daemon.publisher import Publisher, assign_orphaned_backlogs
from edge.daemon.thread_supervisor import ThreadSupervisor
from edge.journal.reader import open_journal
from edge.journal.writer import JournalWriter
from edge.link.protocol import Encoder
from edge.link.replay import open_connection
from edge.link.transports import Address
from testkit.cli_runner import run_cli, run_cli_process
from testkit.rail_builders import simulate_rail
from testkit.services import WebhookServer

CRACKED_RAIL = simulate_rail(12_000, cracks=[3000, 9000])
FIRST_HALF, SECOND_HALF = CRACKED_RAIL.slice_steps(0, 3000), CRACKED_RAIL.slice_steps(3000, 7000)
FULL_DISK_PREFIX = ["prlimit", "--fsize=0:unlimited"]
# Root ignores file permissions unless it drops CAP_DAC_OVERRIDE.
NO_DAC_OVERRIDE_PREFIX = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


def get_fault_codes(device):
    return device.call_api("/api/status")["fault_codes"]


def stop_with_pending_alarm(start_daemon, buzzer, stop="terminate"):
    buzzer.is_stalled, encode = True, Encoder()
    device = start_daemon(outputs=[buzzer.settings])
    device.call_api("/api/start", {"start_km": 5})
    with closing(InstrumentClient(device.link_address, encode)) as instrument:
        instrument.send([FIRST_HALF])
        (pending_alarm,) = wait_until(lambda: device.call_api("/api/alarms"))
    getattr(device.process, stop)()
    device.process.wait()
    buzzer.clear_events()
    buzzer.is_stalled = False
    return device, encode, pending_alarm


@pytest.mark.parametrize("content", [b"", b"\0" * 90, b'{"active": {"bundle": "../x"}}'])
@pytest.mark.parametrize("names", [["slots.json"], ["slots.json", "slots.copy.json"]])
def test_corrupt_slot_table_is_repaired_and_reported(
    tmp_path, signer, start_daemon, content, names
):
    device = DaemonProcess(tmp_path, instrument="avicon31", backend="cpu")
    run_cli("flash", signer.create_bundle("rail", "own"), "--config", device.config_path)
    for name in names:
        (device.state_directory / "bundles" / name).write_bytes(content)
    status = (device := start_daemon()).call_api("/api/status")
    assert (status["bundle"][:4], "damaged_file" in status["fault_codes"]) == ("own-", True)
    assert (device.state_directory / "bundles/slots.json.damaged-1").read_bytes() == content
    assert "rail-" in run_cli("rollback", "--config", device.config_path).stdout


def test_corrupt_bundle_falls_back_with_fault(tmp_path, signer, start_daemon):
    device = DaemonProcess(tmp_path, instrument="avicon31", backend="cpu")
    for name in ("old", "new"):
        run_cli("flash", signer.create_bundle("rail", name), "--config", device.config_path)
    next(device.state_directory.glob("bundles/new-*")).write_bytes(b"")
    status = start_daemon().call_api("/api/status")
    assert (status["bundle"][:4], "other_bundle" in status["fault_codes"]) == ("old-", True)


@pytest.mark.parametrize("damage", ["header", "truncated", "events"])
def test_corrupt_journal_is_quarantined_and_inspection_continues(
    buzzer, start_daemon, register_cleanup, damage
):
    device, encode, _ = stop_with_pending_alarm(start_daemon, buzzer)
    original_bytes = device.journal_path.read_bytes()
    corrupt_bytes = {
        "header": b"x" * 100 + original_bytes[100:],
        "truncated": original_bytes[:9000],
        "events": original_bytes[:4096] + b"x" * 4096 + original_bytes[8192:],
    }[damage]
    device.journal_path.write_bytes(corrupt_bytes)
    register_cleanup(InstrumentClient(device.start().link_address, encode)).send([SECOND_HALF])
    wait_until(
        lambda: [alarm for alarm in buzzer.get_alarms() if float(alarm["position_mm"]) > 8000]
    )
    assert (device.state_directory / "journal.sqlite.damaged-1").read_bytes() == corrupt_bytes
    assert (
        "damaged-1" in run_cli_process("doctor", "--config", device.config_path, check=False).stdout
    )
    with open_journal(device.journal_path) as reader:
        assert [
            change
            for change in reader.get_events_by_type(SystemChanged)
            if "damaged-1" in change.text
        ]
    assert "Alarms: 1" in render_report(device)


def render_report(device):
    run_cli(
        "report", "--config", device.config_path, "--out", device.log_path.with_name("report.html")
    )
    return device.log_path.with_name("report.html").read_text()


def test_corrupt_saved_state_is_a_fault_and_alarms_are_delivered(
    buzzer, start_daemon, register_cleanup
):
    device, encode, _ = stop_with_pending_alarm(start_daemon, buzzer)
    with closing(sqlite3.connect(device.journal_path)) as database, database:
        database.execute("UPDATE state SET value = '{'")
    register_cleanup(InstrumentClient(device.start().link_address, encode)).send([SECOND_HALF])
    wait_until(lambda: len(buzzer.get_alarms()) == 2)
    assert "damaged_file" in get_fault_codes(device)


@pytest.mark.parametrize("stop", ["terminate", "kill"])
@pytest.mark.parametrize("disk", ["read-only", "full"])
def test_unwritable_disk_at_startup_delivers_alarms_and_journals_them_later(
    buzzer, start_daemon, register_cleanup, disk, stop
):
    device, encode, pending_alarm = stop_with_pending_alarm(start_daemon, buzzer, stop)
    paths = (
        [device.state_directory, *device.state_directory.rglob("*")] if disk == "read-only" else []
    )
    for path in paths:
        path.chmod(0o555)
    device.start(command_prefix=NO_DAC_OVERRIDE_PREFIX if paths else FULL_DISK_PREFIX)
    register_cleanup(InstrumentClient(device.link_address, encode)).send([SECOND_HALF])
    old_alarm, new_alarm = wait_until(lambda: len(buzzer.get_alarms()) == 2 and buzzer.get_alarms())
    old_alarm, new_alarm = (
        (old_alarm, new_alarm) if old_alarm["id"] == pending_alarm["id"] else (new_alarm, old_alarm)
    )
    assert (old_alarm["id"], new_alarm["unrecorded"], round(float(new_alarm["chainage_m"]))) == (
        pending_alarm["id"],
        "1",
        5009,
    )
    wait_until(lambda: {"journal", "recording"} <= set(get_fault_codes(device)))
    output = run_cli("status", "--config", device.config_path, check=False).stdout
    assert FaultCode.JOURNAL.value.text.format("") in output
    for path in paths:
        path.chmod(0o755)
    if disk == "full":
        resource.prlimit(device.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    wait_until(lambda: not {"journal", "recording"} & set(get_fault_codes(device)))
    assert [(alarm["id"], alarm["run"]) for alarm in device.call_api("/api/alarms")] == [
        (new_alarm["id"], pending_alarm["run"]),
        (pending_alarm["id"], pending_alarm["run"]),
    ]


@pytest.mark.slow
def test_uncreatable_state_directory_delivers_unrecorded_alarms(tmp_path, buzzer, register_cleanup):
    (tmp_path / "locked").mkdir(0o555)
    device = DaemonProcess(
        tmp_path, instrument="avicon31", state="locked/state", outputs=[buzzer.settings]
    )
    device.state_directory = tmp_path / "locked/state"
    register_cleanup(
        InstrumentClient(
            register_cleanup(device.start(command_prefix=NO_DAC_OVERRIDE_PREFIX)).link_address
        )
    ).send([FIRST_HALF])
    assert wait_until(buzzer.get_alarms)[0]["unrecorded"] == "1"
    assert "journal" in get_fault_codes(device)


CRASHING_OUTPUT_SOURCE = """
import os, threading
from edge.outputs import webhook
send = webhook.WebhookOutput.send
def crash_once(self, message):
    webhook.WebhookOutput.send = send
    threading.Thread(target=lambda: 1 / 0, name="library thread").start()
    raise RuntimeError(self._url)
webhook.WebhookOutput.send = crash_once
"""


@pytest.mark.slow
def test_thread_crash_is_a_fault_and_alarm_is_still_delivered(tmp_path, register_cleanup):
    (tmp_path / "sitecustomize.py").write_text(CRASHING_OUTPUT_SOURCE)
    webhook = register_cleanup(WebhookServer())
    output = webhook.settings | {"url": webhook.settings["url"] + "/s3cret"}
    device = DaemonProcess(tmp_path, instrument="avicon31", outputs=[output])
    register_cleanup(device.start({"PYTHONPATH": str(tmp_path)})).call_api("/api/test", {})
    assert wait_until(lambda: webhook.bodies)[0]["class"] == "test"
    wait_until(lambda: get_fault_codes(device).count("thread_died") == 2)
    faults = str(device.call_api("/api/status")["faults"])
    assert "output http, of RuntimeError" in faults
    assert "s3cret" not in faults + device.log_path.read_text()


def test_renamed_output_receives_its_backlog(buzzer, start_daemon):
    device, _, pending_alarm = stop_with_pending_alarm(start_daemon, buzzer)
    device = start_daemon(outputs=[buzzer.settings | {"name": "horn"}])
    assert [alarm["id"] for alarm in wait_until(buzzer.get_alarms)] == [pending_alarm["id"]]
    device.close()
    with open_journal(device.journal_path) as reader:
        assert reader.get_output_names(pending_only=True) == set()


@pytest.mark.parametrize(
    ("current_types", "expected"),
    [
        (
            {"horn": "serial", "office": "mqtt"},
            {"serial": (["horn"], True), "mqtt": (["office"], True)},
        ),
        ({"serial": "serial", "hook": "http"}, {"mqtt": (["hook"], False)}),
        ({"serial": "serial"}, {}),
    ],
)
def test_orphaned_backlogs_are_assigned_to_added_outputs(current_types, expected):
    assert (
        assign_orphaned_backlogs(
            {"serial", "mqtt"}, {"serial": "serial", "mqtt": "mqtt"}, current_types
        )
        == expected
    )


@pytest.mark.slow
def test_long_backlog_stays_on_disk_and_critical_alarm_is_sent_first(tmp_path, register_cleanup):
    webhook, alarm_count = register_cleanup(WebhookServer()), 20_000
    settings = load_config(
        DaemonProcess(tmp_path, instrument="avicon31", outputs=[webhook.settings]).config_path
    )
    settings.state.mkdir()
    alarm_fields = {
        "class_": "c",
        "score": 1,
        "depth_mm": 1,
        "by": "rule",
        "bundle": "b",
        "position_mm": 0,
    }
    with closing(JournalWriter(settings.journal, ["http"])) as journal:
        journal.add_events(RailAlarm(**alarm_fields, severity="low") for _ in range(alarm_count))
        journal.add_events([critical := RailAlarm(**alarm_fields, severity="critical")])
        journal.commit({})
    tracemalloc.start()
    publisher = register_cleanup(Publisher(settings, [], register_cleanup(ThreadSupervisor())))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert wait_until(lambda: webhook.bodies)[0]["id"] == critical.id
    publisher.stop_outputs()
    assert peak_bytes < 60 * alarm_count, "expected under 60 bytes per event, 1/30 of a body"


def test_second_instrument_is_a_fault_while_connected(start_daemon, register_cleanup):
    device = start_daemon()
    first = register_cleanup(InstrumentClient(device.link_address))
    wait_until(lambda: not get_fault_codes(device))
    with closing(InstrumentClient(device.link_address)):
        wait_until(lambda: get_fault_codes(device) == ["second_instrument"])
        first.send([FIRST_HALF])
        assert len(wait_until(lambda: device.call_api("/api/alarms"))) == 1
    wait_until(lambda: not get_fault_codes(device))


def test_reconnect_with_stale_connection_is_not_a_second_instrument(start_daemon, register_cleanup):
    device, encode = start_daemon(), Encoder()
    with open_connection(Address.from_url(device.link_address)) as stale_connection:
        stale_connection.write(encode(FIRST_HALF))
        register_cleanup(InstrumentClient(device.link_address, encode)).send([SECOND_HALF])
        observed_codes = set()
        wait_until(
            lambda: (
                observed_codes.update(get_fault_codes(device))
                or len(device.call_api("/api/alarms")) == 2
            )
        )
    assert "second_instrument" not in observed_codes


def test_second_udp_sender_is_a_fault(start_daemon, register_cleanup):
    address = "127.0.0.1", find_free_port()
    device = start_daemon(link={"address": f"udp://127.0.0.1:{address[1]}"})
    senders = [
        (register_cleanup(socket.socket(type=socket.SOCK_DGRAM)), Encoder()) for _ in range(2)
    ]

    def send_and_get_fault_codes(active_senders):
        for sender, encode in active_senders:
            sender.sendto(encode(KeepAlive()), address)
        time.sleep(0.05)
        return get_fault_codes(device)

    wait_until(lambda: send_and_get_fault_codes(senders) == ["second_instrument"])
    wait_until(lambda: not send_and_get_fault_codes(senders[1:]))
