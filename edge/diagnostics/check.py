"""The result of one diagnostic check."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from edge.core.errors import escape_unprintable


@dataclass(frozen=True)
class Check:
    part: str
    level: Literal["ok", "note", "fault"]
    found: str
    fix: str = ""

    def print_result(self) -> None:
        print(escape_unprintable(f"{self.level.upper():5} {self.part}: {self.found}"))
        if self.fix:
            print(escape_unprintable(f"      fix: {self.fix}"))
