"""Import of a detector from a torch.nn.Module."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch
from onnx import ModelProto
from torch import Tensor, nn

from edge.core.errors import InputError, summarize_error
from edge.engine.onnx_engine import create_onnx_session
from export.graphs.batch_size import reduce_to_one_image
from export.graphs.onnx_export import OPSET, simplify_graph, trace_module
from export.importers.network import ImportedNetwork, parse_class_names, resolve_input_shape
from export.importers.output_layout import ACCEPTED_LAYOUTS


class TensorOutputs(nn.Module):
    """Return a detector's outputs as a tuple of tensors.

    In eval mode, YOLOv5 and Ultralytics also return their feature maps, which are dropped.
    """

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.model = detector

    def train(self, mode: bool = True) -> TensorOutputs:
        """Leave the detector's mode unchanged: an exported program refuses to switch it."""
        self.training = mode
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(images)
        if isinstance(outputs, Mapping):
            outputs = list(outputs.values())
        elif not isinstance(outputs, list | tuple):
            outputs = [outputs]
        if not outputs or not isinstance(outputs[0], Tensor):
            found = ", ".join(type(output).__name__ for output in outputs) or "nothing"
            raise InputError(f"it returns {found}; expected tensors: {ACCEPTED_LAYOUTS}")
        return tuple(output.float() for output in outputs if isinstance(output, Tensor))


def _find_channel_count(detector: Callable[[Tensor], Any], size: tuple[int, int]) -> int:
    """Run the detector on RGB, then on grey images. A module does not declare its input shape."""
    width, height = size
    errors = []
    for channel_count in (3, 1):
        try:
            with torch.no_grad():
                detector(torch.zeros(1, channel_count, height, width))
        except InputError:
            raise
        except Exception as error:  # the user's code can raise anything
            errors.append(f"on [1, {channel_count}, {height}, {width}]: {summarize_error(error)}")
        else:
            return channel_count
    raise InputError(f"it fails {'; and '.join(errors)}. input_size is (width, height)")


def _export_with_tracer(detector: nn.Module, example: Tensor) -> ModelProto:
    if any(isinstance(module, torch.jit.ScriptModule) for module in detector.modules()):
        detector = torch.jit.trace(detector, example, check_trace=False)  # type: ignore[no-untyped-call]
    with patch.object(torch._C, "_jit_onnx_log"):  # after an error it prints the whole graph
        return trace_module(detector, (example,), ["images"], [])


def _export_with_dynamo(detector: nn.Module, example: Tensor) -> ModelProto:
    program = torch.onnx.export(detector, (example,), opset_version=OPSET, verbose=False)
    assert program
    return program.model_proto


def trace_detector(detector: nn.Module, shape: Sequence[int], source: str) -> ModelProto:
    """Export at the given [N, C, H, W] shape, and return a graph for one image.

    PyTorch's tracer is several seconds faster. Its dynamo exporter knows more operators.
    """
    errors = []
    for export_onnx in (_export_with_tracer, _export_with_dynamo):
        try:
            graph = simplify_graph(export_onnx(detector, torch.zeros(*shape)))
            create_onnx_session(graph.SerializeToString())
        except Exception as error:  # the user's code can raise anything
            errors.append(error)
        else:
            return reduce_to_one_image(graph, source)
    raise InputError(f"{source}: ONNX export failed: {summarize_error(errors[0])}") from errors[-1]


def _copy_for_inference(module: nn.Module) -> nn.Module:
    """Return a copy on the CPU, in FP32 and eval mode, without torch.compile and DataParallel."""
    # Pruning and weight normalisation cache tensors with gradients, which deepcopy refuses.
    attributes = (value for part in module.modules() for value in vars(part).values())
    copies = {
        id(value): value.detach().clone()
        for value in attributes
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return _remove_wrappers(copy.deepcopy(module, copies)).cpu().float().eval()


def _remove_wrappers(module: nn.Module) -> nn.Module:
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _remove_wrappers(module.module)
    for name, child in module.named_children():
        if (inner := _remove_wrappers(child)) is not child:
            setattr(module, name, inner)
    return module


def import_module(
    module: nn.Module, input_size: tuple[int, int] | None, default_size: tuple[int, int]
) -> ImportedNetwork:
    """Work on a copy, so that the caller's module keeps its device, dtype and training mode."""
    try:
        module = _copy_for_inference(module)
    except (RuntimeError, TypeError) as error:
        name = type(module).__name__
        raise InputError(f"{name}: it cannot be copied: {summarize_error(error)}") from error
    source = type(module).__name__
    if hasattr(module, "roi_heads"):
        raise InputError(
            f"{source}: save a torchvision Faster R-CNN with torch.save(model.state_dict(), PATH), "
            "and export PATH"
        )
    _, _, height, width = resolve_input_shape(source, (0, 3, 0, 0), input_size, default_size)
    detector = TensorOutputs(module)
    try:
        channel_count = _find_channel_count(detector, (width, height))
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    graph = trace_detector(detector, (1, channel_count, height, width), source)
    return ImportedNetwork(source, graph, parse_class_names(getattr(module, "names", ())), detector)
