"""Set up and run training: the dataset, the initial checkpoint and the number of steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from calib.datasets.annotation_index import AnnotationIndex
from calib.datasets.dataset import Dataset, SimulatedDataset
from calib.datasets.image_dataset import ImageDataset, create_model_spec, load_annotation_index
from calib.samples import Sample
from edge.core.errors import InputError
from export.models.checkpoint import (
    Checkpoint,
    CheckpointHeader,
    load_checkpoint,
    resolve_checkpoint_path,
)
from export.training import initialization
from export.training.batches import count_loader_workers, load_batches
from export.training.loop import train_model
from export.training.train_config import TrainConfig
from export.training.training_log import log_training_steps
from export.training.validation import Validation

REHEARSAL_RATIO = 3  # simulated images per user image, against catastrophic forgetting
EPOCHS = 30
TRAINING_FRACTION = 0.6  # of a labelled dataset's images
MIN_STEPS, SIMULATED_STEPS, FINE_TUNING_STEPS = 300, 10_000, 500
FINE_TUNING_RATE_SCALE = 0.2  # relative to the default learning rate
BATCH_SIZES, TWO_STAGE_BATCH_SIZE = {"compact": 32, "ut-yolo": 16}, 4


def _open_dataset(
    config: TrainConfig, annotation_index: AnnotationIndex | None, header: CheckpointHeader | None
) -> Dataset:
    if annotation_index and header:
        return ImageDataset(annotation_index, header.config.spec, header.rehearses, header.learnt)
    if annotation_index:
        return ImageDataset(
            annotation_index,
            create_model_spec(annotation_index, config.task, config.size, config.folded),
        )
    folded = header.config.spec.rendering == "folded" if header else config.folded
    simulated = SimulatedDataset("rail" if config.source == "rail" else "wheel", folded)
    spec = header.config.spec if header else simulated.spec
    if (spec.shape, spec.flaws) != (simulated.spec.shape, simulated.spec.flaws):
        raise InputError(
            f"the checkpoint does not match the {config.source} simulator's image shape and classes"
        )
    return simulated


def _create_initial_checkpoint(
    config: TrainConfig, annotation_index: AnnotationIndex | None
) -> Checkpoint:
    if config.output_path.exists():
        raise InputError(f"{config.output_path}: already exists; add --resume to continue it")
    if not annotation_index and (config.size or (config.folded and config.source == "rail")):
        raise InputError("a simulator has a fixed --size, and only the wheel simulator has --fold")
    base_checkpoint = load_checkpoint(resolve_checkpoint_path(config.init)) if config.init else None
    is_fine_tuning = False
    if base_checkpoint is None:
        network_config, model = initialization.create_initial_model(
            config, _open_dataset(config, annotation_index, None)
        )
    elif config.architecture not in ("compact", base_checkpoint.header.config.architecture):
        raise InputError(
            f"--init {config.init} is not a {config.architecture} model; omit --model or --init"
        )
    elif (
        config.folded
        and not annotation_index
        and base_checkpoint.header.config.spec.rendering != "folded"
    ):
        network_config, model = initialization.prepare_transfer_learning(
            base_checkpoint, _open_dataset(config, None, None).spec
        )
    elif annotation_index and (
        config.size
        or config.folded
        or not initialization.is_compatible_dataset(
            base_checkpoint.header.config.spec, annotation_index
        )
    ):
        task = "wheel" if config.task == "wheel" else base_checkpoint.header.config.spec.task
        network_config, model = initialization.prepare_transfer_learning(
            base_checkpoint, create_model_spec(annotation_index, task, config.size, config.folded)
        )
    else:
        network_config, model = initialization.prepare_fine_tuning(
            base_checkpoint, annotation_index
        )
        is_fine_tuning = True
    batch_size = config.batch_size or BATCH_SIZES.get(
        network_config.architecture, TWO_STAGE_BATCH_SIZE
    )
    if is_fine_tuning:
        steps = FINE_TUNING_STEPS
    elif annotation_index:
        steps = max(
            MIN_STEPS,
            round(EPOCHS * TRAINING_FRACTION * len(annotation_index.entries) / batch_size),
        )
    else:
        steps = SIMULATED_STEPS
    # A model first trained on the simulator keeps training and validating on simulated images.
    is_simulator_trained = (
        network_config.spec.is_native_rendering
        and network_config.spec.origin.startswith("simulated")
    )
    header = CheckpointHeader(
        config=network_config,
        seed=config.seed,
        step=0,
        steps=config.steps or steps,
        batch=batch_size,
        pace=config.learning_rate_scale or (FINE_TUNING_RATE_SCALE if is_fine_tuning else 1),
        adamw=config.adamw,
        learnt=base_checkpoint.header.learnt if base_checkpoint else frozenset(),
        rehearses=bool(is_fine_tuning and annotation_index and is_simulator_trained),
    )
    return Checkpoint(header, model)


def _load_resumed_checkpoint(config: TrainConfig) -> Checkpoint:
    saved = load_checkpoint(config.output_path)
    overrides = {
        "steps": config.steps,
        "batch": config.batch_size,
        "pace": config.learning_rate_scale,
    }
    header = saved.header.model_copy(
        update={name: value for name, value in overrides.items() if value}
    )
    if header.steps <= header.step:
        raise InputError(
            f"{config.output_path}: already trained for {header.step} steps; increase --steps"
        )
    if saved.header.step == saved.header.steps and header.best_metrics:
        # A finished run's weights are its best weights.
        return replace(saved, header=header, best_weights=saved.model.copy_weights())
    return replace(saved, header=header)


def _record_training_images(checkpoint: Checkpoint, dataset: ImageDataset) -> Checkpoint:
    """Record the training images' fingerprints. If any is new, discard earlier validations.

    Metrics from another dataset, or from this one before it changed, cannot select the best
    weights.
    """
    fingerprints = checkpoint.header.learnt | {
        entry.fingerprint for entry in dataset.get_split_entries("train")
    }
    if fingerprints == checkpoint.header.learnt:
        return checkpoint
    return replace(
        checkpoint,
        header=checkpoint.header.model_copy(update={"learnt": fingerprints, "checks": ()}),
        best_weights={},
    )


def run_training(config: TrainConfig) -> None:
    torch.manual_seed(config.seed)
    annotation_index = (
        None if config.source in ("rail", "wheel") else load_annotation_index(Path(config.source))
    )
    checkpoint = (
        _load_resumed_checkpoint(config)
        if config.resume
        else _create_initial_checkpoint(config, annotation_index)
    )
    header, spec = checkpoint.header, checkpoint.header.config.spec
    dataset = _open_dataset(config, annotation_index, header)
    if isinstance(dataset, ImageDataset):
        checkpoint = _record_training_images(checkpoint, dataset)
        header = checkpoint.header

    def iter_samples(stream_index: int) -> Iterator[Sample]:
        samples = dataset.iter_training_samples(header.seed, stream_index)
        if not header.rehearses:
            return samples
        simulated = SimulatedDataset(spec.task).iter_training_samples(header.seed, stream_index)
        return chain.from_iterable(zip(samples, *[simulated] * REHEARSAL_RATIO, strict=False))

    validation_dataset = SimulatedDataset(spec.task) if header.rehearses else dataset
    validation = Validation(
        validation_dataset.iter_split_samples("validation", header.seed), header, config.patience
    )
    batches = load_batches(iter_samples, header.step, header.batch, count_loader_workers())
    log_training_steps(
        train_model(checkpoint, batches, config.output_path, validation), header, config.output_path
    )
