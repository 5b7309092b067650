"""An imported network, given flawd's uint8 input and candidate output."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from onnx import ModelProto, compose, helper, version_converter
from torch import Tensor, nn

from edge.core.array_types import Floats, Pixels
from edge.core.errors import InputError, summarize_error
from edge.engine.onnx_engine import create_onnx_session
from export.graphs.batch_size import generalize_batch_dimension
from export.graphs.onnx_export import (
    INPUT_NAME,
    OPSET,
    OUTPUT_NAME,
    get_opset,
    simplify_graph,
    trace_module,
)
from export.importers.network import ImportedNetwork
from export.importers.output_layout import (
    ACCEPTED_LAYOUTS,
    CandidateDecoder,
    Layout,
    check_output_values,
    detect_layout,
)
from export.models.network import Network

MAX_CLASSES = 100  # that an error message tries


class InputScaling(nn.Module):
    """uint8 RGB [N, H, W, C] to float [N, C, H, W] from 0 to 1."""

    def __init__(self, bgr: bool) -> None:
        super().__init__()
        self.bgr = bgr

    def forward(self, images: Tensor) -> Tensor:
        scaled = Network.normalise_images(images)
        return scaled[:, [2, 1, 0]] if self.bgr and images.shape[3] == 3 else scaled


class NetworkRunner:
    """Runs an imported network on uint8 images: the original module, or else its ONNX graph."""

    def __init__(self, network: ImportedNetwork, scaling: InputScaling) -> None:
        self.source, self._module, self._scaling = network.source, network.module, scaling
        self._session = (
            None if network.module else create_onnx_session(network.graph.SerializeToString())
        )
        self._input_name = network.graph.graph.input[0].name

    def _run_image(self, image: Tensor) -> Sequence[Floats]:
        if self._session:
            return list(self._session.run(None, {self._input_name: image.numpy()}))
        assert self._module
        return [output.numpy() for output in self._module(image)]

    @torch.no_grad()
    def compute_outputs(self, images: Sequence[Pixels]) -> list[Floats]:
        """Each of the network's outputs, concatenated over the images."""
        inputs = self._scaling(torch.from_numpy(np.stack(images))).contiguous()
        try:
            results = zip(*(self._run_image(image[None]) for image in inputs), strict=True)
            return [np.concatenate(list(map(np.atleast_1d, parts))) for parts in results]
        except Exception as error:  # the user's code can raise anything
            raise InputError(f"{self.source}: it fails to run: {summarize_error(error)}") from error


class ReferenceEngine:
    """The imported network as an Engine, which each exported graph must match.

    It checks every output, since the few images that determined the layout may hold no flaw.
    """

    def __init__(self, runner: NetworkRunner, decoder: CandidateDecoder) -> None:
        self._runner, self._decoder = runner, decoder

    def infer_batch(self, images: Sequence[Pixels]) -> Floats:
        outputs = [output.astype(np.float32) for output in self._runner.compute_outputs(images)]
        decoder = self._decoder
        check_output_values(self._runner.source, decoder.layout, outputs, decoder.class_count)
        candidates: Floats = decoder(*map(torch.from_numpy, outputs)).numpy()
        return candidates

    def close(self) -> None:
        pass


def match_layout(
    source: str, outputs: Sequence[Floats], image_count: int, class_lists: Sequence[Sequence[str]]
) -> tuple[Layout, Sequence[str]]:
    """Return the output layout, and the first of class_lists that fits it."""
    has_batch_axis = all(len(output) == image_count for output in outputs)
    for class_names in class_lists:
        if has_batch_axis and (layout := detect_layout(outputs, len(class_names))):
            values = [output.astype(np.float32) for output in outputs]
            check_output_values(source, layout, values, len(class_names))
            return layout, class_names
    shapes = ", ".join(str([len(output) // image_count, *output.shape[1:]]) for output in outputs)
    counts = range(1, MAX_CLASSES + 1 if has_batch_axis else 0)
    fitting_count = next((count for count in counts if detect_layout(outputs, count)), None)
    hint = f" (it would fit classes = {fitting_count})" if fitting_count else ""
    raise InputError(
        f"{source}: unknown output layout {shapes} for one image and classes = "
        f"{len(class_lists[0])}{hint}. Accepted are {ACCEPTED_LAYOUTS}"
    )


def prepend_scaling(network: ModelProto, scaling: InputScaling) -> ModelProto:
    """Tensors are renamed so that none collides with flawd's. Nodes keep their names."""
    network = compose.add_prefix(network, "model/", rename_nodes=False)
    image_input = network.graph.input[0]
    batch_size, channel_count, height, width = (
        dimension.dim_value for dimension in image_input.type.tensor_type.shape.dim
    )
    example = torch.zeros(batch_size, height, width, channel_count, dtype=torch.uint8)
    before = _trace_adapter(scaling, (example,), [INPUT_NAME], ["scaled"], network)
    return compose.merge_models(before, network, [("scaled", image_input.name)])


def _trace_adapter(
    adapter: nn.Module,
    examples: tuple[Tensor, ...],
    input_names: list[str],
    output_names: list[str],
    network: ModelProto,
) -> ModelProto:
    """Trace a module into a graph that can be merged with network, whose opset may be newer."""
    graph = trace_module(adapter, examples, input_names, output_names)
    opset = get_opset(network)
    if opset != OPSET:
        graph = version_converter.convert_version(graph, opset)
    for model in (graph, network):
        del model.opset_import[:]
        model.opset_import.append(helper.make_opsetid("", opset))
    graph.ir_version = network.ir_version = max(graph.ir_version, network.ir_version)
    prefix = f"{type(adapter).__name__}/"
    return compose.add_prefix(graph, prefix, rename_inputs=False, rename_outputs=False)


def adapt_network(
    network: ModelProto, scaling: InputScaling, decoder: CandidateDecoder, outputs: Sequence[Floats]
) -> ModelProto:
    """Return one graph from images to candidates. outputs are examples of the network's."""
    graph = prepend_scaling(network, scaling)
    names = [f"output{index}" for index in range(len(outputs))]
    examples = tuple(torch.from_numpy(output[:1]) for output in outputs)
    after = _trace_adapter(decoder, examples, names, [OUTPUT_NAME], graph)
    connections = [
        (value.name, name) for value, name in zip(graph.graph.output, names, strict=True)
    ]
    merged = compose.merge_models(graph, after, connections)
    del merged.metadata_props[:]
    return generalize_batch_dimension(simplify_graph(merged))
