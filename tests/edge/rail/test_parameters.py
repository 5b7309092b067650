"""`RailParameters` and the manifest's `postprocessing` section reach the pipeline."""

from dataclasses import replace

from edge.core.postprocessing import Postprocessing
from edge.rail.parameters import DecisionParameters, ProbeHealthParameters, RailParameters
from edge.rail.scan import scan_rail
from testkit.rail_builders import AVICON_PROFILE, filter_alarms, load_excerpt


def test_changed_parameters_change_severity_and_coverage(rail_detector, shared_data):
    def scan_excerpt(parameters):
        events = list(
            scan_rail(
                [load_excerpt(shared_data, 551)], AVICON_PROFILE, rail_detector, False, parameters
            )
        )
        reasons = {event.reason for event in events if event.kind == "untested"}
        return {alarm.severity for alarm in filter_alarms(events)}, reasons

    severities, reasons = scan_excerpt(RailParameters())
    assert "low" not in severities
    assert "noise" not in reasons
    decision = DecisionParameters(medium_severity_echo_count=999, high_severity_echo_count=999)
    assert scan_excerpt(RailParameters(decision=decision))[0] == {"low"}
    probe_health = ProbeHealthParameters(max_noise_fraction=0)
    assert "noise" in scan_excerpt(RailParameters(probe_health=probe_health))[1]


def test_changed_manifest_value_changes_alarms(rail_detector, shared_data):
    def count_network_alarms(**changes):
        update = {"postprocessing": Postprocessing(**changes)}
        manifest = rail_detector.bundle.manifest.model_copy(update=update)
        detector = replace(rail_detector, bundle=replace(rail_detector.bundle, manifest=manifest))
        events = scan_rail([load_excerpt(shared_data, 551)], AVICON_PROFILE, detector)
        return sum(alarm.by == "network" and alarm.score > 0.5 for alarm in filter_alarms(events))

    assert count_network_alarms() == 1
    assert count_network_alarms(full_score_echo_count=1e6) == 0
