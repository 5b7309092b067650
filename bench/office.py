"""Time the office commands: python -m bench.office register|console|reanalyse DIRECTORY

`register` collects the journals of 20 devices into DIRECTORY and queries one line. `console`
queries the console API on that journal. The events are synthetic: ten lines of 100 km, each tested
ten times on both rails in runs of 5 km.
"""

import json
import os
import sqlite3
import subprocess
import sys
import time
import urllib.request
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.figures import print_cpu_info, print_metrics
from calib.harness import DaemonProcess, InstrumentClient, find_free_port, wait_until
from calib.simulate import write_simulation
from calib.simulators.rail.track import simulate_track
from edge.core.messages import InstrumentSettings
from edge.link.profile import load_profile
from edge.link.replay import split_into_frames
from testkit.cli_runner import run_cli_process
from testkit.live_trolley import generate_looped_track
from testkit.register_builders import TrackFeature, build_run_events, create_joints, write_runs

DEVICE_COUNT, LINE_COUNT, VISIT_COUNT, RUN_M = 20, 10, 10, 5000
FLAWS_PER_KM = 10


def measure_command(*arguments, cores=None):
    """Run a flawd command. Return its duration in seconds, peak memory in MB and output lines."""
    command = [sys.executable, "-m", "edge", *map(str, arguments)]
    start_s = time.perf_counter()
    set_affinity = cores and (lambda: os.sched_setaffinity(0, cores))
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, preexec_fn=set_affinity
    ) as process:
        lines = process.stdout.readlines()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return round(time.perf_counter() - start_s, 2), usage.ru_maxrss // 1024, lines


def _generate_device_runs(device_index):
    """Yield the events of each run of one device, which covers the same section of every line."""
    from_m = device_index * RUN_M
    for line_index in range(LINE_COUNT):
        rng = np.random.default_rng([line_index, device_index])
        landmarks = create_joints(from_m, from_m + RUN_M, line_index + 1)
        flaw_count = FLAWS_PER_KM * RUN_M // 1000
        persistent_features = [
            TrackFeature(position_m)
            for position_m in rng.uniform(from_m, from_m + RUN_M, flaw_count).tolist()
        ]
        persistent_features += landmarks + [
            replace(landmark, side="right") for landmark in landmarks
        ]
        for visit_index in range(VISIT_COUNT):
            positions_m = rng.uniform(from_m, from_m + RUN_M, flaw_count).tolist()
            weak_features = [
                TrackFeature(position_m, "head_inside", depth_mm=20, is_weak=True)
                for position_m in positions_m
            ]
            gaps = [
                (position_m, position_m + 8)
                for position_m in rng.uniform(from_m, from_m + RUN_M - 10, 3)
            ]
            endpoints_m = rng.permutation([from_m, from_m + RUN_M]).tolist()
            errors = {"off_m": rng.uniform(-40, 40), "scale": rng.uniform(0.99, 1.01)}
            yield build_run_events(
                persistent_features + weak_features,
                *endpoints_m,
                30 * visit_index + line_index,
                gaps=gaps,
                rails=2,
                line=f"L{line_index}",
                **errors,
            )


def measure_register(directory):
    if not (directory / "box0").exists():
        # Use a subprocess, because a command's peak memory would include that of this process.
        subprocess.run([sys.executable, "-m", "bench.office", "devices", directory], check=True)
    device_journals, office_journal = (
        [directory / f"box{index}" for index in range(DEVICE_COUNT)],
        directory / "office",
    )
    for name in ("collect", "collect_again"):
        seconds, peak_mb, lines = measure_command(
            "collect", *device_journals, "--into", office_journal
        )
        print_metrics(
            command=name,
            seconds=seconds,
            peak_mb=peak_mb,
            events=sum(int(line.split()[1]) for line in lines),
        )
    for command in ("defects", "coverage"):
        seconds, peak_mb, lines = measure_command(
            command, "--journal", office_journal, "--line", "L3", "--json"
        )
        print_metrics(command=command, seconds=seconds, peak_mb=peak_mb, lines=len(lines))
    with closing(sqlite3.connect(office_journal)) as database, database:
        database.execute("DELETE FROM views WHERE name = 'Defect l3'")  # as a new run would
    seconds, peak_mb, lines = measure_command(
        "defects", "--journal", office_journal, "--line", "L3", "--json"
    )
    print_metrics(command="defects, rebuilt", seconds=seconds, peak_mb=peak_mb, lines=len(lines))


def write_device_journals(directory):
    for device_index in range(DEVICE_COUNT):
        write_runs(directory / f"box{device_index}", *_generate_device_runs(device_index))


def _measure_requests(port, paths):
    for path in paths:
        times_ms = []
        for request_path in [path] * 4 if isinstance(path, str) else path:
            start_s = time.perf_counter()
            json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/api/{request_path}"))
            times_ms.append(round(1000 * (time.perf_counter() - start_s)))
        print_metrics(request=request_path, first_ms=times_ms[0], max_later_ms=max(times_ms[1:]))


def measure_console(directory):
    """Time the console API on a device that has the collected journal and 10 km of recordings."""
    port, device_directory = find_free_port(), directory / "own"
    (device_directory / "state").mkdir(parents=True)
    os.link(directory / "office", device_directory / "state/journal.sqlite")
    daemon = DaemonProcess(device_directory, instrument="avicon31", console={"port": port}).start()
    try:
        trolley = InstrumentClient(daemon.link_address)
        blocks = (
            block
            for block, _ in zip(
                generate_looped_track(11, 25_000, 500), range(165_000), strict=False
            )
        )
        trolley.send(split_into_frames(blocks))
        wait_until(lambda: daemon.call_api("/api/status")["counts"].get("ended"), 300)
        local_run = daemon.call_api("/api/runs")[0]["run"]
        collected_run = daemon.call_api("/api/records?page=7")["runs"][0]["run"]
        positions_mm = np.random.default_rng(0).uniform(0, 9e6, 20).round().tolist()
        pan_requests = [
            [
                f"runs/{local_run}/echoes?from_mm={position_mm}&to_mm={position_mm + width_mm}"
                for position_mm in positions_mm
            ]
            for width_mm in (2400, 45_000)
        ]
        previous_requests = [
            f"runs/{collected_run}/previous?position_mm={position_mm / 2}"
            for position_mm in positions_mm
        ]
        _measure_requests(port, [
            "findings", "findings?state=all&page=1500", "findings?line=l3&since=2026-03-01",
            f"findings?run={collected_run}", "unreviewed", "lines", "records", "records?page=30",
            "records?q=l7", "defects?line=L3", "defects?line=L3&state=open&page=5",
            "line-coverage?line=L3", f"runs/{local_run}/outline",
            *pan_requests,
            previous_requests,
        ])  # fmt: skip
    finally:
        daemon.close()


def measure_reanalysis(directory):
    """Time the re-analysis of sixteen 500 m recordings, on one core and on all cores."""
    profile, archive, cores = (
        load_profile("avicon31"),
        directory / "archive",
        os.sched_getaffinity(0),
    )
    archive.mkdir()
    for seed in range(16):
        messages = [
            InstrumentSettings(profile.name),
            *(section.echoes for section in simulate_track(profile, seed, 500_000)),
        ]
        write_simulation(archive / f"{seed}.flawd", messages, profile)
    run_cli_process("scan", archive / "0.flawd")  # warms the page cache
    one_core_s, _, one_core_lines = measure_command(
        "reanalyse", archive, "--journal", directory / "one", "--json", cores={min(cores)}
    )
    all_cores_s, _, all_cores_lines = measure_command(
        "reanalyse", archive, "--journal", directory / "all", "--json"
    )
    print_metrics(
        one_core_s=one_core_s,
        cores=len(cores),
        all_cores_s=all_cores_s,
        ratio=round(one_core_s / all_cores_s, 2),
        same_output=one_core_lines == all_cores_lines,
    )


if __name__ == "__main__":
    print_cpu_info()
    (work_directory := Path(sys.argv[2])).mkdir(parents=True, exist_ok=True)
    {
        "register": measure_register,
        "devices": write_device_journals,
        "console": measure_console,
        "reanalyse": measure_reanalysis,
    }[sys.argv[1]](work_directory)
