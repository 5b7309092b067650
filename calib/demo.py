"""Demos that stream a simulated instrument over a real link to the real daemon."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from calib.harness import (
    DaemonProcess,
    FakeSerialReceiver,
    InstrumentClient,
    find_free_port,
    wait_until,
)
from calib.plc import PlcSimulator
from calib.rail_evaluation import AlarmMatching
from calib.simulators.rail.track import simulate_track
from calib.simulators.wheel.wheel import create_random_wheel, create_reference_wheel
from calib.wheel_evaluation import matches_flaw_position
from edge.core.events import Indication
from edge.journal.reader import open_journal
from edge.link.profile import load_rail_profile, load_wheel_profile
from edge.link.replay import pace_messages, split_into_frames
from edge.wheel.plc.handshake import REFERENCE, WHEEL
from edge.wheel.recipe import KnownReflector, Recipe

RAIL_LENGTH_MM, FLAW_SPACING_MM = 75_000, 8000
RECIPE = Recipe(
    name="demo",
    reflectors=(
        KnownReflector(angle_deg=0, depth_mm=25),
        KnownReflector(angle_deg=100, depth_mm=50),
    ),
)


@contextmanager
def _start_demo_daemon(
    port: int | None, keep_console: bool, **settings: object
) -> Iterator[tuple[DaemonProcess, FakeSerialReceiver, InstrumentClient]]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="flawd-")))
        port = port or find_free_port()
        serial_receiver = stack.enter_context(closing(FakeSerialReceiver(directory / "serial")))
        daemon = DaemonProcess(
            directory,
            box="demo",
            outputs=[serial_receiver.settings],
            console={"port": port},
            **settings,
        )
        stack.enter_context(closing(daemon.start()))
        status = daemon.call_api("/api/status")
        print(
            f"Daemon ready: {status['bundle']} on {status['engine']}. Console: "
            f"http://127.0.0.1:{port}/",
            flush=True,
        )
        # SIGTERM must unwind the stack, which stops the daemon.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        yield (
            daemon,
            serial_receiver,
            stack.enter_context(closing(InstrumentClient(daemon.link_address))),
        )
        if keep_console:
            print("The console stays up. Ctrl-C ends it.", flush=True)
            with suppress(KeyboardInterrupt):
                time.sleep(1e9)


def _wait_until_drained(daemon: DaemonProcess) -> None:
    def is_drained() -> bool:
        status = daemon.call_api("/api/status")
        return bool(status["counts"].get("ended")) and not status["outputs"]["serial"]["waiting"]

    wait_until(is_drained, 120)


def run_rail_demo(seed: int, speed_kmh: float, port: int | None, keep_console: bool) -> bool:
    """Return whether the serial output carried exactly one alarm per flaw, and no others."""
    profile = load_rail_profile("egt60")
    sections = list(simulate_track(profile, seed, RAIL_LENGTH_MM, FLAW_SPACING_MM))
    flaws = [flaw for section in sections for flaw in section.flaws]
    with _start_demo_daemon(port, keep_console, instrument=profile.name) as (
        daemon,
        serial_receiver,
        trolley,
    ):
        print(
            f"A simulated trolley covers {RAIL_LENGTH_MM / 1000:g} m of jointed rail at "
            f"{speed_kmh:g} km/h.\n",
            flush=True,
        )
        daemon.call_api("/api/start", {"line": "Demo", "side": "left", "start_km": 12})
        trolley.send(
            pace_messages(
                split_into_frames(section.echoes for section in sections), profile, speed_kmh
            )
        )
        _wait_until_drained(daemon)
        alarms = serial_receiver.get_alarms()
        matching = AlarmMatching.from_positions(
            flaws, [float(alarm["position_mm"]) for alarm in alarms]
        )
        alarm_texts = [
            f"{alarm['class']} at {float(alarm['position_mm']) / 1000:.2f} m, "
            f"score {alarm['score']}"
            for alarm in alarms
        ]
        print(f"{'Planted flaw':52}Alarm on the serial line")
        with open_journal(daemon.journal_path) as journal:
            indication_matching = AlarmMatching.from_positions(
                flaws,
                [indication.position_mm for indication in journal.get_events_by_type(Indication)],
            )
        for flaw, alarm_indices, indication_indices in zip(
            flaws,
            matching.alarm_indices_by_flaw,
            indication_matching.alarm_indices_by_flaw,
            strict=True,
        ):
            no_alarm_text = "none: an indication in the report" if indication_indices else "MISSED"
            centre_m = (flaw.from_mm + flaw.to_mm) / 2000
            flaw_text = f"{flaw.name} at {centre_m:.2f} m, {flaw.echo_count} echoes"
            alarm_text = "; ".join(alarm_texts[index] for index in alarm_indices)
            print(f"{flaw_text:52}{alarm_text or no_alarm_text}")
        for index in matching.false_alarm_indices:
            print(f"{'nothing':52}{alarm_texts[index]}")
        detected_count = sum(map(bool, matching.alarm_indices_by_flaw))
        print(
            f"\n{detected_count} of {len(flaws)} flaws found, "
            f"{len(matching.false_alarm_indices)} false alarms (simulated data)."
        )
    return detected_count == len(flaws) == len(alarms)


def run_wheel_demo(seed: int, speed_kmh: float, port: int | None, keep_console: bool) -> bool:
    """Return whether every verdict that the PLC read, and every alarm count, was correct."""
    profile, modbus_port, all_correct = load_wheel_profile("paut120"), find_free_port(), True
    jobs = (
        ("reference", REFERENCE, create_reference_wheel(profile, RECIPE, (seed, 0)), "ok"),
        ("flaw-free", WHEEL, create_random_wheel(profile, RECIPE, (seed, 1), 0), "ok"),
        (
            "dry-channel",
            WHEEL,
            create_random_wheel(profile, RECIPE, (seed, 2), 0, dry_channels=[17]),
            "not_decidable",
        ),
        ("flawed", WHEEL, create_random_wheel(profile, RECIPE, (seed, 3), 3), "not_ok"),
    )
    cell_settings = {
        "modbus": {"port": modbus_port},
        "recipes": [RECIPE.model_dump(exclude_defaults=True)],
    }
    with (
        _start_demo_daemon(port, keep_console, instrument=profile.name, **cell_settings) as (
            daemon,
            _,
            probe,
        ),
        closing(PlcSimulator("127.0.0.1", modbus_port)) as plc,
    ):
        for job_number, (name, kind, wheel, expected_verdict) in enumerate(jobs, 1):
            plc.start_job(job_number, name, kind=kind)
            probe.send(pace_messages(wheel.generate_a_scans(), profile, speed_kmh))
            result = plc.wait_for_result()
            print(
                f"\nJob {result['job']}, wheel {result['wheel']}: "
                f"the PLC reads {result['verdict']}, reason {result['reason']}"
                + (f", cut {result['cut_mm']} mm" if result["cut_mm"] else "")
            )
            alarms = [alarm for alarm in daemon.call_api("/api/alarms") if alarm["wheel"] == name]
            for flaw in wheel.flaws:
                matched_alarms = [
                    alarm
                    for alarm in alarms
                    if matches_flaw_position(alarm["angle_deg"], alarm["depth_mm"], flaw, wheel)
                ]
                length_mm = min(2 * flaw.half_length_mm, wheel.circumference_mm)
                flaw_text = (
                    f"{flaw.name} at {flaw.position_mm / wheel.circumference_mm * 360:.1f}°, "
                    f"{flaw.depth_mm:.0f} mm deep, {length_mm:.0f} mm long"
                )
                alarm_text = "; ".join(
                    f"{alarm['class']} at {alarm['angle_deg']}°, {alarm['depth_mm']:.0f} mm deep"
                    for alarm in matched_alarms
                )
                print(f"  planted {flaw_text:52}alarm {alarm_text or 'MISSED'}")
            all_correct &= result["verdict"] == expected_verdict and len(alarms) == len(wheel.flaws)
        quantifier = "Each" if all_correct else "Not each"
        print(f"\n{quantifier} verdict and finding is right (simulated data).")
    return all_correct
