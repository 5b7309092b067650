"""Calibration, FP16 and INT8 on the operators and numerical ranges that a user's detector has."""

import io
import warnings
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, compose, helper
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn import functional

from edge.engine.onnx_engine import create_onnx_session
from edge.engine.plan_cache import build_plan
from export.graphs.calibration import Ranges, calibrate_ranges
from export.graphs.centring import can_centre, centre_convolutions
from export.graphs.fp16 import convert_to_fp16
from export.graphs.layers import GraphIndex, get_attributes
from export.graphs.onnx_export import INPUT_NAME, OPSET, OUTPUT_NAME, simplify_graph
from export.graphs.quantise import quantise_graph
from export.graphs.sensitivity import measure_layer_sensitivity

HEIGHT, WIDTH, CHANNELS = 16, 24, 8
GRID_OFFSET_PX = 3000.3  # FP16 would round this by 0.3 px
ACTIVATIONS = (nn.SiLU, nn.LeakyReLU, nn.Hardswish, nn.GELU, nn.Mish, nn.PReLU)


class Apply(nn.Module):
    """`function(features, *modules)` as a module."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, features):
        return self.function(features, *self.parts)


def make_conv(inputs=CHANNELS, outputs=CHANNELS, size=3, gain=1.0, **options):
    conv = nn.Conv2d(inputs, outputs, size, **{"padding": size // 2} | options)
    nn.init.kaiming_normal_(conv.weight)
    for parameter in conv.parameters():
        parameter.data *= gain
    return conv


def make_stem(inputs=3):
    return nn.Sequential(make_conv(inputs, size=2, stride=2, padding=0), nn.ReLU())


def make_head(inputs=CHANNELS, gain=0.5):
    return make_conv(inputs, 5, 1, gain, bias=False)


def make_network(*middle):
    """A stem, `middle`, one more hidden convolution and a head."""
    return nn.Sequential(make_stem(), *middle, make_conv(), nn.ReLU(), make_head())


def make_dead_channels():
    conv = make_conv()
    conv.weight.data[:3], conv.bias.data[0] = 0, 0
    conv.weight.data[2] = 1e-12
    return conv


def make_batch_norm():
    norm = nn.BatchNorm2d(CHANNELS)
    norm.running_mean.uniform_(0, 1)
    norm.running_var.uniform_(0.5, 2)
    return norm


def make_rescaled(gain):
    """Activations of about `gain`, which weights that fit FP16 produce and undo."""
    root = gain**0.5
    return [make_conv(gain=factor, bias=False) for factor in (root, root, 1 / root, 1 / root)]


def apply_to_tokens(features, module):
    tokens = module(features.flatten(2).transpose(1, 2))
    return tokens.transpose(1, 2).reshape(features.shape[0], -1, *features.shape[2:])


def apply_attention(tokens, projection):
    query, key, value = projection(tokens).chunk(3, -1)
    mask = torch.full((96, 96), -torch.inf).triu(1)
    return tokens + (query @ key.transpose(1, 2) + mask).softmax(-1) @ value


def apply_distribution_head(features, bins, scores):
    """Distribution focal loss decoding, with more bins than a box format has weights."""
    shares = bins(features).reshape(-1, 4, 20, 96).transpose(1, 2).softmax(1)
    sides = functional.conv2d(shares, torch.arange(20.0).view(1, 20, 1, 1)) + GRID_OFFSET_PX
    sides = (sides - GRID_OFFSET_PX - 10) / 20
    return torch.cat([sides.reshape(-1, 4, *features.shape[2:]), scores(features)], 1)


def apply_top_k(features, scores, head):
    """Features from the strongest cell, as a two-stage detector selects them."""
    bias = torch.arange(96.0) * 100
    index = (scores(features)[:, :1].flatten(2) + bias).topk(1)[1]
    selected = features.flatten(2).gather(2, index.expand(-1, CHANNELS, -1))
    return head(features + selected[..., None])


def remove_default_attributes(model):
    defaults = {"pads": {0}, "strides": {1}, "dilations": {1}, "group": {1}}
    for node in model.graph.node:
        if node.op_type == "Conv":
            attributes = get_attributes(node)
            del node.attribute[:], attributes["kernel_shape"]
            node.attribute.extend(
                helper.make_attribute(name, value)
                for name, value in attributes.items()
                if set(np.ravel(value)) != defaults[name]
            )


def use_auto_pad(model):
    for node in model.graph.node:
        if node.op_type == "Conv":
            pads = next(attribute for attribute in node.attribute if attribute.name == "pads")
            pads.CopyFrom(helper.make_attribute("auto_pad", "SAME_UPPER"))


def use_empty_bias_name(model):
    for node in model.graph.node:
        if node.op_type == "Conv" and len(node.input) == 2:
            node.input.append("")


@dataclass(frozen=True)
class Case:
    build: object
    int8_count: int  # of convolutions
    tensorrt_int8_count: int | None = None  # where that differs
    channel_count: int = 3
    edit: object = id


CASES = {
    "normalised_input": Case(
        lambda: nn.Sequential(
            Apply(lambda x: (x - torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)) / 0.4), make_network()
        ),
        2,
    ),
    "bgr_input": Case(lambda: nn.Sequential(Apply(lambda x: x[:, [2, 1, 0]]), make_network()), 2),
    "one_channel": Case(lambda: nn.Sequential(make_stem(1), make_head()), 1, channel_count=1),
    "input_used_twice": Case(
        lambda: Apply(
            lambda x, stem, head: head(torch.cat([stem(x), functional.max_pool2d(x, 2)], 1)),
            make_stem(),
            make_head(CHANNELS + 3),
        ),
        1,
    ),
    "stem_leaves_a_column": Case(
        lambda: nn.Sequential(make_conv(3, size=5, stride=5, padding=0), nn.ReLU(), make_head()), 1
    ),
    "no_attributes": Case(
        lambda: nn.Sequential(make_conv(3, size=1), nn.ReLU(), make_conv(size=1), make_head()),
        2,
        edit=remove_default_attributes,
    ),
    "auto_pad": Case(
        lambda: nn.Sequential(make_conv(3, size=5, stride=5), nn.ReLU(), make_head()),
        1,
        edit=use_auto_pad,
    ),
    "empty_bias_name": Case(
        lambda: make_network(make_conv(bias=False)), 3, edit=use_empty_bias_name
    ),
    "depthwise_grouped_dilated": Case(
        lambda: make_network(
            make_conv(groups=CHANNELS), make_conv(groups=2), make_conv(dilation=2, padding=2)
        ),
        5,
    ),
    "strided_grouped_head": Case(
        lambda: nn.Sequential(
            make_stem(), make_conv(outputs=20), make_conv(20, 5, 1, 0.5, groups=5, stride=2)
        ),
        2,
    ),
    "conv1d": Case(
        lambda: nn.Sequential(
            make_stem(),
            nn.Flatten(2),
            nn.Conv1d(CHANNELS, CHANNELS, 3, padding=1),
            nn.ReLU(),
            nn.Conv1d(CHANNELS, 5, 1),
        ),
        2,
    ),
    "conv_transpose": Case(
        lambda: nn.Sequential(
            make_stem(), nn.ConvTranspose2d(CHANNELS, CHANNELS, 2, 2), nn.ConvTranspose2d(8, 5, 1)
        ),
        1,
    ),
    "shared_weights": Case(
        lambda: Apply(
            lambda x, stem, conv, head: head(conv(conv(stem(x) + stem(1 - x)).relu()) / 2),
            make_stem(),
            make_conv(),
            make_head(),
        ),
        4,
    ),
    "tiny_convolutions": Case(
        lambda: make_network(make_conv(outputs=2, size=1), make_conv(2, size=1)), 2
    ),
    "zero_channels": Case(lambda: make_network(make_dead_channels()), 3),
    "zero_activation": Case(
        lambda: make_network(Apply(lambda x: (-x - 1).relu()), make_conv(gain=3)), 3
    ),
    "matmul_head": Case(
        lambda: nn.Sequential(
            make_stem(),
            Apply(apply_to_tokens, nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 5))),
        ),
        1,
    ),
    "gemm_head": Case(
        lambda: nn.Sequential(
            make_stem(), nn.Flatten(), nn.Linear(768, 32), nn.ReLU(), nn.Linear(32, 40)
        ),
        1,
    ),
    "batch_norm_after_relu": Case(lambda: make_network(make_batch_norm()), 2),
    "group_and_instance_norm": Case(
        lambda: make_network(nn.GroupNorm(2, CHANNELS), make_conv(), nn.InstanceNorm2d(CHANNELS)), 3
    ),
    "layer_norm": Case(lambda: make_network(Apply(apply_to_tokens, nn.LayerNorm(CHANNELS))), 2),
    "small_epsilon": Case(
        lambda: make_network(Apply(lambda x: x[:, :1] * 0 / ((-x).relu() + 1e-9) + x)), 2
    ),
    "activations": Case(
        lambda: make_network(
            *(nn.Sequential(make_conv(), activation()) for activation in ACTIVATIONS)
        ),
        2 + len(ACTIVATIONS),
    ),
    "squeeze_excite": Case(
        lambda: make_network(
            Apply(
                lambda x, down, up: x * up(down(x.mean((2, 3), keepdim=True)).relu()).sigmoid(),
                make_conv(outputs=4, size=1),
                make_conv(4, size=1),
            )
        ),
        4,
    ),
    **{
        f"{mode}_resize_{factor}": Case(
            lambda mode=mode, factor=factor: make_network(
                nn.Upsample(scale_factor=factor, mode=mode)
            ),
            2,
        )
        for mode, factor in (("nearest", 2), ("nearest", 1.5), ("bilinear", 2))
    },
    "resize_to_a_shape": Case(
        lambda: make_network(
            Apply(
                lambda x, conv: x + functional.interpolate(conv(x), x.shape[2:]),
                make_conv(stride=2, gain=0.5),
            )
        ),
        3,
    ),
    "masked_attention": Case(
        lambda: make_network(Apply(apply_to_tokens, Apply(apply_attention, nn.Linear(8, 24)))), 2
    ),
    "one_convolution": Case(lambda: make_conv(3, 5, 4, stride=4, padding=0), 0),
    "no_convolution": Case(
        lambda: nn.Sequential(nn.AvgPool2d(4), Apply(lambda x: torch.cat([x, x[:, :2]], 1))), 0
    ),
    "huge_activations": Case(lambda: make_network(*make_rescaled(1e5)), 6, 4),
    "tiny_activations": Case(lambda: make_network(*make_rescaled(1e-6)), 6, 4),
    "small_activations": Case(lambda: make_network(*make_rescaled(1e-3)), 6),
    "distribution_head": Case(
        lambda: nn.Sequential(
            make_stem(),
            Apply(apply_distribution_head, make_conv(outputs=80, size=1), make_conv(outputs=1)),
        ),
        1,
    ),
    "head_also_feeds_a_layer": Case(
        lambda: nn.Sequential(
            make_stem(),
            Apply(lambda x, head, refine: (y := head(x)) + refine(y), make_head(), make_head(5)),
        ),
        1,
    ),
    "own_top_k": Case(
        lambda: nn.Sequential(make_stem(), Apply(apply_top_k, make_head(), make_head(gain=0.3))), 1
    ),
}


class Detector(nn.Module):
    """Returns each cell as a candidate, with its index as the label."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        raw = self.network((images.float() * (1 / 255)).permute(0, 3, 1, 2))
        rows = raw.reshape(raw.shape[0], 5, -1).transpose(1, 2)
        centre, half_size = rows[..., :2] * 4 + GRID_OFFSET_PX, rows[..., 2:4].tanh().exp()
        score, index = rows[..., 4].sigmoid().topk(int(rows.shape[1]))
        corners = torch.cat([centre - half_size, centre + half_size], 2)
        corners = corners.gather(1, index[..., None].expand(-1, -1, 4))
        return torch.cat([corners, score[..., None], index[..., None].float()], 2)


def export_network(network, images):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer warns of each size that it fixes
        torch.onnx.export(
            Detector(network).eval(), (torch.from_numpy(images),), file,
            input_names=[INPUT_NAME], output_names=[OUTPUT_NAME], opset_version=OPSET, dynamo=False,
            dynamic_axes={INPUT_NAME: {0: "batch"}, OUTPUT_NAME: {0: "batch"}},
        )  # fmt: skip
    return simplify_graph(onnx.load_from_string(file.getvalue()))


@cache
def export_case(name):
    """The FP32 graph with a free batch dimension, its calibration images and their ranges."""
    case = CASES[name]
    torch.manual_seed(0)
    shape = (4, HEIGHT, WIDTH, case.channel_count)
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    model = export_network(case.build(), images)
    case.edit(model)
    return model, images, calibrate_ranges(model, list(images))


def sort_by_cell(candidates):
    return np.take_along_axis(candidates, candidates[..., 5:].argsort(1), 1)


def run_graph(model, images):
    return sort_by_cell(
        create_onnx_session(model.SerializeToString()).run(None, {INPUT_NAME: images})[0]
    )


def count_int8_convolutions(model):
    parts = GraphIndex(model)
    weights = [node.input[1] for node in model.graph.node if node.op_type == "Conv"]
    return sum(parts.get_producer_type(name) == "DequantizeLinear" for name in weights)


@pytest.mark.parametrize("name", CASES)
def test_fp16_stays_close_to_fp32(name):
    model, images, ranges = export_case(name)
    half = convert_to_fp16(model, ranges)
    onnx.checker.check_model(half, full_check=True)
    expected = run_graph(model, images)
    # ONNX Runtime computes FP16 nodes in FP32; the reference evaluator rounds and overflows.
    rounded = sort_by_cell(ReferenceEvaluator(half).run(None, {INPUT_NAME: images})[0])
    for actual in (run_graph(half, images), rounded):
        assert actual[..., :4] == pytest.approx(expected[..., :4], abs=0.1)
        assert actual[..., 4] == pytest.approx(expected[..., 4], abs=0.005)
    has_half = any(tensor.data_type == TensorProto.FLOAT16 for tensor in half.graph.initializer)
    assert has_half == (name != "no_convolution")


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
@pytest.mark.parametrize("name", CASES)
def test_int8_stays_close_to_fp32(name, backend):
    model, images, ranges = export_case(name)
    int8, case = quantise_graph(model, ranges, backend), CASES[name]
    onnx.checker.check_model(int8, full_check=True)
    expected = run_graph(model, images)
    error = abs(run_graph(int8, images) - expected)
    assert error[..., :4].mean() < 0.1 * expected[..., :4].std()
    assert error[..., 4].mean() < 0.1 * expected[..., 4].std()
    expected_count = (backend == "tensorrt" and case.tensorrt_int8_count) or case.int8_count
    assert count_int8_convolutions(int8) == expected_count
    sensitivity = measure_layer_sensitivity(model, ranges, backend, list(images))
    assert len(sensitivity) == expected_count
    assert count_int8_convolutions(quantise_graph(model, ranges, backend, sensitivity)) == 0


@pytest.mark.parametrize("name", CASES)
def test_centring_changes_no_fp32_value_and_keeps_int8_close(name, monkeypatch):
    model, images, ranges = export_case(name)
    parts, expected = GraphIndex(model), run_graph(model, images)
    names = [node.name for node in model.graph.node if can_centre(node, parts, ranges)]
    centred, _ = centre_convolutions(model, ranges, names, names)
    assert run_graph(centred, images) == pytest.approx(expected, abs=2e-3)
    monkeypatch.setattr("export.graphs.quantise.MAX_UNCENTRED_SHIFT", 0)
    for backend in ("cpu", "tensorrt"):
        error = abs(run_graph(quantise_graph(model, ranges, backend), images) - expected)
        assert error[..., 4].mean() < 0.1 * expected[..., 4].std()


@cache
def export_sparse_case():
    """Mish layers with batch norms fitted to normalised images that are nearly all black."""
    torch.manual_seed(0)
    rng, images = np.random.default_rng(0), np.zeros((6, 64, 96, 3), np.uint8)
    images[:, 30:32, 40:42] = rng.integers(0, 256, (6, 2, 2, 3))
    layers = [Apply(lambda x: (x - 0.485) / 0.229)]
    for inputs, size in ((3, 3), *[(CHANNELS, 1)] * 4):
        conv = make_conv(inputs, size=size, stride=size, padding=0)
        layers += [conv, nn.BatchNorm2d(CHANNELS, momentum=1), nn.Mish()]
    network = nn.Sequential(*layers, make_head())
    with torch.no_grad():
        network(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    model = export_network(network, images)
    return model, images, calibrate_ranges(model, list(images))


@pytest.mark.parametrize(
    "convert",
    [
        convert_to_fp16,
        partial(quantise_graph, backend="cpu"),
        partial(quantise_graph, backend="tensorrt"),
    ],
)
def test_low_precision_does_not_shift_the_background(convert):
    model, images, ranges = export_sparse_case()
    expected = run_graph(model, images)[..., 4]
    centred_error, uncentred_error = (
        abs(run_graph(convert(model, variant), images)[..., 4] - expected)
        for variant in (ranges, Ranges(ranges, channels={}))
    )
    assert np.median(centred_error) < 1e-4 < np.median(uncentred_error)
    assert centred_error.mean() < uncentred_error.mean() / 10


@pytest.mark.parametrize("convert", [convert_to_fp16, partial(quantise_graph, backend="tensorrt")])
def test_tensorrt_builds_every_case(convert):
    """The cases share one engine, which builds sooner. A node's name starts with its case."""
    merged = helper.make_model(helper.make_graph([], "cases", [], []), ir_version=9)
    merged.opset_import[0].version = OPSET
    cases = {name: export_case(name) for name in CASES} | {"sparse": export_sparse_case()}
    for name, (model, _, ranges) in cases.items():
        graph = compose.add_prefix(convert(model, ranges), f"{name}/").graph
        graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
        merged.graph.MergeFrom(graph)
    assert build_plan(merged.SerializeToString())


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
def test_sensitivity_equals_the_score_change_of_one_int8_layer(backend):
    model, images, ranges = export_case("activations")
    layers = GraphIndex(model).list_hidden_convolutions()
    ranges = ranges | {layers[2].input[0]: (-100, 100)}
    sensitivity = measure_layer_sensitivity(model, ranges, backend, list(images))
    assert next(iter(sensitivity)) == layers[2].name
    assert list(sensitivity.values()) == sorted(sensitivity.values(), reverse=True)
    alone = quantise_graph(model, ranges, backend, sensitivity.keys() - {layers[2].name})
    before, after = (np.sort(run_graph(graph, images)[..., 4]) for graph in (model, alone))
    expected = np.average(abs(after - before), weights=np.maximum(before, after))
    assert sensitivity[layers[2].name] == pytest.approx(expected, rel=0.05)
