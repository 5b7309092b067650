"""The device status. docs/console.md lists the fields of its JSON form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from edge.core.faults import Fault
from edge.core.run_config import RunConfig

State = Literal["ready", "fault", "alarm"]
# By rail and probe: metres since the last function check, or None if there was none in this run.
FunctionCheckDistances = Mapping[int, Mapping[str, float | None]]
ProbeFaults = Mapping[int, Mapping[str, str]]


@dataclass(frozen=True)
class Progress:
    """The current state of an inspection."""

    run: str | None
    window_count: int  # images analysed since the start
    fault: Fault | None
    instrument: str  # the name that the instrument reports
    is_busy: bool = False  # the engine must not be replaced now
    run_config: RunConfig | None = None
    position_mm: float | None = None
    unsure: bool = False
    needs_reference: tuple[str, ...] = ()
    proofs_m: FunctionCheckDistances = field(default_factory=dict)
    probe_faults: ProbeFaults = field(default_factory=dict)
    chainage_m: float | None = None
    stretch: int | None = None  # of the position


@dataclass(frozen=True)
class OutputStatus:
    waiting: int
    oldest_s: float
    fault: str | None


@dataclass(frozen=True, kw_only=True)
class Status:
    box: str
    task: str
    state: State
    faults: tuple[Fault, ...]
    beat: int
    bundle: str
    trained_on: str
    engine: str
    gpu_fallback: bool
    run: str | None
    rails: tuple[int, ...]
    position_mm: float | None
    unsure: bool
    speed_kmh: float
    lag_s: float
    lag_m: float
    needs_reference: tuple[str, ...]
    proofs_m: FunctionCheckDistances = field(default_factory=dict)
    probe_faults: ProbeFaults = field(default_factory=dict)
    chainage_m: float | None = None
    stretch: int | None = None
    last_alarm: str | None
    counts: Mapping[str, int]
    outputs: Mapping[str, OutputStatus]

    @property
    def accepts_jobs(self) -> bool:
        return not any(fault.code.value.stops_jobs for fault in self.faults)

    def to_dict(self) -> dict[str, Any]:
        return asdict(replace(self, faults=())) | {
            "faults": [str(fault) for fault in self.faults],
            "fault_codes": [fault.code.name.lower() for fault in self.faults],
        }
