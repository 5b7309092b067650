"""The viewer API: a run's echoes or a wheel's A-scans, read from its recordings."""

from __future__ import annotations

import asyncio
from dataclasses import asdict
from functools import lru_cache, partial
from typing import Any

from aiohttp import web

from edge.console import rail_viewer, wheel_viewer
from edge.console.live_view import LiveContext, describe_probes
from edge.console.recorded_rail import RecordedRun, RecordingIndex
from edge.console.request_context import (
    RequestContext,
    ResponseCache,
    create_events_response,
    get_requested_run,
    parse_float_parameter,
    parse_int_parameter,
)
from edge.console.request_models import MissedRequest
from edge.core.errors import InputError
from edge.core.events import Finding, RecordingLinked, Review, RunEnded, RunStarted, Stretch
from edge.core.image_codec import encode_png
from edge.journal.reader import JournalReader
from edge.link.profile import RailProfile, WheelProfile, list_built_in_profiles, load_profile
from edge.register.tracking.previous_run import PreviousRunLocator
from edge.wheel.bscan.polar_map import render_channel_map, render_polar_map
from edge.wheel.bscan.revolution import Revolution

LIVE_TTL_S, LIVE_TTL_COST_FACTOR = 0.4, 30
CACHE_TTL_S = 600.0
MAX_CACHED_INDICES, MAX_CACHED_REVOLUTIONS, MAX_CACHED_ALIGNMENTS = 16, 1, 2
MAP_RENDERERS = {"polar": render_polar_map, "channels": render_channel_map}


def _get_original_run(journal: JournalReader, run_started: RunStarted) -> RunStarted:
    """Return the run that a re-analysis refers to, which has the recordings, or the run itself."""
    return next(
        iter(journal.get_run_events(run_started.reanalyses or run_started.run, RunStarted)),
        run_started,
    )


class ViewerApi:
    def __init__(self, context: RequestContext, live_context: LiveContext | None) -> None:
        self._context, self._wheel_inspection = (
            context,
            live_context.wheel_inspection if live_context else None,
        )
        self._get_index = lru_cache(MAX_CACHED_INDICES)(
            partial(RecordingIndex, context.recording_directories)
        )
        self._live_cache = ResponseCache(LIVE_TTL_S, LIVE_TTL_COST_FACTOR)
        self._revolution_cache, self._alignment_cache = (
            ResponseCache(CACHE_TTL_S, 0, MAX_CACHED_REVOLUTIONS),
            ResponseCache(CACHE_TTL_S, 0, MAX_CACHED_ALIGNMENTS),
        )

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/runs/{id}/outline", self.get_outline),
            web.get("/api/runs/{id}/echoes", self.get_echoes),
            web.get("/api/runs/{id}/previous", self.get_previous_run),
            web.get("/api/runs/{id}/turn", self.get_revolution),
            web.get("/api/runs/{id}/turn/{map:polar|channels}.png", self.get_revolution_map),
            web.get("/api/runs/{id}/sector", self.get_sector),
            web.post("/api/runs/{id}/missed", self.add_missed_flaw),
        ]

    def _load_recorded_run(self, journal: JournalReader, run_started: RunStarted) -> RecordedRun:
        run = _get_original_run(journal, run_started).run
        indices = [self._get_index(event) for event in journal.get_run_events(run, RecordingLinked)]
        return RecordedRun(indices, journal.get_run_events(run, Stretch))

    async def get_outline(self, request: web.Request) -> web.Response:
        def read_outline(journal: JournalReader) -> dict[str, Any]:
            run_started = get_requested_run(journal, request)
            recorded_profile = profile = self._load_recorded_run(journal, run_started).profile
            if profile is None and run_started.instrument in list_built_in_profiles():
                profile = load_profile(run_started.instrument)
            rail_profile = profile if isinstance(profile, RailProfile) else None
            return rail_viewer.create_run_outline(journal, run_started) | {
                "recorded": recorded_profile is not None,
                "probes": describe_probes(rail_profile) if rail_profile else [],
                "about": run_started.about,
                "time": run_started.time,
            }

        return await self._context.query_json(read_outline)

    async def get_echoes(self, request: web.Request) -> web.Response:
        stretch_and_rail = (
            parse_int_parameter(request, "stretch", 1, 10**6),
            parse_int_parameter(request, "rail", 0, 1),
        )
        span_mm = parse_float_parameter(request, "from_mm"), parse_float_parameter(request, "to_mm")

        def read_echoes(journal: JournalReader) -> dict[str, Any]:
            run = self._load_recorded_run(journal, get_requested_run(journal, request))
            return rail_viewer.read_echoes_between(run, *stretch_and_rail, *span_mm)

        key = request.path, stretch_and_rail, span_mm
        return web.json_response(
            await self._live_cache(key, lambda: self._context.read(read_echoes))
        )

    async def get_previous_run(self, request: web.Request) -> web.Response:
        stretch_and_rail = (
            parse_int_parameter(request, "stretch", 1, 10**6),
            parse_int_parameter(request, "rail", 0, 1),
        )
        read, position_mm = self._context.read, parse_float_parameter(request, "position_mm")
        run_started = await read(
            lambda journal: _get_original_run(journal, get_requested_run(journal, request))
        )
        key = (
            run_started.run,
            (await read(lambda journal: journal.get_run_size(run_started.run)))[0],
        )
        locator = await self._alignment_cache(
            key, lambda: read(lambda journal: PreviousRunLocator(journal, run_started))
        )
        location = await read(
            lambda journal: locator.locate_position(journal, *stretch_and_rail, position_mm)
        )
        return web.json_response(location and asdict(location))

    async def _find_revolution(self, request: web.Request) -> tuple[RunStarted, Revolution | None]:
        read = self._context.read
        run_started = await read(
            lambda journal: _get_original_run(journal, get_requested_run(journal, request))
        )
        if self._wheel_inspection and (
            revolution := self._wheel_inspection.get_revolution(run_started.run)
        ):
            return run_started, revolution

        def rebuild_revolution(journal: JournalReader) -> Revolution | None:
            run = self._load_recorded_run(journal, run_started)
            files = [path for index in run.indices if (path := index.find_path())]
            profile = run.profile
            return (
                wheel_viewer.rebuild_revolution(run_started, profile, files)
                if isinstance(profile, WheelProfile)
                else None
            )

        if not await read(lambda journal: journal.get_run_events(run_started.run, RunEnded)):
            return run_started, None
        return run_started, await self._revolution_cache(
            run_started.run, lambda: read(rebuild_revolution)
        )

    async def _require_revolution(self, request: web.Request) -> tuple[RunStarted, Revolution]:
        run_started, revolution = await self._find_revolution(request)
        if revolution is None:
            raise InputError("this wheel's recording is gone")
        return run_started, revolution

    async def get_revolution(self, request: web.Request) -> web.Response:
        _, revolution = await self._find_revolution(request)
        has_data = revolution and revolution.reached_steps.any()
        return web.json_response(
            wheel_viewer.describe_scales(revolution)
            if revolution and has_data
            else {"recorded": False}
        )

    async def get_revolution_map(self, request: web.Request) -> web.Response:
        (_, revolution), render_map = (
            await self._require_revolution(request),
            MAP_RENDERERS[request.match_info["map"]],
        )
        key = (
            request.path,
            revolution.revolution_count >= 1 or bool(revolution.invalid_scan),
            request.query.get("ended"),
        )
        image = await self._live_cache(
            key, lambda: asyncio.to_thread(lambda: encode_png(render_map(revolution)))
        )
        return web.Response(body=image, content_type="image/png")

    async def get_sector(self, request: web.Request) -> web.Response:
        angle_deg, channel = (
            parse_float_parameter(request, "angle_deg"),
            parse_int_parameter(request, "channel", 0, 512),
        )
        _, revolution = await self._require_revolution(request)
        return web.json_response(wheel_viewer.extract_sector(revolution, angle_deg, channel))

    async def add_missed_flaw(self, request: web.Request) -> web.Response:
        request_body, read = (
            MissedRequest.model_validate_json(await request.read()),
            self._context.read,
        )
        run_started = await read(
            lambda journal: _get_original_run(journal, get_requested_run(journal, request))
        )
        finding: Finding
        if run_started.task == "wheel":
            finding = wheel_viewer.create_manual_indication(
                *await self._require_revolution(request), request_body
            )
        else:
            finding = await read(
                lambda journal: rail_viewer.create_manual_finding(
                    journal,
                    run_started,
                    self._load_recorded_run(journal, run_started),
                    request_body,
                )
            )
        review = Review(
            run=run_started.run,
            of=finding.id,
            judgement="confirmed",
            name=request_body.name,
            note=request_body.note,
        )
        return create_events_response(await self._context.record_events([finding, review]))
