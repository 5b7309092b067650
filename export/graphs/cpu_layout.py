"""Rewrites of the CPU's INT8 graph that give the same values sooner.

ONNX Runtime's INT8 convolutions keep a pixel's channels together, and drop any Transpose that
undoes another. So a step that is written for that layout costs no copy.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

from export.graphs.editing import replace_nodes
from export.graphs.layers import GraphIndex, get_attributes, get_shape

_CHANNELS_LAST, _CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


class _Rewriter:
    def __init__(self, model: ModelProto) -> None:
        self.model = onnx.shape_inference.infer_shapes(model)
        self.parts, self.nodes = GraphIndex(self.model), list[NodeProto]()
        self._shapes = {
            value.name: get_shape(value)
            for value in (*self.model.graph.value_info, *self.model.graph.output)
        }

    def _add_node(self, kind: str, source: str, *constants: Any, **settings: Any) -> str:
        name = f"layout{len(self.nodes)}"
        names = [f"{name}/{number}" for number in range(len(constants))]
        self.model.graph.initializer.extend(map(numpy_helper.from_array, constants, names))
        self.nodes.append(helper.make_node(kind, [source, *names], [name], name, **settings))
        return name

    def rewrite_upsampling(self, node: NodeProto) -> None:
        """Copy whole pixels and rows, where Resize would copy a byte at a time."""
        attributes = get_attributes(node)
        before, after = (self._shapes.get(name, []) for name in (node.input[0], node.output[0]))
        if (
            self.parts.get_producer_type(node.input[0]) != "DequantizeLinear"
            or attributes.get("mode", b"nearest") != b"nearest"
            or attributes.get("coordinate_transformation_mode") != b"asymmetric"
            or attributes.get("nearest_mode") != b"floor"
            or len(before) != 4
            or not all(before[1:])
            or after[1:] != [before[1], 2 * before[2], 2 * before[3]]
        ):
            return
        source = self.parts.producers[node.input[0]]
        pixels = self._add_node("Transpose", source.input[0], perm=_CHANNELS_LAST)
        for axis in (2, 1):
            pixels = self._add_node("Gather", pixels, np.arange(after[axis + 1]) // 2, axis=axis)
        upsampled = self._add_node("Transpose", pixels, perm=_CHANNELS_FIRST)
        node.CopyFrom(
            helper.make_node(
                "DequantizeLinear", [upsampled, *source.input[1:]], node.output, node.name
            )
        )

    def rewrite_output_layer(self, node: NodeProto) -> None:
        """Write a 1 x 1 convolution in float as a MatMul, which needs no layout of its own."""
        attributes, names = get_attributes(node), list(filter(None, node.input[1:]))
        if (
            not self.parts.constants.keys() >= set(names)
            or self.parts.constants[names[0]].dims[2:] != [1, 1]
            or attributes.get("group", 1) != 1
            or attributes.get("strides", [1, 1]) != [1, 1]
            or any(attributes.get("pads", []))
        ):
            return
        weight, *bias = (numpy_helper.to_array(self.parts.constants[name]) for name in names)
        pixels = self._add_node("Transpose", node.input[0], perm=_CHANNELS_LAST)
        sums = self._add_node("MatMul", pixels, weight[..., 0, 0].T.copy())
        sums = self._add_node("Add", sums, *bias) if bias else sums
        node.CopyFrom(
            helper.make_node("Transpose", [sums], node.output, node.name, perm=_CHANNELS_FIRST)
        )


def optimise_layout(model: ModelProto) -> ModelProto:
    work = _Rewriter(model)
    for node in work.model.graph.node:
        if node.op_type == "Resize":
            work.rewrite_upsampling(node)
        elif node.op_type == "Conv" and node.name in work.parts.outputs:
            work.rewrite_output_layer(node)
        work.nodes.append(node)
    return replace_nodes(work.model, work.nodes)
