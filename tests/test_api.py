"""The `flawd` package without an export."""

import json
import subprocess
import sys

import numpy as np
import pytest

import flawd
from edge.bundle.archive import load_built_in_bundle
from testkit.cli_runner import run_cli

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["onnx"] = None
from flawd import *
with load_detector("wheel") as detector:
    print(detector.engine_name)
export_model("rail")
"""


def test_package_works_without_torch_until_export_is_called(tmp_path):
    command = [sys.executable, "-c", WITHOUT_TORCH]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.stdout == "cpu-fp32\n"
    assert 'pip install ".[export]"' in process.stderr.splitlines()[-1]


def test_scan_file_returns_the_events_of_the_command(shared_data):
    path = shared_data / "rail/avicon31/661.csv"
    events = flawd.scan_file(path, instrument="avicon31")
    lines = run_cli("scan", path, "--instrument", "avicon31", "--json").stdout.splitlines()
    bodies = [json.loads(json.dumps(event.to_dict())) for event in events]
    actual = [{key: body[key] for key in body.keys() - {"id", "run"}} for body in bodies]
    assert [body | {"source": str(path)} for body in actual] == list(map(json.loads, lines))
    assert isinstance(events[0], flawd.RailAlarm)
    assert isinstance(events[-1], flawd.ScanSummary)


@pytest.fixture(scope="module")
def detector():
    with flawd.load_detector("wheel") as wheel_detector:
        yield wheel_detector


def test_boxes_are_in_source_image_coordinates(detector):
    image = load_built_in_bundle("wheel").read_golden_frames()[0]
    doubled = image.repeat(2, 0).repeat(2, 1).repeat(3, 2)
    original, grey, enlarged = detector.detect_boxes([image, image[..., 0], doubled])
    assert len(original)
    assert grey.corners == pytest.approx(original.corners)
    assert enlarged.corners == pytest.approx(2 * original.corners, abs=0.01)
    assert detector.detect_boxes([]) == []


@pytest.mark.parametrize(
    "images",
    [
        np.zeros((64, 64, 3), np.uint8),
        np.zeros((64, 64), np.uint8),
        [np.zeros((64, 64, 3), np.float32)],
        [np.zeros((3, 64, 64), np.uint8)],
        [np.zeros((0, 64, 3), np.uint8)],
        ["scan.png"],
    ],
)
def test_invalid_images_are_rejected(detector, images):
    with pytest.raises(flawd.InputError, match="images"):
        detector.detect_boxes(images)


def test_closed_detector_raises():
    with flawd.load_detector("wheel", precision="int8") as detector:
        assert detector.engine_name == "cpu-int8"
    with pytest.raises(flawd.EngineError, match="closed"):
        detector.detect_boxes(load_built_in_bundle("wheel").read_golden_frames())


@pytest.mark.parametrize("options", [{"backend": "gpu"}, {"backend": "cpu", "precision": "fp16"}])
def test_unavailable_backend_or_precision_is_rejected(options):
    with pytest.raises(flawd.InputError, match="backend"):
        flawd.load_detector("wheel", **options)


def test_inspect_shows_a_bundle_and_the_differences_between_two(signer):
    changed = signer.create_bundle("rail", "strict", threshold=0.95)
    description = json.loads(run_cli("inspect", "rail", "--json").stdout)
    assert (description["id"], description["signing_key"]) == (
        load_built_in_bundle("rail").id,
        None,
    )
    assert description["graphs"]["tensorrt-int8"]["accuracy"]["backend"] == "onnxruntime"
    differences = json.loads(run_cli("inspect", "rail", changed, "--json").stdout)
    assert differences.keys() == {"id", "name", "signing_key", "threshold"}
    assert differences["threshold"] == [0.85, 0.95]
    assert "threshold: 0.85 -> 0.95" in run_cli("inspect", "rail", changed).stdout
    assert run_cli("inspect", changed, changed).stdout == "no differences\n"
