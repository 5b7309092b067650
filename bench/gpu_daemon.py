"""Measure link-to-output latency on TensorRT: python -m bench.gpu_daemon rail|wheel"""

import os
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench.figures import print_metrics, read_memory_mb
from bench.gpu_excerpts import EXCERPT_DIRECTORY
from calib.demo import RECIPE
from calib.harness import (
    DaemonProcess,
    FakeSerialReceiver,
    InstrumentClient,
    find_free_port,
    wait_until,
)
from calib.plc import PlcSimulator
from calib.simulators.wheel.wheel import create_random_wheel
from edge.core.toml_config import tomllib
from edge.files.reader import read_file
from edge.link.profile import load_profile
from edge.link.replay import pace_messages, split_into_frames
from edge.wheel.plc import handshake

ROOT = Path(__file__).resolve().parents[1]
FLAW_RECORDING = EXCERPT_DIRECTORY / "avicon31" / "661.csv"
FLAW_CLASS, FLAW_RANGE_MM = "base_crack", (160, 200)
REPLAY_COUNT, WALKING_KMH, STEPS_PER_FRAME = 5, 4, 8
WHEEL_COUNT, WHEEL_KMH = 3, 5  # a revolution in 2 s
TAKEOVER_TIMEOUT_S = 200


def create_environment(directory):
    """The CLI reads its commands from the package metadata, which a bare checkout lacks."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    metadata = directory / "metadata" / "flawd.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: flawd\nVersion: {project['version']}\n")
    run_command = project["entry-points"]["flawd.commands"]["run"]
    (metadata / "entry_points.txt").write_text(f"[flawd.commands]\nrun = {run_command}\n")
    paths = [
        *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)),
        ROOT,
        metadata.parent,
    ]
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}


def start_daemon(stack, directory, **settings):
    """Return once TensorRT has taken over from the CPU, which serves while plans are built."""
    start_s = time.monotonic()
    daemon = DaemonProcess(directory, backend="tensorrt", **settings)
    daemon.start(create_environment(directory), wait=False)
    stack.enter_context(closing(daemon))

    def is_on_gpu():
        log = daemon.log_path.read_text()
        assert "the GPU cannot take over" not in log, log
        time.sleep(0.2)
        return (status := daemon.poll_status()) and status["engine"].startswith("tensorrt")

    wait_until(is_on_gpu, TAKEOVER_TIMEOUT_S)
    print(daemon.log_path.read_text())
    print_metrics(seconds_until_gpu_took_over=round(time.monotonic() - start_s, 1))
    return daemon


def report_latency(daemon, row, data, latencies_ms):
    """After a GPU fault the daemon stays on the CPU, so the last engine served every call."""
    engine = daemon.call_api("/api/status")["engine"]
    assert engine.startswith("tensorrt"), daemon.log_path.read_text()
    print_metrics(
        row=row,
        data=data,
        engine=engine,
        median_ms=round(median(latencies_ms), 1),
        latencies_ms=[round(latency_ms, 1) for latency_ms in latencies_ms],
        peak_rss_mb=read_memory_mb(daemon.process.pid, "VmHWM"),
    )


def measure_rail_alarm(stack, directory):
    if not FLAW_RECORDING.exists():
        print_metrics(not_run="real flaw: ../shared/data is missing")
        return
    received_s, sent_s, latencies_ms = {}, [], []
    receiver = FakeSerialReceiver(
        directory / "serial", lambda event: received_s.setdefault(event["id"], time.perf_counter())
    )
    stack.enter_context(closing(receiver))
    daemon = start_daemon(stack, directory, instrument="avicon31", outputs=[receiver.settings])
    instrument = stack.enter_context(closing(InstrumentClient(daemon.link_address)))
    for replay_index in range(REPLAY_COUNT):
        profile, messages = read_file(FLAW_RECORDING, load_profile("avicon31"))
        for frame in pace_messages(
            split_into_frames(messages, STEPS_PER_FRAME), profile, WALKING_KMH
        ):
            sent_s.append(time.perf_counter())
            instrument.send([frame])
        (alarm,) = wait_until(lambda start=replay_index: receiver.get_alarms()[start:])
        assert alarm["class"] == FLAW_CLASS, alarm
        assert FLAW_RANGE_MM[0] <= float(alarm["position_mm"]) <= FLAW_RANGE_MM[1], alarm
        alarm_s = received_s[alarm["id"]]
        latencies_ms.append(1000 * (alarm_s - max(at_s for at_s in sent_s if at_s < alarm_s)))
    assert {alarm["by"] for alarm in daemon.call_api("/api/alarms")} == {"network"}
    report_latency(daemon, "last link frame to serial alarm", "real", latencies_ms)


def measure_wheel_verdict(stack, directory):
    port, profile, latencies_ms = find_free_port(), load_profile("paut120"), []
    recipes = [RECIPE.model_dump(exclude_defaults=True)]
    daemon = start_daemon(
        stack, directory, instrument="paut120", modbus={"port": port}, recipes=recipes
    )
    instrument = stack.enter_context(closing(InstrumentClient(daemon.link_address)))
    plc = stack.enter_context(closing(PlcSimulator("127.0.0.1", port)))
    for wheel_index in range(WHEEL_COUNT):
        a_scans = list(
            create_random_wheel(profile, RECIPE, (21, wheel_index), 2).generate_a_scans()
        )
        plc.start_job(wheel_index, f"W{wheel_index}")
        instrument.send(pace_messages(a_scans, profile, WHEEL_KMH))
        sent_s = time.perf_counter()
        while not plc.read_status()[handshake.BITS] & handshake.RESULT_VALID:
            assert time.perf_counter() - sent_s < 60, "no verdict within 60 s"
            time.sleep(0.002)
        latencies_ms.append(1000 * (time.perf_counter() - sent_s))
        assert (result := plc.wait_for_result())["reason"] == "flaw", result
    report_latency(daemon, "last A-scan to PLC verdict", "simulated", latencies_ms)


if __name__ == "__main__":
    measure = {"rail": measure_rail_alarm, "wheel": measure_wheel_verdict}[sys.argv[1]]
    with TemporaryDirectory() as temporary_directory, ExitStack() as resources:
        measure(resources, Path(temporary_directory))
