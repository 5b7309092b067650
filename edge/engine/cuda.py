"""Access to the GPU and to the process's primary CUDA context."""

from __future__ import annotations

import ctypes
import importlib
import threading
from functools import cache
from typing import Any

from edge.core.errors import EngineError

_context_lock = threading.Lock()  # the pipeline and a flash may open engines concurrently


@cache
def get_primary_context() -> Any:
    """Retain the primary context once; the driver frees it when the process exits.

    PyCUDA's destructor calls cuCtxDetach, which is invalid for a primary context and ignores its
    other users. The extra reference prevents the destructor from running, even at interpreter exit.
    """
    context = importlib.import_module("pycuda.driver").Device(0).retain_primary_context()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))
    return context


class Gpu:
    """A handle to device 0. It owns no resources, so instances can be created and discarded freely.

    Inside `with gpu:` the context is current in the calling thread, and a PyCUDA error is converted
    to EngineError.
    """

    def __init__(self) -> None:
        try:
            self.driver = importlib.import_module("pycuda.driver")
            self.graph_api = importlib.import_module("cuda.bindings.driver")
        except ImportError as error:
            raise EngineError(f"PyCUDA and cuda-bindings are needed: {error}") from error
        try:
            self.driver.init()
            device, attribute = self.driver.Device(0), self.driver.device_attribute
            major, minor = device.compute_capability()
            multiprocessor_count = device.get_attribute(attribute.MULTIPROCESSOR_COUNT)
            self.is_integrated = bool(device.get_attribute(attribute.INTEGRATED))
            with _context_lock:
                self._context = get_primary_context()
        except self.driver.Error as error:
            raise EngineError(f"no usable GPU: {error}") from error
        self._success = self.graph_api.CUresult.CUDA_SUCCESS
        self.compute_capability: tuple[int, int] = (major, minor)
        self.device_key = f"sm{major}{minor}x{multiprocessor_count}"

    def __enter__(self) -> None:
        try:
            self._context.push()
        except self.driver.Error as error:
            raise EngineError(f"CUDA failed: {error}") from error

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self.driver.Context.pop()
        except self.driver.Error as pop_error:
            error = pop_error
        if error is not None and isinstance(error, self.driver.Error):
            raise EngineError(f"CUDA failed: {error}") from error

    def call_graph_api(self, name: str, *arguments: object) -> Any:
        """Call the CUDA graph function `name` through cuda-bindings, since PyCUDA lacks it."""
        try:
            status, *results = getattr(self.graph_api, name)(*arguments)
        except RuntimeError as error:  # the driver does not export this function
            raise EngineError(f"{name} failed: {error}") from error
        if status != self._success:
            raise EngineError(f"{name} failed: {status!r}")
        return results[0] if results else None
