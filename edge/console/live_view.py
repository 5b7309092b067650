"""Builds the data of the Live page, for rail and for wheels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from edge.core.events import ReferenceCheckResult, RunStarted
from edge.core.run_config import RunConfig
from edge.core.status import Status
from edge.daemon.loop import Daemon
from edge.journal import review_queue
from edge.journal.reader import RECENT_CHECK_COUNT, JournalReader
from edge.journal.runs import AlarmRecord, RunRecord, compute_run_coverage
from edge.link.profile import RailProfile
from edge.rail.quality.coverage import Coverage
from edge.register.defects import CLOSED_STATES
from edge.register.live_matcher import LiveDefectMatcher, LiveRun
from edge.wheel.inspection import WheelInspection
from edge.wheel.plc.modbus_server import PlcLink

MAX_LATEST_FINDINGS, MAX_RETEST_INTERVALS, MAX_DEFECTS_AHEAD = 20, 50, 5
LOOKAHEAD_M, ALIGNED_LOOKBEHIND_M, UNALIGNED_LOOKBEHIND_M = 1000.0, 1.0, 50.0
MERGE_GAP_MM = 1.0


@dataclass(frozen=True)
class LiveContext:
    """The daemon, with `defect_matcher` for rail, or `wheel_inspection` and `plc` for wheels."""

    daemon: Daemon
    defect_matcher: LiveDefectMatcher | None = None
    wheel_inspection: WheelInspection | None = None
    plc: PlcLink | None = None


class LatestCoverage(NamedTuple):
    run_config: RunConfig
    coverage: Coverage
    rails: set[int]  # the rail indices of this run and the previous run


def describe_probes(profile: RailProfile) -> list[dict[str, Any]]:
    return [
        channel.model_dump(include={"name", "role", "angle_deg", "direction"})
        for channel in profile.channels
    ]


def create_device_view(live_context: LiveContext, status: Status) -> dict[str, Any]:
    settings = live_context.daemon.settings
    body: dict[str, Any] = {
        "status": status.to_dict(),
        "plc": live_context.plc and live_context.plc.describe_state(),
    }
    if isinstance(settings.instrument, RailProfile):
        body |= {
            "probes": describe_probes(settings.instrument),
            "pictures": bool(settings.link.folder),
        }
    return body


def create_journal_view(journal: JournalReader) -> dict[str, Any]:
    checks: dict[str | None, ReferenceCheckResult] = {}
    for check in journal.get_latest_events(
        ReferenceCheckResult, RECENT_CHECK_COUNT, local_only=True
    ):
        checks.setdefault(check.recipe, check)
    body: dict[str, Any] = {
        "checks": [check.to_dict() for check in checks.values()],
        "findings": [],
    }
    for run_started in journal.get_latest_events(RunStarted, 1, local_only=True):
        findings = review_queue.list_latest_findings(journal, run_started.run, MAX_LATEST_FINDINGS)
        body["run"] = RunRecord.from_journal(journal, run_started).to_dict()
        body["findings"] = [
            AlarmRecord.from_journal(journal, finding).to_dict() for finding in findings
        ]
    return body


def read_latest_coverage(journal: JournalReader) -> LatestCoverage | None:
    if not (runs := journal.get_latest_events(RunStarted, 2, local_only=True)):
        return None
    query = "SELECT DISTINCT rail FROM travel WHERE run IN (?, ?)"
    rails = journal.query_rows(query, runs[0].run, runs[-1].run)
    return LatestCoverage(
        RunConfig.from_run_metadata(runs[0].about),
        compute_run_coverage(journal, runs[0]),
        {rail for (rail,) in rails},
    )


def _list_retest_intervals(latest: LatestCoverage, status: Status) -> list[dict[str, Any]]:
    """Return merged untested intervals, latest first.

    The ends of a stretch are excluded, because every run leaves them untested.
    """
    intervals: list[dict[str, Any]] = []
    for untested in (
        interval for interval in latest.coverage.untested if interval.reason != "edge"
    ):
        body, previous = untested.to_dict(), intervals[-1] if intervals else {}
        is_same_rail = (previous.get("rail"), previous.get("stretch")) == (
            untested.rail,
            untested.stretch,
        )
        if is_same_rail and untested.from_mm - previous["to_mm"] <= MERGE_GAP_MM:
            previous |= {key: body[key] for key in ("to_mm", "to_chainage_m") if key in body}
        else:
            intervals.append(body)
    for body in intervals if status.run and status.position_mm is not None else ():
        body["back_m"] = round(((status.position_mm or 0) - body["from_mm"]) / 1000, 1)
    return sorted(intervals, key=lambda interval: (-interval["stretch"], -interval["to_mm"]))


def _iter_defects_ahead(
    run: LiveRun, status: Status, chainage_m: float
) -> Iterator[dict[str, Any]]:
    """Yield open defects with their distance: by landmarks if aligned, otherwise by chainage."""
    run_config, anchor, aligned_distances_m = run.run_map.run_config, run.alignment_anchor, {}
    if anchor and anchor.stretch == status.stretch and status.position_mm is not None:
        reference_mm = anchor.reference_mm + anchor.direction_sign * (
            status.position_mm - anchor.current_mm
        )
        for defect_id, defect_mm in anchor.find_nearby_flaws(
            reference_mm, 1000 * (LOOKAHEAD_M + 2 * UNALIGNED_LOOKBEHIND_M)
        ):
            aligned_distances_m[defect_id] = (
                anchor.direction_sign * (defect_mm - reference_mm) / 1000
            )
    sides = {run_config.get_rail_side(rail) for rail in status.rails or (0,)}
    for defect in run.known_defects.result().find_nearby_defects(chainage_m, LOOKAHEAD_M):
        ahead_m, is_aligned = aligned_distances_m.get(defect.id), defect.id in aligned_distances_m
        if ahead_m is None:
            ahead_m = (defect.chainage_m or 0) - chainage_m
            ahead_m *= 1 if run_config.direction == "up" else -1
        is_on_tested_rail = None in (defect.side, run_config.side) or defect.side in sides
        is_ahead = ahead_m > -(ALIGNED_LOOKBEHIND_M if is_aligned else UNALIGNED_LOOKBEHIND_M)
        if defect.state not in CLOSED_STATES and is_on_tested_rail and is_ahead:
            yield defect.to_dict() | {"ahead_m": round(ahead_m, 1), "sure": is_aligned}


def _list_nearest_defects(run: LiveRun | None, status: Status) -> list[dict[str, Any]] | None:
    """Return the nearest known defects ahead, or None if they cannot be looked up."""
    if not (
        run
        and run.run_map.id == status.run
        and run.run_map.run_config.line
        and run.known_defects.done()
    ):
        return None
    chainage_m, start_km = status.chainage_m, run.run_map.run_config.start_km
    if not status.stretch and start_km is not None:
        chainage_m = 1000 * start_km
    if chainage_m is None:
        return None
    return sorted(
        _iter_defects_ahead(run, status, chainage_m), key=lambda defect: defect["ahead_m"]
    )[:MAX_DEFECTS_AHEAD]


def create_rail_view(
    live_context: LiveContext, status: Status, latest: LatestCoverage | None
) -> dict[str, Any]:
    retest_intervals = _list_retest_intervals(latest, status) if latest else []
    rails = {0, *status.rails, *(latest.rails if latest else ())}
    return {
        "rails": [
            {"rail": rail, "side": latest.run_config.get_rail_side(rail) if latest else None}
            for rail in sorted(rails)
        ],
        "pass_again": retest_intervals[:MAX_RETEST_INTERVALS],
        "pass_again_count": len(retest_intervals),
        "inspected_mm": latest.coverage.inspected_mm if latest else 0,
        "ahead": _list_nearest_defects(
            live_context.defect_matcher.latest_run if live_context.defect_matcher else None, status
        ),
    }
