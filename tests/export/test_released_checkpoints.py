"""Checkpoints that a released flawd wrote still load and give the same detections."""

import json

import numpy as np
from safetensors import safe_open

from edge.bundle.archive import open_bundle
from edge.bundle.detector import detect_with_engine, matches_golden_boxes
from export.models.checkpoint import load_checkpoint
from export.models.torch_engine import TorchEngine
from tests.released.states import unpack_device
from tests.test_released import RELEASED_ROOT, contains_released_values


def assert_checkpoint_matches_golden_frames(checkpoint_path, state_directory):
    (path,) = state_directory.glob("bundles/*.bundle")
    bundle, model = open_bundle(path), load_checkpoint(checkpoint_path).model
    spec, golden = bundle.manifest.spec, bundle.manifest.golden
    detections = detect_with_engine(
        TorchEngine(model), bundle.read_golden_frames(), spec, bundle.manifest.threshold
    )
    assert any(golden)
    for rows, boxes in zip(golden, detections, strict=True):
        assert matches_golden_boxes(np.reshape(rows, (-1, 6)), boxes[boxes.label < len(spec.flaws)])


def test_format_1_checkpoint_matches_golden_frames():
    assert_checkpoint_matches_golden_frames(
        RELEASED_ROOT / "wheel.safetensors", RELEASED_ROOT / "cell"
    )


def test_format_2_checkpoint_keeps_its_header_and_matches_golden_frames(tmp_path):
    path = RELEASED_ROOT / "0.2.0/images.safetensors"
    assert_checkpoint_matches_golden_frames(
        path, unpack_device("flashed_cell", tmp_path).state_directory
    )
    with safe_open(path, "pt") as file:
        stored = json.loads(file.metadata()["flawd"])
    assert (stored["format"], bool(stored["learnt"]), bool(stored["checks"])) == (2, True, True)
    assert contains_released_values(
        load_checkpoint(path).header.model_dump(mode="json", by_alias=True), stored
    )
