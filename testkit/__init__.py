"""Data builders, local services and a fake CUDA device, shared by tests and benchmarks."""
