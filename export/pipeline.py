"""An export from its inputs to its bundle. Importing this module loads PyTorch."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

from torch import nn

from calib.datasets.dataset import Dataset
from calib.datasets.image_dataset import ImageDataset, load_annotation_index
from calib.datasets.selection import select_dataset
from calib.datasets.summary import DataSummary, summarise_dataset
from calib.unlabelled_data import UnlabelledData
from edge.core.errors import InputError
from edge.core.model_spec import ModelSpec, Task
from export.artifacts import BuiltBundle
from export.bundle_builder import ProgressCallback, build_bundle
from export.config import ExportConfig, ImportOptions
from export.float_model import FloatModel, convert_network, import_model
from export.gate_data import prepare_labelled, prepare_unlabelled
from export.importers.exported_program import is_exported_program
from export.importers.state_dict import load_tensors
from export.models.checkpoint import is_checkpoint, load_checkpoint, resolve_checkpoint_path


def _check_checkpoint_options(path: Path, spec: ModelSpec, options: ImportOptions) -> None:
    """A checkpoint describes itself, so an option that contradicts it is an error."""
    if options.class_names and tuple(options.class_names) != spec.classes:
        raise InputError(f"{path}: its classes are {', '.join(spec.classes)}: leave out --classes")
    if options.input_size not in (None, (spec.width, spec.height)):
        raise InputError(f"{path}: its input is {spec.width}x{spec.height}: leave out --size")
    if options.landmark_names and set(options.landmark_names) != set(spec.landmarks):
        raise InputError(f"{path}: its landmarks are {list(spec.landmarks)}: leave out --landmarks")
    if options.bgr:
        raise InputError(f"{path}: a flawd checkpoint takes RGB: leave out --bgr")


def _check_rendering(spec: ModelSpec, calibration: DataSummary) -> None:
    if calibration.rendering not in ("picture", spec.rendering):
        raise InputError(
            f"{calibration.source}: it gives {calibration.rendering} images, and the detector "
            f"reads {spec.rendering} images: calibrate it on the kind that it was trained on"
        )


def open_model(
    model: nn.Module | str | Path,
    labelled_path: Path | None,
    calibration: DataSummary | None = None,
    task: Task = "rail",
    options: ImportOptions | None = None,
) -> tuple[FloatModel, Dataset | None]:
    """Return the model, and its labelled data unless calibration data is all that was given."""
    options = options or ImportOptions()
    source = model if isinstance(model, nn.Module) else resolve_checkpoint_path(model)
    if isinstance(source, Path) and is_checkpoint(source):
        checkpoint = load_checkpoint(source)
        config, trained_images = checkpoint.header.config, checkpoint.header.learnt
        _check_checkpoint_options(source, config.spec, options)
        dataset = None
        if labelled_path or not calibration:
            dataset = select_dataset(
                config.spec, labelled_path, trained_fingerprints=trained_images
            )
        return convert_network(config, checkpoint.model), dataset
    if labelled_path:
        listing = load_annotation_index(labelled_path)
        float_model = import_model(source, summarise_dataset(listing, task), options)
        return float_model, ImageDataset(listing, float_model.spec)
    if calibration:
        return import_model(source, calibration, options), None
    if (
        isinstance(source, Path)
        and source.suffix.lower() != ".onnx"
        and not is_exported_program(source)
    ):
        load_tensors(source)  # if the file needs converting, that is the more useful error
    raise InputError(
        "this model needs B-scans: unlabelled as --calibration or calibration_data, or labelled "
        "as --data or labelled_data"
    )


def run_export(
    model: nn.Module | str | Path,
    calibration: UnlabelledData | None,
    labelled_path: Path | None,
    task: Task,
    options: ImportOptions,
    config: ExportConfig,
    report: ProgressCallback,
) -> BuiltBundle:
    if not isinstance(model, nn.Module | str | Path):
        raise InputError(f"model is a {type(model).__name__}; expected a torch.nn.Module or a path")
    summary = calibration.summary if calibration else None
    float_model, dataset = open_model(model, labelled_path, summary, task, options)
    with closing(float_model.reference):
        if summary:
            _check_rendering(float_model.spec, summary)
        if dataset:
            data = prepare_labelled(float_model, dataset, calibration, config)
        else:
            assert calibration
            data = prepare_unlabelled(float_model, calibration, config)
        return build_bundle(float_model, data, config, report)
