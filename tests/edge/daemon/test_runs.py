"""Runs, recordings and instrument checks, tested against the real daemon."""

import json
import re
from contextlib import closing

import pytest

from calib.harness import InstrumentClient, wait_until
from calib.simulators.rail.motion import select_steps
from edge.core.messages import InstrumentSettings, RecordingHeader
from edge.daemon.recordings import RecordingStore
from edge.daemon.settings import StorageSettings
from edge.link.profile import BUILT_IN, serialize_profile
from edge.link.protocol import Encoder
from testkit.cli_runner import run_cli, run_cli_process
from testkit.rail_builders import (
    AVICON_PROFILE,
    drop_echoes,
    run_scan,
    shift_positions,
    simulate_rail,
)
from testkit.services import WebhookServer, read_coverage_entries

CRACKED_RAIL = simulate_rail(5000, cracks=[3500])


def wait_for_position(device, position_mm):
    wait_until(lambda: (device.call_api("/api/status")["position_mm"] or 0) > position_mm)


def write_custom_profile(tmp_path, old="", new=""):
    text = (BUILT_IN / "avicon31.toml").read_text().replace('"avicon31"', '"mine"')
    (tmp_path / "mine.toml").write_text(text.replace(old, new))
    return "mine.toml"


def test_recordings_contain_run_config_profile_and_marks_per_run(
    tmp_path, start_daemon, register_cleanup
):
    device = start_daemon(instrument=write_custom_profile(tmp_path))
    instrument = register_cleanup(InstrumentClient(device.link_address))
    instrument.send([InstrumentSettings("mine")])
    wait_until(lambda: not device.call_api("/api/status")["faults"])
    for run_index in range(7):
        device.call_api(
            "/api/start", {"line": f"L{run_index}", "start_km": run_index, "side": "right"}
        )
        echoes = shift_positions(CRACKED_RAIL, 5000 * run_index)
        instrument.send([echoes.slice_steps(0, 1000)])
        wait_for_position(device, 5000 * run_index + 1800)
        device.call_api("/api/mark", {"text": "post", "km": run_index + 0.01})
        instrument.send([echoes.slice_steps(1000, 3000)])
        wait_for_position(device, 5000 * run_index + 4900)
        if run_index % 2 == 0:
            device.call_api("/api/end", {})
    live_alarms = device.call_api("/api/alarms")[::-1]
    device.close()
    recordings = sorted(device.state_directory.glob("recordings/*"))
    assert [path.name.split(".")[1] for path in recordings] == ["findings"] * 7
    # A subprocess, because `scan` forks workers.
    lines = run_cli_process("scan", "--json", *recordings).stdout.splitlines()
    scanned_alarms = [event for event in map(json.loads, lines) if event["event"] == "alarm"]
    compared_keys = ("line", "side", "chainage_m", "landmark", "from_landmark_mm", "unsure")
    assert [[alarm.get(key) for key in compared_keys] for alarm in scanned_alarms] == [
        [alarm.get(key) for key in compared_keys] for alarm in live_alarms
    ]
    assert [(alarm["line"], round(alarm["chainage_m"])) for alarm in live_alarms] == [
        (f"L{run_index}", 1000 * run_index + 12) for run_index in range(7)
    ]


def test_continuation_recording_has_line_but_no_start_km(start_daemon, register_cleanup):
    device, encode = start_daemon(), Encoder()
    device.call_api("/api/start", {"line": "L1", "start_km": 5})
    register_cleanup(InstrumentClient(device.link_address, encode)).send(
        [CRACKED_RAIL.slice_steps(0, 500)]
    )
    wait_for_position(device, 900)
    device.close()
    register_cleanup(InstrumentClient(device.start().link_address, encode)).send(
        [CRACKED_RAIL.slice_steps(500, 3000)]
    )
    wait_for_position(device, 4900)
    device.close()
    alarm = run_scan(max(device.state_directory.glob("recordings/*")))[0]
    assert (alarm["line"], alarm.get("chainage_m")) == ("L1", None)


def test_wrong_instrument_stays_untested_after_restart(start_daemon, register_cleanup):
    device, encode = start_daemon(), Encoder()
    with closing(InstrumentClient(device.link_address, encode)) as instrument:
        instrument.send([InstrumentSettings("egt60"), CRACKED_RAIL.slice_steps(0, 500)])
        wait_for_position(device, 900)
    device.close()
    with closing(InstrumentClient(device.start().link_address, encode)) as instrument:
        instrument.send([CRACKED_RAIL.slice_steps(500, 3000)])
        wait_for_position(device, 4900)
    assert "wrong_instrument" in device.call_api("/api/status")["fault_codes"]
    assert {entry.reason for entry in read_coverage_entries(device.journal_path)} == {"instrument"}
    assert (
        "calls itself 'egt60'"
        in run_cli("scan", max(device.state_directory.glob("recordings/*")), check=False).stderr
    )
    register_cleanup(InstrumentClient(device.link_address)).send([CRACKED_RAIL])
    wait_until(lambda: device.call_api("/api/alarms"))


@pytest.mark.parametrize("is_profile_changed", [False, True])
def test_backlog_is_analysed_only_with_its_recorded_profile(
    tmp_path, start_daemon, register_cleanup, is_profile_changed
):
    recorded_profile = serialize_profile(AVICON_PROFILE.model_copy(update={"name": "mine"}))
    directory, encode = tmp_path / "state/recordings", Encoder()
    with closing(
        RecordingStore(
            directory,
            StorageSettings(keep_free_mb=0),
            lambda: RecordingHeader("mine", recorded_profile),
        )
    ) as store:
        store.append_frames([encode(CRACKED_RAIL)])
    device = start_daemon(
        instrument=write_custom_profile(tmp_path, "= 73", "= 200" if is_profile_changed else "= 73")
    )
    register_cleanup(InstrumentClient(device.link_address, encode)).send(
        [shift_positions(CRACKED_RAIL, 5000)]
    )
    wait_for_position(device, 9900)
    assert [round(alarm["position_mm"], -2) for alarm in device.call_api("/api/alarms")] == (
        [8500] if is_profile_changed else [8500, 3500]
    )
    assert (
        "instrument" in {entry.reason for entry in read_coverage_entries(device.journal_path)}
    ) == is_profile_changed
    assert run_scan(min(directory.iterdir()))[0]["class"] == "base_crack"


def test_commands_reject_mistyped_post_and_report_link_outage(tmp_path, start_daemon):
    device = start_daemon()

    def run_command(*arguments):
        return run_cli(*arguments, "--config", device.config_path, check=False)

    run_command("start", "--km", 12.4, "--side", "left")
    with closing(InstrumentClient(device.link_address)) as instrument:
        instrument.send([shift_positions(CRACKED_RAIL, 5000)])
        wait_for_position(device, 9900)
        assert device.call_api("/api/status")["unsure"]
        assert "--force" in run_command("mark", "post", "--km", 124.02).stderr
        assert run_command("mark", "post", "--km", 124.02, "--force").returncode == 0
        assert not device.call_api("/api/status")["unsure"]
    wait_until(lambda: "no_frames" in device.call_api("/api/status")["fault_codes"])
    run_command("end")
    run_command("report", "--out", tmp_path / "run.html")
    assert re.search(
        r"km 12.4000 to \S+ left rail, place unsure.*lost frames"
        r".*km 124.0\d+ to 124.0200, left rail<td>0.\d+ m\s+<td>lost frames"
        r".*link was down when the run was started",
        (tmp_path / "run.html").read_text(),
        re.S,
    )


def test_escalation_is_delivered_to_every_output(
    buzzer, start_broker, start_daemon, register_cleanup
):
    broker, webhook = start_broker(), register_cleanup(WebhookServer())
    device = start_daemon(outputs=[buzzer.settings, broker.settings, webhook.settings])
    x_mm = CRACKED_RAIL.position_mm[CRACKED_RAIL.step] + 73
    uncoupled_echoes = drop_echoes(
        CRACKED_RAIL, (CRACKED_RAIL.channel > 0) | (abs(x_mm - 3500) < 50)
    )
    register_cleanup(InstrumentClient(device.link_address)).send(
        [uncoupled_echoes, select_steps(CRACKED_RAIL, range(2700, 1000, -1))]
    )
    crack, loss = wait_until(lambda: len(alarms := device.call_api("/api/alarms")) == 2 and alarms)
    for get_messages in (
        buzzer.get_alarms,
        lambda: broker.get_payloads("alarm"),
        lambda: webhook.bodies,
    ):
        (message,) = wait_until(
            lambda get_messages=get_messages: [
                body for body in get_messages() if body["id"] == crack["id"]
            ]
        )
        assert (message["class"], message["severity"], message["escalates"]) == (
            "base_crack",
            "high",
            loss["id"],
        )
