"""Inspect a run whose B-scans arrive as image files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from edge.core.array_types import Pixels
from edge.core.digest import compute_short_digest
from edge.core.errors import EngineError
from edge.core.events import Event, FileProcessed, Travel, UntestedReason
from edge.core.messages import ImageFrame
from edge.core.protocols import Detector
from edge.link.profile import RailProfile
from edge.rail.detection import image_input
from edge.rail.detection.decision import ReportedFlaws
from edge.rail.parameters import RailParameters
from edge.rail.position.image_sequence import ImageSlot
from edge.rail.position.odometry import Odometry
from edge.rail.run.state import RunState


class ImageProcessor:
    def __init__(
        self,
        profile: RailProfile,
        detector: Detector,
        state: RunState,
        odometry: Odometry,
        reported: Mapping[tuple[int, int], ReportedFlaws],
        parameters: RailParameters,
    ) -> None:
        """`reported` has the run's findings by stretch and rail, and a default for a new key."""
        self._profile, self._detector, self._state = profile, detector, state
        self._odometry, self._reported, self._parameters = odometry, reported, parameters
        self.latest_image: Pixels | None = None
        self.image_count = 0

    def process_image(
        self, file: ImageFrame, untested_reason: UntestedReason | None
    ) -> list[Event]:
        """Position `file` after the previous image, or in the gap left for it, and analyse it.

        `untested_reason` applies to its travel unless the image has a reason of its own.
        """
        state, pixels = self._state, file.pixels
        length_mm = image_input.get_image_length_mm(self._detector.spec, self._profile)
        slot = state.pictures.assign_slot(
            file.name, pixels is not None, state.head_mm or 0, length_mm
        )
        events, travel = self._odometry.add_image(slot, length_mm)
        if pixels is None:
            travel = replace(travel, reason="lost_frames")
        else:
            travel = replace(travel, reason=self._check_quality(pixels, slot) or untested_reason)
            try:
                events += self._detect_flaws(file.name, pixels, travel)
            except EngineError:
                travel = replace(travel, reason="engine")
        return [*events, FileProcessed(stamp=file.stamp, digest=file.digest), travel]

    def _check_quality(self, pixels: Pixels, slot: ImageSlot) -> UntestedReason | None:
        digest, previous_digest = compute_short_digest(pixels.tobytes()), self._state.last_picture
        self._state.last_picture = digest
        if not image_input.has_back_wall(pixels, self._parameters.image_input):
            return "coupling"
        return "repeating" if digest == previous_digest and not slot.is_revisit else None

    def _detect_flaws(self, name: str, pixels: Pixels, travel: Travel) -> list[Event]:
        self.latest_image, self.image_count = pixels, self.image_count + 1
        score_fraction = self._detector.postprocessing.indication_score_fraction
        (boxes,) = self._detector.detect_boxes([pixels], score_fraction * self._detector.threshold)
        reported = self._reported[self._odometry.stretch, 0]
        return image_input.analyse_image(
            name, pixels, boxes, travel, self._detector, self._profile, reported, self._parameters
        )
