import json
import select
import socket
import socketserver
import threading
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt import subscribe
from pydantic import ValidationError

from calib.harness import DaemonProcess, wait_until
from edge.outputs.mqtt import MqttSettings
from testkit.cli_runner import run_cli_process
from testkit.services import build_status

ALARM = {"event": "alarm", "id": "a1"}
# MQTT 3.1.1 CONNACK packets.
UNACCEPTABLE_VERSION, NOT_AUTHORISED = b"\x20\x02\x00\x01", b"\x20\x02\x00\x05"


class VersionProxy:
    """A TCP proxy for Mosquitto that records each CONNECT, and accepts only protocol `levels`."""

    def __init__(self, broker, levels=(4,), refusal=UNACCEPTABLE_VERSION):
        self.levels, self.connects = seen_levels, connects = [], []
        self.disconnect_event = disconnect_event = threading.Event()

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                connect = self.request.recv(4096)
                level = connect[connect.index(b"MQTT") + len(b"MQTT")]
                seen_levels.append(level)
                connects.append(connect)
                if level not in levels:
                    self.request.sendall(refusal)
                    return
                with (
                    suppress(OSError),
                    socket.create_connection(("127.0.0.1", broker.port)) as upstream,
                ):
                    upstream.sendall(connect)
                    self.relay_bytes({self.request: upstream, upstream: self.request})

            def relay_bytes(self, peers):
                while not disconnect_event.is_set():
                    for source in select.select(list(peers), [], [], 0.05)[0]:
                        if not (data := source.recv(4096)):
                            return
                        peers[source].sendall(data)
                disconnect_event.clear()

        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
        self._server.daemon_threads = True
        self.settings = broker.settings | {"port": self._server.server_address[1]}
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def read_retained_state(broker):
    message = subscribe.simple("flawd/box/status", hostname="127.0.0.1", port=broker.port)
    assert message.retain
    return json.loads(message.payload)["state"]


def get_states(broker):
    return [status["state"] for status in broker.get_payloads("status")]


def test_refused_mqtt_5_falls_back_to_3_1_1(start_broker, register_cleanup):
    broker = start_broker()
    proxy = register_cleanup(VersionProxy(broker))
    register_cleanup(MqttSettings(**proxy.settings).open("box")).send(ALARM)
    assert (wait_until(lambda: broker.get_payloads("alarm")), proxy.levels) == ([ALARM], [5, 4])


@pytest.mark.parametrize("refusal", [b"", NOT_AUTHORISED, b"HTTP/1.1 400 Bad Request\r\n\r\n" * 9])
def test_no_fallback_without_explicit_version_refusal(start_broker, register_cleanup, refusal):
    broker = start_broker()
    proxy = register_cleanup(VersionProxy(broker, refusal=refusal))
    with pytest.raises(ConnectionError, match=r'set version = "3\.1\.1"'):
        register_cleanup(MqttSettings(**proxy.settings).open("box")).send(ALARM)
    wait_until(lambda: proxy.levels[:2] == [5, 5])
    register_cleanup(MqttSettings(**proxy.settings, version="3.1.1").open("box")).send(ALARM)
    assert wait_until(lambda: broker.get_payloads("alarm")) == [ALARM]


def test_explicit_version_5_disables_fallback(start_broker, register_cleanup):
    proxy = register_cleanup(VersionProxy(start_broker()))
    with pytest.raises(ConnectionError, match="Unsupported protocol version"):
        register_cleanup(MqttSettings(**proxy.settings, version="5").open("box")).send(ALARM)
    assert set(proxy.levels) == {5}


def test_mqtt_3_1_1_never_retains_ready_and_clears_offline_on_reconnect(
    start_broker, register_cleanup
):
    broker = start_broker()
    proxy = register_cleanup(VersionProxy(broker))
    output = MqttSettings(**proxy.settings).open("box")
    output.publish_heartbeat(build_status())
    wait_until(lambda: get_states(broker) == ["unknown", "ready"])
    assert read_retained_state(broker) == "unknown"
    proxy.disconnect_event.set()
    wait_until(lambda: get_states(broker)[2:] == ["offline", "unknown"])
    assert read_retained_state(broker) == "unknown"
    output.close()
    assert read_retained_state(broker) == "offline"


def test_mqtt_5_retains_status(start_broker, register_cleanup):
    broker = start_broker()
    register_cleanup(MqttSettings(**broker.settings).open("box")).publish_heartbeat(build_status())
    wait_until(lambda: get_states(broker))
    assert read_retained_state(broker) == "ready"


@pytest.mark.parametrize(("version", "level"), [("5", 5), ("3.1.1", 4)])
def test_client_id_is_sent_to_broker(start_broker, register_cleanup, version, level):
    proxy = register_cleanup(VersionProxy(start_broker(), levels=(level,)))
    settings = MqttSettings(**proxy.settings, version=version, client_id="depot:trolley-1")
    register_cleanup(settings.open("box")).send(ALARM)
    assert b"\x00\x0fdepot:trolley-1" in proxy.connects[0]


@pytest.mark.parametrize(
    "host", ["localhost", "mqtt_1", "broker.example.org.", "bücher.example", "127.0.0.1", "::1"]
)
def test_host_accepts_names_and_ip_addresses(host):
    assert MqttSettings(type="mqtt", host=host).host == host


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("host", host) for host in ("a b", "a..b", "a" * 64, "mqtt://a", "a:1883", "a\n", "a\0")),
        *(("client_id", text) for text in ("", "a b", "a\0", "a\n", "é", "a" * 129)),
        ("version", "3.1"),
        pytest.param("password", "x" * 70_000, id="long password"),
    ],
)
def test_invalid_setting_is_rejected(key, value):
    with pytest.raises(ValidationError, match=key):
        MqttSettings(**{"type": "mqtt", "host": "localhost", key: value})


@given(st.text("ab1.-_:%/ \0é。", max_size=12) | st.text(max_size=70))
def test_accepted_host_is_valid_for_socket(host):
    with suppress(ValidationError):
        name = MqttSettings(type="mqtt", host=host).host.encode("idna")
        assert name
        assert not set(name) & set(b" \0/")


def test_invalid_host_fails_startup_with_one_line_error(tmp_path):
    daemon = DaemonProcess(
        tmp_path, instrument="avicon31", outputs=[{"type": "mqtt", "host": "a..b"}]
    )
    result = run_cli_process("run", "--config", daemon.config_path, check=False, timeout=30)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "host: expected a host name" in result.stderr
