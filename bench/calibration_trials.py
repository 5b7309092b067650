"""Calibrate probe offsets on real joints, starting from 0: python -m bench.calibration_trials"""

from contextlib import closing

from bench.figures import print_metrics
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import open_detector
from edge.rail.calibration.probe_offsets import calibrate_offsets
from edge.rail.scan import scan_rail
from testkit.perturbations import clear_probe_offsets, load_excerpts, load_trolley_recording
from testkit.rail_builders import AVICON_PROFILE, filter_alarms, load_excerpt
from testkit.services import SHARED_DATA_DIRECTORY

OTHER_TROLLEYS = ("trolley37", "jaw_crack", "190009_20210511")
CRACKED_JOINTS = (331, 531, 10132)


def run_trial(name, echoes, nominal_profile, detector):
    """Offsets are relative to the 0° probe, whose absolute offset a joint cannot determine."""
    calibration = calibrate_offsets(echoes, clear_probe_offsets(nominal_profile))
    normal_mm = nominal_profile.channels[nominal_profile.normal_channel_index].offset_mm
    offset_errors_mm = {
        probe.name: probe.offset_mm + normal_mm - channel.offset_mm
        for probe, channel in zip(calibration.probes, nominal_profile.channels, strict=True)
        if channel.role == "web"
    }
    alarms = filter_alarms(scan_rail([echoes], calibration.profile, detector))
    print_metrics(
        recording=name,
        offset_errors_mm=offset_errors_mm,
        uncertain_probes=[
            probe.name for probe in calibration.probes if probe.finding not in ("sure", "datum")
        ],
        alarms=[(alarm.class_, round(alarm.position_mm + normal_mm)) for alarm in alarms],
    )


if __name__ == "__main__":
    with closing(open_detector(load_built_in_bundle("rail"), "cpu")) as detector:
        for trolley_name in OTHER_TROLLEYS:
            run_trial(
                trolley_name, *load_trolley_recording(SHARED_DATA_DIRECTORY, trolley_name), detector
            )
        for excerpt_id in (*CRACKED_JOINTS, *load_excerpts(SHARED_DATA_DIRECTORY, "joint")):
            run_trial(
                excerpt_id,
                load_excerpt(SHARED_DATA_DIRECTORY, excerpt_id),
                AVICON_PROFILE,
                detector,
            )
