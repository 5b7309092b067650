"""An event that is queued for delivery, with its priority."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from edge.core.events import NETWORK_ONLY_KINDS, SEVERITIES

CRITICAL_RANK = 0
LAST_LIVE_RANK = len(SEVERITIES) - 1
RANK_COUNT = LAST_LIVE_RANK + 2


def get_delivery_rank(kind: str, severity: str | None) -> int:
    """Return the delivery priority, lowest first: alarms by severity, verdicts, other events."""
    if kind == "alarm" and severity in SEVERITIES:
        return SEVERITIES[::-1].index(severity)
    return LAST_LIVE_RANK if kind in ("alarm", "verdict") else LAST_LIVE_RANK + 1


@dataclass
class OutboxMessage:
    rank: int
    body: dict[str, Any] | None  # None: load it from the journal by `seq`
    created_s: float = field(default_factory=time.monotonic)
    seq: int | None = None  # the journal row number, once committed

    def should_deliver(self, is_live_only: bool) -> bool:
        return not (is_live_only and self.body and self.body["event"] in NETWORK_ONLY_KINDS)
