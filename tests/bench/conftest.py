from tests.edge.engine.conftest import fake_cuda_device

__all__ = ["fake_cuda_device"]
