"""The results of wheel jobs and of reference checks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from edge.core.events.base import Event
from edge.core.run_config import Side

# In the order of their numbers in the PLC's reason register.
VerdictCode = Literal[
    "none", "flaw", "short_turn", "lost_frames", "coupling", "noise", "encoder", "instrument",
    "engine", "restart", "aborted", "plc_silent", "bad_job", "no_reference", "reference_failed",
    "forced", "not_ready", "repeating", "back_wall", "gain", "holes", "diameter",
]  # fmt: skip
Acceptance = Literal["ok", "not_ok", "not_decidable"]
Action = Literal["turn", "scrap"]


@dataclass(frozen=True)
class VerdictReason:
    """One reason for a verdict."""

    code: VerdictCode
    detail: str

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


@dataclass(frozen=True, kw_only=True)
class Verdict(Event):
    kind = "verdict"
    is_published = True
    verdict: Acceptance
    code: VerdictCode | None = None  # of the first reason
    reasons: tuple[str, ...] = ()
    findings: int = 0
    wheel: str | None = None
    job: int | None = None
    recipe: str | None = None
    bundle: str | None = None
    test: bool | None = None
    wheelset: str | None = None
    side: Side | None = None
    inspected_to_mm: float | None = None  # the inspected depth
    cut_mm: float | None = None  # material to remove from the radius
    diameter_after_mm: float | None = None
    action: Action | None = None


@dataclass(frozen=True, kw_only=True)
class ReferenceCheckResult(Event):
    """The result of a check on a reference rail or wheel."""

    kind = "reference"
    is_published = True
    passed: bool
    bundle: str
    found: tuple[str, ...]  # the alarms that match the known reflectors
    missed: tuple[str, ...]
    peaks_db: tuple[dict[str, float], ...] | None = None  # of each reflector, by probe
    recipe: str | None = None
    in_doubt: tuple[str, ...] | None = None  # wheels or runs since the last passed check
    runs_in_doubt: tuple[str, ...] | None = None  # the jobs of those wheels
