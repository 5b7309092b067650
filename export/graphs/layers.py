"""Graph analysis: the network's layers, its output layers, and the decoding that follows them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

MAX_DECODING_WEIGHTS = 16  # a 4 x 4 change of box format, or a weighted sum of 16 bins
_LAYER_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_RESHAPING_OPS = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")
_COORDINATE_INPUTS = {"GridSample": 1, "TopK": 0}  # the input that decides where values are read


def get_shape(value: ValueInfoProto) -> list[int]:
    """A dimension that is not fixed is 0."""
    return [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]


def get_attributes(node: NodeProto) -> dict[str, Any]:
    """The attributes that `node` sets. One that has its default value may be missing."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_subgraph_inputs(node: NodeProto) -> Iterator[str]:
    """The tensors that the subgraphs of an If, Loop or Scan read by name."""
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from inner.input
            yield from get_subgraph_inputs(inner)


def find_float_tensors(model: ModelProto) -> set[str]:
    """The names of all FP32 activations and constants."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.value_info, *graph.output)
    return {
        *(value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT),
        *(tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT),
    }


class GraphIndex:
    """An index of a graph.

    Attributes:
        layers: The names of the nodes that multiply by learned weights.
        decoding: The tensors that reach the graph's output, a TopK or a sampling grid without
            passing through a layer. They hold scores and coordinates.
        outputs: The names of the layers whose result is such a tensor.
    """

    def __init__(self, model: ModelProto) -> None:
        self._nodes = nodes = list(model.graph.node)
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producers = {name: node for node in nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in nodes:
            for name in node.input:
                self.consumers[name].append(node)
        self.layers = {node.name for node in nodes if self._is_layer(node)}
        self.decoding = {output.name for output in model.graph.output}
        self.outputs: set[str] = set()
        for node in reversed(nodes):
            if node.op_type in _COORDINATE_INPUTS:
                self.decoding.add(node.input[_COORDINATE_INPUTS[node.op_type]])
            if self.decoding.isdisjoint(node.output) or node.op_type == "Shape":
                continue
            if node.name in self.layers:
                self.outputs.add(node.name)
            else:
                self.decoding.update(filter(None, (*node.input, *get_subgraph_inputs(node))))

    def get_producer_type(self, name: str) -> str | None:
        """The operator that computes the tensor `name`; None for a constant or a graph input."""
        return self.producers[name].op_type if name in self.producers else None

    def _is_layer(self, node: NodeProto) -> bool:
        if node.op_type not in _LAYER_OPS:
            return False
        source, weight = node.input[:2]
        if self.get_producer_type(weight) == "DequantizeLinear":
            return True
        while self.get_producer_type(source) in _RESHAPING_OPS:
            source = self.producers[source].input[0]
        return (
            weight in self.constants
            and math.prod(self.constants[weight].dims) > MAX_DECODING_WEIGHTS
            and self.get_producer_type(source) != "Softmax"  # the mean of a distribution (DFL)
        )

    def list_hidden_convolutions(self) -> list[NodeProto]:
        hidden = self.layers - self.outputs
        return [node for node in self._nodes if node.op_type == "Conv" and node.name in hidden]

    def get_fused_output(self, node: NodeProto) -> str:
        """The result of `node` after a Relu or Clip, if that is its only consumer."""
        users = self.consumers[node.output[0]]
        is_fused = [user.op_type for user in users] in (["Relu"], ["Clip"])
        return str((users[0] if is_fused else node).output[0])
