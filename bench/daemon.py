"""Measure the real daemon under load: python -m bench.daemon NAME, with a key of BENCHMARKS."""

import json
import math
import socket
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, closing
from itertools import count, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.figures import count_open_files, print_cpu_info, print_metrics, read_memory_mb
from calib.demo import RECIPE
from calib.harness import (
    DaemonProcess,
    FakeSerialReceiver,
    InstrumentClient,
    find_free_port,
    wait_until,
)
from calib.plc import PlcSimulator
from calib.simulators.rail.track import simulate_track
from calib.simulators.wheel.wheel import create_random_wheel
from edge.core.events import FileProcessed, RailAlarm
from edge.core.image_codec import encode_png
from edge.core.messages import End, ImageFrame
from edge.files.directory_watcher import DirectoryWatcher
from edge.journal.writer import JournalWriter
from edge.link.profile import load_rail_profile, load_wheel_profile
from edge.link.protocol import Encoder
from edge.link.replay import pace_messages, split_into_frames
from edge.link.transports import Address
from edge.wheel.plc import handshake
from testkit.cli_runner import run_cli_process
from testkit.live_trolley import TROLLEY_PROFILE, LiveTrolley, generate_looped_track
from testkit.services import Broker, Signer, read_coverage_entries


def start_daemon(stack, directory, **settings):
    return stack.enter_context(
        closing(DaemonProcess(directory, **{"instrument": "avicon31"} | settings).start())
    )


def summarise_distribution(values):
    return dict(
        zip(
            ("median", "p99", "max"),
            np.percentile(values, (50, 99, 100)).round(1).tolist(),
            strict=True,
        )
    )


def _encode_run(km):
    encode = Encoder()
    blocks = takewhile(
        lambda block: block.position_mm[0] < km * 1e6, generate_looped_track(11, 25_000, 2000)
    )
    return b"".join(map(encode, blocks)) + encode(End())


def measure_ingest_time(daemon, data):
    """Return the seconds from the first link byte until the end of the run is journalled."""
    ended_count = daemon.call_api("/api/status")["counts"].get("ended", 0)
    address = Address.from_url(daemon.link_address)
    with socket.create_connection((address.host_or_path, address.port_or_baud)) as link:
        start_s = time.perf_counter()
        link.sendall(data)
        while daemon.call_api("/api/status")["counts"].get("ended", 0) == ended_count:
            time.sleep(0.05)
        return time.perf_counter() - start_s


def measure_rail_throughput(stack, directory):
    start_s = time.perf_counter()
    daemon = start_daemon(stack, directory)
    print_metrics(ready_s=round(time.perf_counter() - start_s, 2))
    for km in (10, 100):
        seconds = measure_ingest_time(daemon, _encode_run(km))
        pid = daemon.process.pid
        print_metrics(
            km=km,
            seconds=round(seconds, 1),
            kmh=round(km / seconds * 3600),
            rss_mb=read_memory_mb(pid),
            peak_mb=read_memory_mb(pid, "VmHWM"),
        )


def measure_alarm_latency(stack, directory):
    """Time alarms at 4 km/h, from the last probe passing a flaw and from the last frame."""
    sent, received = [], []
    receiver = stack.enter_context(
        closing(
            FakeSerialReceiver(
                directory / "serial", lambda event: received.append((time.perf_counter(), event))
            )
        )
    )
    profile = load_rail_profile("egt60")
    daemon = start_daemon(stack, directory, instrument="egt60", outputs=[receiver.settings])
    trolley = stack.enter_context(closing(InstrumentClient(daemon.link_address)))
    for block in pace_messages(
        split_into_frames(
            (section.echoes for section in simulate_track(profile, 5, 100_000, 1000)), 8
        ),
        profile,
        4,
    ):
        if not isinstance(block, End):
            sent.append((time.perf_counter(), block.position_mm[-1]))
            trolley.send([block])
    times_s, positions_mm = np.array(sent).T
    alarms = [
        (time_s, float(event["position_mm"]))
        for time_s, event in received
        if event["event"] == "alarm"
    ]
    last_frame_indices = [np.searchsorted(times_s, time_s) - 1 for time_s, _ in alarms]
    overshoots_mm = [
        positions_mm[frame_index] + profile.offset_range_mm[0] - alarm_mm
        for frame_index, (_, alarm_mm) in zip(last_frame_indices, alarms, strict=True)
    ]
    delays_ms = [
        1000 * (time_s - times_s[frame_index])
        for frame_index, (time_s, _) in zip(last_frame_indices, alarms, strict=True)
    ]
    print_metrics(
        alarms=len(alarms),
        overshoot_mm=summarise_distribution(overshoots_mm),
        last_byte_to_serial_ms=summarise_distribution(delays_ms),
    )


def measure_stop_latency(stack, directory):
    """Time a stop just after a flaw to its alarm, and the last frame to the fault signal."""
    receiver = stack.enter_context(closing(FakeSerialReceiver(directory / "serial")))
    daemon, delays_ms = start_daemon(stack, directory, outputs=[receiver.settings]), []
    trolley = InstrumentClient(daemon.link_address)
    section = next(simulate_track(TROLLEY_PROFILE, 3, 25_000, 1500))
    start_step = 0
    for flaw in (
        flaw for flaw in section.flaws if flaw.echo_count > 10 and flaw.name != "split_head"
    ):
        end_step = int(
            (flaw.to_mm + 150 - TROLLEY_PROFILE.offset_range_mm[0]) / TROLLEY_PROFILE.step_mm
        )
        trolley.send(section.echoes.slice_steps(start_step, end_step).split_into_blocks(32))
        start_step, stopped_s = end_step, time.perf_counter()
        while not any(
            float(alarm["position_mm"]) > flaw.from_mm - 50 for alarm in receiver.get_alarms()
        ):
            assert time.perf_counter() - stopped_s < 5, flaw
            time.sleep(0.002)
        delays_ms.append(1000 * (time.perf_counter() - stopped_s))
    wait_until(lambda: receiver.state == "READY")
    trolley.send([End()])
    trolley.close()
    disconnected_s = time.perf_counter()
    wait_until(lambda: receiver.state == "FAULT")
    fault_s = round(time.perf_counter() - disconnected_s, 2)
    print_metrics(
        stops=len(delays_ms),
        stop_to_alarm_ms=summarise_distribution(delays_ms),
        disconnect_to_fault_s=fault_s,
    )


def measure_verdict_latency(stack, directory):
    port, profile = find_free_port(), load_wheel_profile("paut120")
    cell_settings = {
        "modbus": {"port": port},
        "recipes": [RECIPE.model_dump(exclude_defaults=True)],
    }
    daemon = start_daemon(
        stack, directory, instrument="paut120", storage={"recordings_gb": 1}, **cell_settings
    )
    instrument, plc = (
        stack.enter_context(closing(resource))
        for resource in (InstrumentClient(daemon.link_address), PlcSimulator("127.0.0.1", port))
    )
    delays_ms, rss_mb = [], []
    for index in range(50):
        scans = list(
            create_random_wheel(profile, RECIPE, (21, index), index % 3).generate_a_scans()
        )
        plc.start_job(index, f"W{index}")
        # One revolution in 2 s, 30 times the paper's speed.
        instrument.send(pace_messages(scans, profile, 5))
        last_s = time.perf_counter()
        while not plc.read_status()[handshake.BITS] & handshake.RESULT_VALID:
            time.sleep(0.002)
        delays_ms.append(1000 * (time.perf_counter() - last_s))
        assert plc.wait_for_result()["reason"] in ("flaw", "no_reference")
        rss_mb.append(read_memory_mb(daemon.process.pid))
    peak_mb = read_memory_mb(daemon.process.pid, "VmHWM")
    print_metrics(
        last_a_scan_to_plc_ms=summarise_distribution(delays_ms),
        rss_mb_every_tenth=rss_mb[9::10],
        peak_mb=peak_mb,
    )


def _poll_live_page(port, stop_event):
    """Send the Live page's requests, at the same rate, until `stop_event` is set."""

    def get_json(path):
        return json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/api/{path}"))

    for poll_index in count():
        status = get_json("live")["status"]
        if status["run"] and status["stretch"]:
            to_mm = math.ceil(status["position_mm"] / 100) * 100 + 300
            get_json(f"runs/{status['run']}/echoes?from_mm={to_mm - 2500}&to_mm={to_mm}")
        if poll_index % 2 == 0:
            get_json("unreviewed")
        if stop_event.wait(0.5):
            return


def _generate_old_alarms(alarm_count):
    common_fields = {"class_": "head_inside", "score": 0.9, "severity": "low", "depth_mm": 20}
    return (
        RailAlarm(
            run="old", rail=0, position_mm=index * 500.0, by="network", bundle="b", **common_fields
        )
        for index in range(alarm_count)
    )


def measure_console_overhead(stack, directory):
    (directory / "state").mkdir()
    with closing(JournalWriter(directory / "state/journal.sqlite")) as journal:
        journal.add_events(_generate_old_alarms(100_000))
        journal.commit({})
    port = find_free_port()
    daemon = start_daemon(stack, directory, console={"port": port})
    seconds = {0: [], 5: []}
    for page_count in (0, 5) * 7:
        stop_event, data = threading.Event(), _encode_run(4)
        with socket.create_connection(("127.0.0.1", port)) as stalled_client:
            if page_count:  # one more client pipelines requests and never reads
                stalled_client.sendall(
                    b"GET /api/scan.png HTTP/1.1\r\nHost: localhost\r\n\r\n" * 20
                )
            for _ in range(page_count):
                threading.Thread(
                    target=_poll_live_page, args=(port, stop_event), daemon=True
                ).start()
            seconds[page_count].append(measure_ingest_time(daemon, data))
            stop_event.set()
    baseline_s, with_pages_s = (float(np.median(times)) for times in seconds.values())
    print_metrics(
        baseline_s=round(baseline_s, 2),
        five_pages_s=round(with_pages_s, 2),
        cost_percent=round(100 * (with_pages_s / baseline_s - 1), 1),
    )


def measure_backlog(stack, directory):
    """Measure memory and startup time with events pending for an unreachable output."""
    output = {"type": "http", "url": f"http://127.0.0.1:{find_free_port()}/"}
    (directory / "state").mkdir()
    for pending_count, added_count in ((25_000, 25_000), (250_000, 225_000)):
        with closing(JournalWriter(directory / "state/journal.sqlite", ["http"])) as journal:
            journal.add_events(_generate_old_alarms(added_count))
            journal.commit({})
        start_s = time.perf_counter()
        with closing(
            DaemonProcess(directory, instrument="avicon31", outputs=[output]).start()
        ) as daemon:
            print_metrics(
                pending=pending_count,
                waiting=daemon.call_api("/api/status")["outputs"]["http"]["waiting"],
                ready_s=round(time.perf_counter() - start_s, 1),
                peak_mb=read_memory_mb(daemon.process.pid, "VmHWM"),
            )


def measure_directory_watcher(_, directory):
    """Measure the rate at which new images are read from a directory that holds processed files."""
    image = np.random.default_rng(0).integers(0, 255, (40, 100, 3), np.uint8)
    for old_count in (0, 50_000):
        (watched_directory := directory / str(old_count)).mkdir()
        processed_events = []
        for index in range(old_count):
            (path := watched_directory / f"e{index}.png").touch()
            processed_events.append(FileProcessed(stamp=f"{path.name}/0/{path.stat().st_mtime_ns}"))
        for index in range(old_count, old_count + 5000):
            (watched_directory / f"e{index}.png").write_bytes(encode_png(np.roll(image, index)))
        watcher, read_times_s = (
            DirectoryWatcher(watched_directory, processed_events, lambda: True),
            [],
        )
        while len(read_times_s) < 5000:
            if isinstance(watcher.read(), ImageFrame):
                read_times_s.append(time.perf_counter())
        print_metrics(
            old_files=old_count, images_per_second=round(len(read_times_s) / np.ptp(read_times_s))
        )


def _collect_untested_reasons(daemon):
    daemon.call_api("/api/end", {})
    return [
        interval.reason
        for interval in read_coverage_entries(daemon.journal_path)
        if interval.reason not in (None, "edge")
    ]


def measure_flashes(stack, directory):
    signer = Signer(directory).add_to_trust_store()
    bundles = [signer.create_bundle("rail", name) for name in ("one", "other")]
    daemon = start_daemon(stack, directory)
    trolley = stack.enter_context(closing(LiveTrolley(daemon.link_address, 80)))
    rss_mb, seconds = [], []
    for index in range(100):
        start_s = time.perf_counter()
        run_cli_process("flash", bundles[index % 2], "--config", daemon.config_path)
        seconds.append(time.perf_counter() - start_s)
        rss_mb.append(read_memory_mb(daemon.process.pid))
    trolley.close()
    wait_until(lambda: daemon.call_api("/api/status")["position_mm"] == trolley.position_mm)
    counts = daemon.call_api("/api/status")["counts"]
    print_metrics(
        flashes=counts["change"],
        seconds=summarise_distribution(seconds),
        frames_sent=trolley.sent_frame_count + len(trolley.lost_intervals_mm),
        frames_analysed=counts["frames"],
        untested=_collect_untested_reasons(daemon),
        rss_mb_every_tenth=rss_mb[9::10],
    )


def run_soak_test(stack, directory):
    outputs = [
        stack.enter_context(closing(output))
        for output in (FakeSerialReceiver(directory / "serial"), Broker(directory))
    ]
    port, stop_event = find_free_port(), threading.Event()
    settings = {"console": {"port": port}, "storage": {"recordings_gb": 0.05}}
    daemon = start_daemon(
        stack, directory, outputs=[output.settings for output in outputs], **settings
    )
    trolley = stack.enter_context(closing(LiveTrolley(daemon.link_address, 80, flaw_mm=25_000)))
    threading.Thread(target=_poll_live_page, args=(port, stop_event), daemon=True).start()
    for minute in range(3, 31, 3):
        time.sleep(180)
        pid = daemon.process.pid
        print_metrics(
            minute=minute,
            km=round(trolley.position_mm / 1e6, 1),
            rss_mb=read_memory_mb(pid),
            files=count_open_files(pid),
        )
    stop_event.set()
    trolley.close()
    print_metrics(
        frames_lost=len(trolley.lost_intervals_mm),
        untested=_collect_untested_reasons(daemon),
        alarms=len(outputs[0].get_alarms()),
    )


BENCHMARKS = {
    "rail": measure_rail_throughput,
    "latency": measure_alarm_latency,
    "stop": measure_stop_latency,
    "wheel": measure_verdict_latency,
    "console": measure_console_overhead,
    "backlog": measure_backlog,
    "watched": measure_directory_watcher,
    "flashes": measure_flashes,
    "soak": run_soak_test,
}

if __name__ == "__main__":
    print_cpu_info()
    with TemporaryDirectory() as temporary_directory, ExitStack() as resources:
        BENCHMARKS[sys.argv[1]](resources, Path(temporary_directory))
