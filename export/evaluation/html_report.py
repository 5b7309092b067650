"""Write an evaluation as a self-contained HTML page."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from edge.core.errors import UNKNOWN_RATE_TEXT
from edge.core.events import DetectionImage
from edge.reports.annotators import render_evidence_png
from export.evaluation.pod_curve import PodCurve
from export.evaluation.scoring import DetectionScores

MAX_MISS_IMAGES = 40


def _render_charts(
    metrics: Mapping[str, Any], scores: DetectionScores, curve: PodCurve | None
) -> bytes:
    figure = Figure(figsize=(12, 4), layout="constrained")
    axes = figure.subplot_mosaic("ab")
    thresholds = np.linspace(0.03, 0.99, 49)
    for name, style in (("precision", "-"), ("recall", "--"), ("f1", ":")):
        axes["a"].plot(
            thresholds,
            [getattr(scores.compute_rates(threshold), name) for threshold in thresholds],
            style,
            label=name,
        )
    axes["a"].axvline(metrics["threshold"], color="black", linewidth=1)
    axes["a"].set(xlabel="threshold")
    axes["a"].legend()
    detection = metrics["detection_curve"]
    axes["b"].plot(
        [float(edge) for edge in detection["found_from"]],
        list(detection["found_from"].values()),
        "o",
        label="found",
    )
    if curve:
        axes["b"].plot(curve.strength, curve.probability, label="fit")
        axes["b"].plot(curve.strength, curve.lower_bound, "--", label="95% bound")
    scale = "linear" if "dB" in detection["strength"] else "log"
    axes["b"].set(xlabel=detection["strength"], ylabel="probability of detection", xscale=scale)
    axes["b"].legend()
    figure.savefig(file := io.BytesIO(), format="png", dpi=80)
    return file.getvalue()


def write_html_report(
    path: Path, metrics: Mapping[str, Any], scores: DetectionScores, curve: PodCurve | None
) -> None:
    ground_truth = scores.ground_truth
    missed_indices = np.flatnonzero(~scores.get_hit_mask(metrics["threshold"]))
    strongest_first = missed_indices[np.argsort(-ground_truth.strength[missed_indices])]
    misses = [
        (
            render_evidence_png(
                DetectionImage(
                    scores.samples[ground_truth.image_index[index]].image,
                    tuple(ground_truth.corners[index]),
                ),
                name,
            ),
            f"{name}, strength {ground_truth.strength[index]:.0f}, "
            f"score {ground_truth.score[index]:.2f}",
        )
        for index in strongest_first[:MAX_MISS_IMAGES]
        for name in [scores.spec.flaws[ground_truth.label[index]]]
    ]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: UNKNOWN_RATE_TEXT if value is None else value,
    )
    environment.filters["inline"] = lambda image: (
        f"data:image/png;base64,{base64.b64encode(image).decode()}"
    )
    template = environment.get_template("evaluation.html")
    class_names = (*scores.spec.flaws, "none")
    text = template.render(
        metrics=metrics,
        charts=_render_charts(metrics, scores, curve),
        confusion=list(
            zip(
                class_names,
                scores.compute_confusion_matrix(metrics["threshold"]).tolist(),
                strict=True,
            )
        ),
        misses=misses,
        missed_count=len(missed_indices),
    )
    path.write_text(text, encoding="utf-8")
