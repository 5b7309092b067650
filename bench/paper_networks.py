"""Time the papers' networks and the compact one on the CPU: python -m bench.paper_networks

The graphs are static, so untrained weights take as long as trained ones.
"""

import time
from contextlib import closing
from itertools import islice
from statistics import median

from bench.figures import print_cpu_info, print_metrics
from calib.datasets.dataset import SimulatedDataset
from edge.engine.onnx_engine import CpuEngine
from export.graphs.onnx_export import to_onnx
from export.models.factory import build_network
from export.models.network import NetworkConfig

IMAGE_COUNT, ROUND_COUNT = 8, 5
NETWORKS = {"rail": ("compact", "faster-rcnn"), "wheel": ("compact", "ut-yolo")}


def measure_ms_per_image(architecture, dataset):
    model = build_network(NetworkConfig(architecture=architecture, spec=dataset.spec)).eval()
    images = [sample.image for sample in islice(dataset.iter_split_samples("test", 0), IMAGE_COUNT)]
    times_s = []
    with closing(CpuEngine(to_onnx(model, dataset.spec).SerializeToString())) as engine:
        for _ in range(ROUND_COUNT):
            start_s = time.perf_counter()
            engine.infer_batch(images)
            times_s.append(time.perf_counter() - start_s)
    return round(1000 * median(times_s) / IMAGE_COUNT, 2)


if __name__ == "__main__":
    print_cpu_info()
    for task, architectures in NETWORKS.items():
        for architecture in architectures:
            ms_per_image = measure_ms_per_image(architecture, SimulatedDataset(task))
            print_metrics(
                task=task, network=architecture, precision="fp32", ms_per_image=ms_per_image
            )
