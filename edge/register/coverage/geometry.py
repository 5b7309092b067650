"""Geographic paths for a line's coverage, from the GNSS fixes of landmarks and flaws."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from edge.core.array_types import Floats
from edge.core.events import Alarm, Indication, Landmark, RailFinding, RunStarted
from edge.core.run_config import normalise_name
from edge.journal.reader import JournalReader
from edge.register.coverage.line_coverage import Piece

PATH_POINT_SPACING_M = 50.0  # one fix is retained per interval of this length
MAX_FIX_DISTANCE_M = 200.0  # Further from a fix, the course of the track is unknown.


def _load_gnss_fixes(journal: JournalReader, runs: Sequence[RunStarted]) -> dict[str, Floats]:
    """Return an [n, 3] array of (chainage_m, longitude, latitude) per track, sorted by chainage.

    Where several runs have a fix, the latest run's fix is used.
    """
    fixes_by_track: dict[str, dict[float, tuple[float, float, float]]] = defaultdict(dict)
    for start_event in sorted(runs, key=lambda event: event.time or ""):
        for event_type in (Landmark, Alarm, Indication):
            for event in journal.get_run_events(start_event.run, event_type):
                if not isinstance(event, Landmark | RailFinding) or event.unsure:
                    continue
                chainage_m, longitude, latitude = event.chainage_m, event.longitude, event.latitude
                if chainage_m is not None and longitude is not None and latitude is not None:
                    fixes_by_track[normalise_name(event.track)][
                        chainage_m // PATH_POINT_SPACING_M
                    ] = (
                        chainage_m,
                        longitude,
                        latitude,
                    )
    return {track: np.array(sorted(fixes.values())) for track, fixes in fixes_by_track.items()}


def serialize_with_paths(
    journal: JournalReader, runs: Sequence[RunStarted], pieces: Sequence[Piece]
) -> Iterator[dict[str, Any]]:
    """Yield each interval as a dictionary, with a `path` if there are GNSS fixes near it."""
    fixes = _load_gnss_fixes(journal, runs)
    for piece in pieces:
        fix_chainages_m, longitude, latitude = fixes.get(
            normalise_name(piece.track), np.empty((0, 3))
        ).T
        if not (
            (fix_chainages_m > piece.from_m - MAX_FIX_DISTANCE_M)
            & (fix_chainages_m < piece.to_m + MAX_FIX_DISTANCE_M)
        ).any():
            yield piece.to_dict()
            continue
        points_m = np.r_[
            piece.from_m,
            fix_chainages_m[(fix_chainages_m > piece.from_m) & (fix_chainages_m < piece.to_m)],
            piece.to_m,
        ]
        path = np.column_stack(
            [
                np.interp(points_m, fix_chainages_m, coordinate)
                for coordinate in (longitude, latitude)
            ]
        )
        yield piece.to_dict() | {"path": path.round(7).tolist()}
