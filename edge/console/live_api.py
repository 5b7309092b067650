"""The API of a running daemon: status, run control and engine replacement."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from aiohttp import web

from edge.console import live_view
from edge.console.live_view import LiveContext
from edge.console.request_context import (
    RequestContext,
    ResponseCache,
    create_events_response,
    parse_int_parameter,
)
from edge.console.request_models import MarkRequest
from edge.core.errors import InputError
from edge.core.events import Alarm, Event, RunStarted
from edge.core.messages import Command, End, Mark, Start
from edge.core.run_config import RunConfig
from edge.daemon.engine_loader import LoadedEngine
from edge.journal.reader import JournalReader
from edge.journal.runs import compute_run_coverage
from edge.reports import annotators

LIVE_TTL_S = 0.4
COVERAGE_TTL_S, COVERAGE_TTL_COST_FACTOR = 1.0, 100
RECORD_TTL_S, RECORD_TTL_COST_FACTOR = 5.0, 100
# New events of these kinds invalidate the journal cache within HEARTBEATS_PER_CACHE_KEY heartbeats.
# Other kinds appear when the TTL expires.
CACHE_INVALIDATING_KINDS = ("alarm", "review", "recognised")
HEARTBEATS_PER_CACHE_KEY = 2


class LiveApi:
    def __init__(self, live_context: LiveContext, context: RequestContext) -> None:
        self._live_context, self._daemon, self._context = live_context, live_context.daemon, context
        self._flash_lock, self._live_cache = asyncio.Lock(), ResponseCache(LIVE_TTL_S)
        self._coverage_cache = ResponseCache(COVERAGE_TTL_S, COVERAGE_TTL_COST_FACTOR)
        self._journal_cache = ResponseCache(RECORD_TTL_S, RECORD_TTL_COST_FACTOR)
        self._cache_key_heartbeat, self._event_counts = 0, tuple[int | None, ...]()

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/healthz", self.get_health),
            web.get("/metrics", self.get_metrics),
            web.get("/api/status", self.get_status),
            web.get("/api/live", self.get_live_view),
            web.get("/api/here", self.get_current_position),
            web.get("/api/scan.png", self.get_scan_image),
            web.get("/api/coverage", self.get_coverage),
            web.post("/api/start", self.start_run),
            web.post("/api/end", self.end_run),
            web.post("/api/mark", self.add_mark),
        ]

    def get_control_routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/flash", self.flash_bundle),
            web.post("/api/rollback", self.roll_back_bundle),
            web.post("/api/test", self.send_test_alarm),
        ]

    async def get_status(self, _: web.Request) -> web.Response:
        return web.json_response(self._daemon.get_status().to_dict())

    async def get_health(self, _: web.Request) -> web.Response:
        faults = list(map(str, self._daemon.get_status().faults))
        return web.json_response({"faults": faults}, status=503 if faults else 200)

    async def get_metrics(self, _: web.Request) -> web.Response:
        from edge.console.metrics import format_metrics

        text = format_metrics(self._daemon.get_status())
        return web.Response(body=text, content_type="text/plain", charset="utf-8")

    async def get_live_view(self, _: web.Request) -> web.Response:
        """Return the Live page's data. Faults are reported even if the journal is unreadable."""
        status, read = self._daemon.get_status(), self._context.read
        run_counts = status.counts.get("began"), status.counts.get("ended")
        if status.beat - self._cache_key_heartbeat >= HEARTBEATS_PER_CACHE_KEY:
            self._cache_key_heartbeat, self._event_counts = (
                status.beat,
                tuple(map(status.counts.get, CACHE_INVALIDATING_KINDS)),
            )
        key = run_counts, self._event_counts
        body = live_view.create_device_view(self._live_context, status)
        try:
            body |= await self._journal_cache(key, lambda: read(live_view.create_journal_view))
            if status.task == "rail":
                coverage = await self._coverage_cache(
                    run_counts, lambda: read(live_view.read_latest_coverage)
                )
                body |= live_view.create_rail_view(self._live_context, status, coverage)
        except InputError:
            body["unreadable"] = True
        return web.json_response(body)

    async def get_current_position(self, _: web.Request) -> web.Response:
        """Return the position after all frames received so far, however far the analysis lags."""
        position: dict[str, Any] = {}

        def read_position() -> list[Event]:
            progress = self._daemon.inspection.get_progress()
            if progress.stretch and not self._daemon.is_link_down:
                position.update(
                    run=progress.run, stretch=progress.stretch, position_mm=progress.position_mm
                )
                position.update(chainage_m=progress.chainage_m)
            return []

        await asyncio.wrap_future(self._daemon.submit_task(read_position))
        return web.json_response(position)

    async def get_scan_image(self, request: web.Request) -> web.Response:
        rail = parse_int_parameter(request, "rail", 0, 1)

        def render_image() -> bytes | None:
            image = self._daemon.inspection.get_live_image(rail)
            return None if image is None else annotators.render_live_png(image)

        if png := await self._live_cache(f"scan {rail}", lambda: asyncio.to_thread(render_image)):
            return web.Response(body=png, content_type="image/png")
        return web.Response(status=204)

    async def get_coverage(self, _: web.Request) -> web.Response:
        def read_coverage(journal: JournalReader) -> list[dict[str, Any]]:
            runs = journal.get_latest_events(RunStarted, 1, local_only=True)
            return [
                entry
                for run_started in runs
                for entry in compute_run_coverage(journal, run_started).to_dicts()
            ]

        return web.json_response(
            await self._live_cache("coverage", lambda: self._context.read(read_coverage))
        )

    async def _execute_command(self, command: Command) -> web.Response:
        events = await asyncio.wrap_future(self._daemon.submit_command(command))
        return create_events_response(events, run=self._daemon.get_status().run)

    async def start_run(self, request: web.Request) -> web.Response:
        return await self._execute_command(
            Start(RunConfig.model_validate_json(await request.read()))
        )

    async def end_run(self, request: web.Request) -> web.Response:
        if request.query.get("run") not in (None, self._daemon.get_status().run):
            raise InputError("that run has ended already, so nothing was ended now")
        return await self._execute_command(End())

    async def add_mark(self, request: web.Request) -> web.Response:
        mark = MarkRequest.model_validate_json(await request.read())
        if mark.run not in (None, self._daemon.get_status().run):
            raise InputError("the run has ended since Mark was touched")
        post_chainage_m = None if mark.km is None else mark.km * 1000
        return await self._execute_command(
            Mark(
                mark.text, post_chainage_m, mark.force, at_mm=mark.position_mm, stretch=mark.stretch
            )
        )

    async def send_test_alarm(self, _: web.Request) -> web.Response:
        bundle = self._daemon.engines.bundle_id
        alarm = Alarm(
            class_="test", score=0, severity="low", depth_mm=0, by="test", bundle=bundle, test=True
        )
        return create_events_response(
            await self._context.record_events([alarm]), run=self._daemon.get_status().run
        )

    async def _replace_engine(self, prepare: Callable[[], LoadedEngine]) -> web.Response:
        async with self._flash_lock:
            engine = await asyncio.to_thread(prepare)
            await asyncio.wrap_future(self._daemon.engines.request_swap(engine))
        return web.json_response(engine.create_summary())

    async def flash_bundle(self, request: web.Request) -> web.Response:
        content, name = await request.read(), request.query.get("name", "the bundle")
        return await self._replace_engine(
            lambda: self._daemon.engines.loader.prepare_flash(content, name)
        )

    async def roll_back_bundle(self, _: web.Request) -> web.Response:
        return await self._replace_engine(self._daemon.engines.loader.prepare_rollback)
