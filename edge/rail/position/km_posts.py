"""Check the km entered at a post against the chainage that the encoder gives."""

from __future__ import annotations

from edge.core.errors import InputError
from edge.core.events import PointEvent
from edge.rail.position.chainage import Chainage

SAME_POST_MM = 150.0
# The chainage of one position differs by tens of metres between runs, and encoders by about 1%.
POST_TOLERANCE_M, UNSURE_POST_TOLERANCE_M, ENCODER_DRIFT = 100.0, 1000.0, 0.02
# The run's direction is probably wrong if the error exceeds this distance, and is this many times
# the error in the opposite direction.
MIN_REVERSED_ERROR_M = 15.0
MIN_REVERSED_ERROR_RATIO = 4


def _describe_mismatch(
    chainage: Chainage, anchor: PointEvent, at_mm: float, entered_m: float
) -> str | None:
    expected = chainage.locate_from_anchor(anchor, at_mm)
    if expected.chainage_m is None or anchor.chainage_m is None:
        return None
    error_m = abs(entered_m - expected.chainage_m)
    reversed_error_m = abs(entered_m - (2 * anchor.chainage_m - expected.chainage_m))
    tolerance_m = UNSURE_POST_TOLERANCE_M if expected.unsure else POST_TOLERANCE_M
    tolerance_m += ENCODER_DRIFT * abs(at_mm - anchor.position_mm) / 1000
    message = (
        f"km {entered_m / 1000:.7g} is {error_m:.0f} m from the count, which stands at "
        f"km {expected.chainage_m / 1000:.3f}, counting {chainage.plan.direction}"
    )
    if error_m > max(MIN_REVERSED_ERROR_M, MIN_REVERSED_ERROR_RATIO * reversed_error_m):
        return f"{message}; it fits the other --direction, with which you should start a new run"
    return message if error_m > tolerance_m else None


def check_post(chainage: Chainage, stretch: int, at_mm: float, entered_m: float) -> None:
    """Raise InputError if `entered_m` is implausible at `at_mm`.

    A second post at the same position corrects the first, so it need not agree with it.
    """
    start, *posts = anchors = chainage.get_anchors(stretch, at_mm)
    other_posts = [post for post in posts if abs(post.position_mm - at_mm) > SAME_POST_MM]
    latest, previous = anchors[-1], [start, *other_posts][-1]
    mismatch = _describe_mismatch(chainage, latest, at_mm, entered_m)
    if mismatch and _describe_mismatch(chainage, previous, at_mm, entered_m):
        raise InputError(f"{mismatch}: if the km is right, mark it again with --force")
