"""Skip inference on windows that have nothing to detect. The rules still run on them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edge.core.boxes import NO_BOXES, Boxes
from edge.core.postprocessing import Postprocessing
from edge.core.protocols import Detector
from edge.rail.bscan.projection import WINDOW_MM
from edge.rail.bscan.windows import Window
from edge.rail.rules.back_wall_loss import has_gap


def is_quiet(window: Window, postprocessing: Postprocessing) -> bool:
    """Return whether `window` has a continuous back wall and almost no internal echoes."""
    if len(points := window.internal_points):
        x_mm = points.x_mm
        amplitude_db = points.amplitude_db[
            (x_mm >= window.left_mm) & (x_mm < window.left_mm + WINDOW_MM)
        ]
        if len(amplitude_db) > postprocessing.prefilter_max_echo_count or np.count_nonzero(
            amplitude_db >= postprocessing.prefilter_amplitude_limit_db
        ):
            return False
    return not has_gap(window.back_wall)


def detect_window_boxes(
    windows: Sequence[Window], detector: Detector, skip_quiet: bool = True
) -> list[Boxes]:
    """Return the first-pass boxes of each window. Raise EngineError if inference fails."""
    postprocessing = detector.postprocessing
    min_score = postprocessing.rail_min_score_fraction * detector.threshold
    active_indices = [
        index
        for index, window in enumerate(windows)
        if not (skip_quiet and is_quiet(window, postprocessing))
    ]
    images = [windows[index].image for index in active_indices]
    results = detector.detect_boxes(images, min_score) if images else []
    boxes_by_index = dict(zip(active_indices, results, strict=True))
    return [boxes_by_index.get(index, NO_BOXES) for index in range(len(windows))]
