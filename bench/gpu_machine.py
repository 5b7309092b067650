"""Print the GPU model and library versions: python -m bench.gpu_machine"""

import platform
from importlib import metadata

from bench.figures import print_metrics
from edge.diagnostics.cpu import read_power_mode
from edge.engine.cuda import Gpu
from edge.engine.tensorrt_loader import load_tensorrt

PACKAGES = ("pycuda", "cuda-bindings", "onnxruntime", "torch", "torchvision", "ultralytics")


def get_package_version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def main():
    print_metrics(
        machine=platform.machine(),
        python=platform.python_version(),
        power_mode=read_power_mode(),
        packages={package: get_package_version(package) for package in PACKAGES},
    )
    trt, _ = load_tensorrt()
    print_metrics(tensorrt=f"{trt.__name__} {trt.__version__}")
    gpu = Gpu()
    print_metrics(
        gpu=gpu.driver.Device(0).name(),
        kind=gpu.device_key,
        integrated=gpu.is_integrated,
        cuda_driver=gpu.driver.get_driver_version(),
    )


if __name__ == "__main__":
    main()
