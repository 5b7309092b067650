"""The images that the pipeline would send to a detector while it scans a recording."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from calib.datasets.dataset import SimulatedDataset
from edge.app.file_scanner import Scanner
from edge.core.array_types import Pixels
from edge.core.boxes import NO_BOXES, Boxes
from edge.core.model_spec import ModelSpec
from edge.core.postprocessing import DEFAULT_POSTPROCESSING
from edge.link.profile import Profile


class ImageCollector:
    """A detector that stores its input images and reports no boxes."""

    bundle_id, threshold = "", 1.0
    postprocessing = DEFAULT_POSTPROCESSING

    def __init__(self) -> None:
        self.images: list[Pixels] = []
        self.spec: ModelSpec

    def select_task(self, profile: Profile, is_image_input: bool = False) -> ImageCollector:
        self.spec = SimulatedDataset(profile.task).spec
        return self

    def detect_boxes(self, images: Sequence[Pixels], min_score: float | None = None) -> list[Boxes]:
        self.images += images
        return [NO_BOXES] * len(images)


def render_recording(path: Path, profile: Profile | None) -> Iterator[tuple[Pixels, ModelSpec]]:
    """Yield each image with the description of its rendering. Quiet rail gives none."""
    collector = ImageCollector()
    for _ in Scanner(collector.select_task, profile)(path):
        images, collector.images = collector.images, []
        yield from ((image, collector.spec) for image in images)
