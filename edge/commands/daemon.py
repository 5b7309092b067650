"""Commands that run and diagnose the daemon."""

from typing import Annotated

from typer import Exit, Option

from edge.app.default_paths import DEFAULT_CONFIG
from edge.app.table_output import print_table
from edge.commands.options import ConfigOption, JsonOption


def run(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Run the daemon."""
    from edge.app.daemon_process import run_daemon_process

    run_daemon_process(config)


def status(config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """Show the daemon's state. The exit status is 1 while it has a fault."""
    from edge.app.control_client import send_daemon_request

    state = send_daemon_request(config, "/api/status")
    print_table(state, as_json)
    raise Exit(bool(state["faults"]))


def doctor(
    config: ConfigOption = DEFAULT_CONFIG,
    test_alarm: Annotated[
        bool, Option("--test-alarm", help="Send a test alarm through each output.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check the device, and print the cause and the fix of each fault."""
    from edge.diagnostics.checks import print_checks, run_checks

    checks = list(run_checks(config, test_alarm))
    print_checks(checks, as_json)
    raise Exit(any(check.level == "fault" for check in checks))
