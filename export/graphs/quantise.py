"""INT8, written into the graph as Q/DQ pairs. TensorRT and the CPU need them on different edges."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection

import numpy as np
from onnx import ModelProto, NodeProto

from edge.bundle.manifest import Backend
from export.graphs.calibration import Ranges
from export.graphs.centring import can_centre, centre_convolutions, estimate_background_shift
from export.graphs.cpu_input import dequantise_input
from export.graphs.cpu_layout import optimise_layout
from export.graphs.editing import replace_nodes
from export.graphs.fp16 import can_use_fp16, convert_to_fp16
from export.graphs.layers import GraphIndex, get_attributes
from export.graphs.qdq import QdqBuilder

# The root sum of squares of the layers' background shifts. The compact models have 0.11 and 0.15,
# and Faster R-CNN about 1. Centring costs time, since it puts float steps between the layers.
MAX_UNCENTRED_SHIFT = 0.25


def _copies_values(node: NodeProto) -> bool:
    if node.op_type == "Resize":
        return bool(get_attributes(node).get("mode", b"nearest") == b"nearest")
    return node.op_type in ("Concat", "MaxPool")


def _share_ranges(model: ModelProto, ranges: Ranges) -> Ranges:
    """Return one range across each concat, pool and resize, so that none changes the scale."""
    shared, nodes = dict(ranges), list(filter(_copies_values, model.graph.node))
    for node in (*nodes, *nodes[::-1]):
        inputs = node.input if node.op_type == "Concat" else node.input[:1]
        names = [name for name in (*inputs, node.output[0]) if name in ranges]
        lows, highs = zip(*(shared[name] for name in names), (0.0, 0.0), strict=True)
        shared |= dict.fromkeys(names, (min(lows), max(highs)))
    return ranges | shared


def _find_quantisable_layers(
    parts: GraphIndex, ranges: Ranges, backend: Backend
) -> list[NodeProto]:
    """The hidden convolutions with constant weights, and values that `backend`'s scales fit."""

    def is_quantisable(node: NodeProto) -> bool:
        extremes = [ranges[name] for name in (node.input[0], parts.get_fused_output(node))]
        return (
            parts.constants.keys() >= set(filter(None, node.input[1:]))
            and bool(np.isfinite(extremes).all())
            and (backend == "cpu" or can_use_fp16(node, parts, ranges))
        )

    return list(filter(is_quantisable, parts.list_hidden_convolutions()))


def prepare_for_int8(
    model: ModelProto, ranges: Ranges, backend: Backend, in_float: Collection[str] = ()
) -> tuple[ModelProto, Ranges, set[str]]:
    """Return an equivalent FP32 graph, its ranges, and the names of its layers to quantise.

    The layers are centred if INT8 would otherwise shift the background too far.
    """
    parts, ranges = GraphIndex(model), _share_ranges(model, ranges)
    layers = _find_quantisable_layers(parts, ranges, backend)
    names = {node.name for node in layers} - set(in_float)
    shifts = {}
    for node in layers:
        if can_centre(node, parts, ranges):
            statistics = ranges.channels[node.input[0]]
            step = max(-statistics.low.min(), statistics.high.max()) / 127
            shifts[node.name] = estimate_background_shift(node, parts, ranges, step, 127)
    if math.hypot(*shifts.values()) > MAX_UNCENTRED_SHIFT:
        model, ranges = centre_convolutions(
            model, ranges, names & shifts.keys(), names if backend == "cpu" else ()
        )
    return model, ranges, names


def _find_cpu_tensors(
    model: ModelProto, parts: GraphIndex, layers: list[NodeProto], ranges: Ranges
) -> set[str]:
    """The CPU runs a node in INT8 only if its result is quantised too."""
    names = {name for node in layers for name in (node.input[0], parts.get_fused_output(node))}
    for node in model.graph.node:
        inputs = node.input[:1] if node.op_type == "Resize" else node.input
        if (node.op_type == "Add" or _copies_values(node)) and names.issuperset(inputs):
            names.add(node.output[0])
    return (names & ranges.keys()) - parts.decoding


def quantise_graph(
    model: ModelProto, ranges: Ranges, backend: Backend, in_float: Collection[str] = ()
) -> ModelProto:
    """Return `model` with its quantisable layers in INT8, except the nodes named in `in_float`.

    The rest is FP32 on the CPU, and as `to_half` makes it for TensorRT.
    """
    model, ranges, names = prepare_for_int8(model, ranges, backend, in_float)
    model, is_cpu = copy.deepcopy(model), backend == "cpu"
    if is_cpu:
        ranges = ranges | dequantise_input(model, names)
    parts = GraphIndex(model)
    layers = [node for node in model.graph.node if node.name in names]
    if is_cpu:
        tensors = _find_cpu_tensors(model, parts, layers, ranges)
    else:
        tensors = {node.input[0] for node in layers} - parts.decoding
    builder = QdqBuilder(parts, ranges, backend)
    for node in model.graph.node:
        if node.name in names:
            builder.add_convolution(node)
            continue
        if is_cpu or node.op_type == "Add":  # for TensorRT, a residual's skip input
            for index, name in enumerate(node.input):
                if name in tensors:
                    node.input[index] = builder.quantise_activation(name)
        builder.nodes.append(node)
    model.graph.initializer.extend(builder.initializers)
    result = replace_nodes(model, builder.nodes)
    return optimise_layout(result) if is_cpu else convert_to_fp16(result, ranges)
