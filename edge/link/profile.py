"""Instrument profiles: the position and beam direction of each probe."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from edge.core.errors import InputError, convert_validation_error
from edge.core.toml_config import StrictModel, read_toml
from edge.link.vendor_layout import FrameLayout

BUILT_IN = Path(__file__).parent / "instruments"
LONGITUDINAL_MM_US = 5.9
SHEAR_MM_US = 3.23
HEAD_DEPTH_MM = 45.0  # the depth at which a head beam is reflected upwards

Role = Literal["normal", "web", "head_inner", "head_straight", "head_outer"]


class Channel(StrictModel):
    name: str = Field(min_length=1, max_length=32)
    role: Role
    angle_deg: float = Field(ge=0, le=80)
    direction: Literal[-1, 0, 1] = 0
    skew_deg: float = Field(default=0, ge=-60, le=60)
    offset_mm: float = Field(ge=-3000, le=3000)
    speed_mm_us: float | None = Field(default=None, ge=2, le=7)

    @model_validator(mode="after")
    def _check_beam_direction(self) -> Channel:
        if self.role == "normal" and self.angle_deg:
            raise ValueError(
                f"channel {self.name} has angle_deg={self.angle_deg:g}; expected 0 for role normal"
            )
        if self.role != "normal" and not (self.angle_deg and self.direction):
            raise ValueError(f"channel {self.name} needs an angle_deg and a direction of 1 or -1")
        return self

    @property
    def path_mm_us(self) -> float:
        """The one-way sound path in mm per microsecond of round-trip time."""
        default_speed_mm_us = SHEAR_MM_US if self.angle_deg else LONGITUDINAL_MM_US
        return (self.speed_mm_us or default_speed_mm_us) / 2

    @property
    def longitudinal_component(self) -> float:
        """The signed fraction of the sound path that runs along the rail."""
        angle, skew = math.radians(self.angle_deg), math.radians(self.skew_deg)
        return self.direction * math.sin(angle) * math.cos(skew)

    @property
    def vertical_component(self) -> float:
        return math.cos(math.radians(self.angle_deg))


class RailProfile(StrictModel):
    format: Literal[1] = 1
    task: Literal["rail"]
    name: str = Field(min_length=1, max_length=64)
    step_mm: float = Field(ge=0.2, le=6)
    rail_height_mm: float = Field(default=176, ge=120, le=200)
    graded: bool = True
    channels: tuple[Channel, ...] = Field(min_length=1, max_length=32)
    picture_length_mm: float = Field(default=1000, gt=0)  # rail length per vendor image
    picture_depth_mm: float = Field(default=200, gt=0)
    frame: FrameLayout | None = None  # the layout of a vendor's binary frames

    @model_validator(mode="after")
    def _check_channels(self) -> RailProfile:
        names = [channel.name.casefold() for channel in self.channels]
        if len(set(names)) < len(names):
            raise ValueError("two channels have the same name")
        if not any(channel.role == "normal" for channel in self.channels):
            raise ValueError("no channel has the role normal, so coupling cannot be checked")
        return self

    @property
    def offset_range_mm(self) -> tuple[float, float]:
        """Offsets of the rearmost and the foremost probe."""
        offsets = [channel.offset_mm for channel in self.channels]
        return min(offsets), max(offsets)

    @property
    def sweep_mm(self) -> tuple[float, float]:
        """How far behind and ahead of the carriage the beams reach, at their maximum depths."""
        extents_mm = [channel.offset_mm for channel in self.channels]
        for channel in self.channels:
            depth_mm = HEAD_DEPTH_MM if channel.role.startswith("head") else self.rail_height_mm
            extents_mm.append(
                channel.offset_mm
                + depth_mm / channel.vertical_component * channel.longitudinal_component
            )
        return float(math.floor(min(extents_mm))), float(math.ceil(max(extents_mm)))

    @property
    def normal_channel_index(self) -> int:
        """The index of the 0° channel that monitors the back wall."""
        return next(
            index for index, channel in enumerate(self.channels) if channel.role == "normal"
        )


class WheelProfile(StrictModel):
    format: Literal[1] = 1
    task: Literal["wheel"]
    name: str = Field(min_length=1, max_length=64)
    step_mm: float = Field(ge=0.2, le=4)
    channels: int = Field(ge=1, le=512)
    samples: int = Field(ge=128, le=8192)
    range_mm: float = Field(gt=0, le=500)  # of sound path in steel, from first to last sample
    start_mm: float = Field(default=0, ge=0, le=500)  # if the first sample lies under the surface
    entry_from_mm: float = Field(default=0, ge=0)  # past the initial pulse
    pitch_mm: float = Field(default=1, gt=0, le=200)  # channel spacing, if positions_mm is empty
    positions_mm: tuple[float, ...] = ()  # across the tread, where each beam enters
    angles_deg: tuple[Annotated[float, Field(ge=-80, le=80)], ...] = ()  # towards higher positions

    @model_validator(mode="after")
    def _check_geometry(self) -> WheelProfile:
        for name in ("positions_mm", "angles_deg"):
            if (count := len(getattr(self, name))) not in (0, self.channels):
                raise ValueError(
                    f"{name} has {count} values; expected {self.channels}, one per channel"
                )
        if self.entry_from_mm >= self.range_mm:
            raise ValueError(
                f"entry_from_mm is {self.entry_from_mm:g}; "
                f"expected less than range_mm={self.range_mm:g}"
            )
        return self

    @property
    def sample_mm(self) -> float:
        return self.range_mm / self.samples

    def get_vertical_component(self, channel: int) -> float:
        """Return the vertical fraction of the sound path of `channel`."""
        return math.cos(math.radians(self.angles_deg[channel])) if self.angles_deg else 1.0

    def compute_across_mm(self, channel: int, depth_mm: float) -> float:
        """Return the position across the tread of the beam of `channel` at `depth_mm`."""
        entry_mm = self.positions_mm[channel] if self.positions_mm else channel * self.pitch_mm
        slope = math.tan(math.radians(self.angles_deg[channel])) if self.angles_deg else 0
        return entry_mm + slope * depth_mm


Profile = RailProfile | WheelProfile
_DiscriminatedProfile = Annotated[Profile, Field(discriminator="task")]


def list_built_in_profiles() -> dict[str, Path]:
    return {path.stem: path for path in BUILT_IN.glob("*.toml")}


def load_profile(name: str | Path) -> Profile:
    """Load a built-in profile by name, or a profile from a TOML file."""
    built_in = list_built_in_profiles()
    path = built_in.get(str(name).lower(), Path(name))
    if not path.exists():
        built_in_names = ", ".join(sorted(built_in))
        raise InputError(f"{name}: neither a file nor a built-in instrument ({built_in_names})")
    return read_toml(path, TypeAdapter(_DiscriminatedProfile))


def serialize_profile(profile: Profile) -> dict[str, Any]:
    """Return the profile as it is stored in a recording's header."""
    return profile.model_dump(mode="json", exclude_defaults=True)


def parse_recorded_profile(table: dict[str, Any], source: object) -> Profile:
    try:
        profile: Profile = TypeAdapter(_DiscriminatedProfile).validate_python(table)
    except ValidationError as error:
        raise convert_validation_error(f"{source}: recorded profile", error) from error
    return profile


def load_rail_profile(name: str | Path) -> RailProfile:
    profile = load_profile(name)
    if not isinstance(profile, RailProfile):
        raise InputError(f"{name}: a wheel instrument; expected a rail instrument")
    return profile


def load_wheel_profile(name: str | Path) -> WheelProfile:
    profile = load_profile(name)
    if not isinstance(profile, WheelProfile):
        raise InputError(f"{name}: a rail instrument; expected a wheel instrument")
    return profile
