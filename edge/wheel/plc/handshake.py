"""The job handshake with a PLC, as pure register logic. docs/cell.md has the register map."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import get_args

from edge.core.events import (
    Acceptance,
    Action,
    Event,
    ReferenceCheckResult,
    Verdict,
    VerdictCode,
    VerdictReason,
    WheelAlarm,
    generate_id,
)
from edge.core.run_config import Side

COMMAND_REGISTERS, STATUS_REGISTERS = 24, 19
STATUS_ADDRESS = 100
FAULT_TIMEOUT_S = 10.0
HEARTBEAT, BITS, JOB = 0, 1, 2  # in both blocks
RECIPE, KIND, DIAMETER, SIDE, DATUM, WHEELSET_ID = 3, 4, 5, 6, 7, slice(16, 24)  # commands
VERDICT, REASON, FINDINGS, ANGLE, DEPTH = 3, 4, 5, 6, 7  # status
ACTION, CUT, DIAMETER_AFTER = 16, 17, 18
WHEEL_ID = slice(8, 16)

START, ABORT, ACKNOWLEDGE, REVOLUTION_COMPLETE = 1, 2, 4, 8
READY, STARTED, BUSY, RESULT_VALID, ERROR, TEST = 1, 2, 4, 8, 16, 32
WHEEL, REFERENCE, FORCE = 0, 1, 10  # FORCE plus a verdict's code

VERDICTS: dict[Acceptance, int] = {"ok": 1, "not_ok": 2, "not_decidable": 3}
ACTIONS: tuple[Action | None, ...] = (None, "turn", "scrap")
SIDES: tuple[Side | None, ...] = (None, "left", "right")
FULL_REVOLUTION_DECIDEGREES = 3600  # encodes a datum of 0°, since the value 0 means none
REASONS: tuple[VerdictCode, ...] = get_args(VerdictCode)
SUPERSEDED_REASON = VerdictReason("aborted", "the PLC started another job")


@dataclass(frozen=True)
class StartJob:
    number: int
    recipe: int
    kind: int
    diameter_mm: float | None
    wheel: str
    id: str = field(default_factory=generate_id)
    wheelset: str | None = None
    side: Side | None = None
    datum_deg: float | None = None
    wrong: str | None = None  # why the request is invalid

    @staticmethod
    def from_registers(registers: Sequence[int]) -> StartJob:
        is_valid = registers[SIDE] < len(SIDES) and registers[DATUM] <= FULL_REVOLUTION_DECIDEGREES
        return StartJob(
            registers[JOB],
            registers[RECIPE],
            registers[KIND],
            registers[DIAMETER] / 10 or None,
            decode_wheel_id(registers[WHEEL_ID]),
            wheelset=decode_wheel_id(registers[WHEELSET_ID]) or None,
            side=SIDES[registers[SIDE]] if is_valid else None,
            datum_deg=registers[DATUM] % FULL_REVOLUTION_DECIDEGREES / 10
            if is_valid and registers[DATUM]
            else None,
            wrong=None if is_valid else "its side or its datum is out of range",
        )


@dataclass(frozen=True)
class StopJob:
    id: str
    reason: VerdictReason | None  # None: the revolution is complete


@dataclass(frozen=True)
class PlcResult:
    id: str
    verdict: Acceptance
    reason: VerdictCode = "none"
    findings: int = 0
    angle_deg: float = 0
    depth_mm: float = 0
    action: Action | None = None
    cut_mm: float | None = None
    diameter_after_mm: float | None = None


def extract_plc_results(events: Sequence[Event]) -> Iterator[PlcResult]:
    """Yield the PLC result of each finished job. For a reference job, ok means passed.

    A job's alarms must be in the same `events` as its verdict.
    """
    for event in events:
        if isinstance(event, ReferenceCheckResult) and event.passed:
            yield PlcResult(event.run, "ok", "none", len(event.found))
        elif isinstance(event, ReferenceCheckResult):
            yield PlcResult(event.run, "not_ok", "reference_failed", len(event.found))
        elif isinstance(event, Verdict):
            alarms = [
                alarm
                for alarm in events
                if isinstance(alarm, WheelAlarm) and alarm.run == event.run
            ]
            strongest = max(alarms, key=lambda alarm: alarm.amplitude_db or 0, default=None)
            angle_deg, depth_mm = (strongest.angle_deg, strongest.depth_mm) if strongest else (0, 0)
            yield PlcResult(
                event.run,
                event.verdict,
                event.code or "none",
                event.findings,
                angle_deg,
                depth_mm,
                event.action,
                event.cut_mm,
                event.diameter_after_mm,
            )


def decode_wheel_id(registers: Sequence[int]) -> str:
    text = b"".join(register.to_bytes(2, "big") for register in registers)
    return text.split(b"\0")[0].decode("latin-1").strip()


def encode_wheel_id(wheel: str) -> list[int]:
    text = wheel.encode("ascii").ljust(16, b"\0")
    return [int.from_bytes(text[offset : offset + 2], "big") for offset in range(0, 16, 2)]


class Handshake:
    """The handshake state machine. It exposes only the result of the most recently started job."""

    def __init__(self, plc_timeout_s: float) -> None:
        self._timeout_s = plc_timeout_s
        self.command_registers = [0] * COMMAND_REGISTERS
        # All bits start high, so that a bit that the PLC held through a restart is not a rising
        # edge.
        self._previous_bits = START | ABORT | ACKNOWLEDGE | REVOLUTION_COMPLETE
        self._last_plc_heartbeat_s, self._last_healthy_s = -math.inf, 0.0
        self._job: StartJob | None = None
        self._wheel_id_registers = [0] * 8
        self._result: PlcResult | None = None
        self._heartbeat_count = 0
        self._is_healthy = False

    def write(self, address: int, values: Sequence[int], now_s: float) -> list[StartJob | StopJob]:
        previous_heartbeat = self.command_registers[HEARTBEAT]
        self.command_registers[address : address + len(values)] = values
        if self.command_registers[HEARTBEAT] != previous_heartbeat:
            self._last_plc_heartbeat_s = now_s
        if not address <= BITS < address + len(values):
            return []
        rising_bits, self._previous_bits = (
            self.command_registers[BITS] & ~self._previous_bits,
            self.command_registers[BITS],
        )
        if rising_bits & ABORT:
            return self._cancel_job(VerdictReason("aborted", "by the PLC"))
        if rising_bits & START:
            return self._start_job(now_s)
        if rising_bits & ACKNOWLEDGE and self._result:
            self._job = self._result = None
        elif rising_bits & REVOLUTION_COMPLETE and self._job and not self._result:
            return [StopJob(self._job.id, None)]
        return []

    def _cancel_job(self, reason: VerdictReason) -> list[StartJob | StopJob]:
        running_job = self._job if self._result is None else None
        self._job = self._result = None
        return [StopJob(running_job.id, reason)] if running_job else []

    def _start_job(self, now_s: float) -> list[StartJob | StopJob]:
        requests, registers = self._cancel_job(SUPERSEDED_REASON), self.command_registers
        self._wheel_id_registers, self._last_plc_heartbeat_s, self._last_healthy_s = (
            registers[WHEEL_ID],
            now_s,
            now_s,
        )
        self._job = StartJob.from_registers(registers)
        return [*requests, self._job]

    def set_result(self, result: PlcResult) -> None:
        if self._job and self._job.id == result.id and not self._result:
            self._result = result

    def is_plc_timed_out(self, now_s: float) -> bool:
        return now_s - self._last_plc_heartbeat_s > self._timeout_s

    def handle_heartbeat(self, healthy: bool, now_s: float) -> list[StartJob | StopJob]:
        """Advance the pipeline's heartbeat. Stop the job on a PLC timeout or a lasting fault."""
        self._heartbeat_count, self._is_healthy = (self._heartbeat_count + 1) % 65536, healthy
        self._last_healthy_s = now_s if healthy else self._last_healthy_s
        if self._job is None or self._result:
            return []
        if self.is_plc_timed_out(now_s):
            reason = VerdictReason("plc_silent", "its heartbeat stopped")
        elif now_s - self._last_healthy_s > FAULT_TIMEOUT_S:
            reason = VerdictReason("not_ready", "the box has a fault")
        else:
            return []
        self._result = PlcResult(self._job.id, "not_decidable", reason.code)
        return [StopJob(self._job.id, reason)]

    def describe_state(self, now_s: float) -> str:
        """Return the PLC's state as display text."""
        if self.is_plc_timed_out(now_s):
            return "silent"
        if self._job is None:
            return "idle"
        return "has not yet taken the result" if self._result else "has a job running"

    def get_status_registers(self) -> list[int]:
        registers, job, result = [0] * STATUS_REGISTERS, self._job, self._result
        registers[HEARTBEAT] = self._heartbeat_count
        registers[BITS] = 0 if self._is_healthy else ERROR
        if job is None:
            registers[BITS] |= READY if self._is_healthy and not self._previous_bits & START else 0
            return registers
        registers[BITS] |= (
            STARTED | (RESULT_VALID if result else BUSY) | (TEST if job.kind > FORCE else 0)
        )
        registers[JOB], registers[WHEEL_ID] = job.number, self._wheel_id_registers
        if result:
            registers[VERDICT], registers[REASON] = (
                VERDICTS[result.verdict],
                REASONS.index(result.reason),
            )
            registers[FINDINGS] = result.findings
            registers[ANGLE], registers[DEPTH] = (
                round(result.angle_deg * 10),
                round(result.depth_mm * 10),
            )
            registers[ACTION], registers[CUT] = (
                ACTIONS.index(result.action),
                round((result.cut_mm or 0) * 10),
            )
            registers[DIAMETER_AFTER] = max(0, round((result.diameter_after_mm or 0) * 10))
        return registers
