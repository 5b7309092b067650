"""A bundle's graph on an engine that has passed the golden frames on this machine."""

from __future__ import annotations

import contextlib
import logging
import os
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from edge.bundle.archive import Bundle
from edge.bundle.manifest import Graph
from edge.core.array_types import Floats, Pixels
from edge.core.boxes import (
    CANDIDATE_FIELD_COUNT,
    NO_BOXES,
    Boxes,
    apply_nms,
    compute_iou,
    compute_score_mask,
)
from edge.core.errors import EngineError
from edge.core.events import DetectionImage
from edge.core.letterbox import LetterboxConfig, LetterboxTransform, letterbox_image
from edge.core.model_spec import ModelSpec
from edge.core.postprocessing import DEFAULT_POSTPROCESSING, Postprocessing
from edge.core.protocols import Engine
from edge.engine import plan_cache
from edge.engine.onnx_engine import CpuEngine

BackendChoice = Literal["auto", "tensorrt", "cpu"]
# Another precision or GPU changes a box and its score slightly; a faulty engine exceeds these
# tolerances.
GOLDEN_IOU = 0.6
GOLDEN_SCORE_DRIFT = 0.15
REFERENCE_IOU = 0.1  # networks differ in the box that they predict for one reflector
_GPU_DEVICES = ("/dev/nvidia0", "/dev/nvhost-gpu", "/dev/nvgpu", "/dev/dxg")
log = logging.getLogger(__name__)


def has_gpu() -> bool:
    return any(map(os.path.exists, _GPU_DEVICES))


def get_user_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flawd"


def postprocess_candidates(
    candidates: Floats,
    spec: ModelSpec,
    threshold: float,
    landmark_min_score: float = DEFAULT_POSTPROCESSING.landmark_min_score,
) -> list[Boxes]:
    """Convert candidates [images, k, 6] to each image's boxes, by thresholding and NMS.

    Raises EngineError if the output has the wrong shape, a non-finite value or an unknown class.
    """
    # This runs after each GPU call of 0.1 ms, so it avoids reductions, which take 2 us to start.
    finite_count = np.count_nonzero(np.isfinite(candidates))
    if candidates.shape[2:] != (CANDIDATE_FIELD_COUNT,) or finite_count != candidates.size:
        raise EngineError(
            f"network output of shape {candidates.shape} is malformed or has non-finite values"
        )
    image_count, rows_per_image, _ = candidates.shape
    results, flaw_class_count = [NO_BOXES] * image_count, len(spec.flaws)
    rows = candidates.reshape(-1, CANDIDATE_FIELD_COUNT)
    (row_indices,) = compute_score_mask(
        rows, threshold, flaw_class_count, landmark_min_score
    ).nonzero()
    index_list, start = row_indices.tolist(), 0
    while start < len(index_list):
        image_index = index_list[start] // rows_per_image
        stop = bisect_left(index_list, (image_index + 1) * rows_per_image, start)
        boxes = apply_nms(rows.take(row_indices[start:stop], 0), flaw_class_count)
        labels = boxes.label.tolist()
        if min(labels) < 0 or max(labels) >= flaw_class_count + len(spec.landmarks):
            raise EngineError(
                f"network output has labels {labels}; expected 0 to {len(spec.classes) - 1}"
            )
        results[image_index], start = boxes, stop
    return results


def _map_boxes_to_image(boxes: Boxes, transform: LetterboxTransform, image: Pixels) -> Boxes:
    """Map boxes to image coordinates, and drop those in the padding or under one pixel in size."""
    corners = transform.map_to_image(boxes.corners).clip(0, image.shape[1::-1] * 2)
    return replace(boxes, corners=corners)[(corners[:, 2:] - corners[:, :2]).min(1) >= 1]


def detect_with_engine(
    engine: Engine,
    images: Sequence[Pixels],
    spec: ModelSpec,
    threshold: float,
    landmark_min_score: float = DEFAULT_POSTPROCESSING.landmark_min_score,
) -> list[Boxes]:
    """Return each image's boxes in its pixel coordinates, letterboxing images where needed."""
    if not len(images):
        return []
    if not spec.fitting and {image.shape for image in images} == {spec.shape}:
        return postprocess_candidates(
            engine.infer_batch(images), spec, threshold, landmark_min_score
        )
    letterboxed = [
        letterbox_image(image, spec.shape, spec.fitting or LetterboxConfig()) for image in images
    ]
    detections = postprocess_candidates(
        engine.infer_batch([pixels for pixels, _ in letterboxed]),
        spec,
        threshold,
        landmark_min_score,
    )
    return [
        _map_boxes_to_image(boxes, transform, image)
        for boxes, (_, transform), image in zip(detections, letterboxed, images, strict=True)
    ]


def matches_golden_boxes(expected: Floats, actual: Boxes) -> bool:
    """Return whether `actual` matches the [n, 6] rows in position, score, class and count."""
    golden = Boxes.from_rows(expected)
    is_match = compute_iou(golden.corners, actual.corners) >= GOLDEN_IOU
    is_match &= abs(golden.score[:, None] - actual.score) <= GOLDEN_SCORE_DRIFT
    is_match &= golden.label[:, None] == actual.label
    return len(actual) == len(expected) and bool(is_match.any(1).all())


@dataclass(frozen=True)
class BundleDetector:
    bundle: Bundle
    graph: Graph
    engine: Engine

    @property
    def spec(self) -> ModelSpec:
        return self.bundle.manifest.spec

    @property
    def bundle_id(self) -> str:
        return self.bundle.id

    @property
    def name(self) -> str:
        return self.graph.name

    @property
    def threshold(self) -> float:
        return self.bundle.manifest.threshold

    @property
    def postprocessing(self) -> Postprocessing:
        return self.bundle.manifest.postprocessing

    def detect_boxes(self, images: Sequence[Pixels], min_score: float | None = None) -> list[Boxes]:
        manifest = self.bundle.manifest
        return detect_with_engine(
            self.engine,
            images,
            manifest.spec,
            min_score or manifest.threshold,
            manifest.postprocessing.landmark_min_score,
        )

    def close(self) -> None:
        self.engine.close()

    def verify_golden_frames(self, reference: Sequence[DetectionImage] = ()) -> None:
        """Raise EngineError unless all golden frames match and all `reference` flaws are found."""
        flaw_class_count, golden = len(self.spec.flaws), self.bundle.manifest.golden
        if not any(golden) or all(golden):
            raise EngineError(
                "golden frames must include a flaw that is detected, and a flaw-free frame"
            )
        images = [*self.bundle.read_golden_frames(), *(reflector.image for reflector in reference)]
        results = [boxes[boxes.label < flaw_class_count] for boxes in self.detect_boxes(images)]
        for index, (detections, rows) in enumerate(zip(results, golden, strict=False)):
            if not matches_golden_boxes(np.reshape(rows, (-1, CANDIDATE_FIELD_COUNT)), detections):
                raise EngineError(
                    f"golden frame {index}: {len(detections)} detections do not match the "
                    f"{len(rows)} expected boxes"
                )
        for detections, reflector in zip(results[len(golden) :], reference, strict=True):
            if not (
                compute_iou(np.array([reflector.box]), detections.corners) > REFERENCE_IOU
            ).any():
                raise EngineError("a reflector of this device's last reference check is missed")


def _create_engine(
    bundle: Bundle, graph: Graph, cache_directory: Path, allow_build: bool
) -> Engine:
    if graph.backend == "cpu":
        return CpuEngine(bundle.read(graph.member_name))
    from edge.engine.tensorrt_engine import TensorRtEngine

    return TensorRtEngine(
        bundle.read(graph.member_name),
        plan_cache.PlanCache(cache_directory),
        bundle.read_prebuilt_plans(),
        allow_build,
        graph.batch,
    )


def select_graphs(
    bundle: Bundle, backend: BackendChoice, preferred_graph: str | None = None
) -> list[Graph]:
    """Return graphs in priority order: GPU before CPU, then `preferred_graph`, then INT8."""
    backends: tuple[str, ...] = (backend,)
    if backend == "auto":
        backends = ("tensorrt", "cpu") if has_gpu() else ("cpu",)
    return sorted(
        (graph for graph in bundle.manifest.graphs if graph.backend in backends),
        key=lambda graph: (
            graph.backend == "cpu",
            graph.name != preferred_graph,
            graph.precision != "int8",
        ),
    )


def open_graph(
    bundle: Bundle,
    graph: Graph,
    cache_directory: Path,
    reference: Sequence[DetectionImage] = (),
    allow_build: bool = True,
) -> BundleDetector:
    """Start an engine for `graph`, and raise EngineError unless it passes the golden frames."""
    detector = BundleDetector(
        bundle, graph, _create_engine(bundle, graph, cache_directory, allow_build)
    )
    try:
        detector.verify_golden_frames(reference)
    except EngineError:
        with contextlib.suppress(EngineError):  # a failed GPU also fails on close
            detector.close()
        raise
    return detector


def create_no_graph_error(
    bundle: Bundle, backend: BackendChoice, skipped_graphs: Mapping[str, str]
) -> EngineError:
    reasons = "; ".join(f"{name}: {reason}" for name, reason in skipped_graphs.items())
    return EngineError(f"bundle {bundle.id} cannot run here: {reasons or f'no {backend} graph'}")


def iter_verified_detectors(
    bundle: Bundle,
    backend: BackendChoice,
    cache_directory: Path,
    skipped_graphs: dict[str, str],
    preferred_graph: str | None = None,
    allow_build: bool = True,
    excluded: Mapping[str, str] = {},
) -> Iterator[BundleDetector]:
    """Yield a detector for each graph that passes verification, in priority order.

    Each failure's reason is added to `skipped_graphs`. Raises EngineError if no graph passes.
    """
    has_verified_graph = False
    for graph in select_graphs(bundle, backend, preferred_graph):
        if graph.name in excluded:
            skipped_graphs[graph.name] = excluded[graph.name]
            continue
        try:
            detector = open_graph(bundle, graph, cache_directory, allow_build=allow_build)
        except EngineError as error:
            skipped_graphs[graph.name] = " ".join(str(error).split())
            continue
        has_verified_graph = True
        yield detector
    if not has_verified_graph:
        raise create_no_graph_error(bundle, backend, skipped_graphs)


def open_detector(
    bundle: Bundle,
    backend: BackendChoice = "auto",
    cache_directory: Path | None = None,
    preferred_graph: str | None = None,
    allow_build: bool = True,
    excluded: Mapping[str, str] = {},
) -> BundleDetector:
    """Return a detector for the first graph that passes verification.

    Without `allow_build`, a TensorRT graph that has no plan is skipped. `excluded` maps the names
    of graphs that must not be loaded to the reason.
    """
    skipped_graphs: dict[str, str] = {}
    detector = next(
        iter_verified_detectors(
            bundle,
            backend,
            cache_directory or get_user_cache_directory(),
            skipped_graphs,
            preferred_graph,
            allow_build,
            excluded,
        )
    )
    for name, reason in skipped_graphs.items():
        log.warning("skipped graph %s, using %s: %s", name, detector.name, reason)
    return detector
