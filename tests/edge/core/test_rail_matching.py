"""Tests of the definition of the same rail flaw."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.core.rail_classes import BACK_WALL_LOSS, FLAWS, UNEXPLAINED_ECHO
from edge.core.rail_matching import (
    FlawRegion,
    get_match_cost_mm,
    is_repeat_detection,
    is_same_flaw,
)


def create_region(class_name="head_inside", centre_mm=0, depth_mm=20, length_mm=40):
    return FlawRegion(class_name, centre_mm - length_mm / 2, centre_mm + length_mm / 2, depth_mm)


regions = st.builds(
    create_region,
    st.sampled_from([*FLAWS, BACK_WALL_LOSS, UNEXPLAINED_ECHO]),
    st.integers(0, 150),
    st.integers(0, 90),
    st.integers(0, 300),
)


@pytest.mark.parametrize(
    ("region", "is_same", "has_cost"),
    [
        (create_region(centre_mm=60), True, True),
        (create_region(centre_mm=61), False, False),
        (create_region(centre_mm=100, length_mm=200), True, True),
        (create_region(centre_mm=101, length_mm=200), False, False),
        (create_region(depth_mm=65), True, True),
        (create_region(depth_mm=66), False, False),
        (create_region("head_outside"), True, True),
        (create_region("split_head"), False, True),
        (create_region("broken_rail", depth_mm=170), False, True),
        (create_region("base_crack", centre_mm=30, depth_mm=170), False, False),
        (create_region(BACK_WALL_LOSS), False, False),
    ],
)
def test_match_depends_on_position_depth_and_kind(region, is_same, has_cost):
    head_flaw = create_region()
    assert is_same_flaw(region, head_flaw) == is_same
    assert (get_match_cost_mm(region, head_flaw) is not None) == has_cost


@given(regions, regions)
def test_match_is_symmetric(first, second):
    assert is_same_flaw(first, second) == is_same_flaw(second, first)
    assert get_match_cost_mm(first, second) == get_match_cost_mm(second, first)


@given(regions, st.integers(-200, 200), st.integers(-60, 60), st.booleans())
def test_same_flaw_matches_within_and_between_runs(reported, offset_mm, depth_mm, is_fragment):
    detection = replace(
        reported.move_to(reported.centre_mm + offset_mm),
        depth_mm=reported.depth_mm + depth_mm,
        is_fragment=is_fragment,
    )
    is_repeat = is_repeat_detection(detection, [reported], (reported.from_mm, reported.to_mm))
    has_cost = get_match_cost_mm(detection, reported) is not None
    assert is_same_flaw(detection, reported) == (is_repeat and has_cost)
