"""Run `make gpu-check` on the fake CUDA device, so that it is tested without a GPU."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from bench import gpu_check, gpu_daemon, gpu_excerpts, gpu_rail
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import open_detector
from edge.core.boxes import NO_BOXES
from testkit.fake_cuda import create_fake_cuda_site

SHORTEN_TIMING = "from bench import interleaved_timing as t; t.ROUNDS, t.ROUND_S = 1, 0.01"
CRASH_IN_EXCERPTS = (
    "import os, sys; 'bench.gpu_excerpts' in sys.orig_argv and os.kill(os.getpid(), 9)"
)


def read_printed_metrics(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_missing_gpu_exits_with_an_error(monkeypatch):
    monkeypatch.setattr(gpu_check, "has_gpu", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="no NVIDIA GPU"):
        gpu_check.main()


def test_crashed_part_does_not_affect_other_parts(fake_cuda_device, tmp_path):
    site = create_fake_cuda_site(tmp_path / "site", SHORTEN_TIMING, CRASH_IN_EXCERPTS)
    output_path = tmp_path / "out"
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "bench.gpu_check",
            "--out",
            output_path,
            "machine",
            "excerpts",
            "wheel",
        ],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(gpu_check.ROOT)])},
        capture_output=True,
    )
    record = json.loads(output_path.read_text())
    machine, excerpts, wheel = record["parts"].values()
    assert [part["result"] for part in (machine, excerpts, wheel)] == ["passed", "failed", "passed"]
    assert (result.returncode, record["passed"]) == (1, False)
    assert "fake CUDA" in machine["metrics"][-1]["gpu"]
    assert wheel["metrics"][1]["per_image"]["bare"]["median_ms"] > 0


def test_timed_out_part_is_killed_and_keeps_its_metrics(tmp_path, monkeypatch):
    Path(tmp_path, "hangs.py").write_text("import time; print('{\"ms\": 1}'); time.sleep(99)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(gpu_check.PARTS, "hangs", "hangs")
    start_s = time.monotonic()
    part = gpu_check.run_part("hangs", timeout_s=2)
    assert (part["result"], part["metrics"]) == ("timed out", [{"ms": 1}])
    assert time.monotonic() - start_s < 30


def test_missing_excerpts_are_reported(tmp_path, capsys):
    assert gpu_excerpts.compare_precisions(tmp_path / "absent", tmp_path)
    assert "../shared/data" in read_printed_metrics(capsys)[0]["not_run"]


@pytest.fixture
def excerpt_directory(shared_data, tmp_path):
    (tmp_path / "avicon31").symlink_to(shared_data / "rail/avicon31")
    (tmp_path / "avicon31-labels.csv").write_text("file,label\n661.csv,flaw\n")
    return tmp_path


def test_gpu_precisions_are_compared_with_matching_cpu_graphs(
    fake_cuda_device, excerpt_directory, capsys
):
    assert gpu_excerpts.compare_precisions(excerpt_directory, excerpt_directory)
    assert [
        (row["engine"], row["reference"], row["cpu_alarms"]) for row in read_printed_metrics(capsys)
    ] == [
        ("tensorrt-int8", "cpu-int8", 1),
        ("tensorrt-fp16", "cpu-fp32", 1),
    ]


@pytest.mark.parametrize("graph", ["tensorrt-int8", "tensorrt-fp16"])
def test_comparison_fails_when_the_gpu_misses_a_flaw(
    fake_cuda_device, excerpt_directory, rail_detector, monkeypatch, capsys, graph
):
    with closing(
        open_detector(load_built_in_bundle("rail"), "tensorrt", excerpt_directory, graph)
    ) as gpu:
        monkeypatch.setitem(vars(gpu), "detect_boxes", lambda images, *_: [NO_BOXES] * len(images))
        assert not gpu_excerpts.compare_excerpt_alarms(excerpt_directory, gpu, rail_detector)
    assert read_printed_metrics(capsys)[0]["mismatches"][0]["excerpt"] == "661.csv"


def test_rail_rows_run_the_batch_sizes_that_they_name(
    fake_cuda_device, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("bench.interleaved_timing.ROUNDS", 1)
    monkeypatch.setattr(gpu_rail, "ROUND_S", 0.001)
    gpu_rail.main(tmp_path)
    engine, *rows = read_printed_metrics(capsys)
    assert engine["batch_sizes"] == [1, 4, 8, 40]
    assert [row["window_count"] for row in rows] == [1, 1, 1, 1, 8, 40]
    assert "bare fixed batch-1 engine" in rows[0]["per_window"]
    expected_sizes = [1, 40, 1, 40, 8, 40, 8, 40, 40, 40, 40, 40]
    assert fake_cuda_device.executed_batch_sizes[-12:] == expected_sizes


@pytest.fixture
def use_fake_device(fake_cuda_device, tmp_path, monkeypatch):
    """Return a function that gives child processes the fake device and runs `lines` at startup."""

    def install_device(*lines):
        site = create_fake_cuda_site(tmp_path / "site", *lines)
        monkeypatch.setenv("PYTHONPATH", f"{site}{os.pathsep}{gpu_check.ROOT}")

    return install_device


def test_real_flaw_reaches_the_serial_line_through_tensorrt(
    use_fake_device, shared_data, tmp_path, monkeypatch, capsys
):
    use_fake_device()
    monkeypatch.setattr(gpu_daemon, "FLAW_RECORDING", shared_data / "rail/avicon31/661.csv")
    monkeypatch.setattr(gpu_daemon, "REPLAY_COUNT", 2)
    with ExitStack() as stack:
        gpu_daemon.measure_rail_alarm(stack, tmp_path)
    row = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert row["engine"].startswith("tensorrt")
    assert len(row["latencies_ms"]) == 2


def test_daemon_that_stays_on_the_cpu_fails_the_check(use_fake_device, tmp_path):
    use_fake_device("device.enqueue_error = 'out of memory'")
    with ExitStack() as stack, pytest.raises(AssertionError, match="out of memory"):
        gpu_daemon.start_daemon(stack, tmp_path, instrument="avicon31")
