"""The console and its JSON API, on a device or in an office. docs/console.md lists the routes."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Sequence
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from pydantic import ValidationError

from edge.bundle.archive import MAX_BYTES
from edge.console.auth import create_auth_middleware, create_error_response
from edge.console.live_api import LiveApi
from edge.console.live_view import LiveContext
from edge.console.records_api import RecordsApi
from edge.console.request_context import RequestContext
from edge.console.review_api import ReviewApi
from edge.console.viewer_api import ViewerApi
from edge.core.errors import EngineError, InputError, convert_validation_error, format_error
from edge.core.events import Event
from edge.daemon.settings import ConsoleSettings
from edge.journal.run_import import append_annotations

STATIC_DIRECTORY = Path(__file__).parent / "static"
MAX_REQUEST_BYTES = 64 << 10
MAX_IDEMPOTENCY_KEYS = 256


@web.middleware
async def _handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        return create_error_response(error.status, error.reason)
    except ValidationError as error:
        return create_error_response(
            400, format_error(convert_validation_error("the request", error))
        )
    except (InputError, EngineError, OSError) as error:
        return create_error_response(400, format_error(error))


def _create_idempotency_middleware() -> Middleware:
    """Replay the first response when an identical POST repeats its Idempotency-Key."""
    responses: dict[tuple[str, str, int], asyncio.Future[web.StreamResponse]] = {}

    @web.middleware
    async def deduplicate_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "POST" or not (
            idempotency_key := request.headers.get("Idempotency-Key")
        ):
            return await handler(request)
        # The body is read first, so that an interrupted upload has no effect.
        key = request.path, idempotency_key, hash(await request.read())
        if key not in responses:
            responses[key] = asyncio.ensure_future(handler(request))
            if len(responses) > MAX_IDEMPOTENCY_KEYS:
                del responses[next(iter(responses))]
        try:
            first_response = await asyncio.shield(responses[key])
        except Exception:  # a rejected request may be corrected and retried
            responses.pop(key, None)
            raise
        assert isinstance(first_response, web.Response)
        return web.Response(body=first_response.body, content_type=first_response.content_type)

    return deduplicate_request


async def _serve_index(_: web.Request) -> web.FileResponse:
    return web.FileResponse(STATIC_DIRECTORY / "index.html")


def _create_application(
    context: RequestContext,
    live_context: LiveContext | None,
    middlewares: Sequence[Middleware],
    max_request_bytes: int,
) -> web.Application:
    app = web.Application(
        middlewares=[*middlewares, _handle_errors, _create_idempotency_middleware()],
        client_max_size=max_request_bytes,
    )
    app.add_routes([web.get("/", _serve_index), web.static("/static", STATIC_DIRECTORY)])
    for api in (ReviewApi(context), RecordsApi(context), ViewerApi(context, live_context)):
        app.add_routes(api.get_routes())
    return app


def _create_login_middleware(settings: ConsoleSettings) -> Middleware:
    return create_auth_middleware(
        settings.token, (STATIC_DIRECTORY / "login.html").read_text(encoding="utf-8")
    )


def _create_request_context(live_context: LiveContext) -> RequestContext:
    daemon, settings = live_context.daemon, live_context.daemon.settings

    async def record_events(events: Sequence[Event]) -> list[Event]:
        return await asyncio.wrap_future(daemon.submit_task(lambda: list(events)))

    return RequestContext(
        settings.journal, record_events, [settings.state / "recordings"], is_device=True
    )


def create_console_application(live_context: LiveContext) -> web.Application:
    context = _create_request_context(live_context)
    app = _create_application(
        context,
        live_context,
        [_create_login_middleware(live_context.daemon.settings.console)],
        MAX_REQUEST_BYTES,
    )
    app.add_routes(LiveApi(live_context, context).get_routes())
    return app


def create_control_application(
    live_context: LiveContext, *middlewares: Middleware
) -> web.Application:
    """Create the Unix socket's application, the only one that can replace the engine.

    The socket's file mode controls access.
    """
    context = _create_request_context(live_context)
    app, live_api = (
        _create_application(context, live_context, middlewares, MAX_BYTES),
        LiveApi(live_context, context),
    )
    app.add_routes([*live_api.get_routes(), *live_api.get_control_routes()])
    return app


def create_office_application(
    journal_path: Path, settings: ConsoleSettings, recordings: Sequence[Path]
) -> web.Application:
    async def record_events(events: Sequence[Event]) -> list[Event]:
        return await asyncio.to_thread(append_annotations, journal_path, events)

    async def get_live_view(_: web.Request) -> web.Response:
        return web.json_response({"office": journal_path.name})

    context = RequestContext(journal_path, record_events, recordings, is_device=False)
    app = _create_application(
        context, None, [_create_login_middleware(settings)], MAX_REQUEST_BYTES
    )
    app.router.add_get("/api/live", get_live_view)
    return app


def create_tls_context(settings: ConsoleSettings) -> ssl.SSLContext | None:
    if settings.certificate is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.certificate, settings.key, password="")
    except ssl.SSLError as error:
        raise InputError(
            f"{settings.certificate}: no PEM certificate that matches console.key, "
            "or that key has a password"
        ) from error
    return context
