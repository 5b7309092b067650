import numpy as np
import pytest

from edge.bundle.archive import load_built_in_bundle
from edge.engine.onnx_engine import CpuEngine


@pytest.mark.parametrize("task", ["rail", "wheel"])
@pytest.mark.parametrize("image_count", [2, 13, 53])
def test_batched_inference_matches_single_image_inference(register_cleanup, task, image_count):
    bundle = load_built_in_bundle(task)
    engine, golden_frames = (
        register_cleanup(CpuEngine(bundle.read("cpu-int8.onnx"))),
        bundle.read_golden_frames(),
    )
    images = [
        np.roll(golden_frames[index % len(golden_frames)], index, 1) for index in range(image_count)
    ]
    expected = np.concatenate([engine.infer_batch([image]) for image in images])
    np.testing.assert_allclose(engine.infer_batch(images), expected, atol=1e-4)
