"""The PLC's handshake over Modbus TCP."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

from pydantic import Field, IPvAnyAddress

from edge.core.errors import InputError
from edge.core.events import Event
from edge.core.faults import Fault, FaultCode
from edge.core.status import Status
from edge.core.toml_config import StrictModel
from edge.wheel.plc.handshake import (
    COMMAND_REGISTERS,
    STATUS_ADDRESS,
    STATUS_REGISTERS,
    Handshake,
    StartJob,
    StopJob,
    extract_plc_results,
)

if TYPE_CHECKING:
    from pymodbus.server import ModbusTcpServer

READ_FUNCTION_CODES, WRITE_FUNCTION_CODES = (3, 4), (6, 16, 23)  # function 23 writes, then reads
log = logging.getLogger(__name__)


class ModbusSettings(StrictModel):
    host: IPvAnyAddress = ip_address("127.0.0.1")
    port: int = Field(default=5020, ge=1, le=65535)
    plc: IPvAnyAddress = ip_address("127.0.0.1")  # the only client address that is accepted
    plc_timeout_s: float = Field(default=5, gt=0)
    commissioning: bool = False  # lets a PLC force verdicts


class PlcLink:
    """Serves the handshake. A write updates the status registers before the PLC's next read."""

    def __init__(
        self, settings: ModbusSettings, on_request: Callable[[StartJob | StopJob], None]
    ) -> None:
        self._settings, self._on_request = settings, on_request
        self._handshake, self._lock = Handshake(settings.plc_timeout_s), threading.Lock()

    def on_events_recorded(self, events: Sequence[Event]) -> None:
        for result in extract_plc_results(events):
            with self._lock:
                self._handshake.set_result(result)

    def publish_heartbeat(self, status: Status) -> None:
        with self._lock:
            for request in self._handshake.handle_heartbeat(status.accepts_jobs, time.monotonic()):
                self._on_request(request)

    def describe_state(self) -> str:
        with self._lock:
            return self._handshake.describe_state(time.monotonic())

    def get_fault(self) -> Fault | None:
        with self._lock:
            is_timed_out = self._handshake.is_plc_timed_out(time.monotonic())
        detail = f"no heartbeat from {self._settings.plc} in {self._settings.plc_timeout_s:g} s"
        return Fault(FaultCode.PLC_SILENT, detail) if is_timed_out else None

    async def _handle_register_access(
        self,
        function_code: int,
        _start: int,
        address: int,
        count: int,
        registers: list[int],
        values: Any,
    ) -> Any:
        from pymodbus.constants import ExcCodes

        if function_code not in READ_FUNCTION_CODES + WRITE_FUNCTION_CODES:
            return ExcCodes.ILLEGAL_FUNCTION
        if values and address + count > COMMAND_REGISTERS:
            return ExcCodes.ILLEGAL_ADDRESS
        with self._lock:
            for request in (
                self._handshake.write(address, values, time.monotonic()) if values else ()
            ):
                self._on_request(request)
            registers[:COMMAND_REGISTERS] = self._handshake.command_registers
            registers[STATUS_ADDRESS : STATUS_ADDRESS + STATUS_REGISTERS] = (
                self._handshake.get_status_registers()
            )
        return None

    async def start_server(self) -> ModbusTcpServer:
        from pymodbus.server import ModbusTcpServer
        from pymodbus.simulator import DataType, SimData, SimDevice

        settings = self._settings

        class PlcOnlyServer(ModbusTcpServer):
            def callback_new_connection(self) -> Any:
                handler: Any = super().callback_new_connection()
                accept_connection = handler.connection_made

                def filter_connection(transport: Any) -> None:
                    accept_connection(transport)
                    if ip_address(peer := transport.get_extra_info("peername")[0]) != settings.plc:
                        log.warning("Modbus: %s is not the configured PLC", peer)
                        transport.abort()

                handler.connection_made = filter_connection
                return handler

        logging.getLogger("pymodbus").setLevel(logging.CRITICAL)
        registers = SimData(0, count=STATUS_ADDRESS + STATUS_REGISTERS, datatype=DataType.REGISTERS)
        server = PlcOnlyServer(
            SimDevice(0, [registers], action=self._handle_register_access),
            address=(str(settings.host), settings.port),
        )
        try:
            await server.serve_forever(background=True)
        except RuntimeError as error:
            raise InputError(f"modbus: cannot listen on {settings.host}:{settings.port}") from error
        return server
