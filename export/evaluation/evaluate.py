"""Evaluate a checkpoint or a bundle, on images or through the full pipeline."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from calib.baseline_gate import detect_gate_boxes
from calib.datasets.dataset import Dataset, SimulatedDataset
from calib.rail_evaluation import compute_ratio, evaluate_rail_runs
from calib.samples import Sample
from calib.wheel_evaluation import evaluate_wheels
from edge.core.errors import InputError
from edge.core.rail_classes import PAPER_FLAWS
from edge.link.profile import load_rail_profile, load_wheel_profile
from export.evaluation.model_loading import EvalConfig, open_model_under_test
from export.evaluation.pod_curve import PodCurve, fit_pod_curve
from export.evaluation.scoring import DetectionScores, predict_flaws
from export.evaluation.threshold import ModelUnderTest

SIMULATED_NOTE = (
    "simulated data: these figures do not compare with those of real recordings, "
    "such as the papers'"
)


def _score_samples(
    samples: Iterable[Sample], max_count: int, model: ModelUnderTest
) -> DetectionScores:
    selected = list(islice(samples, max_count))
    return DetectionScores(selected, predict_flaws(model.engine, selected, model.spec), model.spec)


def _compute_alarm_rates(scores: DetectionScores, threshold: float) -> dict[str, float | None]:
    """Return the class-agnostic recall, and the fraction of flaw-free images with an alarm."""
    flaw_free = set(range(len(scores.samples))).difference(scores.ground_truth.image_index)
    alarmed = flaw_free.intersection(
        scores.false_positives.image_index[scores.false_positives.score >= threshold]
    )
    return {
        "true_alarm_rate": compute_ratio(
            (scores.ground_truth.score >= threshold).sum(), len(scores.ground_truth.score)
        ),
        "false_alarm_rate": compute_ratio(len(alarmed), len(flaw_free)),
    }


def _fit_detection_curve(
    scores: DetectionScores, threshold: float, unit: str
) -> tuple[PodCurve | None, dict[str, Any]]:
    strength, hit = scores.ground_truth.strength, scores.ground_truth.score >= threshold
    curve = fit_pod_curve(strength, hit, logarithmic=unit != "dB over the noise")
    bin_edges = np.unique(np.sort(strength)[:: len(hit) // 12 + 1].round())
    bin_indices = np.searchsorted(bin_edges, strength.round(), "right") - 1
    return curve, {
        "strength": unit,
        "a90": curve and curve.find_strength_at_probability(curve.probability),
        "a90_95": curve and curve.find_strength_at_probability(curve.lower_bound),
        "found_from": {
            f"{edge:g}": compute_ratio(
                hit[bin_indices == index].sum(), (bin_indices == index).sum()
            )
            for index, edge in enumerate(bin_edges)
        },
    }


def _evaluate_images(config: EvalConfig, model: ModelUnderTest, dataset: Dataset) -> dict[str, Any]:
    spec, threshold = model.spec, model.threshold
    pod_scores = scores = _score_samples(
        dataset.iter_split_samples("test", config.seed), config.max_images, model
    )
    map50, map50_95 = scores.mean_average_precision
    metrics: dict[str, Any] = {
        "pictures": len(scores.samples),
        **vars(scores.compute_rates(threshold)),
        "map50": map50,
        "map50_95": map50_95,
    }
    metrics |= _compute_alarm_rates(scores, threshold)
    if spec.flaws[: len(PAPER_FLAWS)] == PAPER_FLAWS:
        metrics["paper_classes"] = vars(scores.compute_rates(threshold, slice(len(PAPER_FLAWS))))
    metrics["classes"] = {
        name: vars(scores.compute_rates(threshold, slice(index, index + 1)))
        for index, name in enumerate(spec.flaws)
    }
    unit = "side in pixels"
    if isinstance(dataset, SimulatedDataset):
        unit = "echoes" if spec.task == "rail" else "dB over the noise"
        pod_scores = _score_samples(
            dataset.generate_samples((config.seed, 4), "fading"), config.max_images // 2, model
        )
        gate_scores = DetectionScores(
            scores.samples,
            [detect_gate_boxes(sample.image) for sample in scores.samples],
            spec,
            min_iou=0.01,
        )
        metrics["plain_gate"] = _compute_alarm_rates(gate_scores, 0.5)
    curve, metrics["detection_curve"] = _fit_detection_curve(pod_scores, threshold, unit)
    if config.html:
        from export.evaluation.html_report import write_html_report

        write_html_report(config.html, _describe_evaluation(config, model) | metrics, scores, curve)
    return metrics


def _describe_evaluation(config: EvalConfig, model: ModelUnderTest) -> dict[str, Any]:
    return {
        "model": model.bundle_id,
        "engine": model.engine_name,
        "backend": model.backend,
        "trained_on": model.spec.origin,
        "data": str(config.data or SIMULATED_NOTE),
        "seed": config.seed,
        "threshold": model.threshold,
    }


def evaluate_model(config: EvalConfig) -> dict[str, Any]:
    if config.simulated and config.data:
        raise InputError("--simulated and --data are mutually exclusive")
    model, dataset = open_model_under_test(config)
    with closing(model.engine):
        metrics = _evaluate_images(config, model, dataset)
        if not config.simulated:
            return _describe_evaluation(config, model) | metrics
        if model.spec.task == "rail":
            pipeline_metrics = evaluate_rail_runs(
                load_rail_profile(config.instrument or "avicon31"),
                model,
                config.simulated,
                config.seed,
            )
        else:
            pipeline_metrics = evaluate_wheels(
                load_wheel_profile(config.instrument or "paut120"),
                model,
                config.simulated,
                config.seed,
            )
        return (
            _describe_evaluation(config, model)
            | pipeline_metrics
            | {name: metrics[name] for name in ("map50", "map50_95")}
        )
