"""A user's module and unlabelled images, through the Python API."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch

import flawd
from edge.bundle.archive import open_bundle
from edge.core.errors import EngineError
from edge.core.image_codec import encode_png
from edge.engine import plan_cache
from export import tensorrt_target
from tests.edge.engine.conftest import install_fake_device
from tests.support.small_detectors import (
    CLASS_NAMES,
    HEIGHT,
    WIDTH,
    CornerDetector,
    RowDetector,
    YoloDetector,
    convert_images,
    draw_bscans,
    train_detector,
)

IMAGES = draw_bscans(90, 1)


def export_module(module, directory, images=IMAGES, **options):
    options = {"class_names": CLASS_NAMES, "name": "crack"} | options
    return flawd.export_model(module, images, output_directory=directory, **options)


def assert_boxes_match_module(module, detector):
    """On unseen images, each detection is one of the module's boxes, and its best is detected."""
    images = draw_bscans(60, 2)
    with torch.no_grad():
        all_corners, all_logits = module.predict_cells(convert_images(images))
    detected_count = 0
    results = detector.detect_boxes(images)
    for boxes, corners, logits in zip(results, all_corners.numpy(), all_logits, strict=True):
        scores, labels = (values.numpy() for values in logits.sigmoid().max(1))
        for box, score, label in zip(boxes.corners, boxes.score, boxes.label, strict=True):
            is_same = abs(corners.clip(0, (WIDTH, HEIGHT) * 2) - box).max(1) <= 1
            assert (is_same & (abs(scores - score) < 0.1) & (labels == label)).any()
        assert len(boxes) or scores.max() < detector.threshold + 0.1
        detected_count += bool(len(boxes))
    assert 35 <= detected_count <= 40


@pytest.mark.parametrize("detector_class", [YoloDetector, RowDetector, CornerDetector])
def test_module_exports_to_engines_and_keeps_its_boxes(tmp_path, detector_class):
    for index, image in enumerate(IMAGES):
        (tmp_path / f"{index}.png").write_bytes(encode_png(image))
    module, directory = train_detector(detector_class), tmp_path / "build"
    result = export_module(module, directory, tmp_path, input_size=(WIDTH, HEIGHT))
    assert sorted(path.name.removeprefix("crack.") for path in directory.iterdir()) == [
        "bundle", "engines.json", "fp16.engine", "fp16.onnx", "int8.engine", "int8.onnx",
    ]  # fmt: skip
    description = json.loads((directory / "crack.engines.json").read_text())
    for precision in ("fp16", "int8"):
        assert result.engines[precision].path.read_bytes()[1:4] == b"trt"
        assert description["engines"][precision]["tensorrt"].startswith("tensorrt_rtx 1.")
        assert description["engines"][precision]["batch_sizes"] == [1, 4, 8, 40]
        onnx.checker.check_model(result.onnx_paths[precision])
        assert result.accuracy[precision].recall > 0.98
        assert result.accuracy[precision].backend == "onnxruntime"
        changes = list(result.layer_sensitivity[precision].values())
        assert len(changes) >= 3
        assert changes == sorted(changes, reverse=True) != [0] * len(changes)
    assert open_bundle(result.bundle_path).manifest.ground_truth == "float_model"
    for precision in (None, "int8"):
        with flawd.load_detector(result.bundle_path, precision=precision) as detector:
            assert_boxes_match_module(module, detector)


def test_export_leaves_the_module_unchanged(tmp_path):
    module = copy.deepcopy(train_detector(YoloDetector)).double().train()
    module.version = 5
    state = copy.deepcopy(module.state_dict())
    result = export_module(module, tmp_path, iter(IMAGES[:12]))
    assert (module.training, module.head.weight.dtype) == (True, torch.float64)
    assert all(torch.equal(state[name], value) for name, value in module.state_dict().items())
    with flawd.load_detector(result.bundle_path) as detector:
        assert_boxes_match_module(module.float().eval(), detector)


class DataDependent(CornerDetector):
    def forward(self, images):
        corners, scores = super().forward(images)
        return corners + (5 if images.max() > 0.5 else 0), scores


def test_branch_that_tracing_fixes_is_refused(tmp_path):
    module = DataDependent()
    module.load_state_dict(train_detector(CornerDetector).state_dict())
    with pytest.raises(flawd.InputError, match="ONNX graph does not match the model"):
        export_module(module, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": IMAGES[::3]}, "best flaw score in 30 images"),
        ({"images": []}, "no image"),
        ({"images": IMAGES[1]}, "expected a list of images"),
        ({"images": [IMAGES[1] / 255]}, r"calibration_data\[0\]: float64"),
        (
            {"images": [image.transpose(1, 0, 2) for image in IMAGES], "input_size": (192, 96)},
            "swap",
        ),
        ({"images": None}, "needs B-scans"),
        ({"class_names": ()}, "give --classes"),
        ({"class_names": "crack"}, "class_names"),
        ({"class_names": ["a", "A"]}, "listed twice"),
        ({"landmark_names": ["hole"]}, "not among the classes"),
        ({"input_size": (96, 96)}, r"fails on \[1, 3, 96, 96\]"),
        ({"input_size": (8, 8)}, "32 to 2048"),
        ({"threshold": 2}, "threshold"),
        ({"name": "../crack"}, "without a directory"),
        ({"task": "axle"}, "task"),
    ],
)
def test_invalid_argument_is_refused_and_nothing_is_written(tmp_path, options, message):
    with pytest.raises(flawd.InputError, match=message):
        export_module(train_detector(CornerDetector), tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "output_name"),
    [("crack.fp16.onnx", "crack.bundle"), ("v1.onnx", "v1.onnx"), ("best.pt", "best.pt")],
)
def test_file_that_flawd_did_not_write_is_not_overwritten(tmp_path, name, output_name):
    (tmp_path / name).write_text("the user's own")
    with pytest.raises(flawd.InputError, match="move it"):
        export_module(train_detector(CornerDetector), tmp_path, output_file=tmp_path / output_name)
    assert (tmp_path / name).read_text() == "the user's own"


def reject_int8(monkeypatch):
    build_plan = plan_cache.build_plan

    def build_without_int8(graph, *arguments):
        if b"QuantizeLinear" in graph:
            raise EngineError("no INT8 kernel")
        return build_plan(graph, *arguments)

    monkeypatch.setattr(plan_cache, "build_plan", build_without_int8)


def test_failed_build_removes_the_engine_of_an_earlier_export(tmp_path, monkeypatch):
    export_module(
        train_detector(RowDetector), tmp_path, IMAGES[:6], output_file=tmp_path / "crack_int8.plan"
    )
    assert (tmp_path / "crack_int8.plan").exists()
    reject_int8(monkeypatch)
    result = export_module(train_detector(RowDetector), tmp_path)
    assert (list(result.engines), result.failures) == (["fp16"], {"int8": "no INT8 kernel"})
    assert [path.name for path in tmp_path.glob("*int8*")] == ["crack.int8.onnx"]


@pytest.fixture
def fake_gpu(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(tensorrt_target, "has_gpu", lambda: True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    with install_fake_device(monkeypatch, tmp_path_factory, integrated=False) as device:
        yield device


def test_gate_records_the_backend_per_graph(tmp_path, fake_gpu, monkeypatch):
    reject_int8(monkeypatch)
    result = export_module(train_detector(RowDetector), tmp_path)
    backends = {precision: accuracy.backend for precision, accuracy in result.accuracy.items()}
    assert backends == {"fp32": "onnxruntime", "fp16": "tensorrt", "int8": "onnxruntime"}
    assert fake_gpu.graph_launch_count > 0
    assert not fake_gpu.memory


def test_gate_refuses_a_miscompiled_engine(tmp_path, fake_gpu, monkeypatch):
    infer = tensorrt_target.TensorRtEngine.infer_batch
    shift = np.float32([3, 0, 3, 0, 0, 0])
    monkeypatch.setattr(
        tensorrt_target.TensorRtEngine, "infer_batch", lambda *arguments: infer(*arguments) + shift
    )
    result = export_module(train_detector(RowDetector), tmp_path, IMAGES[:12])
    assert not result.engines
    assert "boxes move" in result.failures["fp16"]


@pytest.mark.gpu
def test_gate_runs_the_engine_on_a_real_gpu(tmp_path):
    if not tensorrt_target.has_gpu():
        pytest.skip("no NVIDIA GPU")
    module = train_detector(YoloDetector)
    result = export_module(module, tmp_path)
    assert result.accuracy["fp16"].backend == "tensorrt"
    with flawd.load_detector(result.bundle_path) as detector:
        assert detector.engine_name == "tensorrt-fp16"
        assert_boxes_match_module(module, detector)
