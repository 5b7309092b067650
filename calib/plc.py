"""A simulated PLC: the client side of the Modbus handshake."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pymodbus.client import ModbusTcpClient
from pymodbus.exceptions import ModbusException

from calib.harness import wait_until
from edge.core.errors import InputError
from edge.core.run_config import Side
from edge.link.replay import CONNECT_TIMEOUT_S
from edge.wheel.plc import handshake


class PlcSimulator:
    def __init__(self, host: str, port: int) -> None:
        logging.getLogger("pymodbus").setLevel(logging.CRITICAL)
        self._client, self._address = ModbusTcpClient(host, port=port, retries=0), f"{host}:{port}"
        self._lock, self._closed = threading.Lock(), threading.Event()
        # The daemon may still be starting. The first write reports a failure.
        with suppress(TimeoutError):
            wait_until(self._client.connect, CONNECT_TIMEOUT_S)
        self.write(handshake.BITS, [0])
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def _execute_request(self, request: Callable[[], Any]) -> list[int]:
        with self._lock, suppress(ModbusException, OSError):
            if not (response := request()).isError():
                return list(response.registers)
        raise InputError(
            f"{self._address}: no cell answers; check the address, and that modbus.plc is this host"
        )

    def _send_heartbeats(self) -> None:
        count = 0
        with suppress(InputError):
            while not self._closed.wait(0.2):
                self.write(handshake.HEARTBEAT, [count := (count + 1) % 65536])

    def write(self, address: int, values: Sequence[int]) -> None:
        self._execute_request(lambda: self._client.write_registers(address, list(values)))

    def read_status(self) -> list[int]:
        return self._execute_request(
            lambda: self._client.read_holding_registers(
                handshake.STATUS_ADDRESS, count=handshake.STATUS_REGISTERS
            )
        )

    def start_job(
        self,
        job: int,
        wheel: str,
        recipe: int = 1,
        kind: int = handshake.WHEEL,
        wheelset: str = "",
        side: Side | None = None,
        datum_deg: float | None = None,
    ) -> None:
        datum_decidegrees = (
            0
            if datum_deg is None
            else round(datum_deg * 10) or handshake.FULL_REVOLUTION_DECIDEGREES
        )
        ids = [*handshake.encode_wheel_id(wheel), *handshake.encode_wheel_id(wheelset)]
        self.write(
            handshake.JOB,
            [job, recipe, kind, 0, handshake.SIDES.index(side), datum_decidegrees, *ids],
        )
        self.write(handshake.BITS, [handshake.START])

    def wait_for_result(self, timeout_s: float = 120) -> dict[str, Any]:
        """Wait for the result, and acknowledge it."""
        status = wait_until(
            lambda: (
                registers
                if (registers := self.read_status())[handshake.BITS] & handshake.RESULT_VALID
                else None
            ),
            timeout_s,
        )
        self.write(handshake.BITS, [handshake.ACKNOWLEDGE])
        self.write(handshake.BITS, [0])
        return {
            "job": status[handshake.JOB],
            "wheel": handshake.decode_wheel_id(status[handshake.WHEEL_ID]),
            "verdict": next(
                name
                for name, code in handshake.VERDICTS.items()
                if code == status[handshake.VERDICT]
            ),
            "reason": handshake.REASONS[status[handshake.REASON]],
            "findings": status[handshake.FINDINGS],
            "action": handshake.ACTIONS[status[handshake.ACTION]],
            "cut_mm": status[handshake.CUT] / 10 or None,
        }

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._client.close()
