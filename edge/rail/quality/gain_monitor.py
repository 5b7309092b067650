"""Monitor the gain by the amplitude of the back wall echo."""

from __future__ import annotations

from edge.core.persistent_state import PersistentState
from edge.rail.parameters import GainParameters
from edge.rail.position.travel_history import START_POSITION, PassPosition


class BackWallLevel(PersistentState):
    """One rail's back wall amplitude, relative to its maximum in the run or reference check."""

    baseline_db: float | None = None
    recent_db: float = 0  # short-term moving average
    usual_db: float = 0  # long-term moving average
    windows: int = 0
    good_at: PassPosition = START_POSITION  # the last position with a normal level
    fallen: bool = False  # the gain fault is active

    def update_level(
        self, level_db: float, position: PassPosition, parameters: GainParameters
    ) -> None:
        self.windows += 1
        self.recent_db += (level_db - self.recent_db) / min(
            self.windows, parameters.short_mean_window_count
        )
        self.usual_db += (level_db - self.usual_db) / min(
            self.windows, parameters.long_mean_window_count
        )
        if self.windows < parameters.short_mean_window_count:
            return
        if self.baseline_db is None or self.usual_db > self.baseline_db:
            self.baseline_db = self.usual_db
        drop_db = self.baseline_db - self.recent_db
        self.fallen = drop_db > (
            parameters.recovery_drop_db if self.fallen else parameters.max_drop_db
        )
        if self.baseline_db - min(level_db, self.recent_db) <= parameters.recovery_drop_db / 2:
            self.good_at = position
