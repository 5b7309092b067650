"""Renders a grid of images with their label boxes."""

import numpy as np

from calib.datasets.annotation_index import AnnotationIndex
from calib.datasets.image_dataset import estimate_dataset_background
from edge.core.array_types import Pixels
from edge.core.letterbox import LetterboxConfig, letterbox_image
from edge.files.images import read_image
from edge.reports.annotators import annotate_image
from edge.reports.fonts import can_draw_text

TILE_SHAPE = (240, 320, 3)
COLUMN_COUNT, MAX_TILES = 5, 40


def get_class_placeholders(annotation_index: AnnotationIndex) -> dict[str, str]:
    """Map each class name that no installed font can render to its index, such as "#3"."""
    return {
        name: f"#{index}"
        for index, name in enumerate(annotation_index.classes)
        if not can_draw_text(name)
    }


def render_contact_sheet(annotation_index: AnnotationIndex) -> Pixels:
    tiles = []
    entries = list(annotation_index.entries.values())
    placeholders = get_class_placeholders(annotation_index)
    letterbox_config = LetterboxConfig(ground=estimate_dataset_background(annotation_index))
    for entry in entries[:: max(1, len(entries) // MAX_TILES)][:MAX_TILES]:
        tile, placement = letterbox_image(read_image(entry.path), TILE_SHAPE, letterbox_config)
        boxes = [
            (
                placeholders.get(label.name, label.name),
                placement.map_to_input(np.array(label.corners)),
            )
            for label in entry.labels
        ]
        tiles.append(
            np.pad(annotate_image(tile, boxes), ((2, 2), (2, 2), (0, 0)), constant_values=128)
        )
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % COLUMN_COUNT)
    return np.vstack(
        [
            np.hstack(tiles[start : start + COLUMN_COUNT])
            for start in range(0, len(tiles), COLUMN_COUNT)
        ]
    )
