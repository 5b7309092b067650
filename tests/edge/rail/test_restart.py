"""A run that is resumed after a restart gives the results of an uninterrupted run."""

import numpy as np
import pytest

from edge.core.events import LocationUpdated, ReferenceCheckResult
from edge.core.messages import Echoes, End, Mark, Start
from edge.core.run_config import Reflector, RunConfig
from edge.rail.inspection import RailInspection
from testkit.perturbations import add_spikes
from testkit.rail_builders import (
    AVICON_PROFILE,
    filter_alarms,
    restart_inspection,
    simulate_rail,
    slice_by_position,
)


@pytest.mark.parametrize("restart_count", [0, 1, 2])
@pytest.mark.parametrize("is_noisy", [False, True])
def test_reference_check_fails_on_noise_before_restart(rail_detector, is_noisy, restart_count):
    echoes = simulate_rail(12_000, cracks=[9000])
    segment = slice_by_position(echoes, 2000, 3000)
    if is_noisy:
        segment = add_spikes(segment, 1)
    first_half = Echoes.concatenate(
        [slice_by_position(echoes, 0, 2000), segment, slice_by_position(echoes, 3000, 6000)]
    )
    run_config = RunConfig(reflectors=[Reflector(name="crack", position_mm=9000, probes=["F42"])])
    inspection = RailInspection(AVICON_PROFILE, rail_detector)
    events = inspection.process_messages([Start(run_config), first_half])
    for _ in range(restart_count):
        inspection = restart_inspection(inspection, events, rail_detector)
    events += inspection.process_messages([slice_by_position(echoes, 6000, np.inf), End()])
    (result,) = [event for event in events if isinstance(event, ReferenceCheckResult)]
    assert (result.passed, len(result.found), len(result.missed)) == (not is_noisy, 1, is_noisy)


@pytest.mark.parametrize("should_restart", [False, True])
def test_nearer_landmark_updates_alarm_location(rail_detector, should_restart):
    echoes = simulate_rail(14_000, cracks=[4000], joints=[12_000])
    inspection = RailInspection(AVICON_PROFILE, rail_detector)
    events = inspection.process_messages([slice_by_position(echoes, 0, 6000)])
    if should_restart:
        inspection = restart_inspection(inspection, events, rail_detector)
    events += inspection.process_messages([slice_by_position(echoes, 6000, 7000), Mark("signal")])
    if should_restart:
        inspection = restart_inspection(inspection, events, rail_detector)
    events += inspection.process_messages([slice_by_position(echoes, 7000, np.inf), End()])
    (alarm,) = filter_alarms(events)
    updates = [(event.of, event.landmark) for event in events if isinstance(event, LocationUpdated)]
    assert updates == [(alarm.id, "signal")]  # the joint is further away than the mark
