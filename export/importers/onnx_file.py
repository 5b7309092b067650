"""Import of a detector from an ONNX file."""

from __future__ import annotations

import ast
from pathlib import Path

import numpy as np
import onnx
import onnxslim
from onnx import ModelProto, TensorProto, numpy_helper, version_converter

from edge.core.errors import InputError
from export.graphs.batch_size import reduce_to_one_image
from export.graphs.layers import get_shape
from export.graphs.metadata import read_metadata
from export.graphs.onnx_export import OPSET, get_opset
from export.importers.network import ImportedNetwork, parse_class_names, resolve_input_shape


def load_onnx(path: Path) -> ModelProto:
    """Load a model with its external weights, which ONNX reads only from the model's directory."""
    path.stat()
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf's and ONNX's errors share no narrower base
        raise InputError(f"{path}: not a complete ONNX model: {error}") from error
    if not (model.graph.input and model.graph.output):
        raise InputError(f"{path}: not a complete ONNX model: it has no input or no output")
    return model


def convert_to_fp32(model: ModelProto) -> None:
    """Replace each FP16 weight, constant, cast, input and output with FP32, in place."""
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    del graph.value_info[:]


def _check_model_kind(path: Path, model: ModelProto, metadata: dict[str, str]) -> None:
    if read_metadata(model, path):
        raise InputError(f"{path}: flawd wrote this file; export the model that it was made from")
    description = f"{metadata.get('description')} {metadata.get('head')}"
    if "rtdetr" in description.lower().replace("-", ""):
        raise InputError(f"{path}: RT-DETR's output layout is not supported")
    if metadata.get("task", "detect") != "detect":
        raise InputError(f"{path}: its task is {metadata['task']}; expected detect")
    weight_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weight_names]
    types = [TensorProto.DataType.Name(value.type.tensor_type.elem_type) for value in inputs]
    if types != ["FLOAT"]:
        raise InputError(f"{path}: its input types are {types}; expected one float image input")


def _infer_channel_count(model: ModelProto) -> int:
    """For an input with a dynamic channel dimension: 1 if the first convolution takes that."""
    weights = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    kernels = (weights.get(node.input[1]) for node in model.graph.node if node.op_type == "Conv")
    return 1 if next(filter(None, kernels), (0, 3))[1] == 1 else 3


def import_onnx(
    path: Path, input_size: tuple[int, int] | None, default_size: tuple[int, int]
) -> ImportedNetwork:
    """Sizes are (width, height). default_size applies where neither file nor caller gives one."""
    model = load_onnx(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    convert_to_fp32(model)
    _check_model_kind(path, model, metadata)
    try:
        class_names = parse_class_names(ast.literal_eval(metadata.get("names", "[]")))
        height, width = ast.literal_eval(metadata.get("imgsz", str(default_size[::-1])))
    except (SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{path}: its `names` or `imgsz` metadata is invalid: {error}") from error
    image_input = model.graph.input[0]
    dimensions = get_shape(image_input)
    if dimensions[1:2] == [0]:
        dimensions[1] = _infer_channel_count(model)
    shape = resolve_input_shape(str(path), dimensions, input_size, (width, height))
    try:
        if get_opset(model) < OPSET:
            model = version_converter.convert_version(model, OPSET)
    except RuntimeError as error:
        raise InputError(f"{path}: export it with opset={OPSET}: {error}") from error
    model = onnxslim.slim(model, input_shapes=[f"{image_input.name}:{','.join(map(str, shape))}"])
    return ImportedNetwork(str(path), reduce_to_one_image(model, str(path)), class_names)
