"""The files that an export writes, and its result."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from edge.bundle.archive import Bundle, sign_bundle, unpack_bundle
from edge.bundle.manifest import Accuracy, GroundTruth, Precision
from edge.core.atomic_files import write_atomically
from edge.core.errors import EngineError
from edge.engine.plan_cache import select_batch_sizes
from export.output_paths import GPU_PRECISIONS, OutputPaths, compute_sha256
from export.tensorrt_target import Plan

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey


@dataclass(frozen=True)
class BuiltBundle:
    content: bytes  # unsigned
    plans: Mapping[Precision, Plan]
    build_errors: Mapping[Precision, str]


@dataclass(frozen=True)
class EngineFile:
    """A plain serialized engine. It loads only in that TensorRT version, on such a GPU."""

    path: Path
    tensorrt: str
    gpu: str
    batch_sizes: tuple[int, ...]  # one optimization profile for each


@dataclass(frozen=True)
class ExportResult:
    """What `export_model` measured and wrote.

    The dictionaries are keyed by precision: "fp32" is the CPU's graph, and "fp16" and "int8" are
    TensorRT's. A precision is missing from `engines` if `failures` gives a reason for it.
    """

    bundle_path: Path
    bundle_id: str
    threshold: float
    ground_truth: GroundTruth
    accuracy: dict[str, Accuracy] = field(default_factory=dict)
    layer_sensitivity: dict[str, dict[str, float]] = field(default_factory=dict)
    onnx_paths: dict[str, Path] = field(default_factory=dict)
    engines: dict[str, EngineFile] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def _write_description(
    paths: OutputPaths, bundle: Bundle, result: ExportResult, files: list[Path]
) -> None:
    spec = bundle.manifest.spec
    description = {
        "bundle": bundle.id,
        "image_shape": spec.shape,
        "classes": spec.classes,
        "threshold": result.threshold,
        "engines": {
            precision: {
                "file": engine.path.name,
                "tensorrt": engine.tensorrt,
                "gpu": engine.gpu,
                "batch_sizes": engine.batch_sizes,
            }
            for precision, engine in result.engines.items()
        },
        "failures": result.failures,
        "sha256": {
            os.path.relpath(path, paths.engine_directory): compute_sha256(path) for path in files
        },
    }
    write_atomically(paths.description, f"{json.dumps(description, indent=2)}\n".encode())


def write_artifacts(
    built: BuiltBundle, paths: OutputPaths, signing_key: Ed25519PrivateKey | None
) -> ExportResult:
    """Replace all files of an earlier export of this name, so that none holds other weights."""
    bundle = unpack_bundle(built.content, paths.bundle)
    manifest, files = bundle.manifest, dict[Path, bytes]()
    result = ExportResult(paths.bundle, bundle.id, manifest.threshold, manifest.ground_truth)
    for graph in (graph for graph in manifest.graphs if graph.name != "cpu-int8"):
        precision = graph.precision
        result.accuracy[precision] = graph.accuracy
        result.layer_sensitivity[precision] = graph.layer_sensitivity
        if graph.backend == "tensorrt":
            targets = paths.list_targets(precision, ".onnx")
            files |= dict.fromkeys(targets, bundle.read(graph.member_name))
            result.onnx_paths[precision] = targets[-1]
        if plan := built.plans.get(precision):
            targets, sizes = (
                paths.list_targets(precision, ".engine"),
                select_batch_sizes(graph.batch),
            )
            files |= dict.fromkeys(targets, plan.content)
            result.engines[precision] = EngineFile(
                targets[-1], plan.tensorrt, plan.gpu, tuple(sizes)
            )
    for precision in GPU_PRECISIONS:
        if reason := manifest.left_out.get(f"tensorrt-{precision}"):
            result.failures[precision] = f"its graph was left out: {reason}"
        elif precision in built.build_errors:
            result.failures[precision] = built.build_errors[precision]
    write_atomically(
        paths.bundle, sign_bundle(built.content, signing_key) if signing_key else built.content
    )
    for path in paths.find_earlier_files():
        path.unlink(missing_ok=True)
    for path, content in files.items():
        write_atomically(path, content)
    _write_description(paths, bundle, result, list(files))
    if paths.requested and paths.requested[0] not in files:
        path, precision = paths.requested
        raise EngineError(f"{path} was not written: {result.failures[precision]}")
    return result
