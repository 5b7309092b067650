import os
import subprocess
import threading
import time
import tty

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.harness import find_free_port, wait_until
from edge.core.events import SEVERITIES
from edge.journal.outbox_message import OutboxMessage, get_delivery_rank
from edge.outputs.backlog import Backlog
from edge.outputs.mqtt import MqttSettings
from edge.outputs.outbox import Outbox, RefusedError
from edge.outputs.serial_line import SerialSettings, encode_line
from edge.outputs.webhook import WebhookSettings
from testkit.services import WebhookServer, build_status

JOURNAL_ROWS = []


def create_message(name, age_s=0, severity="low"):
    body = {"event": "alarm", "id": name}
    JOURNAL_ROWS.append(body)
    return OutboxMessage(
        get_delivery_rank("alarm", severity), body, time.monotonic() - age_s, len(JOURNAL_ROWS) - 1
    )


@pytest.fixture
def start_outbox():
    outboxes = []

    def start(server, backlog):
        output = WebhookSettings(**server.settings, token="key").open("box")
        outboxes.append(Outbox("http", "box", output, JOURNAL_ROWS.__getitem__))
        outboxes[-1].restore_backlog(backlog)
        threading.Thread(target=outboxes[-1].run, daemon=True).start()
        return outboxes[-1]

    yield start
    for outbox in outboxes:
        outbox.stop(0)


def test_delivery_is_by_severity_and_only_critical_backlog_precedes_live_alarms(
    register_cleanup, start_outbox
):
    release = threading.Event()
    server = register_cleanup(WebhookServer(lambda body: release.wait() and 200))
    old = [create_message(f"old {severity}", 600, severity) for severity in SEVERITIES]
    outbox = start_outbox(server, [create_message("first", 600, "critical"), *old])
    outbox.post_messages(
        [create_message(f"live {severity}", 0, severity) for severity in ("low", "high")]
    )
    release.set()
    wait_until(lambda: len(outbox.delivered_ids) == 7)
    assert list(outbox.delivered_ids) == [
        "first", "old critical", "live high", "live low", "old high", "old medium", "old low"
    ]  # fmt: skip


@given(st.lists(st.tuples(st.sampled_from(["push", "push", "pop", "retry"]), st.integers(0, 4))))
def test_backlog_is_fifo_per_rank(operations):
    backlog, model = Backlog(), []
    for seq, (operation, rank) in enumerate(operations):
        if operation == "push":
            backlog.push(OutboxMessage(rank, None, 0, seq))
            model = sorted([*model, (rank, seq)])
        elif message := backlog.pop():
            assert (message.rank, message.seq) == model[0]
            backlog.push_front(message) if operation == "retry" else model.pop(0)
        assert len(backlog) == len(model)


def test_live_alarm_precedes_backlog_and_backlog_reports_age(register_cleanup, start_outbox):
    server = register_cleanup(WebhookServer(lambda body: time.sleep(0.02) or 200))
    outbox = start_outbox(server, [create_message(f"old{index}", 600) for index in range(40)])
    wait_until(lambda: server.bodies)
    outbox.post_messages([create_message("live")])
    wait_until(lambda: len(outbox.delivered_ids) == 41)
    order = [body["id"] for body in server.bodies]
    assert order.index("live") < 30
    assert [name for name in order if name != "live"] == [f"old{index}" for index in range(40)]
    assert server.bodies[0]["age_s"] >= 600
    assert (server.headers[0]["Authorization"], server.headers[0]["Idempotency-Key"]) == (
        "Bearer key",
        "old0",
    )


@pytest.mark.parametrize("status", [400, 302, 500])
def test_refused_message_is_retained_and_does_not_block_others(
    register_cleanup, start_outbox, status
):
    server = register_cleanup(
        WebhookServer(lambda body: status if body["id"] == "refused" else 200)
    )
    outbox = start_outbox(server, [create_message("refused", 60), create_message("accepted", 60)])
    assert wait_until(lambda: list(outbox.delivered_ids)) == ["accepted"]
    wait_until(lambda: outbox.get_status().waiting == 1 and outbox.get_status().oldest_s >= 60)


def test_critical_alarm_keeps_rank_after_one_refusal(register_cleanup, start_outbox):
    statuses = iter([400])
    server = register_cleanup(WebhookServer(lambda body: next(statuses, 200)))
    outbox = start_outbox(
        server,
        [
            create_message("critical", 60, "critical"),
            *(create_message(index, 60) for index in "abcdef"),
        ],
    )
    wait_until(lambda: len(outbox.delivered_ids) == 7)
    assert list(outbox.delivered_ids).index("critical") <= 1


def test_serial_output_requires_matching_ack_and_escapes_values(register_cleanup):
    master, slave = os.openpty()
    tty.setraw(slave)
    output = register_cleanup(SerialSettings(type="serial", device=os.ttyname(slave)).open("box"))
    message = {"event": "verdict", "id": "a1", "wheel": '=1,"*\r\n$HB,<é>'}
    output.publish_heartbeat(build_status(beat=7))
    os.write(master, encode_line("ACK,b2") + encode_line("ACK,a1").replace(b"*", b"*0"))
    with pytest.raises(RefusedError):
        output.send(message)
    os.write(master, b"noise" + encode_line("ACK,a1"))
    output.send(message)
    sent = encode_line("VERDICT,id=a1,wheel=%3D1%2C%22%2A%0D%0A%24HB%2C%3C%C3%A9%3E")
    assert os.read(master, 999) == b"\r\n" + encode_line("HB,7,READY") + sent * 2
    assert encode_line("123456789") == b"$123456789*29B1\r\n"


def test_stalled_serial_write_times_out(register_cleanup):
    _master, slave = os.openpty()
    output = register_cleanup(
        SerialSettings(
            type="serial", device=os.ttyname(slave), acknowledge=False, baud=4_000_000
        ).open("box")
    )
    with pytest.raises(OSError, match="timeout"):
        [output.send({"event": "alarm", "id": "x" * 60}) for _ in range(99_999)]


def test_mqtt_over_tls_checks_credentials_acl_and_certificate(
    tmp_path, find_program, start_broker, register_cleanup
):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", find_free_port()
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [find_program("openssl"), *request.split(), "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    subprocess.run(
        [find_program("mosquitto_passwd"), "-c", "-b", tmp_path / "users", "box", "secret"],
        check=True,
    )
    (tmp_path / "acl").write_text(
        "user box\ntopic write flawd/box/alarm\ntopic write flawd/box/status\n"
    )
    files = {
        "certfile": certificate,
        "keyfile": key,
        "password_file": tmp_path / "users",
        "acl_file": tmp_path / "acl",
    }
    broker = start_broker(
        f"listener {port} 127.0.0.1", *(f"{name} {path}" for name, path in files.items())
    )

    def open_output(**changes):
        defaults = broker.settings | {
            "port": port,
            "ca": certificate,
            "username": "box",
            "password": "secret",
        }
        return register_cleanup(MqttSettings(**defaults | changes).open("box"))

    message = {"event": "alarm", "id": "a1", "wheel": "a/#+\n"}
    open_output().send(message)
    assert wait_until(lambda: broker.messages) == [("flawd/box/alarm", message)]
    with pytest.raises(RefusedError, match="Not authorized"):
        open_output().send({"event": "verdict", "id": "a2"})
    for changes, cause in (
        ({"password": "wrong"}, "Not authorized"),
        ({"ca": None, "tls": True}, "TLS"),
    ):
        with pytest.raises(ConnectionError, match=cause):
            open_output(**changes).send(message)


def test_password_enables_tls_unless_tls_is_disabled():
    remote = {"type": "mqtt", "host": "broker.example.org", "password": "secret"}
    assert (MqttSettings(**remote).uses_tls, MqttSettings(**remote, tls=False).uses_tls) == (
        True,
        False,
    )
