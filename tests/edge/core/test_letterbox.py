from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.bundle.detector import detect_with_engine
from edge.core.letterbox import LetterboxConfig, letterbox_image

SIDES = st.integers(1, 900)


@pytest.mark.parametrize("size", [(400, 1000), (100, 100), (1200, 3000)])
@pytest.mark.parametrize(("background", "mark"), [(0, 255), (255, 0), (128, 255), (128, 0)])
@pytest.mark.parametrize("planes", [1, 3])
def test_small_mark_in_far_corner_survives_letterboxing(size, background, mark, planes):
    image = np.full((*size, 3), background, np.uint8)
    image[-2:, -2:, 0] = mark
    letterboxed, transform = letterbox_image(
        image, (256, 640, planes), LetterboxConfig(ground=(background,) * 3)
    )
    row, column = np.argwhere(abs(letterboxed[..., 0].astype(int) - background) > 60).max(0) + 1
    assert transform.map_to_image(np.array([column, row] * 2))[:2] == pytest.approx(
        size[::-1], abs=5
    )
    assert (letterboxed[..., 1:] == background).all()


@given(SIDES, SIDES, st.sampled_from(["corner", "centre"]), st.sampled_from([None, (96, 200)]))
def test_transform_maps_image_corners_to_input(rows, columns, anchor, sides):
    config = LetterboxConfig(place=anchor, ground=(1, 2, 3), shrinking="linear", sides=sides)
    letterboxed, transform = letterbox_image(
        np.full((rows, columns, 3), 200, np.uint8), (128, 224, 3), config
    )
    image_pixels = np.argwhere(letterboxed[..., 0] == 200)[:, ::-1]
    corners = np.r_[image_pixels.min(0), image_pixels.max(0) + 1]
    assert transform.map_to_input(np.array([0, 0, columns, rows])) == pytest.approx(corners)
    assert (letterboxed[letterboxed[..., 0] != 200] == (1, 2, 3)).all()


def test_boxes_are_mapped_to_image_and_padding_boxes_are_dropped(rail_detector):
    spec = rail_detector.spec.model_copy(update={"fitting": LetterboxConfig(place="centre")})
    rows = np.array([[[70, 20, 100, 40, 0.9, 0], [10, 20, 60, 40, 0.9, 0]]], np.float32)
    engine = SimpleNamespace(infer_batch=lambda images: rows)
    (boxes,) = detect_with_engine(engine, [np.zeros((80, 80, 3), np.uint8)], spec, 0.5)
    assert boxes.corners.tolist() == [[0, 10, 10, 20]]
