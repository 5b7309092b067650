import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.bundle.detector import postprocess_candidates
from edge.core.boxes import apply_nms, compute_iou, compute_score_mask
from edge.core.errors import EngineError


def test_nms_is_class_agnostic_for_flaws_and_separate_for_landmarks():
    rows = np.array(
        [
            [0, 0, 10, 10, 0.99, 2],
            [1, 0, 11, 10, 0.8, 0],
            [0, 1, 10, 11, 0.9, 1],
            [40, 0, 50, 9, 0.6, 0],
            [70, 0, 80, 9, 0.6, 2],
        ]
    )
    assert apply_nms(
        rows[compute_score_mask(rows, 0.7, 2, 0.4)], flaw_class_count=2
    ).label.tolist() == [2, 1, 2]


BOX = st.tuples(
    *[st.integers(-20, 20)] * 2, *[st.integers(0, 30)] * 2, st.integers(1, 9), st.integers(0, 3)
)


@given(st.lists(BOX, min_size=1, max_size=12))
def test_nms_suppresses_only_overlapping_lower_scored_boxes_in_same_group(boxes):
    rows = np.array([(x, y, x + w, y + h, score / 10, label) for x, y, w, h, score, label in boxes])
    kept = apply_nms(rows, flaw_class_count=2)
    for row in rows:
        can_suppress = (kept.score >= row[4]) & ((kept.label < 2) == (row[5] < 2))
        is_identical = (kept.corners == row[:4]).all(1)
        assert (
            can_suppress & (is_identical | (compute_iou(row[None, :4], kept.corners)[0] > 0.29))
        ).any()
    is_same_group = (kept.label[:, None] < 2) == (kept.label < 2)
    assert not np.triu(is_same_group & (compute_iou(kept.corners, kept.corners) > 0.31), 1).any()


@pytest.mark.parametrize(
    "row", [[0, 0, 1, 1, np.nan, 0], [np.inf, 0, 1, 1, 0, 0], [0, 0, 1, 1, 1, 99]]
)
def test_invalid_engine_output_raises_engine_error(rail_detector, row):
    with pytest.raises(EngineError):
        postprocess_candidates(np.array([[row]], np.float32), rail_detector.spec, 0.5)
