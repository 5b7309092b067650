"""The events that `flawd scan` and `flawd.scan_file` report for a file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from edge.app.file_scanner import DetectorCache, Scanner
from edge.bundle.archive import load_bundle
from edge.bundle.detector import BackendChoice
from edge.core.events import (
    Alarm,
    CoverageSummary,
    Event,
    Indication,
    Landmark,
    SuppressedCandidate,
    Untested,
    Verdict,
)
from edge.link.profile import load_profile
from edge.wheel.recipe import load_recipe

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class ScanSummary(Event):
    """The last event of a scan. A wheel has no inspected_mm or untested_mm."""

    kind = "summary"
    alarms: int
    inspected_mm: float | None = None
    untested_mm: float | None = None
    bundle: str
    engine: str
    trained_on: str


def _is_reported(event: Event, explain: bool) -> bool:
    if isinstance(event, Landmark):
        return event.text is not None  # an operator's mark
    return isinstance(event, Alarm | Untested | Verdict) or (
        explain and isinstance(event, Indication | SuppressedCandidate)
    )


def select_scan_events(
    events: Iterable[Event], detectors: DetectorCache, explain: bool
) -> Iterator[Event]:
    """Keep the pipeline's events that are reported, and append a ScanSummary."""
    alarm_count, coverages = 0, []
    for event in events:
        alarm_count += isinstance(event, Alarm)
        if isinstance(event, CoverageSummary):
            coverages.append(event)
        if _is_reported(event, explain):
            yield event
    detector = detectors.latest_detector
    assert detector
    yield ScanSummary(
        alarms=alarm_count,
        inspected_mm=round(sum(run.inspected_mm for run in coverages), 1) if coverages else None,
        untested_mm=round(sum(run.untested_mm for run in coverages), 1) if coverages else None,
        bundle=detector.bundle_id,
        engine=detector.name,
        trained_on=detector.spec.origin,
    )


@contextmanager
def open_scanner(
    instrument: PathLike | None,
    bundle: PathLike | None,
    backend: BackendChoice,
    recipe: PathLike | None,
    reference: PathLike | None,
) -> Iterator[tuple[Scanner, DetectorCache]]:
    profile = load_profile(os.fspath(instrument)) if instrument else None
    wheel_recipe = load_recipe(Path(recipe)) if recipe else None
    with closing(DetectorCache(load_bundle(bundle) if bundle else None, backend)) as detectors:
        reference_path = Path(reference) if reference else None
        yield detectors.create_scanner(profile, wheel_recipe, reference_path), detectors


def scan_file(
    path: PathLike,
    instrument: PathLike | None = None,
    *,
    bundle: PathLike | None = None,
    backend: BackendChoice = "auto",
    recipe: PathLike | None = None,
    reference: PathLike | None = None,
    explain: bool = False,
) -> list[Event]:
    """Run the daemon's pipeline over a recorded file, as `flawd scan` does.

    Args:
        path: A recording, .a31 file, echo list, .nde file, image or directory of images.
        instrument: A built-in profile's name, or a profile file. A recording names its own.
        bundle: A bundle file. The default is the built-in bundle for the instrument's task.
        backend: "tensorrt", "cpu", or "auto" for TensorRT where there is a GPU.
        recipe: A wheel's recipe file.
        reference: A recording of the recipe's reference wheel.
        explain: Also return indications, and the candidates that were merged or explained.

    Returns:
        Alarms, untested intervals, operator's marks and wheel verdicts, then one ScanSummary.

    Raises:
        InputError: A file or an argument is invalid.
        EngineError: No graph of the bundle runs on this machine.
    """
    with open_scanner(instrument, bundle, backend, recipe, reference) as (scanner, detectors):
        return list(select_scan_events(scanner(Path(path)), detectors, explain))
