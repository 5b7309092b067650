"""A serial output of checksummed ASCII lines, simple enough for a buzzer's microcontroller."""

from __future__ import annotations

import binascii
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import quote

from pydantic import Field

from edge.core.status import Status
from edge.core.toml_config import StrictModel
from edge.link.transports import SerialPort
from edge.outputs.outbox import RefusedError

ACK_TIMEOUT_S = 0.4
MAX_VALUE_LENGTH = 64
BITS_PER_BYTE = 10
MAX_LINE_BYTES = 500
RECEIVE_BUFFER_BYTES = 4096
_FIELDS = (
    "id", "class", "severity", "verdict", "passed", "reason", "rail", "position_mm", "chainage_m",
    "angle_deg", "depth_mm", "score", "from_mm", "to_mm", "wheel", "job", "bundle", "age_s", "test",
    "unrecorded", "escalates", "line", "track", "side", "from_chainage_m", "to_chainage_m",
    "unsure", "stretch", "cut_mm", "action",
)  # fmt: skip


def encode_line(text: str) -> bytes:
    return f"${text}*{binascii.crc_hqx(text.encode(), 0xFFFF):04X}\r\n".encode()


def _encode_value(value: object) -> str:
    return quote(str(int(value) if isinstance(value, bool) else value)[:MAX_VALUE_LENGTH], safe="")


class SerialSettings(StrictModel):
    type: Literal["serial"]
    name: str = "serial"
    device: str
    baud: int = Field(default=115200, ge=1200)
    acknowledge: bool = True

    def open(self, device_name: str) -> SerialOutput:
        return SerialOutput(self)


class SerialOutput:
    def __init__(self, settings: SerialSettings) -> None:
        self._settings = settings
        self._port: SerialPort | None = None
        self._received = b""

    def _send_line(self, text: str, expected_ack: bytes | None) -> bool:
        """Send `text`, and return False if `expected_ack` is given but not received in time.

        A failed port is reopened by its path, which is stable for a USB adapter under
        /dev/serial/by-id.
        """
        settings, data = self._settings, encode_line(text)
        transmit_time_s = BITS_PER_BYTE * len(data) / settings.baud
        try:
            if self._port is None:
                write_timeout_s = 0.5 + BITS_PER_BYTE * MAX_LINE_BYTES / settings.baud
                self._port = SerialPort(settings.device, settings.baud, write_timeout_s)
                data = b"\r\n" + data  # terminates a partially sent line
            self._port.write(data)
            # Wait, or lines of lower severity would queue in the driver ahead of a later alarm.
            if not expected_ack:
                time.sleep(transmit_time_s)
            deadline_s = time.monotonic() + ACK_TIMEOUT_S + transmit_time_s
            while expected_ack and expected_ack not in self._received.upper():
                if time.monotonic() > deadline_s:
                    return False
                self._received = self._received[-RECEIVE_BUFFER_BYTES:] + self._port.read()
        except OSError:
            self.close()
            raise
        return True

    def send(self, message: Mapping[str, Any]) -> None:
        fields = [f"{name}={_encode_value(message[name])}" for name in _FIELDS if name in message]
        expected_ack = (
            encode_line(f"ACK,{message['id']}").strip().upper()
            if self._settings.acknowledge
            else None
        )
        if not self._send_line(",".join([message["event"].upper(), *fields]), expected_ack):
            raise RefusedError(f"{self._settings.device}: no acknowledgement")

    def publish_heartbeat(self, status: Status) -> None:
        self._send_line(f"HB,{status.beat},{status.state.upper()}", None)

    def close(self) -> None:
        if self._port:
            with suppress(OSError):
                self._port.close()
        self._port = None
