"""Fixtures that run the engine tests on a real GPU and on a fake CUDA device."""

from contextlib import contextmanager

import pytest

from edge.bundle.detector import has_gpu
from edge.engine import cuda
from edge.engine.tensorrt_loader import find_tensorrt_module_name
from testkit import fake_cuda


@contextmanager
def install_fake_device(monkeypatch, tmp_path_factory, integrated):
    if not find_tensorrt_module_name():
        pytest.skip("TensorRT is not installed")
    yield fake_cuda.install_fake_cuda(monkeypatch, tmp_path_factory.mktemp("sources"), integrated)
    cuda.get_primary_context.cache_clear()  # the next test may be on the real GPU


@pytest.fixture
def fake_cuda_device(monkeypatch, tmp_path_factory):
    with install_fake_device(monkeypatch, tmp_path_factory, integrated=False) as device:
        yield device


@pytest.fixture(params=["discrete", "integrated", pytest.param("real", marks=pytest.mark.gpu)])
def cuda_device(request, monkeypatch, tmp_path_factory):
    """Yield the fake device, or True on the real GPU."""
    if request.param == "real":
        yield has_gpu() or pytest.skip("no NVIDIA GPU")
        return
    with install_fake_device(
        monkeypatch, tmp_path_factory, request.param == "integrated"
    ) as device:
        yield device
    assert (device.memory, device.graphs) == ({}, {}), "close() must free all allocations"
