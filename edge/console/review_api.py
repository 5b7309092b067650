"""The review API: the queue of findings, their images and their reviews."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aiohttp import web

from edge.console.request_context import (
    MAX_PAGE_SIZE,
    RequestContext,
    create_events_response,
    get_requested_event,
    parse_int_parameter,
    parse_pagination,
    parse_time_parameter,
)
from edge.console.request_models import ReviewRequest
from edge.core.errors import InputError
from edge.core.events import Alarm, Event, Finding, Review, RunStarted, Verdict
from edge.journal import review_queue
from edge.journal.reader import MAX_SEQ, JournalReader
from edge.journal.runs import AlarmRecord, RunRecord
from edge.register.materialized_views import list_line_names
from edge.reports import annotators

JUDGEMENT_BY_STATE = {"unreviewed": review_queue.UNREVIEWED, "all": None} | {
    judgement: judgement for judgement in ("confirmed", "false", "watch")
}


def _parse_review_filter(request: web.Request) -> review_queue.ReviewFilter:
    query, state = request.query, request.query.get("state") or "unreviewed"
    if state not in JUDGEMENT_BY_STATE:
        raise InputError(f"state is {state!r}; expected one of {', '.join(JUDGEMENT_BY_STATE)}")
    return review_queue.ReviewFilter(
        run=query.get("run") or None,
        line=query.get("line") or None,
        from_s=parse_time_parameter(request, "since"),
        until_s=parse_time_parameter(request, "before"),
        judgement=JUDGEMENT_BY_STATE[state],
    )


class ReviewApi:
    def __init__(self, context: RequestContext) -> None:
        self._context = context

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/alarms", self.list_alarms),
            web.get("/api/alarms/{id}", self.get_finding),
            web.get("/api/alarms/{id}/picture.png", self.get_finding_image),
            web.post("/api/alarms/{id}/reviews", self.add_review),
            web.get("/api/findings", self.list_findings),
            web.get("/api/unreviewed", self.count_unreviewed),
            web.get("/api/lines", self.list_lines),
        ]

    async def list_alarms(self, request: web.Request) -> web.Response:
        limit = parse_int_parameter(request, "limit", 50, MAX_PAGE_SIZE)
        before, local_only = (
            parse_int_parameter(request, "before", MAX_SEQ, MAX_SEQ),
            self._context.is_device,
        )
        return await self._context.query_json(
            lambda journal: [
                AlarmRecord.from_journal(journal, alarm).to_dict()
                for alarm in journal.get_latest_events(Alarm, limit, before, local_only)
            ]
        )

    async def list_findings(self, request: web.Request) -> web.Response:
        review_filter, (limit, offset) = _parse_review_filter(request), parse_pagination(request)

        def read_page(journal: JournalReader) -> dict[str, Any]:
            findings = review_queue.list_findings(journal, review_filter, limit, offset)
            return {
                "total": review_queue.count_findings(journal, review_filter),
                "findings": [
                    AlarmRecord.from_journal(journal, finding).to_dict()
                    | {"judgement": judgement or None}
                    for finding, judgement in findings
                ],
            }

        return await self._context.query_json(read_page)

    async def count_unreviewed(self, request: web.Request) -> web.Response:
        run = request.query.get("run")
        return await self._context.query_json(
            lambda journal: review_queue.count_unreviewed(journal, run)._asdict()
        )

    async def list_lines(self, _: web.Request) -> web.Response:
        return await self._context.query_json(list_line_names)

    async def get_finding(self, request: web.Request) -> web.Response:
        def read_finding(journal: JournalReader) -> dict[str, Any]:
            record = AlarmRecord.from_journal(
                journal, get_requested_event(journal, request, Finding)
            )
            runs = [
                RunRecord.from_journal(journal, run_started).to_dict()
                for run_started in journal.get_run_events(record.alarm.run, RunStarted)
            ]
            return record.to_dict() | {
                "whole_extent_mm": record.extent_mm,
                "record": next(iter(runs), None),
            }

        return await self._context.query_json(read_finding)

    async def get_finding_image(self, request: web.Request) -> web.Response:
        def render_image(journal: JournalReader) -> bytes:
            finding = get_requested_event(journal, request, Finding)
            if (evidence := journal.get_detection_image(finding.id)) is None:
                raise web.HTTPNotFound(reason="it has no image")
            return annotators.render_evidence_png(evidence, finding.class_)

        return web.Response(body=await self._context.read(render_image), content_type="image/png")

    async def add_review(self, request: web.Request) -> web.Response:
        review_request = ReviewRequest.model_validate_json(await request.read())

        def create_review(journal: JournalReader) -> tuple[Sequence[Event], dict[str, Any]]:
            finding = get_requested_event(journal, request, Finding)
            if review_request.judgement == "signed":
                raise InputError("judgement is 'signed'; expected confirmed, false or watch")
            previous_reviews = AlarmRecord.from_journal(journal, finding).reviews
            if previous_reviews and review_request.reviews_seen not in (
                None,
                len(previous_reviews),
            ):
                last_review = previous_reviews[-1]
                raise InputError(
                    f"not saved: {last_review.name} has just judged it {last_review.judgement}. "
                    "Judge it again to overrule that"
                )
            previous_id = previous_reviews[-1].id if previous_reviews else None
            verdicts = journal.get_run_events(finding.run, Verdict)
            review = Review(
                run=finding.run, of=finding.id, follows=previous_id, **review_request.model_dump()
            )
            return [review], {
                "run": finding.run,
                "verdict": verdicts[-1].verdict if verdicts else None,
                "amendment": bool(journal.get_related_events(finding.run)),
            }

        events, extra_fields = await self._context.read(create_review)
        return create_events_response(await self._context.record_events(events), **extra_fields)
