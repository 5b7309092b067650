"""The confirmed correspondences of two stretches, which later evidence can retract."""

from __future__ import annotations

from dataclasses import dataclass, field

from edge.register.alignment.position_map import PositionMap


@dataclass(frozen=True, eq=False)
class ConfirmedCorrespondence:
    """A node in a tree of correspondences. The path from the root to a node is one alignment."""

    current_mm: float
    reference_mm: float
    scale: float
    hypothesis_id: int
    parent: ConfirmedCorrespondence | None = field(repr=False)
    depth: int  # number of correspondences on the path, including this one


def get_depth(node: ConfirmedCorrespondence | None) -> int:
    return node.depth if node else 0


def find_common_ancestor(
    first: ConfirmedCorrespondence | None, second: ConfirmedCorrespondence | None
) -> ConfirmedCorrespondence | None:
    """Return the last correspondence that is on both paths, or None if they share none."""
    while first and second and first is not second:
        if first.depth > second.depth:
            first = first.parent
        else:
            second = second.parent
    return first if first is second else None


class ConfirmedAlignment:
    """The position maps, in both directions, of one path of correspondences."""

    def __init__(self) -> None:
        self.current_to_reference, self.reference_to_current = PositionMap(), PositionMap()
        self.retraction_count = 0  # correspondences removed since construction
        self.head: ConfirmedCorrespondence | None = None

    def set_head(self, head: ConfirmedCorrespondence | None) -> None:
        """Update the maps to hold exactly the correspondences from the root to `head`."""
        ancestor, node = find_common_ancestor(self.head, head), self.head
        while node and node is not ancestor:
            self.current_to_reference.remove_correspondence(node.current_mm, node.reference_mm)
            self.reference_to_current.remove_correspondence(node.reference_mm, node.current_mm)
            self.retraction_count += 1
            node = node.parent
        self.head = node = head
        while node and node is not ancestor:
            self.current_to_reference.add_correspondence(
                node.current_mm, node.reference_mm, node.scale, node.hypothesis_id
            )
            self.reference_to_current.add_correspondence(
                node.reference_mm, node.current_mm, 1 / node.scale, node.hypothesis_id
            )
            node = node.parent
