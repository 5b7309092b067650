"""Show training progress, and write the CSV log and the curves next to the checkpoint."""

from __future__ import annotations

import csv
import io
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import Progress

from edge.core.atomic_files import write_atomically
from edge.core.errors import format_rate
from export.models.checkpoint import CheckpointHeader, ValidationMetrics
from export.training.loop import CHECKPOINT_INTERVAL_S, TrainingStep

LOSS_LINE_COUNT = 50
_METRIC_LABELS = {
    "map50": "mAP50",
    "map50_95": "mAP50-95",
    "recall": "recall",
    "precision": "precision",
}


def get_log_path(checkpoint_path: Path) -> Path:
    return checkpoint_path.with_name(f"{checkpoint_path.stem}.log.csv")


def get_curves_path(checkpoint_path: Path) -> Path:
    return checkpoint_path.with_name(f"{checkpoint_path.stem}.curves.png")


def _format_log(header: CheckpointHeader) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), list(ValidationMetrics.model_fields))
    writer.writeheader()
    writer.writerows(metrics.model_dump() for metrics in header.checks)
    return text.getvalue().encode()


def _render_curves(header: CheckpointHeader) -> bytes:
    figure = Figure(figsize=(10, 4), layout="constrained")
    steps = [metrics.step for metrics in header.checks]
    loss_axes, metric_axes = figure.subplots(1, 2)
    loss_axes.plot(steps, [metrics.loss for metrics in header.checks], ".-")
    loss_axes.set(xlabel="step", ylabel="training loss", yscale="log")
    for (name, label), style in zip(_METRIC_LABELS.items(), ("o-", "s-", "^--", "v:"), strict=True):
        metric_axes.plot(
            steps, [getattr(metrics, name) for metrics in header.checks], style, label=label
        )
    if header.best_metrics:
        metric_axes.axvline(header.best_metrics.step, color="black", linewidth=1, label="best")
    metric_axes.set(xlabel="step", ylabel="on the validation split", ylim=(0, 1.02))
    metric_axes.legend()
    figure.savefig(file := io.BytesIO(), format="png", dpi=90)
    return file.getvalue()


def _format_metrics(metrics: ValidationMetrics) -> str:
    return ", ".join(
        f"{label} {format_rate(getattr(metrics, name))}" for name, label in _METRIC_LABELS.items()
    )


def log_training_steps(
    steps: Iterator[TrainingStep], initial_header: CheckpointHeader, checkpoint_path: Path
) -> None:
    console, losses, header = Console(stderr=True, soft_wrap=True), [], initial_header
    rendered_at_s = time.monotonic()
    with Progress(console=console, disable=not console.is_terminal) as progress:
        progress_task = progress.add_task(
            "training", total=initial_header.steps, completed=initial_header.step
        )
        for header, loss, is_validated in steps:
            losses.append(loss)
            progress.update(progress_task, completed=header.step)
            if header.step % max(1, initial_header.steps // LOSS_LINE_COUNT) == 0:
                console.print(
                    f"step {header.step} of {initial_header.steps}: loss {fmean(losses):.3f}"
                )
                losses.clear()
            if is_validated:
                console.print(
                    f"validation at step {header.step}: {_format_metrics(header.checks[-1])}"
                )
                write_atomically(get_log_path(checkpoint_path), _format_log(header))
                if (
                    header.step == header.steps
                    or time.monotonic() - rendered_at_s > CHECKPOINT_INTERVAL_S
                ):
                    write_atomically(get_curves_path(checkpoint_path), _render_curves(header))
                    rendered_at_s = time.monotonic()
    if header.steps < initial_header.steps:
        console.print(f"stopped early, at step {header.step}")
    if best := header.best_metrics:
        console.print(f"kept the weights of step {best.step}: {_format_metrics(best)}")
