"""Inference engines: TensorRT on CUDA, and ONNX Runtime on the CPU."""
