"""PyTorch models, training, evaluation, quantisation and bundle export."""

import edge  # noqa: F401  It must turn off ONNX Runtime's telemetry before a module here loads it.
