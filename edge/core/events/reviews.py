"""Reviews and defect states that a user enters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from edge.core.events.base import Event
from edge.core.events.findings import (
    DefectState,
)


@dataclass(frozen=True, kw_only=True)
class UserAnnotation(Event):
    """An entry that a user made about another event."""

    is_published = is_network_only = True
    of: str
    name: str
    note: str = ""
    follows: str | None = None  # the preceding annotation; orders the two despite clock skew


@dataclass(frozen=True, kw_only=True)
class Review(UserAnnotation):
    """A judgement of a finding, or the sign-off of a run."""

    kind = "review"
    judgement: Literal["confirmed", "false", "watch", "signed"]


@dataclass(frozen=True, kw_only=True)
class DefectStateChanged(UserAnnotation):
    """A change of a defect's state. `of` is the id of the defect's latest finding."""

    kind = "state"
    defect: str
    state: DefectState
