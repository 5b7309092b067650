"""Checks the active bundle, the running daemon and its outputs."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from edge.app.config import Config
from edge.app.control_client import send_request
from edge.core.errors import InputError, format_error
from edge.core.faults import FaultCode
from edge.daemon.engine_loader import EngineLoader
from edge.diagnostics.check import Check

DELIVERY_TIMEOUT_S = 5.0


def check_active_bundle(settings: Config) -> Check:
    slots = EngineLoader(settings).slots
    try:
        return Check("bundle", "ok", slots.open(slots.read_table().active).id)
    except (InputError, OSError) as error:
        return Check("bundle", "fault", format_error(error), FaultCode.OTHER_BUNDLE.value.fix)


def check_daemon(settings: Config, test_alarm: bool) -> Iterator[Check]:
    status: dict[str, Any] = send_request(settings.socket, "/api/status")
    if test_alarm:
        alarm = send_request(settings.socket, "/api/test", {})["events"][0]
        yield Check("test alarm", "ok", f"sent as {alarm['id']}")
        deadline_s = time.monotonic() + DELIVERY_TIMEOUT_S
        while time.monotonic() < deadline_s:
            status = send_request(settings.socket, "/api/status")
            if not any(output["waiting"] for output in status["outputs"].values()):
                break
            time.sleep(0.1)
    for fault, code in zip(status["faults"], status["fault_codes"], strict=True):
        yield Check("daemon", "fault", fault, FaultCode[code.upper()].value.fix)
    if not status["faults"]:
        yield Check(
            "daemon", "ok", f"frames are arriving; {status['bundle']} runs on {status['engine']}"
        )
    if status["gpu_fallback"]:
        yield Check(
            "engine",
            "fault",
            "running on the CPU fallback instead of the GPU",
            "see why in `journalctl -u flawd`, and restart",
        )
    for rail, check_distances_m in status["proofs_m"].items():
        descriptions = (
            f"{probe} not in this run" if distance_m is None else f"{probe} {distance_m:g} m back"
            for probe, distance_m in check_distances_m.items()
        )
        yield Check(f"probes on rail {rail}", "ok", f"last proved: {', '.join(descriptions)}")
    for name, output in status["outputs"].items():
        if output["fault"] or (test_alarm and output["waiting"]):
            message = (
                f"{output['fault'] or 'slow'}; {output['waiting']} waiting, "
                f"for {output['oldest_s']:.0f} s"
            )
            yield Check(
                f"output {name}",
                "fault",
                message,
                "check its cable, address and credentials; nothing is lost meanwhile",
            )
        else:
            yield Check(
                f"output {name}", "ok", "the test alarm was delivered" if test_alarm else "no fault"
            )
