"""Runs all checks, ordered so that a fault comes before those that it can cause."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from edge.app.config import load_config
from edge.app.control_client import NotRunningError
from edge.app.table_output import print_table
from edge.core.errors import InputError, format_error
from edge.diagnostics.check import Check
from edge.diagnostics.cpu import check_cpu_engine
from edge.diagnostics.daemon import check_active_bundle, check_daemon
from edge.diagnostics.gpu import check_gpu
from edge.diagnostics.machine import check_machine
from edge.diagnostics.ports import check_ports


def run_checks(config_path: Path, test_alarm: bool) -> Iterator[Check]:
    try:
        settings = load_config(config_path)
    except InputError as error:
        yield Check(
            "configuration", "fault", format_error(error), "correct it; see docs/configuration.md"
        )
        return
    yield from check_gpu(settings)
    yield check_cpu_engine(settings)
    yield from check_ports(settings)
    yield from check_machine(settings)
    yield check_active_bundle(settings)
    try:
        yield from check_daemon(settings, test_alarm)
    except NotRunningError:
        yield Check(
            "daemon",
            "fault",
            "not running",
            "`systemctl start flawd`; if it stops again, see `journalctl -u flawd`",
        )
    except InputError as error:
        yield Check(
            "daemon", "fault", format_error(error), "use sudo, or `systemctl restart flawd`"
        )


def print_checks(checks: Sequence[Check], as_json: bool) -> None:
    if as_json:
        print_table({"checks": [asdict(check) for check in checks]}, as_json=True)
        return
    for check in checks:
        check.print_result()
