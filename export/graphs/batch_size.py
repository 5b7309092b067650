"""Changing the batch size that an exporter has written into a graph.

Both rewrites are heuristics, so each is checked by running the graph.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
import onnx
import onnxslim
from onnx import ModelProto, NodeProto, numpy_helper

from edge.core.array_types import Floats, Pixels
from edge.core.boxes import LABEL, SCORE
from edge.core.errors import InputError
from edge.engine.onnx_engine import create_onnx_session
from export.graphs.layers import get_shape
from export.graphs.onnx_export import INPUT_NAME, set_batch_size

_SHAPE_INPUT_INDEX = {"Reshape": 1, "Expand": 1, "Resize": 3}
_BROADCASTING_OPS = ("Add", "Sub", "Mul", "Div", "Concat")


def _divide_batch(model: ModelProto, batch_size: int) -> ModelProto:
    """The batch size is in shape constants, and in constants that were repeated for each image."""
    model, shape_names, repeated_names = copy.deepcopy(model), set(), set()
    for node in model.graph.node:
        if node.op_type in _SHAPE_INPUT_INDEX:
            shape_names.update(node.input[_SHAPE_INPUT_INDEX[node.op_type] :][:1])
        elif node.op_type in _BROADCASTING_OPS:
            repeated_names.update(node.input)
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor).copy()
        if tensor.name in shape_names and values[0] % batch_size == 0:
            values[0] //= batch_size
        elif tensor.name in repeated_names and values.ndim > 1 and len(values) == batch_size:
            values = values[:1]
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    simplified: ModelProto = onnxslim.slim(model)
    return simplified


def _run_first_image(model: ModelProto, images: Floats) -> Floats:
    """The sorted output values of the first image: rows of equal score may come in any order."""
    outputs = create_onnx_session(model.SerializeToString()).run(
        None, {model.graph.input[0].name: images}
    )
    return np.concatenate([np.sort(output[0], axis=None) for output in outputs])


def reduce_to_one_image(model: ModelProto, source: str) -> ModelProto:
    """Rewrite a graph with a float input and a fixed batch size for a batch of one."""
    shape = get_shape(model.graph.input[0])
    if shape[0] == 1:
        return model
    images = np.random.default_rng(0).random(shape, np.float32)
    message = f"{source}: its fixed batch size of {shape[0]} cannot be changed; export with batch=1"
    try:
        single = _divide_batch(model, shape[0])
        actual, expected = _run_first_image(single, images[:1]), _run_first_image(model, images)
        is_equal = np.allclose(actual, expected, atol=0.01)
    except Exception as error:  # ONNX Runtime's and onnxslim's errors share no narrower base
        raise InputError(message) from error
    if not is_equal:
        raise InputError(message)
    return single


def generalize_batch_dimension(model: ModelProto) -> ModelProto:
    """Make the Reshape and Resize nodes of a batch-1 graph keep their input's first dimension."""
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    shapes = {value.name: get_shape(value) for value in (*graph.input, *graph.value_info)}
    constants = {tensor.name: tensor for tensor in graph.initializer}

    def add_constant(node: NodeProto, values: Floats) -> str:
        graph.initializer.append(numpy_helper.from_array(values, f"{node.output[0]}/any_batch"))
        return str(graph.initializer[-1].name)

    for node in graph.node:
        if node.op_type not in ("Reshape", "Resize"):
            continue
        name = next(iter(node.input[_SHAPE_INPUT_INDEX[node.op_type] :]), "")
        input_shape = shapes.get(node.input[0], [])
        if name not in constants or input_shape[:1] != [1] or not all(input_shape):
            continue
        target = numpy_helper.to_array(constants[name])
        if node.op_type == "Reshape" and target[:1].tolist() == [1] and target.all():
            del node.attribute[:]  # without allowzero, 0 copies the input's dimension
            node.input[1] = add_constant(node, np.r_[0, target[1:]])
        elif node.op_type == "Resize" and len(target) == 4 and not (target % input_shape).any():
            node.input[2:] = [add_constant(node, (target / input_shape).astype(np.float32))]
    return model


def is_batchable(model: ModelProto, images: Sequence[Pixels]) -> bool:
    """Whether a graph gives each image the same candidates in a batch as alone."""
    noise = np.random.default_rng(0).integers(0, 256, images[0].shape, np.uint8)
    batch = np.stack([*images[:4], noise, noise // 4])
    try:
        runner = create_onnx_session(set_batch_size(model, None).SerializeToString())
        together = runner.run(None, {INPUT_NAME: batch})[0]
        alone = np.concatenate([runner.run(None, {INPUT_NAME: image[None]})[0] for image in batch])
    except Exception:  # ONNX Runtime's errors share no narrower base
        return False
    if together.shape != alone.shape:
        return False
    # Weighted sums, because candidates of nearly equal score may come in another order.
    actual, expected = ((rows * rows[..., SCORE:LABEL] ** 2).sum(1) for rows in (together, alone))
    return np.allclose(actual, expected, rtol=1e-3, atol=1e-2)
