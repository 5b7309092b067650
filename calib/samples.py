"""An image with its ground truth."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from edge.core.array_types import Floats, Pixels
from edge.core.boxes import Boxes

# The distribution of simulated flaw strengths. In "test", 20% of the flaws are at the detection
# floor; "train" has more of those; "fading" extends below the floor, for the detection curve.
FlawDistribution = Literal["train", "test", "fading"]


@dataclass(frozen=True)
class Sample:
    image: Pixels  # [height, width, planes], RGB or grey
    boxes: Boxes
    # [boxes]: echo count on rail, SNR in dB on a wheel, otherwise side length in pixels
    strength: Floats
    source: str  # Images with the same source always belong to the same split.
    # [n, 4] corners of the regions in which a detection is neither a true nor a false positive.
    ignored_regions: Floats = field(default_factory=lambda: np.empty((0, 4)))

    @staticmethod
    def from_boxes(image: Pixels, boxes: Boxes, source: str) -> "Sample":
        """Create a sample whose flaw strengths are unknown, using the box size as a proxy."""
        sizes_px = boxes.corners[:, 2:] - boxes.corners[:, :2]
        return Sample(image, boxes, np.sqrt(sizes_px.prod(1)), source)
