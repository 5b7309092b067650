from collections import Counter
from itertools import islice

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from calib.datasets.dataset import SimulatedDataset
from edge.engine.onnx_engine import create_onnx_session
from edge.engine.plan_cache import build_plan
from export.graphs.calibration import calibrate_ranges
from export.graphs.fp16 import convert_to_fp16
from export.graphs.layers import GraphIndex
from export.graphs.onnx_export import set_batch_size, to_onnx
from export.graphs.quantise import quantise_graph
from export.models.blocks import Swin
from export.models.checkpoint import load_checkpoint, resolve_checkpoint_path
from export.models.factory import build_network
from export.models.head import compute_eiou_loss
from export.models.network import NetworkConfig
from export.models.torch_engine import TorchEngine

RAIL_DATASET = SimulatedDataset("rail")
IMAGES = [sample.image for sample in islice(RAIL_DATASET.iter_split_samples("calibration", 0), 40)]


def run_graph(graph, images):
    return create_onnx_session(set_batch_size(graph, len(images)).SerializeToString()).run(
        None, {"pictures": np.stack(images)}
    )[0]


def fit_batch_norms(model, images):
    """Without this, an untrained network's activations shrink until they underflow FP16."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model(torch.from_numpy(images))


@pytest.fixture(scope="module")
def trained():
    model = load_checkpoint(resolve_checkpoint_path("rail")).model
    graph = to_onnx(model, RAIL_DATASET.spec)
    return model, graph, calibrate_ranges(graph, IMAGES)


def test_fp32_and_fp16_graphs_match_pytorch(trained):
    model, graph, _ = trained
    expected = TorchEngine(model).infer_batch(IMAGES)
    for variant in (graph, convert_to_fp16(graph)):
        for actual_rows, expected_rows in zip(run_graph(variant, IMAGES), expected, strict=True):
            confident = expected_rows[expected_rows[:, 4] > 0.3]
            error = abs(confident[:, None] - actual_rows) / (0.25, 0.25, 0.25, 0.25, 0.01, 0.5)
            assert (error.max(2).min(1) < 1).all()
    assert (expected[..., 4] > 0.9).sum() > 40


def test_int8_graph_follows_tensorrt_qdq_rules(trained):
    _, graph, ranges = trained
    int8 = quantise_graph(graph, ranges, "tensorrt")
    onnx.checker.check_model(int8, full_check=True)
    graph_index = GraphIndex(int8)
    hidden = graph_index.list_hidden_convolutions()
    assert (len(hidden), len(graph_index.outputs)) == (12, 1)
    for node in hidden:
        data, weight = (graph_index.producers[name] for name in node.input[:2])
        assert data.op_type == weight.op_type == "DequantizeLinear"
        quantised, scale, zero_point = (
            onnx.numpy_helper.to_array(graph_index.constants[name]) for name in weight.input
        )
        assert (quantised.dtype, scale.dtype, scale.shape, zero_point.any()) == (
            np.int8,
            np.float16,
            quantised.shape[:1],
            False,
        )
        assert onnx.numpy_helper.to_array(graph_index.constants[data.input[2]]) == np.int8(0)
        with_bias = node if len(node.input) == 3 else graph_index.consumers[node.output[0]][0]
        assert graph_index.constants[with_bias.input[-1]].data_type == onnx.TensorProto.FLOAT16
    residuals = [
        node
        for node in int8.graph.node
        if node.op_type == "Add"
        and "/stages" in node.name
        and node.input[1] not in graph_index.constants
    ]
    assert [graph_index.producers[node.input[0]].op_type for node in residuals] == [
        "DequantizeLinear"
    ] * 4


def test_onnx_runtime_fuses_all_convolutions_to_int8(trained, tmp_path):
    _, graph, ranges = trained
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(quantise_graph(graph, ranges, "cpu").SerializeToString(), options)
    operator_counts = Counter(
        node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node
    )
    assert (operator_counts["QLinearConv"], operator_counts["DequantizeLinear"]) == (12, 1)
    assert not operator_counts.keys() & {"Conv", "QuantizeLinear", "Transpose", "Resize"}


def test_cpu_layout_optimisation_preserves_outputs(trained, monkeypatch):
    _, graph, ranges = trained
    optimised = run_graph(quantise_graph(graph, ranges, "cpu"), IMAGES)
    monkeypatch.setattr("export.graphs.quantise.optimise_layout", lambda model: model)
    unoptimised = run_graph(quantise_graph(graph, ranges, "cpu"), IMAGES)
    assert optimised[..., 4] == pytest.approx(unoptimised[..., 4], abs=1e-5)
    assert optimised[:, 0] == pytest.approx(unoptimised[:, 0], abs=1e-3)


@pytest.mark.parametrize(
    ("architecture", "height", "width"), [("ut-yolo", 640, 640), ("faster-rcnn", 416, 1024)]
)
def test_paper_size_networks_build_as_fp16_and_int8_engines(architecture, height, width):
    torch.manual_seed(0)
    spec = RAIL_DATASET.spec.model_copy(update={"height": height, "width": width})
    model = build_network(NetworkConfig(architecture=architecture, spec=spec))
    images = np.random.default_rng(0).integers(0, 256, (1, *spec.shape), np.uint8)
    fit_batch_norms(model, images)
    graph = to_onnx(model, spec)
    assert not {node.op_type for node in graph.graph.node} & {
        "NonMaxSuppression",
        "NonZero",
        "RoiAlign",
        "Shape",
        "If",
    }
    ranges = calibrate_ranges(graph, list(images))
    batch_size = 2 if architecture == "ut-yolo" else 1
    fp16_size, int8_size = (
        len(build_plan(set_batch_size(variant, batch_size).SerializeToString()))
        for variant in (convert_to_fp16(graph), quantise_graph(graph, ranges, "tensorrt"))
    )
    assert 10e6 < int8_size < fp16_size


def test_paper_size_ut_yolo_agrees_with_pytorch_in_a_batch():
    torch.manual_seed(0)
    model = build_network(NetworkConfig(architecture="ut-yolo", spec=RAIL_DATASET.spec))
    fit_batch_norms(model, np.stack(IMAGES[:6]))
    expected = TorchEngine(model).infer_batch(IMAGES[:3])
    assert run_graph(to_onnx(model, RAIL_DATASET.spec), IMAGES[:3])[..., 4] == pytest.approx(
        expected[..., 4], rel=0.05
    )


@pytest.mark.parametrize(("shifted", "max_index"), [(False, 5), (True, 2)])
def test_swin_attention_stays_in_its_window_and_does_not_wrap(shifted, max_index):
    block, features = Swin(32, 12, 12, shifted), torch.randn(1, 32, 12, 12, requires_grad=True)
    block(features)[0, :, 0, 0].square().sum().backward()
    rows, columns = torch.nonzero(features.grad[0].abs().sum(0) > 1e-20).T
    assert (rows.max().item(), columns.max().item()) == (max_index, max_index)


def test_eiou_loss_matches_a_worked_example():
    predicted, target = torch.tensor([[2.0, 2, 4, 4]]), torch.tensor([[4.0, 2, 4, 2]])
    assert compute_eiou_loss(predicted, target).item() == pytest.approx(
        1 - 4 / 20 + 4 / (36 + 16) + 4 / 16, abs=1e-5
    )
