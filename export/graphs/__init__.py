"""ONNX graphs: tracing, calibration, INT8 and FP16."""
