"""Building TensorRT plans, and their cache."""

from __future__ import annotations

import hashlib
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from edge.core.atomic_files import write_atomically
from edge.core.digest import compute_short_digest
from edge.core.errors import EngineError
from edge.engine.cuda import Gpu
from edge.engine.tensorrt_loader import (
    clear_logged_errors,
    create_tensorrt_error,
    is_rtx,
    load_tensorrt,
)

PORTABLE_DEVICE_KEY = "any"  # TensorRT-RTX finishes compiling on the GPU that loads a plan
DYNAMIC_DIMENSION = -1  # TensorRT's size for a dynamic dimension
TURING_COMPUTE_CAPABILITY = (7, 5)  # not supported by a portable plan
# TensorRT's default is all GPU memory, which a Jetson shares with the daemon.
WORKSPACE_BYTES = 1 << 30
# 96% of the engine calls on real track carry 8 images or fewer.
SMALL_BATCH_SIZES = (1, 4, 8)
DIGEST_BYTES = hashlib.sha256().digest_size
log = logging.getLogger(__name__)


def select_batch_sizes(max_batch_size: int) -> list[int]:
    """Return the batch size of each optimization profile, in ascending order."""
    return [*(size for size in SMALL_BATCH_SIZES if size < max_batch_size), max_batch_size]


def format_plan_name(graph: bytes, device_key: str, max_batch_size: int = 1) -> str:
    """Return a plan's cache key: graph digest, batch sizes, TensorRT version and GPU type."""
    key = compute_short_digest(graph)
    if max_batch_size > 1:
        key += "-b" + ".".join(map(str, select_batch_sizes(max_batch_size)))
    return f"{key}-{_format_target(device_key)}.plan"


def _format_target(device_key: str) -> str:
    trt, _ = load_tensorrt()
    return f"{trt.__name__}-{trt.__version__}-{device_key}"


def build_plan(graph: bytes, max_batch_size: int = 1, cache: PlanCache | None = None) -> bytes:
    """Build a plan: for the local GPU with TensorRT, for Ampere or later with TensorRT-RTX.

    A graph with a dynamic batch dimension gets an optimization profile for each of
    `select_batch_sizes(max_batch_size)`. A graph with a fixed batch size keeps that size.
    `cache` stores TensorRT's timing cache, whose key needs PyCUDA to identify the GPU.
    """
    return _build_serialized_plan(graph, max_batch_size, cache, for_turing=False)


def build_plan_for_capability(
    graph: bytes, capability: tuple[int, int], max_batch_size: int, cache: PlanCache
) -> bytes:
    """Build a plan for the local GPU, whose compute capability is `capability`."""
    if is_rtx() and capability == TURING_COMPUTE_CAPABILITY:
        return _build_serialized_plan(graph, max_batch_size, cache, for_turing=True)
    return build_plan(graph, max_batch_size, cache)


def _build_serialized_plan(
    graph: bytes, max_batch_size: int, cache: PlanCache | None, for_turing: bool
) -> bytes:
    """Build a strongly typed network, because the graph specifies each layer's precision."""
    trt, logger = load_tensorrt()
    clear_logged_errors()
    try:
        builder = trt.Builder(logger)
        strongly_typed_flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = builder.create_network(
            0 if strongly_typed_flag is None else 1 << int(strongly_typed_flag)
        )
        parser = trt.OnnxParser(network, logger)
        if not parser.parse(graph):
            raise EngineError(f"TensorRT rejects the graph: {parser.get_error(0).desc()}")
        config = _create_builder_config(builder, for_turing)
        _add_profiles(builder, config, network.get_input(0), max_batch_size)
        if cache is None or is_rtx():  # TensorRT-RTX times no kernels, and deprecates the cache
            plan = builder.build_serialized_network(network, config)
        else:
            plan = _build_with_timing_cache(builder, network, config, cache)
    except (TypeError, RuntimeError) as error:  # without a driver, Builder raises TypeError
        raise create_tensorrt_error(f"TensorRT cannot build on this machine: {error}") from error
    if plan is None:
        raise create_tensorrt_error(f"TensorRT {trt.__version__} could not build the graph")
    return bytes(plan)


def _add_profiles(builder: Any, config: Any, input_tensor: Any, max_batch_size: int) -> None:
    """Add profiles with min = opt = max, because a CUDA graph is captured for one shape."""
    graph_batch_size, *image_shape = input_tensor.shape
    if DYNAMIC_DIMENSION in image_shape:
        raise EngineError(
            f"input {input_tensor.name} has shape {input_tensor.shape}; "
            "only the batch dimension may be dynamic"
        )
    if graph_batch_size != DYNAMIC_DIMENSION:
        return
    for batch_size in select_batch_sizes(max_batch_size):
        profile, shape = builder.create_optimization_profile(), (batch_size, *image_shape)
        profile.set_shape(input_tensor.name, shape, shape, shape)
        config.add_optimization_profile(profile)


def _build_with_timing_cache(builder: Any, network: Any, config: Any, cache: PlanCache) -> Any:
    """Build with the layer timings of earlier builds, of any graph, on this GPU type."""
    name = f"{_format_target(Gpu().device_key)}.timing"
    for serialized in (cache.get(name) or b"", b""):  # TensorRT rejects another device's timings
        timing_cache = config.create_timing_cache(serialized)
        if timing_cache is not None and config.set_timing_cache(timing_cache, False):
            break
    else:
        raise create_tensorrt_error("TensorRT could not create a timing cache")
    clear_logged_errors()
    plan = builder.build_serialized_network(network, config)
    if plan is not None:
        cache.put(name, bytes(timing_cache.serialize()))
    return plan


def _create_builder_config(builder: Any, for_turing: bool) -> Any:
    trt, _ = load_tensorrt()
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, WORKSPACE_BYTES)
    # Otherwise it may allocate during inference, which a CUDA graph cannot capture.
    if is_rtx():
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if for_turing:
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(trt.ComputeCapability.SM75, 0):
            raise create_tensorrt_error(f"TensorRT {trt.__version__} does not build for Turing")
    return config


class PlanCache:
    """A file cache with a SHA-256 prefix per entry, since TensorRT can accept a corrupt plan."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def get(self, name: str) -> bytes | None:
        try:
            stored = (self._directory / name).read_bytes()
        except OSError:
            return None
        digest, content = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
        return content if hashlib.sha256(content).digest() == digest else None

    def put(self, name: str, content: bytes) -> None:
        try:
            write_atomically(self._directory / name, hashlib.sha256(content).digest() + content)
        except OSError as error:
            log.warning("cannot write cache entry %s: %s", name, error)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self._directory / name).unlink()
