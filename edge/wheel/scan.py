"""The wheel pipeline for recorded revolutions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from edge.core.errors import InputError
from edge.core.events import Event, RunEnded, RunStarted, Verdict, generate_id
from edge.core.messages import AScans, InstrumentSettings, Message
from edge.core.protocols import Detector
from edge.link.profile import WheelProfile
from edge.wheel import reference_check
from edge.wheel.detection.event_builder import WheelJob
from edge.wheel.detection.verdict import JobResult
from edge.wheel.job import WheelJobProcessor
from edge.wheel.parameters import DEFAULT_PARAMETERS, WheelParameters
from edge.wheel.quality.gain_calibration import Calibration
from edge.wheel.recipe import Recipe, is_valid_diameter

VERDICTS_BY_SEVERITY = ("not_ok", "not_decidable", "ok")


@dataclass(frozen=True)
class ChannelGroup:
    """The channels of one probe setup. A file may hold several groups for the same wheel."""

    messages: Iterable[Message]
    profile: WheelProfile
    name: str | None = None


def _inspect_group(group: ChannelGroup, detector: Detector, job: WheelJob) -> JobResult:
    stream, leading_messages = iter(group.messages), []
    for message in stream:
        leading_messages.append(message)
        if isinstance(message, InstrumentSettings) and is_valid_diameter(message.diameter_mm):
            job = replace(job, recipe=job.recipe.adjust_to_diameter(message.diameter_mm or 0))
        if isinstance(message, AScans):
            break
    processor = WheelJobProcessor(group.profile, detector, job)
    processor.process_messages(chain(leading_messages, stream))
    return processor.finish_job()


def calibrate_from_reference(
    group: ChannelGroup,
    detector: Detector,
    recipe: Recipe,
    parameters: WheelParameters = DEFAULT_PARAMETERS,
) -> Calibration:
    """Return the calibration from a recording of the recipe's reference wheel."""
    if not recipe.reflectors:
        raise InputError("the recipe lists no reflectors of its reference wheel")
    job_result = _inspect_group(
        group, detector, WheelJob(recipe, reference=True, parameters=parameters)
    )
    if reasons := reference_check.get_inconclusive_reasons(job_result):
        raise InputError(f"the reference wheel is not decidable: {reasons[0]}")
    evaluation = reference_check.evaluate_reference_wheel(job_result, (), None)
    if evaluation.calibration is None:
        raise InputError(f"the reference wheel's check missed {'; '.join(evaluation.failures)}")
    return evaluation.calibration


def _merge_verdicts(verdicts: Sequence[Verdict]) -> Verdict:
    """Return the worst verdict with the deepest cut, or no cut if any group is inconclusive."""
    ranked = sorted(
        verdicts,
        key=lambda verdict: (VERDICTS_BY_SEVERITY.index(verdict.verdict), -(verdict.cut_mm or 0)),
    )
    worst = replace(
        ranked[0],
        reasons=tuple(reason for verdict in ranked for reason in verdict.reasons),
        findings=sum(verdict.findings for verdict in verdicts),
    )
    if any(verdict.verdict != "ok" and not verdict.cut_mm for verdict in verdicts):
        return replace(worst, cut_mm=None, diameter_after_mm=None, action=None)
    return (
        replace(worst, action="scrap")
        if any(verdict.action == "scrap" for verdict in ranked)
        else worst
    )


def scan_groups(
    groups: Sequence[ChannelGroup],
    detector: Detector,
    recipe: Recipe,
    calibration: Calibration | None = None,
    parameters: WheelParameters = DEFAULT_PARAMETERS,
) -> Iterator[Event]:
    """Yield the events for one wheel. Its holes count as missing only if no group finds them."""
    run, name = generate_id(), groups[0].profile.name
    yield RunStarted(
        run=run,
        task="wheel",
        instrument=name,
        bundle=detector.bundle_id,
        about={"recipe": recipe.name},
    )
    verdicts, verdicts_ignoring_holes, has_holes = [], [], False
    for group in groups:
        job = WheelJob(recipe, id=run, calibration=calibration, parameters=parameters)
        job_result = _inspect_group(group, detector, job)
        yield from (replace(alarm, group=group.name) for alarm in job_result.alarms)
        yield from job_result.other_events
        other_reasons = [
            reason for reason in job_result.inconclusive_reasons if reason.code != "holes"
        ]
        has_holes |= len(other_reasons) == len(job_result.inconclusive_reasons)
        verdicts.append(job_result.decide_verdict())
        verdicts_ignoring_holes.append(
            replace(job_result, inconclusive_reasons=other_reasons).decide_verdict()
        )
    yield from (
        _merge_verdicts(verdicts_ignoring_holes if has_holes else verdicts),
        RunEnded(run=run),
    )
