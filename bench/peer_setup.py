"""Import the peer libraries with their network access disabled."""

import os
import sys


def import_ultralytics():
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
    import ultralytics
    import ultralytics.data.utils

    ultralytics.settings.update({"sync": False})
    # It would download a font for plots.
    ultralytics.data.utils.check_font = lambda *_: None
    return ultralytics


def import_openvino():
    sys.modules["openvino_telemetry"] = None  # both libraries then use a stub
    import nncf
    import openvino

    return openvino, nncf
