"""The training loop."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

from edge.core.errors import InputError
from export.models.checkpoint import Checkpoint, CheckpointHeader, save_checkpoint
from export.models.torch_engine import has_native_bf16, select_torch_device
from export.training.batches import Batch
from export.training.optimiser import Optimiser
from export.training.validation import Validation

CHECKPOINT_INTERVAL_S = 60


class TrainingStep(NamedTuple):
    header: CheckpointHeader  # updated for this step
    loss: float
    is_validated: bool


def train_model(
    checkpoint: Checkpoint,
    batches: Iterator[Batch],
    path: Path,
    validation: Validation | None = None,
) -> Iterator[TrainingStep]:
    """Train from header.step to header.steps, saving periodically; finish with the best weights."""
    header, model, best_weights = checkpoint.header, checkpoint.model, checkpoint.best_weights
    device = select_torch_device()
    model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimiser = Optimiser(model, header)
    optimiser.restore_state(checkpoint.optimiser_state, header.step)
    saved_at_s, losses = time.monotonic(), []
    while header.step < header.steps:
        images, truths = next(batches)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_native_bf16()):
            loss = model.compute_loss(images.to(device, non_blocking=True), truths)
        if not loss.isfinite():
            raise InputError(f"training diverged at step {header.step}: try a smaller --pace")
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step(header.step, header.steps)
        header = header.model_copy(update={"step": header.step + 1})
        losses.append(step_loss := loss.item())

        is_validated = bool(validation and validation.is_due(header))
        if validation and is_validated:
            header = validation.run_validation(model, header, fmean(losses))
            losses.clear()
            if header.best_metrics == header.checks[-1]:
                best_weights = model.copy_weights()
        if header.step == header.steps and best_weights:
            model.load_state_dict(best_weights)
        if header.step == header.steps or time.monotonic() - saved_at_s > CHECKPOINT_INTERVAL_S:
            state = optimiser.get_state()
            save_checkpoint(
                path,
                replace(
                    checkpoint, header=header, optimiser_state=state, best_weights=best_weights
                ),
            )
            saved_at_s = time.monotonic()
        yield TrainingStep(header, step_loss, is_validated)
    model.eval()
