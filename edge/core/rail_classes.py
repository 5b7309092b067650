"""The classes of rail flaws and landmarks, and the grouping of flaws into kinds."""

HEAD_FLAWS = ("head_inside", "head_middle", "head_outside")
HOLE_CRACKS = (
    "hole_upper_inside",
    "hole_upper_outside",
    "hole_lower_inside",
    "hole_lower_outside",
    "hole_inverted_inside",
    "hole_inverted_outside",
    "hole_horizontal",
)
BASE_CRACK, SPLIT_HEAD = "base_crack", "split_head"
WEB_CRACK, BROKEN_RAIL = "web_crack", "broken_rail"
LONG_CRACKS = (SPLIT_HEAD, WEB_CRACK)  # these can be metres long

# Reported by the rules, not by the network.
BACK_WALL_LOSS = "back_wall_loss"
UNEXPLAINED_ECHO = "unexplained_echo"

PAPER_FLAWS = (*HEAD_FLAWS, *HOLE_CRACKS, BASE_CRACK)
FLAWS = (*PAPER_FLAWS, SPLIT_HEAD, WEB_CRACK, BROKEN_RAIL)

HOLE, JOINT, WELD = LANDMARKS = ("hole", "joint", "weld")
BENIGN = "benign"  # a landmark class trained on false alarms; it also suppresses the rules
MARK = "mark"  # a position that the operator labelled
PENDING_MARK = "waiting_mark"  # a mark whose position is unknown until the next step


def get_flaw_kind(name: str) -> str:
    """Return the kind of a class. Classes that differ only in their best probe share a kind."""
    if name in HEAD_FLAWS:
        return "head flaw"
    if name in HOLE_CRACKS:
        return "hole crack"
    return name
