"""A bundle's content as plain data, and the differences between two bundles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from edge.bundle.archive import Bundle
from edge.bundle.manifest import Graph
from edge.core.digest import compute_short_digest


def _describe_graph(bundle: Bundle, graph: Graph) -> dict[str, Any]:
    content = bundle.read(graph.member_name)
    return {
        "size_bytes": len(content),
        "digest": compute_short_digest(content),
        "max_batch_size": graph.batch,
        "accuracy": graph.accuracy.model_dump(),
        "float_layers": list(graph.float_layers),
        "layer_sensitivity": graph.layer_sensitivity,
    }


def describe_bundle(bundle: Bundle) -> dict[str, Any]:
    manifest, spec = bundle.manifest, bundle.manifest.spec
    members = bundle.archive.namelist()
    return {
        "id": bundle.id,
        "name": manifest.name,
        "format": manifest.format,
        "signing_key": bundle.signing_key,
        "task": spec.task,
        "rendering": spec.rendering,
        "instruments": list(manifest.instruments),
        "input": {"width": spec.width, "height": spec.height, "channels": spec.planes},
        "fitting": spec.fitting and spec.fitting.model_dump(mode="json"),
        "flaws": list(spec.flaws),
        "landmarks": list(spec.landmarks),
        "trained_on": spec.origin,
        "threshold": manifest.threshold,
        "postprocessing": manifest.postprocessing.model_dump(),
        "ground_truth": manifest.ground_truth,
        "calibration_images": manifest.calibration_images,
        "golden_frames": len(manifest.golden),
        "graphs": {graph.name: _describe_graph(bundle, graph) for graph in manifest.graphs},
        "left_out": manifest.left_out,
        "plans": [name.removeprefix("plans/") for name in members if name.startswith("plans/")],
    }


def find_differences(first: Any, second: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted path and both values of each difference. A missing value is None."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        for key in {**first, **second}:
            yield from find_differences(first.get(key), second.get(key), f"{path}.{key}")
    elif first != second:
        yield path.removeprefix("."), first, second
