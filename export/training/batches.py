"""Collate samples into batches, in worker processes when training on a GPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from calib.samples import Sample
from edge.core.boxes import Boxes
from export.models.torch_engine import select_torch_device

CORES_FOR_TRAINING = 2  # one launches the kernels, and one pins the batches
StreamFactory = Callable[[int], Iterator[Sample]]  # maps an index to an infinite stream


class Batch(NamedTuple):
    images: Tensor  # uint8 [n, height, width, planes]
    ground_truths: list[Boxes]


def collate_batches(samples: Iterator[Sample], batch_size: int) -> Iterator[Batch]:
    while batch_samples := list(islice(samples, batch_size)):
        images = np.stack([sample.image for sample in batch_samples])
        yield Batch(torch.from_numpy(images), [sample.boxes for sample in batch_samples])


class _PerWorkerDataset(IterableDataset[Batch]):
    def __init__(self, create_stream: StreamFactory, start_step: int, batch_size: int) -> None:
        self._create_stream, self._start_step, self._batch_size = (
            create_stream,
            start_step,
            batch_size,
        )

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        assert worker
        return collate_batches(
            self._create_stream(self._start_step * worker.num_workers + worker.id), self._batch_size
        )


def count_loader_workers() -> int:
    """Return the number of loader processes, which is 0 when training on the CPU."""
    core_count = len(os.sched_getaffinity(0))
    return max(0, core_count - CORES_FOR_TRAINING) if select_torch_device().type == "cuda" else 0


def load_batches(
    create_stream: StreamFactory, step: int, batch_size: int, worker_count: int
) -> Iterator[Batch]:
    """Return batches from streams selected by `step`, so that a resumed run sees new samples."""
    if not worker_count:
        return collate_batches(create_stream(step), batch_size)
    dataset = _PerWorkerDataset(create_stream, step, batch_size)
    return iter(
        DataLoader(
            dataset, None, num_workers=worker_count, pin_memory=select_torch_device().type == "cuda"
        )
    )
