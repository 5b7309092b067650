"""The records API: runs, wheels, reports, the defect register and line coverage."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import quote

from aiohttp import web

from edge.console.request_context import (
    MAX_PAGE_SIZE,
    RequestContext,
    ResponseCache,
    create_events_response,
    get_requested_run,
    parse_int_parameter,
    parse_pagination,
    parse_time_parameter,
)
from edge.console.request_models import ReviewRequest, StateRequest
from edge.core.errors import InputError
from edge.core.events import Finding, Review, RunEnded, RunStarted, get_severity_rank
from edge.core.run_config import normalise_name
from edge.core.timestamps import parse_date_to_timestamp
from edge.journal import review_queue
from edge.journal.reader import MAX_SEQ, JournalReader
from edge.journal.runs import RunRecord
from edge.register import lookup
from edge.register.coverage.geometry import serialize_with_paths
from edge.register.coverage.line_coverage import Piece
from edge.register.defects import CLOSED_STATES, Defect, apply_annotations
from edge.register.materialized_views import load_annotations
from edge.reports import run_report, wheel_report
from edge.reports.export_formats import (
    COVERAGE_COLUMNS,
    DEFECT_COLUMNS,
    MEDIA_TYPES,
    create_file_name,
    format_rows,
)
from edge.reports.local_time import find_time_zone

T = TypeVar("T")
REPORT_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
)
# The TTL scales with cost, so that recomputing a line during a run does not starve the pipeline.
VIEW_TTL_S, VIEW_TTL_COST_FACTOR, UNCHANGED_TTL_S = 0.0, 20, 3600.0
_JOURNAL_VERSION_QUERY = """SELECT
    (SELECT seq FROM events WHERE +kind NOT IN ('review', 'state') ORDER BY seq DESC LIMIT 1)
        || ' ' || (SELECT total(to_mm - from_mm) FROM travel WHERE run = (
            SELECT run FROM events WHERE kind = 'began' ORDER BY seq DESC LIMIT 1
        )),
    (SELECT max(seq) FROM events WHERE kind = 'ended')"""


def _serialize_run(journal: JournalReader, run_started: RunStarted) -> dict[str, Any]:
    run = run_started.reanalyses or run_started.run
    counts = {"findings": review_queue.count_findings(journal, review_queue.ReviewFilter(run=run))}
    return (
        RunRecord.from_journal(journal, run_started).to_dict()
        | counts
        | {"unreviewed": review_queue.count_unreviewed(journal, run)._asdict()}
    )


def _create_file_response(text: str, name: str, file_format: str) -> web.Response:
    disposition = "inline" if file_format == "html" else "attachment"
    file_name = quote(create_file_name(name, file_format))
    headers = {
        "Content-Security-Policy": REPORT_CONTENT_SECURITY_POLICY,
        "Content-Disposition": f"{disposition}; filename*=UTF-8''{file_name}",
    }
    return web.Response(text=text, content_type=MEDIA_TYPES[file_format], headers=headers)


def _get_urgency_key(defect: Defect) -> tuple[bool, int, bool]:
    return (
        defect.state in CLOSED_STATES,
        -get_severity_rank(defect.severity),
        defect.visits[-1].trend != "grown",
    )


class RecordsApi:
    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._view_cache, self._version_cache = (
            ResponseCache(VIEW_TTL_S, VIEW_TTL_COST_FACTOR),
            ResponseCache(UNCHANGED_TTL_S, 0, 6),
        )

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/runs", self.list_runs),
            web.get("/api/records", self.search_records),
            web.get("/api/runs/{id}", self.get_run),
            web.get("/api/runs/{id}/report.{form:html|csv|geojson}", self.get_run_report),
            web.post("/api/runs/{id}/reviews", self.sign_run),
            web.get("/api/wheel", self.get_wheel),
            web.get("/api/wheel/report.{form:html|csv}", self.get_wheel_report),
            web.get("/api/defects", self.list_defects),
            web.get("/api/defects/report.{form:csv|geojson}", self.get_defects_report),
            web.get("/api/defects/{id}", self.get_defect),
            web.post("/api/defects/{id}/state", self.set_state),
            web.get("/api/line-coverage", self.get_line_coverage),
            web.get("/api/line-coverage/report.{form:csv|geojson}", self.get_coverage_report),
        ]

    async def list_runs(self, request: web.Request) -> web.Response:
        limit = parse_int_parameter(request, "limit", 20, MAX_PAGE_SIZE)
        before, local_only = (
            parse_int_parameter(request, "before", MAX_SEQ, MAX_SEQ),
            self._context.is_device,
        )
        return await self._context.query_json(
            lambda journal: [
                RunRecord.from_journal(journal, run_started).to_dict()
                for run_started in journal.get_latest_events(RunStarted, limit, before, local_only)
            ]
        )

    async def search_records(self, request: web.Request) -> web.Response:
        date_filter = review_queue.ReviewFilter(
            from_s=parse_time_parameter(request, "since"),
            until_s=parse_time_parameter(request, "before"),
        )
        text, (limit, offset) = request.query.get("q", ""), parse_pagination(request)

        def read_page(journal: JournalReader) -> dict[str, Any]:
            total, runs = review_queue.search_runs(journal, text, date_filter, limit, offset)
            return {
                "total": total,
                "runs": [_serialize_run(journal, run_started) for run_started in runs],
            }

        return await self._context.query_json(read_page)

    async def get_run(self, request: web.Request) -> web.Response:
        return await self._context.query_json(
            lambda journal: _serialize_run(journal, get_requested_run(journal, request))
        )

    async def sign_run(self, request: web.Request) -> web.Response:
        review_request = ReviewRequest.model_validate_json(await request.read())
        run = request.match_info["id"]
        end_events = await self._context.read(lambda journal: journal.get_run_events(run, RunEnded))
        if review_request.judgement != "signed" or not end_events:
            raise InputError("only a run that has ended can be signed")
        return create_events_response(
            await self._context.record_events(
                [Review(run=run, of=run, **review_request.model_dump())]
            ),
            run=run,
        )

    async def get_run_report(self, request: web.Request) -> web.Response:
        file_format, time_zone = (
            request.match_info["form"],
            find_time_zone(request.query.get("zone")),
        )

        def render_report(journal: JournalReader) -> web.Response:
            report = run_report.load_run_report(journal, request.match_info["id"], time_zone)
            return _create_file_response(
                run_report.render_run_report(report, file_format), report.title, file_format
            )

        return await self._context.read(render_report)

    @staticmethod
    def _load_wheel_history(
        journal: JournalReader, request: web.Request
    ) -> wheel_report.WheelHistory:
        name, time_zone = request.query.get("name", ""), find_time_zone(request.query.get("zone"))
        if (history := wheel_report.load_wheel_history(journal, name, time_zone)) is None:
            raise web.HTTPNotFound(reason="no such wheel or wheelset")
        return history

    async def get_wheel(self, request: web.Request) -> web.Response:
        def read_history(journal: JournalReader) -> dict[str, Any]:
            history = self._load_wheel_history(journal, request)
            visits = [
                _serialize_run(journal, visit.record.began) for visit in reversed(history.visits)
            ]
            return {"runs": visits, "defects": [defect.to_dict() for defect in history.defects]}

        return await self._context.query_json(read_history)

    async def get_wheel_report(self, request: web.Request) -> web.Response:
        file_format = request.match_info["form"]
        text = await self._context.read(
            lambda journal: wheel_report.render_wheel_history(
                self._load_wheel_history(journal, request), file_format
            )
        )
        return _create_file_response(text, request.query.get("name", ""), file_format)

    async def _get_cached_line_view(
        self, view_name: str, line: str, compute_view: Callable[[JournalReader], T]
    ) -> T:
        """Recompute a line's view only if its runs changed, and rate-limit that during a run."""
        read, key = self._context.read, (view_name, normalise_name(line))
        ((journal_version, last_end_seq),) = await read(
            lambda journal: journal.query_rows(_JOURNAL_VERSION_QUERY)
        )

        def get_versioned_view() -> Awaitable[T]:
            return self._version_cache((key, journal_version), lambda: read(compute_view))

        return await self._view_cache((key, last_end_seq), get_versioned_view)

    async def _load_defects(self, line: str) -> list[Defect]:
        journal_path = self._context.journal
        defects = await self._get_cached_line_view(
            "defects",
            line,
            lambda journal: lookup.get_line_view(
                journal, line, journal_path
            ).get_unannotated_defects(),
        )
        return await self._context.read(
            lambda journal: apply_annotations(
                defects, load_annotations(journal, journal.list_line_runs(line))
            )
        )

    async def _filter_defects(self, request: web.Request) -> list[Defect]:
        state, trend = request.query.get("state"), request.query.get("trend")
        return [
            defect
            for defect in await self._load_defects(request.query.get("line", ""))
            if (defect.state == state if state else True)
            and (defect.trend == trend if trend else True)
        ]

    async def list_defects(self, request: web.Request) -> web.Response:
        (limit, offset), defects = parse_pagination(request), await self._filter_defects(request)
        page = sorted(defects, key=_get_urgency_key)[offset : offset + limit]
        return web.json_response(
            {"total": len(defects), "defects": [defect.to_dict() for defect in page]}
        )

    async def get_defects_report(self, request: web.Request) -> web.Response:
        file_format, rows = (
            request.match_info["form"],
            (defect.to_dict() for defect in await self._filter_defects(request)),
        )
        text = await asyncio.to_thread(format_rows, file_format, rows, DEFECT_COLUMNS)
        return _create_file_response(text, f"{request.query.get('line', '')} defects", file_format)

    async def _find_defect(self, request: web.Request) -> Defect:
        finding_id = request.match_info["id"]
        finding = await self._context.read(lambda journal: journal.get_event(finding_id, Finding))
        if line := getattr(finding, "line", None):
            line_defect = next(
                (
                    defect
                    for defect in await self._load_defects(line)
                    if defect.has_finding(finding_id)
                ),
                None,
            )
            if line_defect:
                return line_defect
        journal_defect = await self._context.read(
            lambda journal: lookup.find_defect_by_finding_id(
                journal, finding_id, self._context.journal
            )
        )
        if journal_defect is None:
            raise web.HTTPNotFound(reason="no such defect")
        return journal_defect

    async def get_defect(self, request: web.Request) -> web.Response:
        return web.json_response((await self._find_defect(request)).to_history_dict())

    async def set_state(self, request: web.Request) -> web.Response:
        state_request = StateRequest.model_validate_json(await request.read())
        state_change = (await self._find_defect(request)).create_state_change(
            state_request.state, state_request.name, state_request.note
        )
        return create_events_response(await self._context.record_events([state_change]))

    async def _load_coverage_segments(self, request: web.Request) -> list[Piece]:
        line, since = request.query.get("line", ""), request.query.get("since", "")
        journal_path, since = self._context.journal, since and parse_date_to_timestamp(since)
        return await self._get_cached_line_view(
            f"coverage {since}",
            line,
            lambda journal: lookup.get_line_view(journal, line, journal_path).get_coverage(since),
        )

    async def get_line_coverage(self, request: web.Request) -> web.Response:
        return web.json_response(
            [segment.to_dict() for segment in await self._load_coverage_segments(request)]
        )

    async def get_coverage_report(self, request: web.Request) -> web.Response:
        line, file_format, segments = (
            request.query.get("line", ""),
            request.match_info["form"],
            await self._load_coverage_segments(request),
        )

        def render_report(journal: JournalReader) -> str:
            rows = serialize_with_paths(journal, journal.list_line_runs(line), segments)
            return format_rows(
                file_format, ({"line": line} | row for row in rows), COVERAGE_COLUMNS
            )

        return _create_file_response(
            await self._context.read(render_report), f"{line} coverage", file_format
        )
