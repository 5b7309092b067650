"""The request bodies of the console's API."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from edge.core.events import DefectState
from edge.core.toml_config import StrictModel


def _require_non_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it must not be blank")
    return text


Name = Annotated[str, Field(max_length=200), AfterValidator(_require_non_blank)]
Coordinate = Annotated[float, Field(ge=-1e10, le=1e10)]
Note = Annotated[str, Field(max_length=4000)]


class MarkRequest(StrictModel):
    text: Name
    km: float | None = Field(default=None, ge=-1e4, le=1e4)
    force: bool = False
    run: str | None = None  # run, stretch and position_mm are from /api/here when Mark was pressed
    stretch: int | None = None
    position_mm: Coordinate | None = None


class ReviewRequest(StrictModel):
    judgement: Literal["confirmed", "false", "watch", "signed"]
    name: Name
    note: Note = ""
    reviews_seen: int | None = Field(
        default=None, exclude=True
    )  # reviews that the client had loaded


class MissedRequest(StrictModel):
    """A box around a missed flaw. `along` is in mm for a rail, and in degrees for a wheel."""

    class_: str = Field(alias="class", min_length=1, max_length=64)
    name: Name
    note: Note = ""
    along: tuple[Coordinate, Coordinate]
    depth_mm: tuple[Coordinate, Coordinate]
    rail: Literal[0, 1] = 0
    stretch: int = Field(default=1, ge=1)
    channel: int = Field(default=0, ge=0)


class LoginRequest(StrictModel):
    token: str


class StateRequest(StrictModel):
    state: DefectState
    name: Name
    note: Note = ""
