"""The INT8 arithmetic of activations and convolutions, as QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from edge.bundle.manifest import Backend
from edge.core.array_types import Floats
from export.graphs.calibration import Ranges
from export.graphs.editing import GraphBuilder
from export.graphs.layers import GraphIndex

MAX_BIAS = 2**30  # leaves half of the INT32 accumulator for the products
MAX_HALF_BIAS = 65000  # FP16 ends at 65504
MIN_SCALE = 1e-15  # for an all-zero tensor; the product of two scales is still a normal FP32


class QdqBuilder(GraphBuilder):
    def __init__(self, parts: GraphIndex, ranges: Ranges, backend: Backend) -> None:
        super().__init__()
        self._parts, self._ranges, self._is_cpu = parts, ranges, backend == "cpu"
        self._quantised: set[str] = set()

    def _round_scale(self, scale: Any) -> Floats:
        """TensorRT's scales are FP16. They round up, so that none clips or becomes 0."""
        scale = np.maximum(scale, MIN_SCALE)
        if not self._is_cpu:
            nearest = scale.astype(np.float16)
            scale = np.where(nearest < scale, np.nextafter(nearest, np.float16(np.inf)), nearest)
        return np.asarray(scale, np.float32)

    def _get_grid(self, name: str) -> tuple[Floats, Any]:
        """Scale and zero point: symmetric for TensorRT, unsigned for the CPU's fastest kernels."""
        low, high = self._ranges[name]
        if not self._is_cpu:
            return self._round_scale(max(-low, high) / 127), np.int8(0)
        scale = self._round_scale((high - low) / 255)
        return scale, np.uint8(np.round(-low / scale))

    def quantise_activation(self, name: str, range_name: str | None = None) -> str:
        """Return `name` after Q and DQ, with its own range or that of the tensor `range_name`."""
        if name not in self._quantised:
            self._quantised.add(name)
            scale, zero = self._get_grid(range_name or name)
            grid = [
                self.add_constant(f"{name}/scale", scale),
                self.add_constant(f"{name}/zero", zero),
            ]
            integers = self.add_node("QuantizeLinear", [name, *grid], f"{name}/q")
            self.add_node("DequantizeLinear", [integers, *grid], f"{name}/dq")
        return f"{name}/dq"

    def _add_quantised_constant(self, name: str, integers: Any, scale: Floats) -> str:
        parts = {"int": integers, "scale": scale, "zero": np.zeros(len(scale), integers.dtype)}
        inputs = [self.add_constant(f"{name}/{part}", values) for part, values in parts.items()]
        return self.add_node("DequantizeLinear", inputs, f"{name}/dq", axis=0)

    def add_convolution(self, node: NodeProto) -> None:
        """Add `node` with INT8 inputs, and a weight scale per output channel."""
        source, *constants = filter(None, node.input)
        weight, *biases = (numpy_helper.to_array(self._parts.constants[n]) for n in constants)
        rows, input_scale = weight.reshape(len(weight), -1), self._get_grid(source)[0]
        scale = abs(rows).max(1) / 127
        if self._is_cpu and biases:
            scale = np.maximum(scale, abs(biases[0]) / input_scale / MAX_BIAS)
        scale = self._round_scale(scale)
        integers = np.round(rows / scale[:, None]).astype(np.int8).reshape(weight.shape)
        inputs = [
            self.quantise_activation(source),
            self._add_quantised_constant(f"{node.name}/weight", integers, scale),
        ]
        output, bias_name, bias_scale = node.output[0], f"{node.name}/bias", scale * input_scale
        if biases and self._is_cpu:
            integers = np.round(biases[0] / bias_scale).astype(np.int32)
            inputs.append(self._add_quantised_constant(bias_name, integers, bias_scale))
        elif biases and (abs(biases[0]) / MAX_HALF_BIAS < bias_scale.astype(np.float16)).all():
            inputs.append(self.add_constant(bias_name, biases[0]))
        elif biases:
            # ONNX Runtime would divide this bias by its scale in FP16, and overflow.
            output = f"{node.name}/unbiased"
        self.nodes.append(helper.make_node("Conv", inputs, [output], node.name))
        self.nodes[-1].attribute.extend(node.attribute)
        if output != node.output[0]:
            self.add_constant(bias_name, biases[0].reshape(-1, *[1] * (weight.ndim - 2)))
            self.add_node("Add", [output, bias_name], node.output[0])
