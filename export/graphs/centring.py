"""Centring of convolutions on the background, so that low precision represents it exactly.

Nearly all pixels of a B-scan are background, and each channel has one value there. Rounding that
value, or the weights that multiply it, shifts the whole channel, and no convolution averages a
shift away. A centred convolution reads `(x - background) / range` for each channel, and has the
inverse in its weights and bias. In FP32 the result is the same.
"""

from __future__ import annotations

import copy
from collections.abc import Collection

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from edge.core.array_types import Floats
from export.graphs.calibration import ChannelStatistics, Range, Ranges
from export.graphs.editing import GraphBuilder, replace_nodes
from export.graphs.layers import GraphIndex, get_attributes

# A channel that calibration hardly excites may be excited later, so its range has a lower bound.
MIN_RELATIVE_SPAN = 1 / 8  # of the median channel's range


def _get_weight_and_bias(node: NodeProto, parts: GraphIndex) -> tuple[Floats, Floats]:
    weight, *biases = (numpy_helper.to_array(parts.constants[n]) for n in node.input[1:] if n)
    return weight, biases[0] if biases else np.zeros(len(weight), np.float32)


def _align_with_weight(values: Floats, weight: Floats) -> Floats:
    """One value per input channel, as [filters, channels of a group, 1, ...]."""
    groups = values.reshape(-1, weight.shape[1], *[1] * (weight.ndim - 2))
    return np.repeat(groups, len(weight) // len(groups), 0)


def estimate_background_shift(
    node: NodeProto, parts: GraphIndex, ranges: Ranges, input_step: float, weight_levels: int
) -> float:
    """The expected shift of the output's background, relative to the output's deviation.

    The input of the convolution `node` is rounded to multiples of `input_step`, and each filter to
    `weight_levels` levels on either side of 0.
    """
    weight = _get_weight_and_bias(node, parts)[0].astype(np.float64)
    background = _align_with_weight(ranges.channels[node.input[0]].background, weight)
    background = background.reshape(weight.shape[:2]).astype(np.float64)
    taps = weight.reshape(*weight.shape[:2], -1)
    input_error = np.minimum(abs(background), input_step / 12**0.5)
    weight_error = abs(taps).max((1, 2))[:, None] / weight_levels / 12**0.5
    variance = (taps.sum(2) * input_error) ** 2 + taps.shape[2] * (weight_error * background) ** 2
    deviation = ranges.channels[parts.get_fused_output(node)].deviation.astype(np.float64)
    return float(np.sqrt(variance.sum() / max((deviation**2).sum(), np.finfo(np.float32).tiny)))


def _compute_spans(statistics: ChannelStatistics, is_padded: bool) -> tuple[Floats, Range]:
    """Each channel's largest distance from its background, and the range after division by it."""
    low, high = statistics.low, statistics.high
    if is_padded:
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    below, above = statistics.background - low, high - statistics.background
    spans = np.maximum(below, above)
    floor = MIN_RELATIVE_SPAN * np.median(spans[spans > 0]) if spans.any() else 1
    spans = np.maximum(spans, floor).astype(np.float32)
    return spans, (-float((below / spans).max()), float((above / spans).max()))


class _Centring(GraphBuilder):
    def __init__(self, parts: GraphIndex, ranges: Ranges) -> None:
        super().__init__()
        self._parts, self._channels = parts, ranges.channels
        self.ranges: dict[str, Range] = {}

    def _apply_per_channel(
        self, op_type: str, source: str, values: Floats, output: str, rank: int
    ) -> str:
        constant = self.add_constant(f"{output}/values", values.reshape(-1, *[1] * (rank - 2)))
        return self.add_node(op_type, [source, constant], output)

    def _centre_input(self, source: str, pads: list[int], rank: int) -> tuple[str, Floats]:
        """The centred tensor, and the spans. Padding comes first, since it stands for x = 0."""
        statistics, name = self._channels[source], f"{source}/centred{pads}"
        spans, centred_range = _compute_spans(statistics, any(pads))
        if name not in self.ranges:
            if any(pads):
                all_pads = np.pad(np.reshape(pads, (2, -1)), ((0, 0), (2, 0))).ravel()
                inputs = [source, self.add_constant(f"{name}/pads", all_pads)]
                source = self.add_node("Pad", inputs, f"{name}/padded")
            source = self._apply_per_channel(
                "Sub", source, statistics.background, f"{name}/difference", rank
            )
            self._apply_per_channel("Mul", source, 1 / spans, name, rank)
            self.ranges[name] = centred_range
        return name, spans

    def add_convolution(self, node: NodeProto, centre_output: bool) -> None:
        weight, bias = _get_weight_and_bias(node, self._parts)
        attributes, rank, output = get_attributes(node), weight.ndim, node.output[0]
        source, spans = self._centre_input(node.input[0], attributes.pop("pads", []), rank)
        background = _align_with_weight(self._channels[node.input[0]].background, weight)
        bias = bias + (weight * background).reshape(len(weight), -1).sum(1, np.float64)
        weight = weight * _align_with_weight(spans, weight)
        if centre_output:
            # Values that a following Relu or Clip removes need no range.
            statistics = self._channels[self._parts.get_fused_output(node)]
            output = f"{node.name}/centred"
            spans, self.ranges[output] = _compute_spans(statistics, is_padded=False)
            weight = weight / spans.reshape(-1, *[1] * (rank - 1))
            bias = (bias - statistics.background) / spans
        constants = [
            self.add_constant(f"{node.name}/centred_weight", weight),
            self.add_constant(f"{node.name}/centred_bias", bias.astype(np.float32)),
        ]
        self.nodes.append(
            helper.make_node("Conv", [source, *constants], [output], node.name, **attributes)
        )
        if centre_output:
            output = self._apply_per_channel("Mul", output, spans, f"{output}/scaled", rank)
            self._apply_per_channel("Add", output, statistics.background, node.output[0], rank)


def can_centre(node: NodeProto, parts: GraphIndex, ranges: Ranges) -> bool:
    """Whether `node` is a calibrated convolution with constant weights and explicit padding."""
    return (
        node.op_type == "Conv"
        and ranges.channels.keys() >= {node.input[0], parts.get_fused_output(node)}
        and parts.constants.keys() >= set(filter(None, node.input[1:]))
        and get_attributes(node).get("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
    )


def centre_convolutions(
    model: ModelProto, ranges: Ranges, names: Collection[str], output_names: Collection[str] = ()
) -> tuple[ModelProto, Ranges]:
    """Return `model` with the convolutions in `names` centred, and `ranges` with the new tensors.

    Each that is also in `output_names` computes a centred result, which a Mul and an Add restore.
    """
    if not names:
        return model, ranges
    model = copy.deepcopy(model)
    builder = _Centring(GraphIndex(model), ranges)
    for node in model.graph.node:
        if node.name in names:
            builder.add_convolution(node, node.name in output_names)
        else:
            builder.nodes.append(node)
    model.graph.initializer.extend(builder.initializers)
    return replace_nodes(model, builder.nodes), ranges | builder.ranges
