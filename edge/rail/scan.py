"""Run the rail inspection over recorded messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

from edge.core.errors import InputError
from edge.core.events import Event, RunEnded, RunStarted, Untested
from edge.core.faults import FaultCode
from edge.core.messages import Echoes, End, Message
from edge.core.protocols import Detector
from edge.link.profile import RailProfile
from edge.rail.inspection import BLOCK_STEPS, RailInspection
from edge.rail.parameters import DEFAULT_RAIL_PARAMETERS, RailParameters
from edge.rail.quality.coverage import CoverageAccumulator

MESSAGE_BATCH_SIZE = 64


def _fill_batch(batch: list[Message], messages: Iterator[Message], batch_size: int) -> None:
    """Append to `batch` in place, so that the messages before an error are not lost."""
    step_count = 0
    for message in islice(messages, batch_size):
        batch.append(message)
        step_count += len(message.position_mm) if isinstance(message, Echoes) else 0
        if step_count >= BLOCK_STEPS:
            return


def _inspect_messages(
    messages: Iterator[Message], inspection: RailInspection, batch_size: int
) -> Iterator[Event]:
    batch: list[Message] = []
    try:
        while True:
            _fill_batch(batch, messages, batch_size)
            if not batch:
                break
            current, batch = batch, []
            yield from inspection.process_messages(current)
            fault = inspection.get_progress().fault
            if fault and fault.code is FaultCode.WRONG_INSTRUMENT:
                raise InputError(str(fault))
    except InputError:  # the messages before the invalid input are still analysed
        yield from inspection.process_messages([*batch, End()])
        raise
    yield from inspection.process_messages([End()])


def scan_rail(
    messages: Iterable[Message],
    profile: RailProfile,
    detector: Detector,
    image_files: bool = False,
    parameters: RailParameters = DEFAULT_RAIL_PARAMETERS,
) -> Iterator[Event]:
    """Yield the events of `messages`.

    Untested events come at the end of their run, because a later pass may fill a gap.
    """
    inspection = RailInspection(profile, detector, image_files, parameters=parameters)
    for event in _inspect_messages(
        iter(messages), inspection, 1 if image_files else MESSAGE_BATCH_SIZE
    ):
        if isinstance(event, RunStarted):
            accumulator = CoverageAccumulator(event)
        elif isinstance(event, RunEnded):
            coverage = accumulator.compute_coverage()
            yield from coverage.untested
            yield accumulator.create_summary(coverage)
        else:
            accumulator.add_event(event)
        if not isinstance(event, Untested):
            yield event
