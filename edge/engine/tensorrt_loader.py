"""Import of TensorRT, and capture of its errors, which it logs while returning None or False."""

from __future__ import annotations

import importlib
import importlib.util
from collections import deque
from functools import cache
from typing import Any

from edge.core.errors import EngineError

TENSORRT_MODULE_NAMES = ("tensorrt", "tensorrt_rtx")
MAX_LOGGED_ERRORS = 4  # a failure logs its root cause, then one or two lines per caller
MAX_ERROR_CHARACTERS = 400  # retains the cause and truncates any list of fused layers

_logged_errors: deque[str] = deque(maxlen=MAX_LOGGED_ERRORS)


def find_tensorrt_module_name() -> str | None:
    return next((name for name in TENSORRT_MODULE_NAMES if importlib.util.find_spec(name)), None)


def is_rtx() -> bool:
    return find_tensorrt_module_name() == "tensorrt_rtx"


@cache
def load_tensorrt() -> tuple[Any, Any]:
    """Return the TensorRT module and its logger, of which a process may have only one."""
    name = find_tensorrt_module_name()
    if name is None:
        raise EngineError("TensorRT is not installed: see docs/install.md")
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise EngineError(f"{name} does not load: {error}") from error

    class ErrorLogger(trt.ILogger):  # type: ignore[misc,name-defined]
        def log(self, severity: Any, text: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                _logged_errors.append(" ".join(text.split())[:MAX_ERROR_CHARACTERS])

    return trt, ErrorLogger()


def clear_logged_errors() -> None:
    """Clear the log before an operation, so that its failure reports no earlier errors."""
    _logged_errors.clear()


def create_tensorrt_error(message: str) -> EngineError:
    """Return an EngineError with `message` and the errors that TensorRT logged, and clear them."""
    details = "; ".join(dict.fromkeys(_logged_errors.copy()))
    clear_logged_errors()
    return EngineError(f"{message}: {details}" if details else message)
