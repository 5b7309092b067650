"""Periodic validation during training, and early stopping."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import islice

from calib.samples import Sample
from export.evaluation.scoring import DetectionScores, predict_flaws
from export.evaluation.threshold import find_best_f1_threshold
from export.models.checkpoint import CheckpointHeader, ValidationMetrics
from export.models.network import Network
from export.models.torch_engine import TorchEngine

VALIDATION_COUNT = 20
COMPACT_IMAGE_COUNT, PAPER_SIZE_IMAGE_COUNT = 1000, 300
# Minimum training images per validation image, to limit the overhead.
MIN_TRAINING_RATIO = 6


class Validation:
    def __init__(
        self, samples: Iterable[Sample], header: CheckpointHeader, patience: int | None
    ) -> None:
        is_compact = header.config.architecture == "compact"
        self._samples = list(
            islice(samples, COMPACT_IMAGE_COUNT if is_compact else PAPER_SIZE_IMAGE_COUNT)
        )
        self._patience, self._first_step = patience or math.inf, header.step
        min_interval = MIN_TRAINING_RATIO * len(self._samples) / header.batch
        self._interval_steps = math.ceil(max(header.steps / VALIDATION_COUNT, min_interval))

    def is_due(self, header: CheckpointHeader) -> bool:
        return header.step % self._interval_steps == 0 or header.step == header.steps

    def run_validation(
        self, model: Network, header: CheckpointHeader, loss: float
    ) -> CheckpointHeader:
        """Return `header` with the new metrics, and with `steps` truncated on an early stop."""
        spec = header.config.spec
        scores = DetectionScores(
            self._samples, predict_flaws(TorchEngine(model), self._samples, spec), spec
        )
        model.train()
        rates = scores.compute_rates(find_best_f1_threshold(scores))
        map50, map50_95 = scores.mean_average_precision
        metrics = ValidationMetrics(
            step=header.step,
            loss=round(loss, 4),
            map50=map50,
            map50_95=map50_95,
            recall=rates.recall,
            precision=rates.precision,
        )
        header = header.model_copy(update={"checks": (*header.checks, metrics)})
        best_step = (
            max(header.best_metrics.step, self._first_step) if header.best_metrics else header.step
        )
        if sum(previous.step > best_step for previous in header.checks) >= self._patience:
            return header.model_copy(update={"steps": header.step})
        return header
