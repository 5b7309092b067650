"""The range and the background value of each activation on calibration B-scans."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from edge.core.array_types import Floats, Pixels
from edge.engine.onnx_engine import CpuEngine, create_onnx_session
from export.graphs.layers import GraphIndex, find_float_tensors, get_attributes

BACKGROUND_IMAGE_COUNT = 9

Range = tuple[float, float]


@dataclass(frozen=True)
class ChannelStatistics:
    """Of one tensor, as an array over its channels for each field."""

    low: Floats
    high: Floats
    background: Floats  # the median, which is the value on a B-scan's empty background
    deviation: Floats  # the root mean square difference from `background`


class Ranges(dict[str, Range]):
    """The minimum and maximum of each activation by name, extended to include 0.

    Attributes:
        channels: The statistics of each hidden convolution's input and output, by tensor name.
    """

    def __init__(
        self, ranges: Mapping[str, Range], channels: Mapping[str, ChannelStatistics]
    ) -> None:
        super().__init__(ranges)
        self.channels = channels

    def __or__(self, changes: Mapping[str, Range]) -> Ranges:  # type: ignore[override]
        return Ranges({**self, **changes}, self.channels)


def _find_measured_tensors(model: ModelProto, parts: GraphIndex) -> list[str]:
    """The activations that may become FP16 or INT8: all but decoding and pooling by boxes."""
    floats, names = find_float_tensors(model), []
    predictions: set[str] = set()
    for node in model.graph.node:
        if node.name in parts.layers:
            names += [node.input[0], parts.get_fused_output(node)]
            predictions.update(node.output if node.name in parts.outputs else ())
        elif node.op_type != "Shape" and not predictions.isdisjoint(node.input):
            predictions.update(node.output)
        else:
            names += [name for name in node.output if name not in parts.decoding]
    return [name for name in dict.fromkeys(names) if name in floats]


def _build_probe(
    model: ModelProto,
    outputs: Sequence[str],
    nodes: Sequence[NodeProto] = (),
    constants: Sequence[TensorProto] = (),
) -> bytes:
    """`model` with more `nodes` and `constants`, and with other `outputs`."""
    graph = helper.make_graph(
        [*model.graph.node, *nodes],
        "probe",
        model.graph.input,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [*model.graph.initializer, *constants],
    )
    probe = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return bytes(probe.SerializeToString())


def _measure_extremes(
    model: ModelProto, images: Sequence[Pixels], channel_counts: Mapping[str, int]
) -> dict[str, tuple[Floats, Floats]]:
    """Each tensor's minimum and maximum: per channel, or over all where its count is 1."""
    nodes, results = [], []
    shapes = {"probe/rows": [1, 1, -1], "probe/shape": [1, 2, -1], "probe/planes": [0, 0, -1]}
    shapes["probe/axes"] = [0, 2]
    for name, channel_count in channel_counts.items():
        shape = "probe/rows" if channel_count == 1 else "probe/planes"
        nodes.append(helper.make_node("Reshape", [name, shape], [f"{name}/flat"]))
    for op_type in ("ReduceMin", "ReduceMax"):
        for name in channel_counts:
            results.append(f"{name}/{op_type}")
            inputs = [f"{name}/flat", "probe/axes"]
            nodes.append(helper.make_node(op_type, inputs, results[-1:], keepdims=0))
    nodes.append(helper.make_node("Concat", results, ["probe/all"], axis=0))
    nodes.append(helper.make_node("Reshape", ["probe/all", "probe/shape"], ["probe"]))
    constants = [numpy_helper.from_array(np.array(value), name) for name, value in shapes.items()]
    with closing(CpuEngine(_build_probe(model, ["probe"], nodes, constants))) as engine:
        extremes = engine.infer_batch(images)
    ends = np.cumsum(list(channel_counts.values()))[:-1]
    lows, highs = np.split(extremes[:, 0].min(0), ends), np.split(extremes[:, 1].max(0), ends)
    return dict(zip(channel_counts, zip(lows, highs, strict=True), strict=True))


def _measure_backgrounds(
    model: ModelProto, images: Sequence[Pixels], names: Sequence[str]
) -> dict[str, tuple[Floats, Floats]]:
    """Each channel's median and its deviation from that, on a few of `images`."""
    if not names:
        return {}
    runner = create_onnx_session(_build_probe(model, names))
    moments: dict[str, list[Floats]] = {name: [] for name in names}
    for image in images[:: -(-len(images) // BACKGROUND_IMAGE_COUNT)]:
        tensors = runner.run(names, {model.graph.input[0].name: image[None]})
        for name, tensor in zip(names, tensors, strict=True):
            rows = tensor.swapaxes(0, 1).reshape(tensor.shape[1], -1)
            median = np.sort(rows)[:, rows.shape[1] // 2]
            moments[name].append(np.stack([median, rows.mean(1), rows.var(1)]))
    backgrounds = {}
    for name in names:
        medians, means, variances = np.stack(moments[name], 1)
        background = np.median(medians, 0)
        backgrounds[name] = background, np.sqrt((variances + (means - background) ** 2).mean(0))
    return backgrounds


def calibrate_ranges(model: ModelProto, images: Sequence[Pixels]) -> Ranges:
    """Measure the activations of `model` on `images`.

    Ranges are the full extremes: a flaw is a few pixels of a B-scan, so a percentile would clip it.
    """
    parts = GraphIndex(model)
    names = _find_measured_tensors(model, parts)
    if not names:
        return Ranges({}, {})
    channel_counts = {}
    for node in parts.list_hidden_convolutions():
        filter_count, group_width, *_ = parts.constants[node.input[1]].dims
        channel_counts[node.input[0]] = group_width * get_attributes(node).get("group", 1)
        channel_counts[parts.get_fused_output(node)] = filter_count
    extremes = _measure_extremes(model, images, dict.fromkeys(names, 1) | channel_counts)
    backgrounds = _measure_backgrounds(model, images, list(channel_counts))
    return Ranges(
        {
            name: (float(low.min(initial=0)), float(high.max(initial=0)))
            for name, (low, high) in extremes.items()
        },
        {name: ChannelStatistics(*extremes[name], *backgrounds[name]) for name in backgrounds},
    )
