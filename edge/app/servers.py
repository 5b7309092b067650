"""Runs the control socket, the console and Modbus on the daemon's single asyncio thread."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from edge.app.sockets import get_fallback_address, get_peer_uid, open_socket_address
from edge.console.app import (
    create_console_application,
    create_control_application,
    create_tls_context,
)
from edge.console.auth import create_error_response
from edge.console.live_view import LiveContext
from edge.core.errors import InputError

POLL_INTERVAL_S = 0.1
log = logging.getLogger(__name__)


@web.middleware
async def _require_owner(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection = request.get_extra_info("socket")
    if connection is None or get_peer_uid(connection) not in (0, os.geteuid()):
        return create_error_response(403, "permission denied: use sudo")
    return await handler(request)


async def _start_runner(application: web.Application, stack: AsyncExitStack) -> web.AppRunner:
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    return runner


async def _start_control_server(live_context: LiveContext, stack: AsyncExitStack) -> None:
    path = live_context.daemon.settings.socket
    try:
        with open_socket_address(path) as address:
            await web.UnixSite(
                await _start_runner(create_control_application(live_context), stack), address
            ).start()
        path.chmod(0o660)
    except OSError as error:
        log.error("cannot create %s, so only root can send commands: %s", path, error.strerror)
        runner = await _start_runner(
            create_control_application(live_context, _require_owner), stack
        )
        await web.UnixSite(runner, get_fallback_address(path)).start()


async def _start_console_server(live_context: LiveContext, stack: AsyncExitStack) -> None:
    console = live_context.daemon.settings.console
    try:
        runner = await _start_runner(create_console_application(live_context), stack)
        await web.TCPSite(
            runner, str(console.host), console.port, ssl_context=create_tls_context(console)
        ).start()
    except (OSError, InputError) as error:  # inspection continues without the console
        log.error("no console: %s", error)


@contextmanager
def run_servers(live_context: LiveContext) -> Iterator[None]:
    daemon, plc = live_context.daemon, live_context.plc
    started: Future[None] = Future()
    stopped = threading.Event()

    async def serve_until_stopped() -> None:
        async with AsyncExitStack() as stack:
            try:
                await _start_control_server(live_context, stack)
                if plc:
                    stack.push_async_callback((await plc.start_server()).shutdown)
            except (OSError, InputError) as error:
                if started.done():
                    raise
                started.set_exception(error)
                return
            if daemon.settings.console.port:
                await _start_console_server(live_context, stack)
            if not started.done():
                started.set_result(None)
            while not stopped.is_set():
                await asyncio.sleep(POLL_INTERVAL_S)

    thread = daemon.threads.start("servers", lambda: asyncio.run(serve_until_stopped()))
    started.result()
    try:
        yield
    finally:
        stopped.set()
        thread.join(2)
