"""Rewrites that feed the uint8 images to the CPU's INT8 kernels without a conversion to float."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from export.graphs.calibration import Range
from export.graphs.layers import GraphIndex, get_attributes, get_shape

_CHANNELS_FIRST = [0, 3, 1, 2]
_MAX_STEM_CHANNELS = 3


def _find_scaling(model: ModelProto, parts: GraphIndex) -> NodeProto | None:
    """The Mul of the graph's first steps: Cast to float, then Mul by a positive scalar."""
    for cast in parts.consumers[model.graph.input[0].name]:
        for node in parts.consumers[cast.output[0]]:
            if (cast.op_type, node.op_type) == ("Cast", "Mul") and node.input[1] in parts.constants:
                factor = numpy_helper.to_array(parts.constants[node.input[1]])
                if factor.ndim == 0 and factor > 0:
                    return node
    return None


def _widen_stem(model: ModelProto, parts: GraphIndex, stem: NodeProto, grid: Sequence[str]) -> bool:
    """Read each row of a stem's patch as the channels of one pixel, if patches do not overlap.

    The sums are the same, and the CPU gathers them in half the time. Returns whether it applied.
    """
    graph, attributes = model.graph, get_attributes(stem)
    weight = numpy_helper.to_array(parts.constants[stem.input[1]])
    _, height, width, channel_count = get_shape(graph.input[0])
    filter_count, _, rows, columns = weight.shape
    if (
        channel_count > _MAX_STEM_CHANNELS
        or attributes.get("strides") != [rows, columns]
        or attributes.get("dilations", [1, 1]) != [1, 1]
        or attributes.get("group", 1) != 1
        or attributes.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID")
        or any(attributes.get("pads", []))
        or width % columns
    ):
        return False
    shape, wide_weight, patches, scaled, source = (
        f"{stem.name}/{part}" for part in ("shape", "wide", "patches", "scaled", "input")
    )
    constants = {
        shape: np.array([-1, height, width // columns, columns * channel_count]),
        wide_weight: weight.transpose(0, 3, 1, 2).reshape(filter_count, -1, rows, 1),
    }
    graph.initializer.extend(map(numpy_helper.from_array, constants.values(), constants))
    inputs = [source, wide_weight, *stem.input[2:]]
    stem.CopyFrom(helper.make_node("Conv", inputs, stem.output, stem.name, strides=[rows, 1]))
    for node in (
        helper.make_node("Transpose", [scaled], [source], source, perm=_CHANNELS_FIRST),
        helper.make_node("DequantizeLinear", [patches, *grid], [scaled], scaled),
        helper.make_node("Reshape", [graph.input[0].name, shape], [patches], patches),
    ):
        graph.node.insert(0, node)
    return True


def dequantise_input(model: ModelProto, int8_layers: set[str]) -> dict[str, Range]:
    """Replace the input's Cast and Mul with a DequantizeLinear, in place.

    Returns the ranges with which the inputs of `int8_layers` are quantised back to the original
    bytes. ONNX Runtime then removes both steps.
    """
    parts = GraphIndex(model)
    scaling = _find_scaling(model, parts)
    if scaling is None:
        return {}
    grid = scaling.input[1], "input/zero"
    pixel_range = 0.0, 255 * float(numpy_helper.to_array(parts.constants[grid[0]]))
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((), np.uint8), grid[1]))
    inputs = [model.graph.input[0].name, *grid]
    scaling.CopyFrom(helper.make_node("DequantizeLinear", inputs, scaling.output, "input"))
    ranges = {}
    for transpose in parts.consumers[scaling.output[0]]:
        if get_attributes(transpose).get("perm") != _CHANNELS_FIRST:
            continue
        ranges[transpose.output[0]] = pixel_range
        for user in parts.consumers[transpose.output[0]]:
            if user.op_type == "Gather":  # a change of channel order
                ranges[user.output[0]] = pixel_range
            elif user.name in int8_layers and _widen_stem(model, parts, user, grid):
                ranges[user.input[0]] = pixel_range
    return ranges
