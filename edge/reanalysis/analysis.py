"""Analysis of one recording. The same function runs on a local core or a cluster worker."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from edge.app.file_scanner import DetectorCache, Scanner
from edge.bundle.archive import load_built_in_bundle, open_bundle
from edge.core.digest import compute_short_digest
from edge.core.errors import InputError
from edge.core.events import (
    Event,
    ReferenceCheckResult,
    RunEnded,
    RunStarted,
    Travel,
    Verdict,
    WheelAlarm,
)
from edge.files.reader import read_file
from edge.journal.run_import import RunBatch
from edge.link.profile import Profile, load_profile
from edge.reanalysis.archive import Recording
from edge.reanalysis.run_lookup import insert_commands
from edge.wheel.recipe import Recipe, load_recipe

EVENT_REFERENCE_FIELDS = ("of", "escalates")  # fields that hold the id of another event


@dataclass(frozen=True)
class AnalysisConfig:
    """All inputs that determine the results, apart from the recording."""

    bundle: Path | None
    profile: Profile | None
    recipe: Recipe | None
    reference: Path | None
    digest: str

    @staticmethod
    def from_options(
        bundle: Path | None, instrument: str | None, recipe: Path | None, reference: Path | None
    ) -> AnalysisConfig:
        profile = load_profile(instrument) if instrument else None
        wheel_recipe = load_recipe(recipe) if recipe else None
        config = AnalysisConfig(
            bundle and bundle.resolve(),
            profile,
            wheel_recipe,
            reference and reference.resolve(),
            "",
        )
        return replace(config, digest=config.compute_digest())

    def compute_digest(self) -> str:
        bundles = (
            [open_bundle(self.bundle)]
            if self.bundle
            else [load_built_in_bundle("rail"), load_built_in_bundle("wheel")]
        )
        parts = [version("flawd"), *(bundle.id for bundle in bundles)]
        parts += [model.model_dump_json() for model in (self.profile, self.recipe) if model]
        parts += [self.reference.name] if self.reference else []
        return compute_short_digest(" ".join(parts).encode())


@dataclass(frozen=True)
class ReanalysisJob:
    recording: Recording
    config: AnalysisConfig
    directory: Path  # base directory of the recording's relative paths

    def derive_run_id(self, run_index: int) -> str:
        """Return a deterministic run id, so that a repeated analysis is stored only once."""
        return compute_short_digest(
            f"{self.recording.fingerprint} {self.config.digest} {run_index}".encode()
        )


@lru_cache(maxsize=64)
def _get_scanner(config: AnalysisConfig, thread_id: int) -> Scanner:
    if config.compute_digest() != config.digest:
        raise InputError(
            "this worker has another release of flawd, or another bundle; expected configuration "
            f"digest {config.digest}"
        )
    bundle = open_bundle(config.bundle) if config.bundle else None
    return DetectorCache(bundle, "cpu").create_scanner(
        config.profile, config.recipe, config.reference
    )


def _scan_recording(job: ReanalysisJob) -> Iterator[Event]:
    recording, config = job.recording, job.config
    scanner = _get_scanner(config, threading.get_ident())
    first_path, *continuation_paths = (job.directory / path for path in recording.files)
    for original in recording.original_runs:
        recipe_name = original.began.about.get("recipe")
        if recipe_name and recipe_name != (config.recipe and config.recipe.name):
            raise InputError(
                f"this wheel was inspected by the recipe {recipe_name}: give that as --recipe"
            )
    if first_path.suffix.lower() == ".nde":
        return scanner(first_path)
    profile, messages = read_file(first_path, config.profile, *continuation_paths)
    return scanner.inspect_messages(profile, insert_commands(messages, recording.original_runs))


def _split_into_runs(events: Iterable[Event]) -> Iterator[list[Event]]:
    run_events: list[Event] = []
    for event in events:
        if event.is_journalled and event.id:
            run_events.append(event)
        if isinstance(event, RunEnded):
            yield run_events
            run_events = []


def _apply_wheel_metadata(event: Event, metadata: dict[str, Any]) -> Event:
    if isinstance(event, WheelAlarm):
        angle_deg = round(event.angle_deg + metadata.get("datum_deg", 0), 1) % 360
        return replace(event, wheel=metadata.get("wheel"), angle_deg=angle_deg)
    if isinstance(event, Verdict):
        wheel_fields: dict[str, Any] = {
            key: metadata.get(key) for key in ("wheel", "wheelset", "side", "job")
        }
        return replace(event, **wheel_fields)
    return event


def _assign_stable_ids(job: ReanalysisJob, run_index: int, events: list[Event]) -> Iterator[Event]:
    """Yield `events` with the original timestamp and ids derived from recording and config."""
    recording, run_id = job.recording, job.derive_run_id(run_index)
    original_start = (
        recording.original_runs[run_index].began
        if run_index < len(recording.original_runs)
        else None
    )
    stored_events = [event for event in events if not isinstance(event, Travel)]
    stable_ids = {
        event.id: compute_short_digest(f"{run_id} {index}".encode())
        for index, event in enumerate(stored_events)
    }
    for event in events:
        replacements: dict[str, Any] = {
            key: stable_ids.get(getattr(event, key))
            for key in EVENT_REFERENCE_FIELDS
            if hasattr(event, key)
        }
        if isinstance(event, RunStarted):
            metadata = (
                event.about
                | (original_start.about if original_start else {})
                | {"file": recording.files[0].name}
            )
            source_id = f"{recording.id}-{run_index}" if run_index else recording.id
            replacements = {
                "about": metadata,
                "reanalyses": original_start.run if original_start else source_id,
            }
        elif isinstance(event, ReferenceCheckResult):
            replacements = {"found": tuple(stable_ids[alarm_id] for alarm_id in event.found)}
        time = original_start.time if original_start else recording.time
        event = replace(
            event, id=stable_ids.get(event.id, ""), run=run_id, time=time, **replacements
        )
        yield _apply_wheel_metadata(event, original_start.about) if original_start else event


def analyse_recording(job: ReanalysisJob) -> list[RunBatch]:
    return [
        RunBatch.from_events(
            run := job.derive_run_id(run_index),
            (run, 0),
            _assign_stable_ids(job, run_index, events),
        )
        for run_index, events in enumerate(_split_into_runs(_scan_recording(job)))
    ]
