"""How much each layer, alone in FP16 or INT8, changes a detector's scores."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from edge.bundle.manifest import Backend, Precision
from edge.core.array_types import Floats, Pixels
from edge.core.boxes import SCORE
from edge.engine.onnx_engine import MAX_WORKERS, create_onnx_session
from export.graphs.calibration import Ranges
from export.graphs.editing import replace_nodes
from export.graphs.fp16 import can_use_fp16, centre_first_layers
from export.graphs.layers import GraphIndex
from export.graphs.qdq import QdqBuilder
from export.graphs.quantise import prepare_for_int8

MIN_IMAGES, MAX_IMAGES = 4, 32
WORK_BUDGET = 1e13  # layers x weights x pixels x images: about a second on two cores
_SELECTOR = "reduced_layer_index"


def _build_branch(
    layer: NodeProto, parts: GraphIndex, ranges: Ranges, backend: Backend, precision: Precision
) -> GraphProto:
    """A subgraph that computes `layer`. It owns its weights, so that they are packed once."""
    builder, node = QdqBuilder(parts, ranges, backend), copy.deepcopy(layer)
    result = node.output[0] = f"{layer.name}/result"
    if precision == "int8":
        builder.add_convolution(node)
    else:
        for index, name in enumerate(filter(None, layer.input[1:]), 1):
            values = numpy_helper.to_array(parts.constants[name])
            if precision == "fp16":
                values = values.astype(np.float16).astype(np.float32)
            node.input[index] = builder.add_constant(f"{layer.name}/input{index}", values)
        for data_type in (TensorProto.FLOAT16, TensorProto.FLOAT) if precision == "fp16" else ():
            rounded = f"{layer.name}/cast{data_type}"
            builder.nodes.append(helper.make_node("Cast", node.input[:1], [rounded], to=data_type))
            node.input[0] = rounded
        builder.nodes.append(node)
    if precision == "int8" and backend == "cpu":
        result = builder.quantise_activation(result, parts.get_fused_output(layer))
    output = helper.make_tensor_value_info(result, TensorProto.FLOAT, None)
    return helper.make_graph(builder.nodes, layer.name, [], [output], builder.initializers)


def _build_switched_model(
    model: ModelProto,
    layers: Sequence[NodeProto],
    ranges: Ranges,
    backend: Backend,
    precision: Precision,
) -> ModelProto:
    """`model` with a second input: the index of the one of `layers` that has `precision`."""
    parts, indices = GraphIndex(model), {layer.name: index for index, layer in enumerate(layers)}
    nodes = []
    for node in model.graph.node:
        if node.name not in indices:
            nodes.append(node)
            continue
        index, is_selected = f"{node.name}/index", f"{node.name}/is_selected"
        branches = {
            "then_branch": _build_branch(node, parts, ranges, backend, precision),
            "else_branch": _build_branch(node, parts, ranges, backend, "fp32"),
        }
        nodes += [
            helper.make_node("Constant", [], [index], value_int=indices[node.name]),
            helper.make_node("Equal", [_SELECTOR, index], [is_selected]),
            helper.make_node("If", [is_selected], node.output, None, None, None, None, **branches),
        ]
    switched = replace_nodes(model, nodes)
    switched.graph.input.append(helper.make_tensor_value_info(_SELECTOR, TensorProto.INT64, []))
    return switched


def _choose_image_count(layers: Sequence[NodeProto], parts: GraphIndex, image: Pixels) -> int:
    weight_count = sum(math.prod(parts.constants[layer.input[1]].dims) for layer in layers)
    work_per_image = len(layers) * weight_count * math.prod(image.shape[:2])
    return min(max(int(WORK_BUDGET / work_per_image), MIN_IMAGES), MAX_IMAGES)


def _compute_score_change(reference: Floats, trial: Floats) -> float:
    weights = np.maximum(abs(reference), abs(trial))
    return float(np.average(abs(trial - reference), weights=weights)) if weights.any() else 0.0


def measure_layer_sensitivity(
    model: ModelProto,
    ranges: Ranges,
    backend: Backend,
    images: Sequence[Pixels],
    precision: Precision = "int8",
) -> dict[str, float]:
    """Return the score change of each hidden convolution, by node name, the largest first.

    One layer at a time gets `precision`, as `backend` needs it, while the rest stays FP32. Each
    image's candidates are paired with the FP32 model's by rank. The figure is the mean absolute
    difference of a pair's scores, with the higher of the two scores as the pair's weight. So
    detections count and the background hardly does: 0.01 is a typical score of 0.90 becoming 0.89.

    The first 4 to 32 of `images` are used, fewer for a larger model. The result is empty if no
    layer can have that precision.
    """
    if precision == "int8":
        model, ranges, names = prepare_for_int8(model, ranges, backend)
        layers = [node for node in model.graph.node if node.name in names]
    else:
        model, ranges = centre_first_layers(model, ranges)
        parts = GraphIndex(model)
        layers = [
            node for node in parts.list_hidden_convolutions() if can_use_fp16(node, parts, ranges)
        ]
    if not layers:
        return {}
    images = images[: _choose_image_count(layers, GraphIndex(model), images[0])]
    switched = _build_switched_model(model, layers, ranges, backend, precision)
    runner = create_onnx_session(switched.SerializeToString())
    input_name = model.graph.input[0].name

    def compute_scores(layer_index: int) -> Floats:
        feeds = ({input_name: image[None], _SELECTOR: np.array(layer_index)} for image in images)
        return np.sort([runner.run(None, feed)[0][0, :, SCORE] for feed in feeds])

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_WORKERS)) as pool:
        reference, *trials = pool.map(compute_scores, range(-1, len(layers)))
    changes = {
        layer.name: _compute_score_change(reference, trial)
        for layer, trial in zip(layers, trials, strict=True)
    }
    return dict(sorted(changes.items(), key=lambda item: -item[1]))
