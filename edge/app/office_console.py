"""Serves the console on a journal, without a daemon."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from aiohttp import web
from pydantic import TypeAdapter

from edge.console.app import create_office_application, create_tls_context
from edge.core.errors import InputError
from edge.core.toml_config import read_toml
from edge.daemon.settings import ConsoleSettings
from edge.journal.schema import open_secondary_writer


def serve_office_console(
    journal_path: Path, port: int | None, settings_path: Path | None, recordings: Sequence[Path]
) -> None:
    console = (
        read_toml(settings_path, TypeAdapter(ConsoleSettings))
        if settings_path
        else ConsoleSettings()
    )
    if missing_paths := [path for path in (journal_path, *recordings) if not path.exists()]:
        raise InputError(f"{missing_paths[0]}: no such file or directory")
    with open_secondary_writer(journal_path):  # reviews need write access
        pass
    recording_directories, port = (
        [*recordings, journal_path.parent / "recordings"],
        port or console.port,
    )
    host = f"[{console.host}]" if console.host.version == 6 else str(console.host)
    url = f"{'https' if console.certificate else 'http'}://{host}:{port}/"
    web.run_app(
        create_office_application(journal_path, console, recording_directories),
        host=str(console.host),
        port=port,
        ssl_context=create_tls_context(console),
        access_log=None,
        shutdown_timeout=0.5,
        print=lambda _: print(f"The console is at {url}", flush=True),
    )
