"""The common interface of simulated and on-disk data sets."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, Protocol

import numpy as np

from calib.samples import Sample
from edge.core.model_spec import ModelSpec, Task

Split = Literal["train", "calibration", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "calibration", "validation", "test")
SHUFFLE_BUFFER_SIZE = 768


class Dataset(Protocol):
    spec: ModelSpec

    def iter_training_samples(self, seed: int, step: int) -> Iterator[Sample]:
        """Yield an infinite shuffled stream, which differs for each resume `step`."""

    def iter_split_samples(self, name: Split, seed: int) -> Iterator[Sample]:
        """Yield a split without augmentation. A simulated split is infinite."""


class SimulatedDataset:
    def __init__(self, task: Task, folded: bool = False) -> None:
        if task == "rail":
            from calib.simulators.rail.windows import SPEC, generate_samples
        elif folded:
            from calib.simulators.wheel.revolutions import SPEC, generate_samples
        else:
            from calib.simulators.wheel.windows import SPEC, generate_samples
        self.spec, self.generate_samples = SPEC, generate_samples

    def iter_training_samples(self, seed: int, step: int) -> Iterator[Sample]:
        rng = np.random.default_rng([seed, step])
        shuffle_buffer: list[Sample] = []
        for sample in self.generate_samples((seed, 0, step), "train"):
            shuffle_buffer.append(sample)
            if len(shuffle_buffer) == SHUFFLE_BUFFER_SIZE:
                yield shuffle_buffer.pop(rng.integers(SHUFFLE_BUFFER_SIZE))

    def iter_split_samples(self, name: Split, seed: int) -> Iterator[Sample]:
        return self.generate_samples((seed, SPLITS.index(name), 0), "test")
