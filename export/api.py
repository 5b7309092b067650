"""`export_model`. PyTorch is imported only when it is called."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from pydantic import ValidationError

from calib.unlabelled_data import CalibrationSource, PathLike, open_unlabelled_data
from edge.bundle.keys import load_private_key
from edge.core.errors import InputError, check_choice, convert_validation_error
from edge.core.model_spec import Task
from edge.link.profile import load_profile
from export.artifacts import ExportResult, write_artifacts
from export.config import DEFAULT_MAX_IMAGES, DEFAULT_MIN_RECALL, ExportConfig, ImportOptions
from export.output_paths import choose_output_paths

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger("flawd.export")


def export_model(
    model: nn.Module | PathLike,
    calibration_data: CalibrationSource | None = None,
    class_names: Sequence[str] = (),
    input_size: tuple[int, int] | None = None,
    name: str | None = None,
    output_directory: PathLike = ".",
    *,
    labelled_data: PathLike | None = None,
    landmark_names: Sequence[str] = (),
    task: Task | None = None,
    instruments: Sequence[str] = (),
    bgr: bool = False,
    threshold: float | None = None,
    min_recall: float = DEFAULT_MIN_RECALL,
    max_images: int = DEFAULT_MAX_IMAGES,
    seed: int = 0,
    signing_key: PathLike | None = None,
    pack_plans: bool = False,
    output_file: PathLike | None = None,
    report: Callable[[str], None] | None = None,
) -> ExportResult:
    """Turn a detector into a bundle, and into FP16 and INT8 ONNX files and TensorRT engines.

    Args:
        model: A module, or the path of a .pt2 file, ONNX file, torchvision Faster R-CNN state dict
            or flawd checkpoint; "rail" and "wheel" name the built-in ones. A module takes float
            [N, C, H, W] from 0 to 1. It returns YOLOv5 or YOLOv8 rows; rows [N, K, 6] of corners,
            score and label; or corners [N, K, 4] in pixels with scores [N, K, classes].
        calibration_data: Unlabelled B-scans, some with flaws: a directory or list of images or
            recordings, one such file, or an iterable of uint8 arrays in RGB order.
        class_names: In the model's order. The default is the model's own, or labelled_data's.
        input_size: (width, height) in pixels. The default is the model's, or else the images'.
        name: Of the bundle and the files. The default is the model's file name, or "model".
        output_directory: Gets NAME.bundle, NAME.{fp16,int8}.{onnx,engine} and NAME.engines.json.
        labelled_data: A labelled image set. With it, the accuracy gate compares each precision
            with the labels; without it, with the float model's own detections.
        landmark_names: The classes that raise no alarm, such as holes and joints.
        task: What the images show. The default is the instrument's task, or "rail".
        instruments: Allow only these profiles, by name or file. The first one reads any
            calibration recording that names no instrument.
        bgr: The model takes blue first.
        threshold: The alarm threshold. The default is chosen on labels, or else is 0.25.
        min_recall: Refuse a model that finds a smaller fraction of the labelled flaws.
        max_images: The limit for each of the threshold search and the gate.
        seed: Of the order of labelled images, and of the simulator.
        signing_key: A private key from `flawd keygen`. A device runs only signed bundles.
        pack_plans: Also store the engines in the bundle.
        output_file: As `flawd export --out`: the bundle's path, or that of one engine or ONNX file.
            It replaces `name`.
        report: Called with each line of progress. The default logs it to "flawd.export".

    Raises:
        InputError: An argument is invalid, or the FP32 graph does not match the model.
        EngineError: ONNX Runtime cannot run the model, or an engine that was asked for fails.
    """
    source = Path(model) if isinstance(model, os.PathLike) else model
    stem = name or (Path(source).stem if isinstance(source, str | Path) else "model")
    file = Path(output_file) if output_file else None
    paths = choose_output_paths(stem, Path(output_directory), file)
    paths.check_writable()
    check_choice("task", task, (None, *get_args(Task)))
    if isinstance(instruments, str):
        raise InputError(f"instruments is a string; expected a list such as [{instruments!r}]")
    profile = load_profile(instruments[0]) if instruments and calibration_data is not None else None
    try:
        options = ImportOptions(
            class_names=class_names, landmark_names=landmark_names, input_size=input_size, bgr=bgr
        )
        config = ExportConfig(
            name=re.sub(r"[^\w.-]", "_", paths.name, flags=re.ASCII)[:64],
            max_images=max_images,
            threshold=threshold,
            min_recall=min_recall,
            instruments=tuple(
                load_profile(entry).name if os.path.isfile(entry) else entry
                for entry in instruments
            ),
            pack_plans=pack_plans,
            seed=seed,
        )
    except ValidationError as error:
        raise convert_validation_error("export", error) from error
    key = load_private_key(Path(signing_key)) if signing_key else None
    image_task = task or (profile.task if profile else "rail")
    calibration = None
    if calibration_data is not None:
        calibration = open_unlabelled_data(calibration_data, profile, image_task)
        if task not in (None, calibration.summary.task):
            raise InputError(f"{calibration.summary.source}: it holds no {task} data")
    try:
        from export.pipeline import run_export
    except ModuleNotFoundError as error:
        error.msg = f'export needs {error.name}: in the checkout, pip install ".[export]"'
        raise

    labelled_path = Path(labelled_data) if labelled_data else None
    built = run_export(
        source, calibration, labelled_path, image_task, options, config, report or log.info
    )
    result = write_artifacts(built, paths, key)
    for precision, reason in result.failures.items():
        log.warning("no %s engine was written: %s", precision, reason)
    return result
