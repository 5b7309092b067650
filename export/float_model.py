"""Each kind of exportable model as a float graph, with the engine that the graph must match."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto
from torch import nn

from calib.datasets.summary import DataSummary
from edge.bundle.archive import load_built_in_bundle
from edge.core.errors import InputError
from edge.core.letterbox import LetterboxConfig, letterbox_image
from edge.core.model_spec import ModelSpec
from edge.core.protocols import Engine
from export.config import ImportOptions
from export.graphs.batch_size import is_batchable
from export.graphs.onnx_export import set_batch_size, to_onnx
from export.importers.adapter import (
    InputScaling,
    NetworkRunner,
    ReferenceEngine,
    adapt_network,
    match_layout,
)
from export.importers.exported_program import import_exported_program, is_exported_program
from export.importers.network import ImportedNetwork
from export.importers.onnx_file import import_onnx
from export.importers.output_layout import CandidateDecoder
from export.importers.pytorch_module import import_module
from export.importers.state_dict import load_state_dict
from export.models.network import Network, NetworkConfig
from export.models.torch_engine import TorchEngine

MAX_BATCH_SIZE, MAX_BATCH_PIXELS = 40, 2 << 20  # a larger batch gains little on a GPU
DEFAULT_THRESHOLD = 0.25  # that of YOLOv5's and Ultralytics' predict
YOLO_PADDING_RGB = (114, 114, 114)


@dataclass(frozen=True)
class FloatModel:
    spec: ModelSpec
    graph: ModelProto  # for one image
    reference: Engine
    is_batchable: bool
    default_threshold: float = DEFAULT_THRESHOLD  # where no labels can determine one
    layout: str | None = None  # of an imported network's output

    @property
    def max_batch_size(self) -> int:
        fitting_count = MAX_BATCH_PIXELS // (self.spec.height * self.spec.width)
        return max(1, min(MAX_BATCH_SIZE, fitting_count)) if self.is_batchable else 1

    def serialize(self, graph: ModelProto) -> bytes:
        """Serialize a variant of this model's graph, with a dynamic batch size if possible."""
        batch_size = None if self.max_batch_size > 1 else 1
        return bytes(set_batch_size(graph, batch_size).SerializeToString())


def convert_network(config: NetworkConfig, network: Network) -> FloatModel:
    """Convert one of flawd's own architectures."""
    spec, is_one_stage = config.spec, config.architecture in ("compact", "ut-yolo")
    threshold = (
        load_built_in_bundle(spec.task).manifest.threshold
        if spec.is_native_rendering
        else DEFAULT_THRESHOLD
    )
    # Rounding a ResNet's weights after its batch norms are folded shifts a B-scan's background.
    graph = to_onnx(network, spec, round_weights=is_one_stage)
    return FloatModel(spec, graph, TorchEngine(network), is_one_stage, threshold)


def _list_class_names(
    source: str, stored_names: Sequence[str], data: DataSummary, options: ImportOptions
) -> Sequence[Sequence[str]]:
    """The caller's class names, or else the model's, or else the data set's alternatives."""
    names = options.class_names or stored_names
    if not (names or data.class_lists):
        raise InputError(f"{source}: it does not name its classes: give --classes or class_names")
    return [names] if names else data.class_lists


def _convert_imported(
    network: ImportedNetwork, data: DataSummary, options: ImportOptions
) -> FloatModel:
    """A YOLO model gets the grey padding of its training, and any other the data's background."""
    shape, scaling = network.image_shape, InputScaling(options.bgr)
    if shape[:2] == data.image_size and shape[0] != shape[1]:
        raise InputError(
            f"{network.source}: its input is {shape[1]}x{shape[0]}, and the images are "
            f"{shape[0]}x{shape[1]}. Sizes are width by height: swap the two"
        )
    padding = YOLO_PADDING_RGB if network.class_names else data.background
    fitting = LetterboxConfig(place="centre", ground=padding, shrinking="linear")
    class_lists = _list_class_names(network.source, network.class_names, data, options)
    images = [letterbox_image(image, shape, fitting)[0] for image in data.examples]
    runner = NetworkRunner(network, scaling)
    outputs = runner.compute_outputs(images)
    layout, class_names = match_layout(network.source, outputs, len(images), class_lists)
    known = {name.casefold() for name in class_names}
    if unknown := [name for name in options.landmark_names if name.casefold() not in known]:
        raise InputError(f"landmark {unknown[0]!r} is not among the classes {list(class_names)}")
    spec = data.create_spec(class_names, shape, fitting)
    decoder = CandidateDecoder(layout, [spec.classes.index(name) for name in class_names])
    graph = adapt_network(network.graph, scaling, decoder, outputs)
    reference = ReferenceEngine(runner, decoder)
    return FloatModel(spec, graph, reference, is_batchable(graph, images), layout=layout)


def import_model(model: nn.Module | Path, data: DataSummary, options: ImportOptions) -> FloatModel:
    """Convert a module, or a .pt2 file, ONNX file or torchvision state dict."""
    sizes = options.input_size, data.image_size
    data = replace(data, landmarks=[*data.landmarks, *options.landmark_names])
    if isinstance(model, nn.Module):
        network = import_module(model, *sizes)
    elif model.suffix.lower() == ".onnx":
        network = import_onnx(model, *sizes)
    elif is_exported_program(model):
        network = import_exported_program(model, *sizes)
    else:
        class_lists = [options.class_names] if options.class_names else data.class_lists
        return convert_network(*load_state_dict(model, data, class_lists, options.input_size))
    return _convert_imported(network, data, options)
