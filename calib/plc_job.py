"""Runs one wheel job against a cell, in the role of its PLC."""

from contextlib import closing
from typing import Any

from calib.plc import PlcSimulator
from edge.core.errors import InputError
from edge.core.events import Acceptance
from edge.core.run_config import Side
from edge.link.transports import Address
from edge.wheel.plc.handshake import FORCE, REFERENCE, VERDICTS, WHEEL

RESULT_TIMEOUT_S = 600


def run_plc_job(
    host_and_port: str,
    *,
    job_number: int,
    wheel_id: str,
    recipe_number: int,
    wheelset_id: str,
    side: Side | None,
    datum_deg: float | None,
    is_reference: bool,
    forced_verdict: Acceptance | None,
) -> dict[str, Any]:
    """Start the job, wait for its result, acknowledge it and return it."""
    if not (wheel_id + wheelset_id).isascii() or max(len(wheel_id), len(wheelset_id)) > 16:
        raise InputError("--wheel and --wheelset take up to 16 ASCII characters")
    job_kind = REFERENCE if is_reference else WHEEL
    if forced_verdict:
        job_kind = FORCE + VERDICTS[forced_verdict]
    address = Address.from_url(f"tcp://{host_and_port}")
    with closing(PlcSimulator(address.host_or_path, address.port_or_baud)) as plc:
        plc.start_job(job_number, wheel_id, recipe_number, job_kind, wheelset_id, side, datum_deg)
        return plc.wait_for_result(RESULT_TIMEOUT_S)
