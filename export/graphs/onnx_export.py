"""PyTorch to a static ONNX graph."""

from __future__ import annotations

import copy
import io
import warnings
from collections.abc import Sequence

import onnx
import onnxslim
import torch
from onnx import ModelProto, numpy_helper

from edge.core.model_spec import ModelSpec

OPSET = 19
INPUT_NAME, OUTPUT_NAME = "pictures", "candidates"


def trace_module(
    module: torch.nn.Module,
    examples: tuple[torch.Tensor, ...],
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> ModelProto:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer warns of each size that it fixes, as intended
        torch.onnx.export(
            module.eval(), examples, file,  # type: ignore[arg-type]
            input_names=input_names, output_names=output_names, opset_version=OPSET, dynamo=False,
        )  # fmt: skip
    return onnx.load_from_string(file.getvalue())


def get_opset(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if not entry.domain), default=0)


def simplify_graph(model: ModelProto) -> ModelProto:
    """Constants folded, each node named, and each shape known."""
    # Fusing a MatMul into a Gemm would write the batch size into its reshapes.
    slim: ModelProto = onnxslim.slim(model, skip_fusion_patterns=["FusionGemm"])
    for number, node in enumerate(slim.graph.node):
        node.name = node.name or f"node{number}"
    return slim


def to_onnx(module: torch.nn.Module, spec: ModelSpec, round_weights: bool = True) -> ModelProto:
    """With round_weights, kernels hold FP16 values, so that a bundle compresses to half."""
    example = torch.zeros(1, *spec.shape, dtype=torch.uint8)
    model = simplify_graph(trace_module(module.cpu(), (example,), [INPUT_NAME], [OUTPUT_NAME]))
    for weight in model.graph.initializer if round_weights else ():
        if (
            weight.data_type == onnx.TensorProto.FLOAT
            and len(weight.dims) == 4
            and weight.dims[0] > 4
        ):
            values = numpy_helper.to_array(weight).astype("float16").astype("float32")
            weight.CopyFrom(numpy_helper.from_array(values, weight.name))
    return model


def set_batch_size(model: ModelProto, batch: int | None) -> ModelProto:
    """The same graph for another number of pictures, or for any. Its reshapes must lead with -1."""
    model = copy.deepcopy(model)
    del model.graph.value_info[:]
    for end in (model.graph.input[0], model.graph.output[0]):
        first = end.type.tensor_type.shape.dim[0]
        if batch is None:
            first.dim_param = "pictures"
        else:
            first.dim_value = batch
    return model
