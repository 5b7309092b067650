"""Export PyTorch flaw detectors to TensorRT, run them, and scan recordings.

Names are imported on first use. Only `export_model` needs PyTorch, and only when it is called.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edge.app.scan_events import ScanSummary, scan_file
    from edge.bundle.box_detector import BoxDetector, load_detector
    from edge.bundle.manifest import Accuracy
    from edge.core.boxes import Boxes
    from edge.core.errors import EngineError, InputError
    from edge.core.events import (
        Alarm,
        Event,
        Indication,
        Landmark,
        RailAlarm,
        Untested,
        Verdict,
        WheelAlarm,
    )
    from export.api import export_model
    from export.artifacts import EngineFile, ExportResult

_NAMES_BY_MODULE = {
    "edge.bundle.box_detector": "BoxDetector load_detector",
    "edge.bundle.manifest": "Accuracy",
    "edge.app.scan_events": "ScanSummary scan_file",
    "edge.core.boxes": "Boxes",
    "edge.core.errors": "EngineError InputError",
    "edge.core.events": "Alarm Event Indication Landmark RailAlarm Untested Verdict WheelAlarm",
    "export.api": "export_model",
    "export.artifacts": "EngineFile ExportResult",
}
__all__ = [
    "Accuracy",
    "Alarm",
    "BoxDetector",
    "Boxes",
    "EngineError",
    "EngineFile",
    "Event",
    "ExportResult",
    "Indication",
    "InputError",
    "Landmark",
    "RailAlarm",
    "ScanSummary",
    "Untested",
    "Verdict",
    "WheelAlarm",
    "export_model",
    "load_detector",
    "scan_file",
]

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
