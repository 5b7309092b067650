"""Model files and output layouts."""

import copy
import json
import os
import sys
import zipfile
from types import ModuleType

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import prune

from calib.unlabelled_data import open_unlabelled_data
from edge.bundle.detector import detect_with_engine
from edge.core.errors import EngineError, InputError
from edge.engine.onnx_engine import CpuEngine
from export.config import ImportOptions
from export.float_model import import_model
from export.importers.output_layout import detect_layout, split_outputs
from export.pipeline import open_model
from tests.support.small_detectors import (
    CLASS_NAMES,
    CornerDetector,
    convert_images,
    draw_bscans,
    train_detector,
)

IMAGES = draw_bscans(6, 1)
SUMMARY = open_unlabelled_data(IMAGES, None, "rail").summary


class Transformed(torch.nn.Module):
    """The trained detector, with other outputs."""

    def __init__(self, transform):
        super().__init__()
        self.detector, self.transform = train_detector(CornerDetector), transform

    def forward(self, images):
        return self.transform(*self.detector(images))


def import_source(source, class_names=CLASS_NAMES):
    return import_model(source, SUMMARY, ImportOptions(class_names=class_names))


def assert_best_boxes_match(model, tolerance_px=0.01):
    with torch.no_grad():
        corners, scores = train_detector(CornerDetector)(convert_images(IMAGES))
    best_scores, indices = scores.amax(2).max(1)
    expected = corners[range(len(IMAGES)), indices].numpy()
    actual = CpuEngine(model.serialize(model.graph)).infer_batch(IMAGES)[:, 0]
    is_flaw = best_scores.numpy() > 0.5
    assert is_flaw.sum() == 4
    assert actual[is_flaw, :4] == pytest.approx(expected[is_flaw], abs=tolerance_px)


def save_program(path, module, batch_size=1, **options):
    example = (convert_images(IMAGES[:batch_size]).contiguous(),)
    torch.export.save(torch.export.export(module, example, **options), path)
    return path


@pytest.mark.parametrize("batch", ["one", "fixed", "dynamic"])
def test_pt2_file_keeps_its_boxes_and_gets_a_dynamic_batch(tmp_path, batch):
    options = {"dynamic_shapes": ({0: torch.export.Dim("batch")},)} if batch == "dynamic" else {}
    module = train_detector(CornerDetector)
    path = save_program(tmp_path / "model.pt2", module, 1 if batch == "one" else 3, **options)
    model = import_source(path)
    assert model.max_batch_size == 40
    assert_best_boxes_match(model)


def test_pt2_file_in_training_mode_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"model\.eval\(\)"):
        import_source(save_program(tmp_path / "model.pt2", CornerDetector().train()))


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def replace_members(path, change_member):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change_member(name, content))


def test_pickles_in_a_pt2_file_are_never_loaded(tmp_path):
    path = save_program(tmp_path / "model.pt2", train_detector(CornerDetector))
    torch.save((Trap(tmp_path / "ran"),), tmp_path / "trap.pt")
    trap = (tmp_path / "trap.pt").read_bytes()
    replace_members(path, lambda name, content: trap if "sample_inputs" in name else content)
    assert_best_boxes_match(import_source(path))
    replace_members(
        path,
        lambda name, content: (
            trap if "weight_0" in name else content.replace(b'pickle": false', b'pickle": true')
        ),
    )
    with pytest.raises(InputError, match="could run code"):
        import_source(path)
    assert not (tmp_path / "ran").exists()


def test_code_in_a_pt2_shape_expression_is_refused(tmp_path):
    shapes = ({0: torch.export.Dim("batch")},)
    path = save_program(
        tmp_path / "m.pt2", train_detector(CornerDetector), 2, dynamic_shapes=shapes
    )
    code = json.dumps(f"open({str(tmp_path / 'ran')!r}, 'w') and ")[1:-1].encode()
    replace_members(path, lambda _, content: content.replace(b'str": "', b'str": "' + code))
    with pytest.raises(InputError, match="could run code"):
        import_source(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("options", [{}, {"dynamo": False, "opset_version": 12}])
def test_file_from_either_pytorch_onnx_exporter_keeps_its_boxes(tmp_path, options):
    example = (convert_images(IMAGES[:1]).contiguous(),)
    torch.onnx.export(train_detector(CornerDetector), example, tmp_path / "model.onnx", **options)
    model = import_source(tmp_path / "model.onnx")
    assert model.max_batch_size == 40
    assert_best_boxes_match(model)


def test_onnx_with_fp16_inside_matches_its_original(shared_data):
    directory = shared_data / "models/fp16_inside"
    (half, dataset), (original, _) = (
        open_model(directory / name, directory / "set") for name in ("half.onnx", "float.onnx")
    )
    assert onnx.TensorProto.FLOAT16 not in {
        weight.data_type for weight in half.graph.graph.initializer
    }
    images = [sample.image for sample in dataset.iter_split_samples("train", 0)]
    actual, expected = (model.reference.infer_batch(images)[..., 4] for model in (half, original))
    assert actual == pytest.approx(expected, abs=0.01)


def create_rows(corners, scores, first_label=0):
    best, labels = scores.max(2, keepdim=True)
    return torch.cat([corners, best, labels.float() + first_label], 2)


def create_one_class_yolov5_rows(corners, scores):
    centres, sizes = (corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]
    objectness = scores.amax(2, keepdim=True)
    return torch.cat([centres, sizes, objectness, torch.ones_like(objectness)], 2)


@pytest.mark.parametrize(
    ("transform", "class_count"),
    [
        (lambda corners, scores: create_rows(corners, scores.amax(2, keepdim=True)), 1),
        (create_one_class_yolov5_rows, 1),
        (lambda corners, scores: (scores, corners), 2),
        (lambda corners, scores: {"scores": scores.repeat(1, 1, 2), "boxes": corners}, 4),
        (lambda corners, scores: (corners, scores.repeat(1, 1, 2)), 4),
    ],
)
def test_layouts_of_equal_shape_are_distinguished(transform, class_count):
    assert_best_boxes_match(import_source(Transformed(transform), list("abcd")[:class_count]))


def test_module_that_mixes_images_of_a_batch_runs_one_at_a_time():
    model = import_source(
        Transformed(lambda corners, scores: (corners.mean(0, True), scores.amax(0, True)))
    )
    assert model.max_batch_size == 1
    assert_best_boxes_match(model)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda corners, scores: scores, r"unknown output layout \[1, 288, 2\].*YOLOv5 rows"),
        (lambda corners, scores: (corners, scores, scores), "unknown output layout"),
        (lambda corners, scores: (corners[0], scores[0]), r"layout \[288, 4\], \[288, 2\]"),
        (lambda corners, scores: [{"boxes": corners[0]}], "returns dict"),
        (lambda corners, scores: (corners, scores.logit(1e-6)), "Apply a sigmoid"),
        (lambda corners, scores: (corners / 192, scores), "expected pixels"),
        (lambda corners, scores: (corners * np.inf, scores), "NaN or infinity"),
        (lambda corners, scores: create_rows(corners, scores, 1), "labels range from 1 to 2"),
        (lambda *outputs: torch.cat(outputs, 2).transpose(1, 2), "expected centre and size"),
        (lambda corners, scores: (corners, scores[..., :1]), "would fit classes = 1"),
        (lambda corners, scores: (corners.flip(2), scores), "negative sizes"),
        (lambda corners, scores: create_rows(corners, scores)[scores.amax(2) > 0][None], "NonZero"),
    ],
)
def test_unusable_output_is_refused_with_its_cause(transform, message):
    with pytest.raises(InputError, match=message):
        import_source(Transformed(transform))


@given(st.integers(1, 8), st.integers(14, 40), st.integers(0, 99), st.integers(0, 3))
def test_output_layouts_decode_to_the_encoded_boxes(class_count, box_count, seed, index):
    generator = torch.Generator().manual_seed(seed)
    centres, sizes = 100 * torch.rand(2, 2, box_count, 2, generator=generator) + 5
    scores = torch.rand(2, box_count, class_count, generator=generator)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 2)
    outputs = [
        [torch.cat([centres, sizes, torch.ones(2, box_count, 1), scores], 2)],
        [torch.cat([centres, sizes, scores], 2).transpose(1, 2)],
        [create_rows(corners, scores)],
        [corners, scores],
    ][index]
    layout = detect_layout([output.numpy() for output in outputs], class_count)
    actual = torch.cat(split_outputs(layout, outputs), 2)
    assert torch.allclose(actual, create_rows(corners, scores), atol=1e-4)


@pytest.mark.parametrize(
    ("module_name", "command"),
    [
        ("ultralytics", "yolo export model='{}' format=onnx opset=19"),
        ("models.yolo", "python export.py --weights '{}' --include onnx"),
    ],
)
def test_yolo_checkpoint_error_gives_the_export_command(
    tmp_path, monkeypatch, module_name, command
):
    module, path = ModuleType(module_name), tmp_path / "best run.pt"
    module.DetectionModel = type("DetectionModel", (), {"__module__": module_name})
    for name in (module_name, module_name.partition(".")[0]):
        monkeypatch.setitem(sys.modules, name, module)
    torch.save({"model": module.DetectionModel()}, path)
    with pytest.raises(InputError) as error:
        open_model(path, None)
    assert command.format(path) in str(error.value)


def test_state_dict_of_an_unknown_module_error_gives_both_ways_to_export(tmp_path):
    torch.save(CornerDetector().state_dict(), tmp_path / "weights.pth")
    with pytest.raises(InputError, match=r"no architecture.*export_model.*torch\.export\.save"):
        import_source(tmp_path / "weights.pth")


def test_invalid_labels_are_found_when_the_first_images_hold_no_flaw():
    def pad_rows(corners, scores):
        rows = create_rows(corners, scores, first_label=1)
        return torch.where(rows[..., 4:5] > 0.2, rows, -1)

    summary = open_unlabelled_data(IMAGES[::3], None, "rail").summary
    model = import_model(Transformed(pad_rows), summary, ImportOptions(class_names=CLASS_NAMES))
    with pytest.raises(InputError, match="labels range from 1 to 2"):
        model.reference.infer_batch(IMAGES)
    with pytest.raises(EngineError, match=r"labels \[2\]; expected 0 to 1"):
        detect_with_engine(CpuEngine(model.serialize(model.graph)), IMAGES, model.spec, 0.25)


def prune_head(module):
    prune.identity(module.head, "weight")
    return module


def compile_body(module):
    module.body = torch.compile(module.body)
    return module


def trace_script(module):
    return torch.jit.trace(module, convert_images(IMAGES[:1]))


def add_adaptive_pooling(module):
    """The tracer refuses an output size that does not divide the input size."""
    pool = torch.nn.functional.adaptive_avg_pool2d
    module.body.register_forward_hook(lambda _, __, output: output + 1e-6 * pool(output, 5).mean())
    return module


@pytest.mark.parametrize("change", [prune_head, compile_body, trace_script, add_adaptive_pooling])
def test_modified_module_keeps_its_boxes(change):
    assert_best_boxes_match(import_source(change(copy.deepcopy(train_detector(CornerDetector)))))
