"""Tests from a user's model file to a running daemon."""

import os
import shutil

import numpy as np
import onnx
import pytest
import torch
import torchvision

from calib.harness import InstrumentClient, wait_until
from calib.unlabelled_data import open_unlabelled_data
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import matches_golden_boxes, postprocess_candidates
from edge.core.errors import InputError
from edge.core.image_codec import encode_png
from edge.engine.onnx_engine import CpuEngine
from edge.files.images import read_image
from export.config import ImportOptions
from export.float_model import import_model
from export.graphs.onnx_export import trace_module
from export.models.checkpoint import load_checkpoint, resolve_checkpoint_path
from export.models.two_stage import apply_roi_align
from export.pipeline import open_model
from testkit.cli_runner import run_cli
from testkit.rail_builders import simulate_rail


def test_imported_torchvision_state_dict_keeps_its_detections(tmp_path, vendor_dataset):
    torch.manual_seed(0)
    settings = {
        "num_classes": 3,
        "min_size": 64,
        "max_size": 160,
    }
    reference = torchvision.models.detection.fasterrcnn_resnet50_fpn(
        weights_backbone=None, **settings
    )
    for module in reference.backbone.modules():
        if hasattr(module, "bn3"):
            torch.nn.init.constant_(module.bn3.weight, 0.2)
    torch.save({"model": reference.eval().state_dict()}, tmp_path / "theirs.pth")
    dataset_directory = shutil.copytree(vendor_dataset, tmp_path / "set")
    (dataset_directory / "landmarks.txt").write_text("red")
    source, _ = open_model(
        tmp_path / "theirs.pth", dataset_directory, options=ImportOptions(input_size=(160, 64))
    )
    assert source.spec.classes == ("blue", "red")
    image = read_image(dataset_directory / "run0_0.png")
    with torch.no_grad():
        (result,) = reference([torch.from_numpy(image).permute(2, 0, 1) / 255])
    best = np.r_[result["boxes"][0], result["scores"][0], 2 - result["labels"][0]]
    candidates = CpuEngine(source.graph.SerializeToString()).infer_batch([image])[0]
    assert (abs(candidates - best) / (1, 1, 1, 1, 0.01, 0.5)).max(1).min() < 1


def test_roi_align_matches_torchvision_at_image_edges():
    grids = [(96 // stride, 128 // stride) for stride in (4, 8, 16, 32)]
    levels = [torch.rand(1, 2, *grid) for grid in grids]
    boxes = torch.tensor([[0, 0, 128, 96], [9, 7, 30, 41], [126, 5, 128, 40], [3, 95.5, 60, 96]])
    reference = torchvision.ops.MultiScaleRoIAlign(list("0123"), 7, 2)
    expected = reference(dict(zip("0123", levels, strict=True)), [boxes], [(96, 128)])
    assert torch.allclose(apply_roi_align(levels, grids, boxes), expected, atol=1e-4)


class Yolo(torch.nn.Module):
    """The built-in network with the input and output layout of a YOLO exporter."""

    def __init__(self, layout):
        super().__init__()
        self.inner, self.layout = load_checkpoint(resolve_checkpoint_path("rail")).model, layout

    def forward(self, images):
        head = self.inner.head
        raw = head(self.inner.body(images))
        if self.layout == "end2end":
            return head.decode_candidates(raw)
        centre, size, logits = head._decode_boxes(raw, head.anchors)
        objectness, classes = raw[..., :1].sigmoid(), (20 * logits).softmax(-1)
        if self.layout == "v5":
            return torch.cat([centre, size, objectness, classes], 2)
        return torch.cat([centre, size, objectness * classes], 2).transpose(1, 2)


def write_yolo_file(path, layout, batch=1, **metadata):
    model = trace_module(Yolo(layout), (torch.zeros(batch, 3, 160, 320),), ["images"], ["output0"])
    names = str(dict(enumerate(load_built_in_bundle("rail").manifest.spec.classes)))
    onnx.helper.set_model_props(model, {"names": names, **metadata})
    onnx.save(model, path)
    return path


def import_onnx(path, **options):
    data = open_unlabelled_data(
        load_built_in_bundle("rail").read_golden_frames(), None, "rail"
    ).summary
    model = import_model(path, data, ImportOptions(**options))
    return model.graph, list(model.spec.classes)


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("layout", ["v5", "v8", "end2end"])
def test_yolo_layouts_reproduce_the_golden_boxes(tmp_path, layout, batch):
    graph, names = import_onnx(write_yolo_file(tmp_path / "own.onnx", layout, batch))
    bundle = load_built_in_bundle("rail")
    detections = postprocess_candidates(
        CpuEngine(graph.SerializeToString()).infer_batch(bundle.read_golden_frames()),
        bundle.manifest.spec,
        bundle.manifest.threshold,
    )
    assert tuple(names) == bundle.manifest.spec.classes
    assert all(
        matches_golden_boxes(np.reshape(rows, (-1, 6)), boxes[boxes.label < 14])
        for rows, boxes in zip(bundle.manifest.golden, detections, strict=True)
    )


def test_any_class_of_an_onnx_model_can_be_a_landmark(tmp_path):
    bundle, path = load_built_in_bundle("rail"), write_yolo_file(tmp_path / "own.onnx", "v8")
    best = []
    for landmarks in ((), ("HEAD_INSIDE", "base_crack")):
        graph, names = import_onnx(path, landmark_names=landmarks)
        rows = CpuEngine(graph.SerializeToString()).infer_batch(bundle.read_golden_frames())[:, 0]
        best.append([names[int(label)] for label in rows[:, 5]])
    assert (names[-2:], best[0]) == (["head_inside", "base_crack"], best[1])


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [({"head": "RTDETRDecoder"}, "RT-DETR"), ({"task": "segment"}, "its task is segment")],
)
def test_unsupported_ultralytics_model_is_rejected_by_name(tmp_path, metadata, cause):
    with pytest.raises(InputError, match=cause):
        import_onnx(write_yolo_file(tmp_path / "own.onnx", "end2end", **metadata))


def test_onnx_model_gets_yolo_grey_letterbox_padding(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png(np.zeros((160, 160, 3), np.uint8)))
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.25 0.25")
    (tmp_path / "classes.txt").write_text("head_inside")
    _, dataset = open_model(write_yolo_file(tmp_path / "own.onnx", "v8"), tmp_path)
    (sample,) = dataset.iter_split_samples("train", 0)
    assert sample.image[0, [0, 79, 80, 239, 240], 0].tolist() == [114, 114, 0, 0, 114]
    assert sample.boxes.corners.tolist() == [[140, 60, 180, 100]]


def test_imported_onnx_model_runs_in_the_daemon(tmp_path, signer, start_daemon, register_cleanup):
    run_cli("simulate", "rail", "--dataset", tmp_path / "set", "--pictures", 300)
    arguments = (
        "export",
        write_yolo_file(tmp_path / "own.onnx", "v8"),
        "--data",
        tmp_path / "set",
        "--out",
        tmp_path / "own.bundle",
    )
    assert "colour order" in run_cli(*arguments, "--bgr", check=False).stderr
    run_cli(*arguments)
    run_cli("sign", tmp_path / "own.bundle", "--key", signer.private_key_path)
    daemon = start_daemon()
    run_cli("flash", tmp_path / "own.bundle", "--config", daemon.config_path)
    register_cleanup(InstrumentClient(daemon.link_address)).send(
        [simulate_rail(5000, cracks=[2000])]
    )
    (alarm,) = wait_until(lambda: daemon.call_api("/api/alarms"))
    assert (alarm["class"], alarm["bundle"][:4]) == ("base_crack", "own-")


def test_checkpoint_that_would_execute_code_is_rejected(tmp_path, vendor_dataset):
    class CodeExecutingPickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": CodeExecutingPickle()}, tmp_path / "trap.pt")
    with pytest.raises(InputError, match="could run code"):
        open_model(tmp_path / "trap.pt", vendor_dataset)
    with pytest.raises(InputError, match="not a flawd checkpoint"):
        load_checkpoint(tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()
