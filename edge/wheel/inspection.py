"""The wheel inspection, which runs a PLC's jobs. Acceptance needs a passed reference check."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pydantic import Field

from edge.core.array_types import Pixels
from edge.core.digest import compute_short_digest
from edge.core.errors import InputError
from edge.core.events import (
    Acceptance,
    Event,
    ReferenceCheckResult,
    RunEnded,
    RunStarted,
    Untested,
    UntestedReason,
    Verdict,
    VerdictReason,
)
from edge.core.faults import Fault, FaultCode
from edge.core.messages import Command, InstrumentSettings, Message
from edge.core.persistent_state import PersistentState
from edge.core.protocols import Detector, RunHistoryReader
from edge.core.status import Progress
from edge.link import instrument_check
from edge.link.profile import WheelProfile
from edge.wheel import reference_check
from edge.wheel.bscan.polar_map import draw_alarm_markers, render_polar_map
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.detection.event_builder import WheelJob
from edge.wheel.detection.verdict import JobResult
from edge.wheel.job import WheelJobProcessor
from edge.wheel.parameters import DEFAULT_PARAMETERS, WheelParameters
from edge.wheel.plc import handshake
from edge.wheel.plc.handshake import StartJob, StopJob
from edge.wheel.quality.gain_calibration import Calibration
from edge.wheel.recipe import Recipe

STATE_KEY = "wheel"
RESTART_REASON = VerdictReason("restart", "the daemon stopped during the job")
NO_REFERENCE_REASON = VerdictReason(
    "no_reference", "no reference wheel has passed with this bundle and recipe"
)
NO_RUNS_MESSAGE = "a wheel cell has no runs: its PLC starts each job"


class Baseline(PersistentState):
    """The reflectors' peak levels in the first passed check with one recipe and profile."""

    setup: str
    heights: list[float]


class CellState(PersistentState):
    """The state that survives a restart. Each dictionary is keyed by recipe number."""

    proofs: dict[int, str] = Field(default_factory=dict)  # setup digest of the last passed check
    passed: dict[int, list[str]] = Field(default_factory=dict)  # wheels accepted since that check
    passed_runs: dict[int, list[str]] = Field(default_factory=dict)  # the job ids of those wheels
    calibrations: dict[int, Calibration] = Field(default_factory=dict)
    baselines: dict[int, Baseline] = Field(default_factory=dict)
    missed: dict[int, str] = Field(default_factory=dict)  # failures of the last check
    gain_db: float | None = None  # as last reported by the instrument
    open_job: StartJob | None = None


def _create_unscanned_events(
    request: StartJob, acceptance: Acceptance, reason: VerdictReason
) -> list[Event]:
    verdict = Verdict(
        run=request.id,
        verdict=acceptance,
        code=reason.code,
        reasons=(str(reason),),
        wheel=request.wheel,
        wheelset=request.wheelset,
        side=request.side,
        job=request.number,
        test=True if reason.code == "forced" else None,
    )
    return [verdict, RunEnded(run=request.id)]


class WheelInspection:
    def __init__(
        self,
        profile: WheelProfile,
        detector: Detector,
        recipes: Sequence[Recipe],
        commissioning: bool = False,
        parameters: WheelParameters = DEFAULT_PARAMETERS,
    ) -> None:
        self._parameters = parameters
        self._profile, self._detector, self._commissioning = profile, detector, commissioning
        self._recipes = {recipe.number: recipe for recipe in recipes}
        self._state, self._instrument_check = CellState(), instrument_check.InstrumentCheck(profile)
        self._processor: WheelJobProcessor | None = None
        self._latest_revolution: Revolution | None = None
        self._latest_job_id: str | None = None
        self._window_count = 0

    def _compute_setup_digest(self, recipe_number: int, bundle_id: str) -> str:
        texts = (
            bundle_id,
            self._recipes[recipe_number].model_dump_json(),
            self._profile.model_dump_json(),
        )
        return compute_short_digest("".join(texts).encode())

    def _has_passed_reference(self, recipe_number: int, bundle_id: str) -> bool:
        return self._state.proofs.get(recipe_number) == self._compute_setup_digest(
            recipe_number, bundle_id
        )

    def handle_plc_request(self, request: StartJob | StopJob) -> list[Event]:
        """Start or stop a job, as requested through the PLC handshake."""
        if isinstance(request, StopJob):
            is_running = self._processor and self._processor.job.id == request.id
            return self._finish_job(request.reason) if is_running else []
        events = self._finish_job(handshake.SUPERSEDED_REASON)
        self._latest_revolution, self._latest_job_id = None, request.id
        recipe = self._recipes.get(request.recipe)
        name = recipe.name if recipe else None
        optional_fields = {
            "wheelset": request.wheelset,
            "side": request.side,
            "datum_deg": request.datum_deg,
        }
        optional_fields |= {
            "diameter_mm": request.diameter_mm or (recipe.diameter_mm if recipe else None),
            "back_wall_mm": recipe.back_wall_mm if recipe else None,
            "reference": request.kind == handshake.REFERENCE or None,
        }
        present_fields = {key: value for key, value in optional_fields.items() if value is not None}
        started_event = RunStarted(
            run=request.id,
            task="wheel",
            instrument=self._profile.name,
            bundle=self._detector.bundle_id,
            about={"wheel": request.wheel, "job": request.number, "recipe": name} | present_fields,
        )
        return [*events, started_event, *self._start_job(request, recipe)]

    def _start_job(self, request: StartJob, recipe: Recipe | None) -> list[Event]:
        def reject_job(reason: VerdictReason) -> list[Event]:
            return _create_unscanned_events(request, "not_decidable", reason)

        forced_verdicts = {
            handshake.FORCE + code: verdict for verdict, code in handshake.VERDICTS.items()
        }
        if request.kind in forced_verdicts and self._commissioning:
            return _create_unscanned_events(
                request, forced_verdicts[request.kind], VerdictReason("forced", "by the test PLC")
            )
        if recipe is None or request.kind not in (handshake.WHEEL, handshake.REFERENCE):
            return reject_job(VerdictReason("bad_job", "no such recipe or kind of job"))
        max_deviation_mm = self._parameters.revolution.max_diameter_deviation_mm
        if request.diameter_mm and abs(request.diameter_mm - recipe.diameter_mm) > max_deviation_mm:
            return reject_job(VerdictReason("bad_job", "the diameter is not this recipe's"))
        if request.wrong:
            return reject_job(VerdictReason("bad_job", request.wrong))
        if fault := self._instrument_check.get_fault():
            return reject_job(VerdictReason("instrument", str(fault)))
        is_reference = request.kind == handshake.REFERENCE
        is_calibrated = (
            self._has_passed_reference(recipe.number, self._detector.bundle_id) and not is_reference
        )
        job = WheelJob(
            recipe.adjust_to_diameter(request.diameter_mm or recipe.diameter_mm),
            request.number,
            request.wheel,
            is_reference,
            request.id,
            self._state.calibrations[recipe.number] if is_calibrated else None,
            request.wheelset,
            request.side,
            request.datum_deg,
            self._parameters,
        )
        self._processor = WheelJobProcessor(self._profile, self._detector, job, self._state.gain_db)
        self._state.open_job, self._latest_revolution = request, self._processor.revolution
        return []

    def process_messages(self, messages: Sequence[Message]) -> list[Event]:
        for message in messages:
            self._instrument_check.handle_message(message)
            if isinstance(message, InstrumentSettings) and message.gain_db is not None:
                self._state.gain_db = message.gain_db
        if self._processor is None:
            return []
        self._processor.process_messages(messages)
        return self._finish_job(None) if self._processor.is_finished else []

    def _finish_job(self, reason: VerdictReason | None) -> list[Event]:
        processor, self._processor, self._state.open_job = self._processor, None, None
        if processor is None:
            return []
        job_result = processor.finish_job(reason)
        self._window_count += processor.image_count
        result = (
            self._evaluate_reference_job(job_result)
            if job_result.job.reference
            else self._decide_verdict(job_result)
        )
        return [
            *job_result.alarms,
            *job_result.other_events,
            result,
            RunEnded(run=job_result.job.id),
        ]

    def _decide_verdict(self, job_result: JobResult) -> Verdict:
        verdict, job = job_result.decide_verdict(), job_result.job
        if verdict.verdict != "ok":
            return verdict
        if not self._has_passed_reference(job.recipe.number, job_result.bundle_id):
            return job_result.create_verdict("not_decidable", [NO_REFERENCE_REASON])
        self._state.passed_runs.setdefault(job.recipe.number, []).append(job.id)
        self._state.passed.setdefault(job.recipe.number, []).append(
            job.wheel or f"job {job.number}"
        )
        return verdict

    def _evaluate_reference_job(self, job_result: JobResult) -> ReferenceCheckResult | Verdict:
        """Evaluate a reference job. It never yields an ok verdict, since the wheel has flaws."""
        if reasons := reference_check.get_inconclusive_reasons(job_result):
            return job_result.create_verdict("not_decidable", reasons)
        recipe, state = job_result.job.recipe, self._state
        recipe_number, setup_digest = (
            recipe.number,
            self._compute_setup_digest(recipe.number, bundle_id=""),
        )
        baseline = state.baselines.get(recipe_number)
        baseline_levels = baseline.heights if baseline and baseline.setup == setup_digest else []
        evaluation = reference_check.evaluate_reference_wheel(
            job_result, baseline_levels, state.gain_db
        )
        result = ReferenceCheckResult(
            run=job_result.job.id,
            passed=not evaluation.failures,
            bundle=job_result.bundle_id,
            found=tuple(alarm.id for alarm in evaluation.matched_alarms),
            missed=tuple(evaluation.failures),
            recipe=recipe.name,
        )
        if evaluation.calibration is None:
            state.proofs.pop(recipe_number, None)
            state.missed[recipe_number] = "; ".join(evaluation.failures)
            wheels, runs = (
                tuple(by_recipe.get(recipe_number, ()))
                for by_recipe in (state.passed, state.passed_runs)
            )
            return replace(result, in_doubt=wheels, runs_in_doubt=runs)
        state.proofs[recipe_number] = self._compute_setup_digest(
            recipe_number, job_result.bundle_id
        )
        state.calibrations[recipe_number] = evaluation.calibration
        state.baselines[recipe_number] = Baseline(
            setup=setup_digest, heights=baseline_levels or evaluation.peak_levels
        )
        for by_recipe in (state.passed, state.passed_runs, state.missed):
            by_recipe.pop(recipe_number, None)
        return result

    def validate_command(self, command: Command) -> None:
        raise InputError(NO_RUNS_MESSAGE)

    def execute_command(self, command: Command) -> list[Event]:
        raise InputError(NO_RUNS_MESSAGE)

    def handle_pause(self) -> list[Event]:
        """Finish the job only if it is complete, because a wheel may pause mid-revolution."""
        return (
            self._finish_job(None)
            if self._processor and self._processor.revolution.is_complete
            else []
        )

    def handle_interruption(self, reason: UntestedReason) -> list[Event]:
        if reason == "restart":
            return self._finish_job(RESTART_REASON)
        if (
            self._processor
            and self._processor.has_started
            and not self._processor.revolution.is_complete
        ):
            return self._finish_job(
                VerdictReason("lost_frames", "the link was lost during the turn")
            )
        return self.handle_pause()

    def get_progress(self) -> Progress:
        bundle, failures = self._detector.bundle_id, self._state.missed
        unverified_recipes = {
            number: recipe.name
            for number, recipe in self._recipes.items()
            if not self._has_passed_reference(number, bundle)
        }
        failure_texts = [
            f"{failures[number]} ({name})"
            for number, name in unverified_recipes.items()
            if number in failures
        ]
        fault = self._instrument_check.get_fault()
        if failure_texts:
            fault = fault or Fault(FaultCode.REFERENCE_FAILED, "; ".join(failure_texts))
        elif unverified_recipes:
            fault = fault or Fault(FaultCode.REFERENCE_DUE, ", ".join(unverified_recipes.values()))
        return Progress(
            run=self._latest_job_id,
            window_count=self._window_count,
            fault=fault,
            instrument=self._instrument_check.name,
            is_busy=self._processor is not None,
            needs_reference=tuple(unverified_recipes.values()),
        )

    def get_live_image(self, rail: int) -> Pixels | None:
        revolution = self._latest_revolution
        return draw_alarm_markers(render_polar_map(revolution), revolution) if revolution else None

    def get_revolution(self, job: str) -> Revolution | None:
        """Return the revolution of `job` if that is the latest job. Callable from any thread."""
        revolution = self._latest_revolution
        return (
            revolution
            if job == self._latest_job_id and revolution is self._latest_revolution
            else None
        )

    def save_state(self) -> dict[str, str]:
        return {STATE_KEY: self._state.model_dump_json()} | self._instrument_check.save_state()

    def restore_state(self, saved: Mapping[str, str], history: RunHistoryReader) -> list[Event]:
        self._instrument_check.restore_state(saved.get(instrument_check.STATE_KEY))
        self._state = CellState.model_validate_json(saved.get(STATE_KEY) or "{}")
        request, self._state.open_job = self._state.open_job, None
        if request is None:
            return []
        # The check may have failed while the disk could not record the failure.
        if request.kind == handshake.REFERENCE:
            self._state.proofs.pop(request.recipe, None)
        recipe = self._recipes.get(request.recipe, Recipe())
        circumference_mm = recipe.get_step_count(self._profile) * self._profile.step_mm
        untested = Untested(
            run=request.id,
            reason="restart",
            from_mm=0,
            to_mm=circumference_mm,
            from_deg=0,
            to_deg=360,
        )
        return [untested, *_create_unscanned_events(request, "not_decidable", RESTART_REASON)]
