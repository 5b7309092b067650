"""An MQTT 5 or 3.1.1 output, with QoS 1 and a last will."""

from __future__ import annotations

import json
import logging
import queue
import re
import ssl
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, SecretStr, field_validator

from edge.core.errors import InputError
from edge.core.status import Status
from edge.core.toml_config import FilePath, StrictModel
from edge.link.transports import validate_host
from edge.outputs.outbox import RefusedError

if TYPE_CHECKING:
    from paho.mqtt.client import Client
    from paho.mqtt.reasoncodes import ReasonCode

MqttVersion = Literal["5", "3.1.1"]
PLAINTEXT_PORT, TLS_PORT = 1883, 8883
ACK_TIMEOUT_S = 3.0
KEEPALIVE_S = 5  # the broker sends the last will after 1.5 keep-alive periods
RECONNECT_DELAY_RANGE_S = (1, 4)  # the initial and the maximum backoff
MAX_QUEUED_MESSAGES = 20  # the journal is the queue; the client holds only timed-out messages
STATUS_EXPIRY_S = 10
MAX_TEXT_LENGTH = 8192  # characters; fits MQTT's limit of 65,535 bytes in any script
MAX_HOST_LENGTH = 253  # DNS's limit
UNSUPPORTED_VERSION = "Unsupported protocol version"
OFFLINE_PAYLOAD = json.dumps({"state": "offline"})
UNKNOWN_STATE_PAYLOAD = json.dumps({"state": "unknown"})
log = logging.getLogger(__name__)


class MqttSettings(StrictModel):
    type: Literal["mqtt"]
    name: str = "mqtt"
    host: str = Field(min_length=1, max_length=MAX_HOST_LENGTH)
    port: int | None = Field(default=None, ge=1, le=65535)
    version: MqttVersion | None = None  # default: 5, with a fallback to 3.1.1 if it is refused
    client_id: str | None = None  # default: assigned by the broker
    prefix: str = Field(
        default="flawd", pattern=r"^[\w.-]+(/[\w.-]+)*$", max_length=MAX_TEXT_LENGTH
    )
    tls: bool | None = None  # default: on with a certificate, or a password for a remote host
    ca: FilePath | None = None
    certificate: FilePath | None = None
    key: FilePath | None = None
    username: str | None = Field(default=None, max_length=MAX_TEXT_LENGTH)
    password: SecretStr | None = Field(default=None, max_length=MAX_TEXT_LENGTH)

    @field_validator("host")
    @classmethod
    def _validate_host(cls, host: str) -> str:
        return validate_host(host)

    @field_validator("client_id")
    @classmethod
    def _validate_client_id(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(r"[!-~]{1,128}", text):
            raise ValueError("expected 1 to 128 printable ASCII characters, with no space")
        return text

    @property
    def uses_tls(self) -> bool:
        if self.tls is not None:
            return self.tls
        is_password_exposed = self.password is not None and self.host not in (
            "localhost",
            "127.0.0.1",
            "::1",
        )
        return bool(self.ca or self.certificate or is_password_exposed)

    def open(self, device_name: str) -> MqttOutput:
        return MqttOutput(self, device_name)


def _create_tls_context(settings: MqttSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ca)
        if settings.certificate:
            context.load_cert_chain(settings.certificate, settings.key)
    except ssl.SSLError as error:
        raise InputError(
            f"output {settings.name}: cannot load ca, certificate or key: {error}"
        ) from error
    return context


class MqttOutput:
    """An output that counts a message as delivered only when the broker acknowledges it."""

    def __init__(self, settings: MqttSettings, device_name: str) -> None:
        self._settings, self._topic = settings, f"{settings.prefix}/{device_name}"
        self._tls_context = _create_tls_context(settings) if settings.uses_tls else None
        self._broker_label = f"broker {settings.host}"
        self._acknowledgements: queue.SimpleQueue[tuple[int, ReasonCode]] = queue.SimpleQueue()
        self._is_awaiting_ack = False
        self._connect_attempted = threading.Event()
        self._start_client(settings.version or "5")

    def _start_client(self, version: MqttVersion) -> None:
        """Start the client's network thread, which connects and reconnects."""
        from paho.mqtt import client, enums

        settings = self._settings
        self._version, self._failure_cause, self._has_connack = version, "no connection", False
        self._connect_attempted.clear()
        self._client = mqtt = client.Client(
            enums.CallbackAPIVersion.VERSION2,
            settings.client_id,
            protocol=client.MQTTv5 if version == "5" else client.MQTTv311,
        )
        if settings.username:
            password = settings.password.get_secret_value() if settings.password else None
            mqtt.username_pw_set(settings.username, password)
        if self._tls_context:
            mqtt.tls_set_context(self._tls_context)
        mqtt.will_set(f"{self._topic}/status", OFFLINE_PAYLOAD, qos=1, retain=True)
        mqtt.on_publish = lambda _client, _userdata, message_id, reason_code, _properties: (
            self._on_publish(message_id, reason_code)
        )
        mqtt.on_connect = lambda connection, _userdata, _flags, reason_code, _properties: (
            self._on_connect(connection, reason_code)
        )
        mqtt.on_connect_fail = lambda *_: self._record_connect_result("unreachable, or TLS failed")
        mqtt.on_disconnect = lambda *_: self._on_disconnect()
        mqtt.max_queued_messages_set(MAX_QUEUED_MESSAGES)
        mqtt.reconnect_delay_set(*RECONNECT_DELAY_RANGE_S)
        port = settings.port or (TLS_PORT if self._tls_context else PLAINTEXT_PORT)
        mqtt.connect_async(settings.host, port, keepalive=KEEPALIVE_S)
        mqtt.loop_start()

    def _record_connect_result(self, cause: str) -> None:
        self._failure_cause = cause
        self._connect_attempted.set()

    def _on_connect(self, mqtt: Client, reason_code: ReasonCode) -> None:
        self._has_connack = True
        if reason_code.is_failure:
            self._record_connect_result(str(reason_code))
            return
        if self._version == "3.1.1":  # overwrite the retained last will, as no heartbeat does
            mqtt.publish(f"{self._topic}/status", UNKNOWN_STATE_PAYLOAD, retain=True)
        self._record_connect_result("the connection was lost")

    def _on_disconnect(self) -> None:
        if self._has_connack:
            return
        hint = '; if it lacks MQTT 5, set version = "3.1.1"' if self._version == "5" else ""
        self._record_connect_result(f"disconnected without a CONNACK{hint}")

    def _on_publish(self, message_id: int, reason_code: ReasonCode) -> None:
        if self._is_awaiting_ack:
            self._acknowledgements.put((message_id, reason_code))

    def _stop_client(self) -> None:
        self._client.disconnect()
        self._client.loop_stop()

    def _require_connection(self) -> None:
        self._connect_attempted.wait(ACK_TIMEOUT_S)
        # Fall back only on an explicit refusal: a 3.1.1 broker cannot report a dropped alarm.
        is_version_5_refused = self._version == "5" and self._failure_cause == UNSUPPORTED_VERSION
        if is_version_5_refused and self._settings.version is None:
            log.info("%s refuses MQTT 5, so 3.1.1 is used", self._broker_label)
            self._stop_client()
            self._start_client("3.1.1")
            self._connect_attempted.wait(ACK_TIMEOUT_S)
        self._connect_attempted.set()
        if not self._client.is_connected():
            raise ConnectionError(f"{self._broker_label}: {self._failure_cause}")

    def _publish_with_ack(self, topic: str, payload: str, retain: bool = False) -> None:
        self._require_connection()
        self._is_awaiting_ack, deadline_s = True, time.monotonic() + ACK_TIMEOUT_S
        try:
            message_info = self._client.publish(
                f"{self._topic}/{topic}", payload, qos=1, retain=retain
            )
            while True:
                message_id, reason_code = self._acknowledgements.get(
                    timeout=max(0, deadline_s - time.monotonic())
                )
                if message_id == message_info.mid:
                    break
        except queue.Empty:
            raise TimeoutError(f"{self._broker_label}: no acknowledgement") from None
        finally:
            self._is_awaiting_ack = False
        if reason_code.is_failure:
            raise RefusedError(f"{self._broker_label}: {reason_code}")

    def send(self, message: Mapping[str, Any]) -> None:
        self._publish_with_ack(message["event"], json.dumps(message))

    def publish_heartbeat(self, status: Status) -> None:
        """Publish `status`. It is retained only in MQTT 5, where a message can expire.

        A device whose pipeline hangs must not stay "ready" for new subscribers.
        """
        from paho.mqtt import packettypes, properties

        self._require_connection()
        topic, payload = f"{self._topic}/status", json.dumps(status.to_dict())
        if self._version == "3.1.1":
            self._client.publish(topic, payload)
            return
        packet_type = packettypes.PacketTypes.PUBLISH
        expiry = properties.Properties(packet_type)  # type: ignore[no-untyped-call]
        expiry.MessageExpiryInterval = STATUS_EXPIRY_S
        self._client.publish(topic, payload, retain=True, properties=expiry)

    def close(self) -> None:
        with suppress(OSError):
            self._publish_with_ack("status", OFFLINE_PAYLOAD, retain=True)
        self._stop_client()
