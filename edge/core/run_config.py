"""The configuration that the crew enters at the start of a rail run."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from edge.core.toml_config import StrictModel

Text = Annotated[str, Field(max_length=200)]
Direction = Literal["up", "down"]
Side = Literal["left", "right"]
MAX_REFLECTORS = 100


def normalise_name(name: str) -> str:
    """Normalise the Unicode form, case and whitespace of a line or track name."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class Reflector(StrictModel):
    """A known reflector of a reference rail, measured from where the run starts."""

    name: Text
    position_mm: float
    rail: Literal[0, 1] = 0
    tolerance_mm: float = Field(default=100, gt=0, le=1000)
    probes: tuple[Text, ...] = Field(default=(), max_length=32)  # the probes that must detect it
    # The peak amplitude on those probes at the correct gain.
    height_db: float | None = Field(default=None, ge=0, le=60)

    @model_validator(mode="after")
    def _check_height_has_probes(self) -> Reflector:
        if self.height_db is not None and not self.probes:
            raise ValueError(f"reflector {self.name!r} has a height_db, but names no probes")
        return self


class ReferenceRail(StrictModel):
    reflectors: tuple[Reflector, ...] = Field(min_length=1, max_length=MAX_REFLECTORS)


class RunConfig(StrictModel):
    line: Text = ""
    track: Text = ""
    side: Side | None = None  # of the instrument's rail 0; its rail 1 is the other
    operator: Text = ""
    start_km: float | None = Field(default=None, ge=-1e5, le=1e5)
    direction: Direction = "up"  # the chainage direction when the trolley moves forward
    reflectors: tuple[Reflector, ...] = Field(default=(), max_length=MAX_REFLECTORS)

    @staticmethod
    def from_run_metadata(metadata: Mapping[str, Any]) -> RunConfig:
        """Parse a run's metadata, ignoring extra keys such as the name of the scanned file."""
        return RunConfig.model_validate(
            {key: metadata[key] for key in metadata.keys() & RunConfig.model_fields}
        )

    def get_rail_side(self, rail: int | None) -> Side | None:
        if rail is None or self.side is None:
            return None
        if rail == 0:
            return self.side
        return "right" if self.side == "left" else "left"
