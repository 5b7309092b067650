"""The runtime that runs on the edge device."""

import os

# ONNX Runtime reads this variable on import. Without it, the library stores a device id and sends
# telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
