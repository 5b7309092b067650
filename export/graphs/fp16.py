"""FP16, written into the graph, for TensorRT's strongly typed builder."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from export.graphs.calibration import Ranges
from export.graphs.centring import can_centre, centre_convolutions, estimate_background_shift
from export.graphs.editing import replace_nodes
from export.graphs.layers import GraphIndex, find_float_tensors, get_subgraph_inputs

# A tensor fits FP16 if its largest magnitude lies between these. FP16 is subnormal below 2**-14
# and overflows at 2**16; the factor of 4 allows for images unlike the calibration set.
MIN_HALF_PEAK, MAX_HALF_PEAK = 2.0**-12, 2.0**14
HALF_LEVELS = 2**10  # in each power of two
MAX_INPUT_SHIFT = 0.002  # of the background, relative to the deviation of the first layer's output
_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
_QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")
_ANY_TYPE_OPS = ("Cast", "Shape")
# These keep the FP16 of their inputs. Any other operator runs in FP32, since sums, powers and
# exponentials can overflow and a sampling grid needs more than 11 bits.
_HALF_OPS = {
    *("Relu", "Clip", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "Tanh", "Softplus", "Mish", "Erf"),
    *("HardSigmoid", "HardSwish", "Softmax", "BatchNormalization", "Conv", "MatMul"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Max", "Min", "Where", "ReduceMax"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize", "Pad"),
    *("Concat", "Split", "Slice", "Gather", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"),
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity"),
}


def _get_data_inputs(node: NodeProto) -> Sequence[str]:
    """A Resize's `scales` are FP32 whatever the type of its data."""
    return node.input[:1] if node.op_type == "Resize" else list(node.input)


def can_use_fp16(node: NodeProto, parts: GraphIndex, ranges: Ranges) -> bool:
    """Whether FP16 can hold the constants of `node`, and those of its activations in `ranges`."""
    is_layer = node.name in parts.layers
    activations = (*node.input, *node.output, parts.get_fused_output(node))
    peaks = [np.abs(ranges[name]).max() for name in activations if name in ranges]
    for index, name in enumerate(_get_data_inputs(node)):
        if name in parts.constants and parts.constants[name].data_type == _FLOAT:
            peak = np.abs(numpy_helper.to_array(parts.constants[name])).max(initial=0)
            is_bias = is_layer and index == 2  # it may underflow, unlike an epsilon
            peaks.append(max(peak, MIN_HALF_PEAK) if is_bias else peak)
    return all(peak == 0 or MIN_HALF_PEAK <= peak <= MAX_HALF_PEAK for peak in peaks)


def centre_first_layers(model: ModelProto, ranges: Ranges) -> tuple[ModelProto, Ranges]:
    """Centre the first layers if normalisation has moved the input's background far from 0."""
    parts, names = GraphIndex(model), []
    features: set[str] = set()
    for node in model.graph.node:
        is_first = features.isdisjoint(node.input)
        if is_first and can_centre(node, parts, ranges):
            step = abs(ranges.channels[node.input[0]].background).max() / HALF_LEVELS
            if estimate_background_shift(node, parts, ranges, step, HALF_LEVELS) > MAX_INPUT_SHIFT:
                names.append(node.name)
        if not is_first or node.name in parts.layers:
            features.update(node.output)
    return centre_convolutions(model, ranges, names)


def convert_to_fp16(model: ModelProto, ranges: Ranges | None = None) -> ModelProto:
    """Return `model` with its layers, and what lies between them, in FP16. Decoding stays FP32.

    A node also stays FP32 if its constants do not fit FP16, or if `ranges`, from `calibrate`,
    shows that its activations do not. With `ranges`, a normalised input keeps its precision too.
    """
    model, ranges = centre_first_layers(model, ranges or Ranges({}, {}))
    model = copy.deepcopy(model)
    graph, parts, floats = model.graph, GraphIndex(model), find_float_tensors(model)
    # These are read by name, so no Cast can be put in between.
    fixed_type = {name for node in graph.node for name in get_subgraph_inputs(node)}
    fixed_type |= {output.name for output in graph.output}
    halves: set[str] = set()
    converted: set[str] = set()
    nodes = []

    def should_be_half(node: NodeProto, inputs: Sequence[str]) -> bool:
        if node.op_type in _QDQ_OPS:
            return True
        activations = [name for name in inputs if name not in parts.constants]
        follows_half = bool(activations) and halves.issuperset(activations)
        is_candidate = node.name in parts.layers or (
            parts.decoding.isdisjoint(node.output)
            and (
                node.op_type == "LayerNormalization" or (follows_half and node.op_type in _HALF_OPS)
            )
        )
        return (
            is_candidate
            and fixed_type.isdisjoint(node.output)
            and can_use_fp16(node, parts, ranges)
        )

    def convert_tensor(name: str, is_half: bool) -> str:
        if (name in halves) == is_half:
            return name
        new_name = f"{name}/{'half' if is_half else 'float'}"
        if new_name not in converted:
            converted.add(new_name)
            if name in parts.constants:
                values = numpy_helper.to_array(parts.constants[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(values, new_name))
            else:
                data_type = _HALF if is_half else _FLOAT
                nodes.append(helper.make_node("Cast", [name], [new_name], new_name, to=data_type))
        return new_name

    for node in graph.node:
        if node.op_type not in _ANY_TYPE_OPS:
            is_half = should_be_half(node, [n for n in _get_data_inputs(node) if n in floats])
            data_count = len(_get_data_inputs(node))
            for index, name in enumerate(node.input):
                if name in floats:
                    node.input[index] = convert_tensor(name, is_half and index < data_count)
            if is_half:
                halves.update(floats.intersection(node.output))
        nodes.append(node)
    return replace_nodes(model, nodes)
