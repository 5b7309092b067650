"""Suggest a UIC 712 defect code for each flaw. A railway can substitute its own catalogue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import Field

from edge.core.events import RailFinding
from edge.core.rail_classes import (
    BASE_CRACK,
    BROKEN_RAIL,
    HEAD_FLAWS,
    HOLE_CRACKS,
    JOINT,
    SPLIT_HEAD,
    WEB_CRACK,
)
from edge.core.toml_config import StrictModel

RAIL_END_MM, WELD_MM = 600.0, 100.0  # the extent of a fishplate, and of a heat-affected zone
Code = Annotated[str, Field(pattern=r"^[\w.\-/ ]{0,16}$")]


class DefectCodes(StrictModel):
    """The codes of one flaw class, by location."""

    rail_end: Code = ""
    plain: Code = ""
    weld: Code = ""


def _create_uic_codes(suffix: str) -> DefectCodes:
    """Prefix `suffix` with each location digit. It starts with 1 for head, 3 web or 5 foot."""
    return DefectCodes(rail_end=f"1{suffix}", plain=f"2{suffix}", weld=f"4{suffix}")


UIC_712 = {
    **dict.fromkeys(HEAD_FLAWS, _create_uic_codes("11")),
    **dict.fromkeys(HOLE_CRACKS, _create_uic_codes("35")),
    SPLIT_HEAD: _create_uic_codes("12"),
    WEB_CRACK: _create_uic_codes("32"),
    BASE_CRACK: _create_uic_codes("5"),
    BROKEN_RAIL: _create_uic_codes("00"),
}


def get_defect_code(
    finding: RailFinding, welds_mm: Sequence[float], custom_codes: Mapping[str, DefectCodes]
) -> str | None:
    """Return the code of a located finding. `custom_codes` take precedence over UIC 712."""
    codes = custom_codes.get(finding.class_) or UIC_712.get(finding.class_, DefectCodes())
    if any(abs(finding.position_mm - weld_mm) <= WELD_MM for weld_mm in welds_mm):
        return codes.weld or None
    is_at_rail_end = finding.landmark == JOINT and abs(finding.from_landmark_mm or 0) <= RAIL_END_MM
    return (codes.rail_end if is_at_rail_end else codes.plain) or None
