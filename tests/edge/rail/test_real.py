"""Detection on recordings from real trolleys, with default settings."""

import pytest

from edge.rail.bscan.projection import Projector
from edge.rail.scan import scan_rail
from testkit.perturbations import load_trolley_recording
from testkit.rail_builders import drop_echoes, filter_alarms
from testkit.real_recordings import score_excerpts


@pytest.mark.slow
def test_avicon_excerpts_meet_detection_and_false_alarm_limits(shared_data):
    metrics = score_excerpts(shared_data / "rail")["both"]
    assert metrics["flaws_found"] == 11
    assert metrics["false_alarms_per_km"] <= 1
    assert metrics["joint_alarmed"] <= 1


def test_hole_crack_is_detected_on_other_trolley(shared_data, rail_detector):
    echoes, profile = load_trolley_recording(shared_data, "trolley37")
    (alarm,) = filter_alarms(scan_rail([echoes], profile, rail_detector))
    assert alarm.class_.startswith("hole_")
    assert 2790 <= alarm.position_mm <= 2910
    x_mm, forward_channel = (
        Projector(profile)(echoes).x_mm,
        [channel.name for channel in profile.channels].index("F37"),
    )
    without_crack = drop_echoes(
        echoes, (echoes.channel == forward_channel) & (x_mm >= 2815) & (x_mm <= 2890)
    )
    assert not [
        alarm
        for alarm in filter_alarms(scan_rail([without_crack], profile, rail_detector))
        if alarm.class_.startswith("hole_")
    ]
