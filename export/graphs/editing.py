"""Building blocks for graph rewrites."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from export.graphs.layers import get_subgraph_inputs


class GraphBuilder:
    """Collects the `nodes` and the new `initializers` of a rewritten graph."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []

    def add_constant(self, name: str, values: Any) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def add_node(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [output], output, **attributes))
        return output


def replace_nodes(model: ModelProto, nodes: Sequence[NodeProto]) -> ModelProto:
    """Return `model` with `nodes` in place of its own, without unused nodes and constants."""
    graph, kept = model.graph, []
    needed = {output.name for output in graph.output}
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(filter(None, (*node.input, *get_subgraph_inputs(node))))
            kept.append(node)
            while node.input and not node.input[-1]:  # TensorRT refuses a Conv's empty bias name
                node.input.pop()
    constants = [tensor for tensor in graph.initializer if tensor.name in needed]
    new = helper.make_graph(kept[::-1], graph.name, graph.input, graph.output, constants)
    return helper.make_model(new, opset_imports=model.opset_import, ir_version=9)
