import csv
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from calib.datasets.dataset import SimulatedDataset
from calib.harness import DaemonProcess
from edge.app.config import load_config
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import open_detector
from edge.core.errors import EngineError
from edge.daemon.engine_supervisor import EngineSupervisor
from edge.engine import plan_cache
from edge.engine.tensorrt_engine import PIPELINE_DEPTH
from edge.engine.tensorrt_loader import load_tensorrt
from edge.files.reader import read_file
from edge.rail.scan import scan_rail
from testkit.rail_builders import AVICON_PROFILE, filter_alarms


def open_fp16_detector(task, cache_directory):
    return closing(
        open_detector(load_built_in_bundle(task), "tensorrt", cache_directory, "tensorrt-fp16")
    )


def test_results_of_1000_images_are_in_input_order(cuda_device, tmp_path):
    images = [
        sample.image
        for sample in islice(SimulatedDataset("wheel").iter_split_samples("test", 3), 1000)
    ]
    with closing(
        open_detector(load_built_in_bundle("wheel"), "cpu", preferred_graph="cpu-fp32")
    ) as cpu_detector:
        expected = cpu_detector.engine.infer_batch(images)[:, :32, 4]
    with open_fp16_detector("wheel", tmp_path) as detector, ThreadPoolExecutor(1) as executor:
        assert detector.name == "tensorrt-fp16"
        futures = [
            executor.submit(detector.engine.infer_batch, batch)
            for batch in (images[:1], images[1:])
        ]
        actual = np.concatenate([future.result() for future in futures])[:, :32, 4]
    logits = [np.log(scores.clip(1e-12)) for scores in (actual, expected)]
    assert abs(logits[0][:, None] - logits[1]).sum(2).argmin(1).tolist() == list(range(1000))
    assert cuda_device is True or cuda_device.max_in_flight == PIPELINE_DEPTH


def test_fp16_alarms_match_cpu_on_real_excerpts(cuda_device, shared_data, tmp_path):
    with (shared_data / "rail/avicon31-labels.csv").open() as file:
        labels = (
            ("flaw",) if cuda_device is not True else ("flaw", "joint", "weld", "plain", "noisy")
        )
        excerpts = [row["file"] for row in csv.DictReader(file) if row["label"] in labels]
    with (
        open_fp16_detector("rail", tmp_path) as detector,
        closing(
            open_detector(load_built_in_bundle("rail"), "cpu", preferred_graph="cpu-fp32")
        ) as cpu_detector,
    ):
        for excerpt in excerpts:
            messages = list(read_file(shared_data / "rail/avicon31" / excerpt, AVICON_PROFILE)[1])
            actual, expected = (
                filter_alarms(scan_rail(messages, AVICON_PROFILE, tested_detector))
                for tested_detector in (detector, cpu_detector)
            )
            assert [alarm.class_ for alarm in actual] == [alarm.class_ for alarm in expected]
            assert [alarm.position_mm for alarm in actual] == pytest.approx(
                [alarm.position_mm for alarm in expected], abs=6
            )


def test_plan_cache_is_keyed_on_graph_version_and_gpu(fake_cuda_device, tmp_path, monkeypatch):
    def count_builds():
        initial_count = fake_cuda_device.build_count
        with open_fp16_detector("wheel", tmp_path):
            return fake_cuda_device.build_count - initial_count

    assert [count_builds(), count_builds()] == [1, 0]
    (plan,) = tmp_path.glob("*.plan")
    plan.write_bytes(plan.read_bytes()[:-1] + b"?")
    assert [count_builds(), count_builds()] == [1, 0]
    fake_cuda_device.sm_count = 16
    assert count_builds() == 1
    monkeypatch.setattr(load_tensorrt()[0], "__version__", "99")
    assert count_builds() == 1


def test_graph_that_fails_build_or_verification_is_skipped(
    fake_cuda_device, tmp_path, monkeypatch, caplog
):
    bundle, build_plan = load_built_in_bundle("wheel"), plan_cache.build_plan

    def build_without_int8(graph, *arguments):
        if graph == bundle.read("tensorrt-int8.onnx"):
            raise EngineError("no INT8 here")
        return build_plan(graph, *arguments)

    monkeypatch.setattr(plan_cache, "build_plan", build_without_int8)
    with closing(open_detector(bundle, "tensorrt", tmp_path)) as detector:
        assert detector.name == "tensorrt-fp16"
    assert "no INT8 here" in caplog.text
    shifted = [[(row[0] + 30, *row[1:]) for row in rows] for rows in bundle.manifest.golden]
    with pytest.raises(EngineError, match="golden frame 0"):
        open_detector(
            replace(bundle, manifest=bundle.manifest.model_copy(update={"golden": shifted})),
            "tensorrt",
            tmp_path,
        )
    assert not fake_cuda_device.memory


def test_gpu_failure_falls_back_to_cpu_and_emits_event(fake_cuda_device, tmp_path):
    device = DaemonProcess(tmp_path, instrument="avicon31", backend="tensorrt")
    open_detector(
        load_built_in_bundle("rail"), "tensorrt", device.state_directory / "plans"
    ).close()
    with EngineSupervisor(load_config(device.config_path)) as supervisor:
        assert supervisor.detector.name == "tensorrt-int8"
        fake_cuda_device.is_broken = True
        assert len(supervisor.detect_boxes(supervisor.detector.bundle.read_golden_frames()[:1])[0])
        assert supervisor.is_on_fallback
        assert "cuGraphLaunch failed" in supervisor.change_events[0].text
