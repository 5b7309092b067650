"""Open a checkpoint, an ONNX file or one graph of a bundle for evaluation."""

from __future__ import annotations

import logging
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from calib.datasets.dataset import Dataset
from calib.datasets.selection import select_dataset
from edge.bundle.archive import Bundle, load_bundle
from edge.bundle.detector import BundleDetector, has_gpu, open_detector
from edge.core.errors import EngineError, InputError
from edge.core.model_spec import ModelSpec, Task
from edge.core.protocols import Engine
from edge.engine.onnx_engine import CpuEngine
from export.evaluation.threshold import (
    ModelUnderTest,
    create_track_runner,
    find_best_f1_threshold,
    is_simulated_rail,
    raise_threshold_for_false_alarms,
    score_validation_split,
)
from export.output_paths import ENGINE_SUFFIXES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalConfig:
    model: str
    data: Path | None
    simulated: int | None
    max_images: int
    seed: int
    graph: str | None
    instrument: str | None
    use_all_splits: bool
    html: Path | None


def _choose_threshold(
    engine: Engine, spec: ModelSpec, dataset: Dataset, config: EvalConfig
) -> float:
    threshold = find_best_f1_threshold(
        score_validation_split(engine, dataset, spec, config.max_images, config.seed)
    )
    if is_simulated_rail(dataset):
        return raise_threshold_for_false_alarms(
            threshold, create_track_runner(engine, spec), config.max_images, config.seed
        )
    return threshold


def _open_checkpoint(path: Path, config: EvalConfig) -> tuple[ModelUnderTest, Dataset]:
    from export.models.checkpoint import load_checkpoint
    from export.models.torch_engine import TorchEngine

    checkpoint = load_checkpoint(path)
    spec, engine = checkpoint.header.config.spec, TorchEngine(checkpoint.model)
    dataset = select_dataset(spec, config.data, config.use_all_splits, checkpoint.header.learnt)
    threshold = _choose_threshold(engine, spec, dataset, config)
    return ModelUnderTest(spec, path.name, engine, "pytorch", threshold, "pytorch"), dataset


def _open_model_file(path: Path, config: EvalConfig) -> tuple[ModelUnderTest, Dataset]:
    """Use the threshold in a file that flawd exported. Import any other file as for an export."""
    from calib.datasets.image_dataset import ImageDataset, load_annotation_index
    from calib.datasets.summary import summarise_dataset
    from export.config import ImportOptions
    from export.float_model import import_model
    from export.graphs.metadata import read_metadata
    from export.importers.onnx_file import load_onnx

    engine: Engine
    backend = "onnxruntime" if path.suffix.lower() == ".onnx" else "pytorch"
    if path.suffix.lower() == ".onnx" and (
        metadata := read_metadata(model := load_onnx(path), path)
    ):
        spec, threshold = metadata.spec, metadata.threshold
        engine = CpuEngine(model.SerializeToString())
        dataset = select_dataset(spec, config.data, config.use_all_splits)
    elif config.data:
        annotation_index = load_annotation_index(config.data)
        imported = import_model(path, summarise_dataset(annotation_index, "rail"), ImportOptions())
        spec, engine = imported.spec, imported.reference
        dataset = ImageDataset(annotation_index, spec, config.use_all_splits)
        threshold = _choose_threshold(engine, spec, dataset, config)
    else:
        raise InputError(
            f"{path}: not exported by flawd, so --data with labelled images is required"
        )
    return ModelUnderTest(spec, path.name, engine, path.suffix[1:], threshold, backend), dataset


def _open_graph(bundle: Bundle, name: str) -> tuple[BundleDetector, str]:
    """Return a detector and its backend. Without a GPU, ONNX Runtime runs TensorRT's graphs."""
    graphs = {graph.name: graph for graph in bundle.manifest.graphs}
    if name not in graphs:
        raise InputError(f"bundle {bundle.id} has no graph {name}; it has {', '.join(graphs)}")
    graph, content = graphs[name], bundle.read(graphs[name].member_name)
    if graph.backend == "tensorrt" and has_gpu():
        manifest = bundle.manifest.model_copy(update={"graphs": (graph,)})
        try:
            return open_detector(replace(bundle, manifest=manifest), "tensorrt"), "tensorrt"
        except EngineError as error:
            log.warning("%s runs in ONNX Runtime: %s", name, error)
    if graph.batch > 1:  # formats 1 and 2 fix the batch size
        import onnx

        from export.graphs.onnx_export import set_batch_size

        content = set_batch_size(onnx.load_from_string(content), None).SerializeToString()
    return BundleDetector(bundle, graph, CpuEngine(content)), "onnxruntime"


def open_model_under_test(config: EvalConfig) -> tuple[ModelUnderTest, Dataset]:
    path = Path(config.model)
    is_model_file = path.suffix.lower() in (".onnx", ".pt2")
    if path.suffix.lower() in ENGINE_SUFFIXES:
        raise InputError(
            f"{path}: evaluate its bundle, with --graph tensorrt-fp16 or tensorrt-int8"
        )
    if config.model not in get_args(Task) and (is_model_file or not zipfile.is_zipfile(path)):
        if config.graph:
            raise InputError(f"{path}: --graph is for a bundle")
        return (_open_model_file if is_model_file else _open_checkpoint)(path, config)
    bundle = load_bundle(config.model)
    if config.graph:
        detector, backend = _open_graph(bundle, config.graph)
    else:
        detector = open_detector(bundle)
        backend = "tensorrt" if detector.graph.backend == "tensorrt" else "onnxruntime"
    spec, engine = detector.spec, detector.engine
    model_under_test = ModelUnderTest(
        spec, bundle.id, engine, detector.name, detector.threshold, backend
    )
    return model_under_test, select_dataset(spec, config.data, config.use_all_splits)
