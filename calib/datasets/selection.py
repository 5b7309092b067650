"""Selects the data set on which a model is evaluated."""

from __future__ import annotations

from pathlib import Path

from calib.datasets.dataset import Dataset, SimulatedDataset
from calib.datasets.image_dataset import ImageDataset, load_annotation_index
from edge.core.errors import InputError
from edge.core.model_spec import ModelSpec


def select_dataset(
    spec: ModelSpec,
    data_path: Path | None,
    use_all_images: bool = False,
    trained_fingerprints: frozenset[str] = frozenset(),
) -> Dataset:
    """Return the labelled images at `data_path`, or the simulator's if it is None."""
    if data_path is not None:
        return ImageDataset(
            load_annotation_index(data_path), spec, use_all_images, trained_fingerprints
        )
    simulated = SimulatedDataset(spec.task, spec.rendering == "folded")
    if (spec.rendering, spec.flaws) != (
        simulated.spec.rendering,
        simulated.spec.flaws,
    ):
        raise InputError(
            "this detector was not made for the simulator; pass labelled images with --data"
        )
    return simulated
