"""Sends the crew's commands to the daemon, and prints the responses."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter

from edge.app.control_client import send_daemon_request
from edge.core.errors import escape_unprintable
from edge.core.run_config import ReferenceRail
from edge.core.toml_config import read_toml


def start_run(
    config_path: Path, run_config: Mapping[str, object], reference_path: Path | None
) -> None:
    """`reference_path` lists a reference rail's reflectors, and makes the run a reference check."""
    request = dict(run_config)
    if reference_path:
        request |= read_toml(reference_path, TypeAdapter(ReferenceRail)).model_dump()
    print(f"run {send_daemon_request(config_path, '/api/start', request)['run']} started")


def end_run(config_path: Path) -> bool:
    """Return False if the run was a reference check that failed."""
    events = send_daemon_request(config_path, "/api/end", {})["events"]
    print(f"run {events[-1]['run']} ended")
    check = next((event for event in events if event["event"] == "reference"), None)
    if check is None:
        return True
    result = "passed" if check["passed"] else f"FAILED: missed {', '.join(check['missed'])}"
    print(escape_unprintable(f"reference check {result}"))
    return bool(check["passed"])


def add_mark(config_path: Path, text: str, km: float | None, force: bool) -> None:
    events = send_daemon_request(
        config_path, "/api/mark", {"text": text, "km": km, "force": force}
    )["events"]
    landmark = next(event for event in reversed(events) if event["event"] == "landmark")
    print(f"marked at {landmark['position_mm'] / 1000:.3f} m")
