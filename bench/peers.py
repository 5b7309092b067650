"""Compare the speed of flawd and its peers, in one run and on the same frames: make bench

The CPU rows run anywhere. The GPU rows run where TensorRT finds a GPU. The peers have random
weights, because only speed is measured here; bench.equal_accuracy compares accuracy.
"""

from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.figures import print_cpu_info, print_metrics
from bench.gpu_rows import run_gpu_benchmarks
from bench.interleaved_timing import compare_with_peers, export_yolo_onnx, generate_frames
from bench.peer_setup import import_openvino
from bench.track_rows import create_rail_benchmarks, create_wheel_benchmarks
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import has_gpu, open_detector

BATCH_SIZE = 60


def to_float_tensor(image):
    return np.ascontiguousarray(image.transpose(2, 0, 1)[None] / np.float32(255))


def create_openvino_queues(path, images):
    """Return an OpenVINO inference queue for each precision and performance mode."""
    openvino, nncf = import_openvino()
    core = openvino.Core()
    model = core.read_model(path)
    int8 = nncf.quantize(model, nncf.Dataset([*map(to_float_tensor, images[:32])]), subset_size=32)
    queues = {}
    for precision, network, precision_hint in (
        ("bf16", model, "bf16"),
        ("int8", int8, "f32"),
        ("int8+bf16", int8, "bf16"),
    ):
        for mode in ("LATENCY", "THROUGHPUT"):
            compiled = core.compile_model(
                network,
                "CPU",
                {"PERFORMANCE_HINT": mode, "INFERENCE_PRECISION_HINT": precision_hint},
            )
            queues[f"YOLO26n OpenVINO {precision} {mode.lower()}"] = openvino.AsyncInferQueue(
                compiled
            )
    return queues


def create_queue_runners(queues, images):
    """Return runners that time only the network, on images already converted to float."""
    inputs = {id(image): to_float_tensor(image) for image in images}

    def run(queue, batch):
        for image in batch:
            queue.start_async(inputs[id(image)], share_inputs=True)
        queue.wait_all()

    return {name: partial(run, queue) for name, queue in queues.items()}


def run_cpu_benchmarks(directory):
    for task, create_benchmarks in (
        ("rail", create_rail_benchmarks),
        ("wheel", create_wheel_benchmarks),
    ):
        images, bundle = generate_frames(task), load_built_in_bundle(task)
        network = export_yolo_onnx("yolo26n", bundle.manifest.spec.shape, directory)
        queues = create_openvino_queues(network, images)
        peer_runners = create_queue_runners(queues, images)
        with (
            closing(open_detector(bundle, "cpu")) as int8,
            closing(open_detector(bundle, "cpu", preferred_graph="cpu-fp32")) as fp32,
        ):
            flawd_runners = {int8.name: int8.detect_boxes}
            compare_with_peers(f"{task}, one image", flawd_runners, peer_runners, images, 1)
            timings = compare_with_peers(
                f"{task}, batches", flawd_runners, peer_runners, images, BATCH_SIZE
            )
            fastest_peer = min(peer_runners, key=lambda name: timings[name]["median_ms"])
            compare_with_peers(
                f"{task}, against FP32",
                flawd_runners,
                {fp32.name: fp32.detect_boxes},
                images,
                BATCH_SIZE,
            )
            for row, scans, stages in create_benchmarks(int8):
                compare_with_peers(
                    row,
                    stages,
                    create_queue_runners({fastest_peer: queues[fastest_peer]}, scans),
                    scans,
                    len(scans),
                )


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        print_cpu_info()
        print_metrics(data="simulated")
        run_cpu_benchmarks(Path(temporary_directory))
        if has_gpu():
            run_gpu_benchmarks(Path(temporary_directory))
        else:
            print_metrics(row="GPU", result="not measured: no GPU")
