"""An engine error in any inference of a window leaves that window untested."""

import pytest

from edge.core.errors import EngineError
from edge.core.messages import End
from edge.rail.inspection import RailInspection
from testkit.rail_builders import (
    AVICON_PROFILE,
    compute_run_coverage,
    filter_alarms,
    load_excerpt,
    simulate_rail,
    slice_by_position,
    splice_excerpt,
)

RECORDING_START_MM = 3000


class IntermittentDetector:
    """Raises EngineError on the call with index `failing_call_index`."""

    def __init__(self, detector, failing_call_index=None):
        self._detector, self._failing_call_index = detector, failing_call_index
        self.spec, self.threshold = detector.spec, detector.threshold
        self.bundle_id, self.postprocessing = detector.bundle_id, detector.postprocessing
        self.call_count = 0

    def detect_boxes(self, images, min_score=None):
        self.call_count += 1
        if self.call_count - 1 == self._failing_call_index:
            raise EngineError("injected failure")
        return self._detector.detect_boxes(images, min_score)


def inspect_echoes(detector, echoes):
    return RailInspection(AVICON_PROFILE, detector).process_messages([echoes, End()])


def get_engine_intervals(events):
    untested = compute_run_coverage(events).untested
    return [(part.from_mm, part.to_mm) for part in untested if part.reason == "engine"]


@pytest.mark.parametrize("recording", [531, 551, 661])
def test_error_in_any_inference_reports_rail_as_untested(rail_detector, shared_data, recording):
    echoes = splice_excerpt(
        simulate_rail(9000), load_excerpt(shared_data, recording), RECORDING_START_MM
    )
    detector = IntermittentDetector(rail_detector)
    baseline = inspect_echoes(detector, echoes)
    assert filter_alarms(baseline)
    assert not get_engine_intervals(baseline)
    assert detector.call_count > 1
    for call_index in range(detector.call_count):
        events = inspect_echoes(IntermittentDetector(rail_detector, call_index), echoes)
        intervals = get_engine_intervals(events)
        assert intervals, call_index
        for expected in filter_alarms(baseline):
            position_mm = expected.position_mm
            is_reported = any(
                abs(alarm.position_mm - position_mm) < 60 for alarm in filter_alarms(events)
            )
            assert is_reported or any(start <= position_mm <= end for start, end in intervals)


def test_error_after_first_inference_keeps_alarm_and_other_windows(rail_detector):
    events = inspect_echoes(
        IntermittentDetector(rail_detector, 1), simulate_rail(9000, cracks=[4000])
    )
    (alarm,) = filter_alarms(events)
    ((start_mm, end_mm),) = get_engine_intervals(events)
    assert 3000 < start_mm < alarm.position_mm < end_mm < 5000


def test_quiet_windows_are_inferred_after_rescoring_error(rail_detector):
    """Check that no window is skipped, and reported as inspected, while the engine may be down."""
    echoes = simulate_rail(12_000, cracks=[2000])
    detector = IntermittentDetector(rail_detector, 1)
    inspection = RailInspection(AVICON_PROFILE, detector)
    inspection.process_messages([slice_by_position(echoes, 0, 6000)])
    call_count = detector.call_count
    inspection.process_messages([slice_by_position(echoes, 6000, 9000)])
    assert detector.call_count == call_count + 1
    inspection.process_messages([slice_by_position(echoes, 9000, 12_000)])
    assert detector.call_count == call_count + 1
