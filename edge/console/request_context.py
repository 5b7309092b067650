"""Shared by the API handlers: journal access, query parameter parsing and a response cache."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import web

from edge.core.errors import InputError
from edge.core.events import Event, RunStarted, Travel
from edge.core.timestamps import parse_date_to_timestamp, to_epoch_seconds
from edge.journal.reader import JournalReader, open_journal

T = TypeVar("T")
E = TypeVar("E", bound=Event)
DEFAULT_PAGE_SIZE = 50
MAX_PAGE_SIZE = 1000
MAX_CACHE_ENTRIES = 32


@dataclass(frozen=True)
class RequestContext:
    journal: Path
    # This returns once the events are on disk.
    record_events: Callable[[Sequence[Event]], Awaitable[list[Event]]]
    recording_directories: Sequence[Path]
    is_device: bool

    async def read(self, query: Callable[[JournalReader], T]) -> T:
        """Run `query` on a worker thread, because the event loop also serves the PLC."""

        def run_query() -> T:
            with open_journal(self.journal) as journal:
                return query(journal)

        return await asyncio.to_thread(run_query)

    async def query_json(self, query: Callable[[JournalReader], object]) -> web.Response:
        return web.json_response(await self.read(query))


def get_requested_event(journal: JournalReader, request: web.Request, kind: type[E]) -> E:
    if (event := journal.get_event(request.match_info["id"], kind)) is None:
        raise web.HTTPNotFound(reason=f"no such {getattr(kind, 'kind', 'finding')}")
    return event


def get_requested_run(journal: JournalReader, request: web.Request) -> RunStarted:
    if not (events := journal.get_run_events(request.match_info["id"], RunStarted)):
        raise web.HTTPNotFound(reason="no such run")
    return events[0]


def create_events_response(events: Sequence[Event], **extra_fields: object) -> web.Response:
    event_dicts = [
        event.to_dict() for event in events if event.is_journalled and not isinstance(event, Travel)
    ]
    return web.json_response({**extra_fields, "events": event_dicts})


def parse_int_parameter(request: web.Request, name: str, default: int, max_value: int) -> int:
    text = request.query.get(name) or str(default)
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= max_value):
        raise InputError(f"{name} is {text!r}; expected an integer from 0 to {max_value}")
    return int(text)


def parse_float_parameter(request: web.Request, name: str) -> float:
    try:
        value = float(request.query.get(name, ""))
    except ValueError:
        value = math.nan
    if not abs(value) < 1e10:
        raise InputError(f"{name} is {request.query.get(name)!r}; expected a number within ±1e10")
    return value


def parse_time_parameter(request: web.Request, name: str) -> float | None:
    text = request.query.get(name)
    return to_epoch_seconds(parse_date_to_timestamp(text)) if text else None


def parse_pagination(request: web.Request) -> tuple[int, int]:
    """Return the limit and the offset, in rows."""
    limit = parse_int_parameter(request, "limit", DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
    return limit, limit * parse_int_parameter(request, "page", 0, 10**9)


class ResponseCache:
    """Shares each result between clients, with a TTL that scales with its computation time."""

    def __init__(
        self, min_ttl_s: float, ttl_cost_factor: float = 0, max_entries: int = MAX_CACHE_ENTRIES
    ) -> None:
        self._min_ttl_s, self._ttl_cost_factor, self._max_entries = (
            min_ttl_s,
            ttl_cost_factor,
            max_entries,
        )
        self._entries: dict[object, tuple[float, asyncio.Future[Any]]] = {}

    async def __call__(self, key: object, compute: Callable[[], Awaitable[T]]) -> T:
        expiry_s, future = self._entries.get(key, (0, None))
        if future is None or (future.done() and time.monotonic() > expiry_s):
            self._entries.pop(key, None)
            self._entries[key] = (
                math.inf,
                (future := asyncio.ensure_future(self._compute_entry(key, compute))),
            )
            if len(self._entries) > self._max_entries:
                del self._entries[next(iter(self._entries))]
        value: T = await asyncio.shield(future)
        return value

    async def _compute_entry(self, key: object, compute: Callable[[], Awaitable[T]]) -> T:
        start_s, ttl_s = time.monotonic(), 0.0
        try:
            value = await compute()
            ttl_s = max(self._min_ttl_s, self._ttl_cost_factor * (time.monotonic() - start_s))
            return value
        finally:
            if (entry := self._entries.get(key)) and entry[1] is asyncio.current_task():
                self._entries[key] = time.monotonic() + ttl_s, entry[1]
