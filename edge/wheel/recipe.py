"""The recipe: the geometry and acceptance limits of one wheel type."""

from __future__ import annotations

import math
from pathlib import Path

from pydantic import Field, TypeAdapter

from edge.core.toml_config import StrictModel, read_toml
from edge.link.profile import WheelProfile

MIN_DIAMETER_MM, MAX_DIAMETER_MM = 300, 1500
MIN_HOLES_FOR_PITCH = 3  # with fewer, only depth distinguishes holes from cracks


def is_valid_diameter(diameter_mm: float | None) -> bool:
    return diameter_mm is not None and MIN_DIAMETER_MM <= diameter_mm <= MAX_DIAMETER_MM


class KnownReflector(StrictModel):
    """A reflector of the reference wheel. The scan may start at any angle."""

    angle_deg: float = Field(ge=0, lt=360)
    depth_mm: float = Field(ge=0)
    channel: int | None = Field(default=None, ge=0)
    percent: float | None = Field(default=None, gt=0, le=100)  # amplitude, in % of full scale


class Recipe(StrictModel):
    number: int = Field(default=1, ge=1, le=65535)
    name: str = Field(default="default", min_length=1, max_length=64)
    diameter_mm: float = Field(default=916.7, ge=MIN_DIAMETER_MM, le=MAX_DIAMETER_MM)
    plate_holes: int = Field(default=6, ge=0, le=24)
    hole_depth_mm: float | None = Field(default=None, gt=0)
    hole_mm: float = Field(default=70, gt=0, le=200)  # the longest echo that a hole gives
    hole_repeats_mm: tuple[float, ...] = ()  # offsets of each hole's repeat echoes below it
    depth_mm: float | None = Field(default=None, gt=0, le=500)  # that the A-scans must reach
    back_wall_mm: float | None = Field(default=None, ge=15, le=500)
    back_wall_channels: tuple[int, int] | None = None  # the first and last that receive its echo
    dead_zone_mm: float = Field(default=4, gt=0, le=30)  # that the entry echo may hide
    allowance_mm: float = Field(default=1, ge=0, le=20)  # cut below the deepest flaw
    least_diameter_mm: float | None = Field(default=None, ge=MIN_DIAMETER_MM, le=MAX_DIAMETER_MM)
    # The lower limits of the surface, near-surface and internal zones. The plate lies below.
    zones_mm: tuple[float, float, float] = (8.5, 19, 60)
    reference_percent: float = Field(default=80, gt=0, le=100)  # 0 dB, without a reference wheel
    reject_from_db: float | None = None  # weaker findings are alarms, but do not reject the wheel
    # The valid range of grain noise. Less indicates lost coupling; more could hide a flaw.
    grass_percent: tuple[float, float] = (1.0, 30.0)
    reflectors: tuple[KnownReflector, ...] = ()

    def get_step_count(self, profile: WheelProfile) -> int:
        return round(math.pi * self.diameter_mm / profile.step_mm)

    @property
    def has_measurable_hole_pitch(self) -> bool:
        return self.plate_holes >= MIN_HOLES_FOR_PITCH

    @property
    def expects_holes(self) -> bool:
        return self.has_measurable_hole_pitch or bool(self.plate_holes and self.hole_depth_mm)

    def adjust_to_diameter(self, diameter_mm: float) -> Recipe:
        """Return the recipe for a reprofiled wheel, with depths reduced by the removed radius."""
        removed_mm = (self.diameter_mm - diameter_mm) / 2
        depths_mm = {"back_wall_mm": self.back_wall_mm, "hole_depth_mm": self.hole_depth_mm}
        adjusted_depths_mm = {
            name: max(1, depth_mm - removed_mm) for name, depth_mm in depths_mm.items() if depth_mm
        }
        return self.model_copy(update={"diameter_mm": diameter_mm, **adjusted_depths_mm})

    def should_reject(self, amplitude_db: float) -> bool:
        return self.reject_from_db is None or amplitude_db >= self.reject_from_db

    def get_zone(self, depth_mm: float) -> str:
        names = "surface", "near_surface", "internal", "plate"
        return names[sum(depth_mm >= limit for limit in self.zones_mm)]


def load_recipe(path: Path) -> Recipe:
    return read_toml(path, TypeAdapter(Recipe))
