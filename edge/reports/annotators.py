"""Renders images for display: legible in sunlight, and without red-green contrasts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from edge.core.array_types import Pixels
from edge.core.events import DetectionImage
from edge.core.image_codec import INVERTED_GREY_LUT, MARKER_RGB, cv2, encode_png
from edge.core.messages import Echoes
from edge.link.profile import RailProfile
from edge.rail.bscan import projection
from edge.reports.fonts import draw_text

LabelledBoxes = Sequence[tuple[str, Iterable[float]]]
# The colour of each image plane on a white background: black, orange and blue.
_PLANE_COLOURS = np.array([[0, 0, 0], [213, 94, 0], [0, 114, 220]], np.float32)
_INTENSITY_LUT = (255 * (np.arange(256) / 110).clip(0, 1) ** 0.8).astype(np.uint8)
ZOOM = 2


def is_native_rendering(image: Pixels) -> bool:
    """Return whether flawd rendered `image`. Vendor images keep their familiar appearance."""
    return image.shape[2] == 1 or image.shape[:2] == (projection.HEIGHT, projection.WIDTH)


def render_for_display(image: Pixels) -> Pixels:
    """Recolour a native rendering as dark on white, and upscale it by ZOOM."""
    if image.shape[2] == 1:
        rendered = INVERTED_GREY_LUT[image].repeat(3, 2)
    else:
        absorption = cv2.transform(cv2.LUT(image, _INTENSITY_LUT), 1 - _PLANE_COLOURS.T / 255)
        rendered = 255 - np.asarray(absorption, np.uint8)
        rendered[projection.HEAD_ROWS, ::2] = 150
    return np.asarray(
        cv2.resize(rendered, None, fx=ZOOM, fy=ZOOM, interpolation=cv2.INTER_NEAREST), np.uint8
    )


def annotate_image(image: Pixels, boxes: LabelledBoxes, is_native: bool = False) -> Pixels:
    canvas = render_for_display(image) if is_native else image.repeat(3 // image.shape[2], 2)
    zoom = ZOOM if is_native else 1
    for label, corners in boxes:
        left, top, right, bottom = (round(coordinate * zoom) for coordinate in corners)
        cv2.rectangle(canvas, (left, top), (right, bottom), MARKER_RGB, zoom)
        draw_text(canvas, label, left, top - 4 if top > 16 else bottom + 14)
    return canvas


def render_joint_png(
    echoes: Echoes, before: RailProfile, after: RailProfile, end_mm: float
) -> bytes:
    """Render two windows around the rail end at `end_mm`, with `before` above `after`."""
    rows = []
    for name, profile in (("before", before), ("after", after)):
        points = projection.Projector(profile)(echoes)
        windows = [
            projection.render_b_scan(points, left_mm)
            for left_mm in (end_mm - projection.WINDOW_MM, end_mm)
        ]
        border = (0, 0, 2 * projection.WIDTH - 1, projection.HEIGHT - 1)
        rows.append(
            annotate_image(np.hstack(windows), [("", border), (name, (8, 10, 8, 10))], True)
        )
    return encode_png(np.vstack(rows))


def render_live_png(image: Pixels) -> bytes:
    return encode_png(render_for_display(image) if is_native_rendering(image) else image)


def render_evidence_png(evidence: DetectionImage, label: str) -> bytes:
    return encode_png(
        annotate_image(evidence.image, [(label, evidence.box)], is_native_rendering(evidence.image))
    )
