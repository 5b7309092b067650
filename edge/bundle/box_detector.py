"""The public detector API for in-memory images."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import get_args

import numpy as np

from edge.bundle.archive import load_bundle
from edge.bundle.detector import BackendChoice, BundleDetector, has_gpu, open_detector
from edge.bundle.manifest import Precision
from edge.core.array_types import Pixels
from edge.core.boxes import Boxes
from edge.core.errors import EngineError, InputError, check_choice
from edge.core.image_codec import check_image_sequence, validate_image

CHUNK_BYTES = 64 << 20  # the maximum network input in memory at once


class BoxDetector:
    """A thread-safe detector on an open engine. Close it, or use it as a context manager."""

    def __init__(self, detector: BundleDetector) -> None:
        self._detector, self._lock, self._is_closed = detector, threading.Lock(), False
        self.bundle_id: str = detector.bundle_id
        self.engine_name: str = detector.name
        self.class_names: tuple[str, ...] = detector.spec.classes
        self.input_size: tuple[int, int] = detector.spec.width, detector.spec.height
        self.threshold: float = detector.threshold

    def detect_boxes(self, images: Iterable[Pixels], threshold: float | None = None) -> list[Boxes]:
        """Return each image's boxes, by descending score, in that image's pixel coordinates.

        Args:
            images: uint8 arrays of any size: (height, width, 3) in RGB order, or (height, width).
            threshold: The minimum score of a flaw. The default is the bundle's.

        Raises:
            InputError: An image or the threshold is invalid.
            EngineError: The engine failed, or is closed.
        """
        check_image_sequence(images, "images")
        if threshold is not None and not 0 < threshold <= 1:
            raise InputError(f"threshold is {threshold}; expected above 0 and at most 1")
        arrays = (validate_image(image, f"images[{index}]") for index, image in enumerate(images))
        chunk_size = max(1, CHUNK_BYTES // int(np.prod(self._detector.spec.shape)))
        results: list[Boxes] = []
        with self._lock:
            if self._is_closed:
                raise EngineError(f"the detector for bundle {self.bundle_id} is closed")
            while chunk := list(islice(arrays, chunk_size)):
                results += self._detector.detect_boxes(chunk, threshold)
        return results

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._detector.close()

    def __enter__(self) -> BoxDetector:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load_detector(
    bundle: str | os.PathLike[str],
    backend: BackendChoice = "auto",
    precision: Precision | None = None,
) -> BoxDetector:
    """Open a bundle on an engine that passes the bundle's golden frames.

    Args:
        bundle: A bundle file, or "rail" or "wheel" for a built-in one.
        backend: "tensorrt", "cpu", or "auto" for TensorRT where there is a GPU.
        precision: "fp32", "fp16" or "int8". The default is closest to the original model: FP16 on
            TensorRT, and FP32 on the CPU.

    Raises:
        InputError: The file is not a bundle, or has no graph of that backend and precision.
        EngineError: No such graph runs on this machine.
    """
    check_choice("backend", backend, get_args(BackendChoice))
    check_choice("precision", precision, (None, *get_args(Precision)))
    if precision == "fp16" and backend == "auto" and not has_gpu():
        raise EngineError('precision="fp16" needs TensorRT, and this machine has no NVIDIA GPU')
    loaded_bundle = load_bundle(bundle)
    graphs = tuple(
        graph
        for graph in loaded_bundle.manifest.graphs
        if (graph.precision == precision if precision else graph.precision != "int8")
        and backend in ("auto", graph.backend)
    )
    if not graphs:
        names = ", ".join(graph.name for graph in loaded_bundle.manifest.graphs)
        raise InputError(
            f"{bundle}: no graph has backend={backend!r}, precision={precision!r}; it has {names}"
        )
    manifest = loaded_bundle.manifest.model_copy(update={"graphs": graphs})
    return BoxDetector(open_detector(replace(loaded_bundle, manifest=manifest), backend))
