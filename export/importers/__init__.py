"""Detectors that were defined outside flawd: PyTorch modules, .pt2 and ONNX files, state dicts."""
