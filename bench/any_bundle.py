"""Flash a bundle into the real daemon and run it: python -m bench.any_bundle BUNDLE

A rail bundle inspects 50 m of simulated track, and a wheel bundle three simulated wheels.
"""

import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.figures import print_metrics
from calib.demo import RECIPE
from calib.harness import DaemonProcess, InstrumentClient, find_free_port, wait_until
from calib.plc import PlcSimulator
from calib.rail_evaluation import AlarmMatching
from calib.simulators.rail.track import simulate_track
from calib.simulators.wheel.wheel import create_random_wheel, create_reference_wheel
from edge.bundle.archive import open_bundle
from edge.link.profile import load_profile
from edge.link.replay import split_into_frames
from edge.wheel.plc.handshake import REFERENCE, WHEEL
from testkit.services import Signer

TIMEOUT_S = 900


def run_rail_trial(daemon, instrument, stack, settings):
    sections = list(simulate_track(load_profile("avicon31"), 2042, 50_000, 4000))
    start_s, flaws = time.perf_counter(), [flaw for section in sections for flaw in section.flaws]
    instrument.send(split_into_frames(section.echoes for section in sections))
    wait_until(
        lambda: time.sleep(0.5) or daemon.call_api("/api/status")["counts"].get("ended"), TIMEOUT_S
    )
    matching = AlarmMatching.from_positions(
        flaws, [alarm["position_mm"] for alarm in daemon.call_api("/api/alarms")]
    )
    print_metrics(
        flaws=len(flaws),
        detected=sum(map(bool, matching.alarm_indices_by_flaw)),
        false_alarms=len(matching.false_alarm_indices),
        kmh=round(0.05 * 3600 / (time.perf_counter() - start_s), 1),
    )


def run_wheel_trial(daemon, instrument, stack, settings):
    profile = load_profile("paut120")
    plc = stack.enter_context(closing(PlcSimulator("127.0.0.1", settings["modbus"]["port"])))
    jobs = [("reference", REFERENCE, create_reference_wheel(profile, RECIPE, [2042]))]
    jobs += [
        (
            f"{flaw_count} flaws",
            WHEEL,
            create_random_wheel(profile, RECIPE, [2042, flaw_count], flaw_count),
        )
        for flaw_count in (0, 2)
    ]
    for job_id, (name, kind, wheel) in enumerate(jobs, 1):
        plc.start_job(job_id, name, kind=kind)
        start_s = time.perf_counter()
        instrument.send(wheel.generate_a_scans())
        result = plc.wait_for_result(TIMEOUT_S)
        metrics = {key: result[key] for key in ("wheel", "verdict", "reason", "findings")}
        print_metrics(**metrics, seconds=round(time.perf_counter() - start_s, 1))


def main(path, directory, stack):
    task, settings = open_bundle(path).manifest.spec.task, {"instrument": "avicon31"}
    if task == "wheel":
        recipes = [RECIPE.model_dump(exclude_defaults=True)]
        settings = {
            "instrument": "paut120",
            "modbus": {"port": find_free_port()},
            "recipes": recipes,
        }
    signed_bundle = Signer(directory).add_to_trust_store().sign_content(path.read_bytes())
    daemon = stack.enter_context(
        closing(DaemonProcess(directory, max_lag_s=TIMEOUT_S, **settings).start())
    )
    daemon.call_api("/api/flash", signed_bundle)
    print_metrics(**{key: daemon.call_api("/api/status")[key] for key in ("bundle", "engine")})
    instrument = stack.enter_context(closing(InstrumentClient(daemon.link_address)))
    {"rail": run_rail_trial, "wheel": run_wheel_trial}[task](daemon, instrument, stack, settings)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory, ExitStack() as resources:
        main(Path(sys.argv[1]), Path(temporary_directory), resources)
