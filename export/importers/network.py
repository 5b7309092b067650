"""The common form of an imported detector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import ModelProto
from torch import nn

from edge.core.errors import InputError
from export.graphs.layers import get_shape

MIN_SIDE_PX, MAX_SIDE_PX = 32, 2048
DATA_DEPENDENT_OPS = {"NonMaxSuppression", "NonZero", "Compress", "Unique"}


@dataclass(frozen=True)
class ImportedNetwork:
    """A detector that takes float [1, C, H, W] from 0 to 1 and returns its own output layout."""

    source: str  # names the model in error messages
    graph: ModelProto
    class_names: Sequence[str] = ()  # YOLOv5 and Ultralytics store them in the model
    module: nn.Module | None = None  # the original, which the graph is checked against

    def __post_init__(self) -> None:
        operators = {node.op_type for node in self.graph.graph.node}
        if unsupported := sorted(operators & DATA_DEPENDENT_OPS):
            raise InputError(
                f"{self.source}: it uses {', '.join(unsupported)}, whose output shape depends on "
                "the data. Return a fixed number of boxes, without NMS or a score filter"
            )
        if "QuantizeLinear" in operators:
            raise InputError(f"{self.source}: it is already quantised; export the float model")
        if custom := sorted({node.op_type for node in self.graph.graph.node if node.domain}):
            raise InputError(f"{self.source}: it uses the custom operators {', '.join(custom)}")

    @property
    def image_shape(self) -> tuple[int, int, int]:
        _, channel_count, height, width = get_shape(self.graph.graph.input[0])
        return height, width, channel_count


def parse_class_names(names: Mapping[object, object] | Sequence[object]) -> list[str]:
    """Read the `names` of a YOLO model: a list, or a dictionary by class index."""
    return [str(name) for name in (names.values() if isinstance(names, Mapping) else names)]


def resolve_input_shape(
    source: str,
    shape: Sequence[int],
    input_size: tuple[int, int] | None,
    default_size: tuple[int, int],
) -> tuple[int, int, int, int]:
    """Fill in the dynamic dimensions (0) of an [N, C, H, W] shape. Sizes are (width, height)."""
    if len(shape) != 4 or shape[1] not in (1, 3):
        raise InputError(
            f"{source}: its input shape is {list(shape)}; expected [N, C, H, W] with C = 1 or 3"
        )
    batch_size, channel_count, height, width = shape
    requested_width, requested_height = input_size or default_size
    width, height = width or requested_width, height or requested_height
    if input_size not in (None, (width, height)):
        raise InputError(
            f"{source}: its input is fixed at {width}x{height} (width x height), and the requested "
            f"size is {requested_width}x{requested_height}: leave out --size or input_size"
        )
    if not MIN_SIDE_PX <= min(width, height) <= max(width, height) <= MAX_SIDE_PX:
        raise InputError(
            f"{source}: the input size is {width}x{height}; expected {MIN_SIDE_PX} to "
            f"{MAX_SIDE_PX} pixels a side (--size or input_size)"
        )
    return batch_size or 1, channel_count, height, width
