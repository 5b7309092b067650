"""Runs the wheel inspection over recordings, .nde files and image directories."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, reduce
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import ValidationError

from edge.core.errors import InputError, convert_validation_error
from edge.core.events import Event
from edge.core.image_codec import cv2
from edge.core.messages import AScans, Message
from edge.core.protocols import Detector
from edge.files.images import read_image, read_images
from edge.files.reader import read_file
from edge.link.profile import Profile, RailProfile, WheelProfile
from edge.wheel.bscan.interface_gate import has_water_path
from edge.wheel.quality.gain_calibration import Calibration
from edge.wheel.recipe import Recipe
from edge.wheel.scan import ChannelGroup, calibrate_from_reference, scan_groups

if TYPE_CHECKING:
    from edge.files.nde import NdeGroup

GREY_TOLERANCE = 16  # the largest difference between colour planes that JPEG artefacts cause


class WheelScanner:
    def __init__(
        self,
        profile: Profile | None,
        select_detector: Callable[[Profile], Detector],
        recipe: Recipe | None,
        reference: Path | None,
    ) -> None:
        self._profile, self._select_detector = profile, select_detector
        self._recipe, self._reference = recipe or Recipe(), reference

    def scan_recording(self, messages: Iterable[Message], profile: WheelProfile) -> Iterator[Event]:
        return self._scan_groups([ChannelGroup(messages, profile)])

    def scan_nde(self, path: Path) -> Iterator[Event]:
        return self._scan_groups(self._load_nde_groups(path))

    def _scan_groups(self, groups: list[ChannelGroup]) -> Iterator[Event]:
        profile = groups[0].profile
        detector = self._select_detector(profile)
        if self._reference is None:
            return scan_groups(groups, detector, self._recipe)
        reference_profile, calibration = self._calibration
        if len(groups) > 1 or reference_profile != profile.model_copy(
            update={"name": reference_profile.name}
        ):
            raise InputError(f"{self._reference}: it was not recorded with this file's set-up")
        return scan_groups(groups, detector, self._recipe, calibration)

    @cached_property
    def _calibration(self) -> tuple[WheelProfile, Calibration]:
        path = self._reference
        assert path
        if path.suffix.lower() == ".nde":
            group = self._load_nde_groups(path)[0]
        else:
            profile, messages = read_file(path, self._profile)
            if not isinstance(profile, WheelProfile):
                raise InputError(f"{path}: contains rail echoes; expected a reference wheel")
            group = ChannelGroup(messages, profile)
        try:
            return group.profile, calibrate_from_reference(
                group, self._select_detector(group.profile), self._recipe
            )
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def _load_nde_groups(self, path: Path) -> list[ChannelGroup]:
        """Load the file's channel groups, with profiles derived from its own metadata."""
        from edge.files.nde import open_nde

        if isinstance(self._profile, RailProfile):
            raise InputError(
                f"{path}: an .nde file holds A-scans, and {self._profile.name} is a rail instrument"
            )
        groups = open_nde(path)
        return [
            ChannelGroup(
                nde_group.iter_a_scans(),
                _create_wheel_profile(
                    path,
                    name=path.name[:64],
                    step_mm=nde_group.step_mm,
                    channels=nde_group.shape[1],
                    samples=nde_group.shape[2],
                    range_mm=nde_group.range_mm,
                    start_mm=_get_start_depth_mm(nde_group),
                    positions_mm=nde_group.positions_mm,
                    angles_deg=nde_group.angles_deg,
                ),
                nde_group.name if len(groups) > 1 else None,
            )
            for nde_group in groups
        ]

    def scan_images(
        self, path: Path, files: list[Path], instrument: WheelProfile
    ) -> Iterator[Event]:
        sample_count, step_count, _ = read_image(files[0]).shape
        step_mm = math.pi * self._recipe.diameter_mm / step_count
        profile = _create_wheel_profile(
            files[0], **instrument.model_dump() | {"step_mm": step_mm, "samples": sample_count}
        )
        detector = self._select_detector(profile)
        if len(files) > profile.channels:
            raise InputError(
                f"{path}: {len(files)} images, but {profile.name} has {profile.channels} channels"
            )

        def iter_channel_scans() -> Iterator[AScans]:
            for channel, pixels in enumerate(read_images(files, None)):
                file = files[channel]
                if pixels.shape[:2] != (sample_count, step_count):
                    raise InputError(
                        f"{file}: size is {pixels.shape[1]} x {pixels.shape[0]}, "
                        f"not {step_count} x {sample_count} as in the first channel's image"
                    )
                planes = np.moveaxis(pixels, 2, 0)
                grey = reduce(np.maximum, planes)
                if detector.spec.rendering == "wheel-1" and any(
                    (grey[::4, ::4] - plane[::4, ::4]).max() > GREY_TOLERANCE for plane in planes
                ):
                    raise InputError(
                        f"{file}: in colour, but this bundle reads amplitude as grey; "
                        "use a bundle trained on colour images"
                    )
                yield AScans(0, channel, np.asarray(cv2.transpose(grey), np.uint8)[:, None])

        return self._scan_groups([ChannelGroup(iter_channel_scans(), profile)])


def _get_start_depth_mm(nde_group: NdeGroup) -> float:
    """Return the depth of the first sample.

    A delayed time axis is measured from the surface, unless it starts in the water path.
    """
    if nde_group.start_mm <= 0:
        return 0
    first_samples = next(
        (scans.samples for scans in nde_group.iter_a_scans() if len(scans.samples)), None
    )
    starts_in_water = first_samples is not None and has_water_path(
        first_samples, nde_group.range_mm / nde_group.shape[2]
    )
    return 0 if starts_in_water else nde_group.start_mm


def _create_wheel_profile(source: Path, **fields: object) -> WheelProfile:
    try:
        return WheelProfile.model_validate(fields | {"task": "wheel"})
    except ValidationError as error:
        raise convert_validation_error(f"{source}: as a wheel's scan", error) from error
