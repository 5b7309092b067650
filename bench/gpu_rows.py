"""The rows of bench.peers that need a GPU.

To run only these, without OpenVINO: python -m bench.gpu_rows [ROW...]
"""

import importlib.util
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import torch
from torchvision.models.detection import fasterrcnn_resnet50_fpn

from bench.figures import print_metrics
from bench.gpu_engines import create_bare_runner
from bench.interleaved_timing import (
    FRAME_COUNT,
    compare_with_peers,
    export_yolo_onnx,
    generate_frames,
)
from bench.peer_setup import import_ultralytics
from calib.datasets.dataset import SimulatedDataset
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import detect_with_engine, open_detector
from edge.core.letterbox import LetterboxConfig, letterbox_image
from edge.engine.cuda import Gpu
from edge.engine.plan_cache import PlanCache
from edge.engine.tensorrt_engine import TensorRtEngine
from export.graphs.fp16 import convert_to_fp16
from export.graphs.onnx_export import OUTPUT_NAME, set_batch_size, simplify_graph, to_onnx
from export.importers.adapter import InputScaling, prepend_scaling
from export.models.factory import build_network
from export.models.network import NetworkConfig

THRESHOLD = 0.5
BATCH_SIZE = 24  # a wheel's 120 channels are five such batches
PAPER_WHEEL_SIZE, PAPER_RAIL_SIZE = (640, 640), (416, 1024)  # (height, width) of the papers' images
PAPER_RAIL_CLASS_COUNT = 12  # eleven classes and the background
PEER_DEVICE = "cuda:0"


def open_tensorrt_engine(graph, batch_size, directory):
    return closing(
        TensorRtEngine(
            set_batch_size(convert_to_fp16(graph), batch_size).SerializeToString(),
            PlanCache(directory),
            {},
        )
    )


def load_peer_graph(path):
    """Load a peer's network and prepend flawd's uint8 input, so that transfer sizes are equal."""
    model = prepend_scaling(onnx.load(path), InputScaling(bgr=False))
    model.graph.node.append(
        onnx.helper.make_node("Identity", [model.graph.output[0].name], [OUTPUT_NAME])
    )
    model.graph.output[0].name = OUTPUT_NAME
    return simplify_graph(model)


def create_resized_inputs(task, height, width):
    spec = SimulatedDataset(task).spec.model_copy(
        update={"height": height, "width": width, "planes": 3}
    )
    return spec, [
        letterbox_image(image, spec.shape, LetterboxConfig())[0] for image in generate_frames(task)
    ]


def can_run_peer(name, package, needs_torch_gpu=True):
    """Return whether a peer can run. If not, report it, so that flawd is still measured."""
    if not importlib.util.find_spec(package):
        print_metrics(not_run=f"{name}: {package} is not installed")
        return False
    if needs_torch_gpu and not torch.cuda.is_available():
        print_metrics(not_run=f"{name}: this build of torch cannot use the GPU")
        return False
    return True


def create_ultralytics_runners():
    name = "Ultralytics predict, YOLOv5s"
    if not can_run_peer(name, "ultralytics"):
        return {}
    yolo = import_ultralytics().YOLO("yolov5s.yaml")
    options = {"half": True, "device": PEER_DEVICE, "imgsz": PAPER_WHEEL_SIZE, "conf": THRESHOLD}
    return {name: lambda images: yolo.predict(images, verbose=False, **options)}


def create_torchvision_runners():
    name = "torchvision Faster R-CNN"
    if not can_run_peer(name, "torchvision"):
        return {}
    network = fasterrcnn_resnet50_fpn(
        weights_backbone=None,
        num_classes=PAPER_RAIL_CLASS_COUNT,
        min_size=min(PAPER_RAIL_SIZE),
        max_size=max(PAPER_RAIL_SIZE),
        box_score_thresh=THRESHOLD,
    )
    network.eval().to(PEER_DEVICE)

    @torch.inference_mode()
    def run(images):
        tensors = [torch.from_numpy(image).to(PEER_DEVICE) for image in images]
        return network([image.permute(2, 0, 1) / 255 for image in tensors])[0]["boxes"].cpu()

    return {name: run}


def measure_built_in_wheel(directory):
    bundle, images = load_built_in_bundle("wheel"), generate_frames("wheel")
    peer_name = "YOLOv5s, bare FP16 engine"
    with closing(open_detector(bundle, "tensorrt", directory)) as detector, Gpu():
        flawd_runners = {detector.name: detector.detect_boxes}
        print_metrics(
            engine=detector.name, cuda_graph=detector.engine.uses_cuda_graphs, data="simulated"
        )
        bare_runners = {"bare": create_bare_runner(detector.engine)}
        compare_with_peers(
            "GPU, built-in wheel against its bare engine",
            flawd_runners,
            bare_runners,
            images,
            FRAME_COUNT,
        )
        if can_run_peer(peer_name, "ultralytics", needs_torch_gpu=False):
            path = export_yolo_onnx("yolov5s", bundle.manifest.spec.shape, directory, BATCH_SIZE)
            with open_tensorrt_engine(load_peer_graph(path), BATCH_SIZE, directory) as engine:
                compare_with_peers(
                    "GPU, built-in wheel",
                    flawd_runners,
                    {peer_name: create_bare_runner(engine)},
                    images,
                    FRAME_COUNT,
                )


def measure_paper_network(directory, architecture, task, size, batch_size, create_peer_runners):
    spec, images = create_resized_inputs(task, *size)
    model = build_network(NetworkConfig(architecture=architecture, spec=spec)).eval()
    with open_tensorrt_engine(to_onnx(model, spec), batch_size, directory) as engine, Gpu():
        print_metrics(engine="tensorrt-fp16", cuda_graph=engine.uses_cuda_graphs, data="simulated")
        flawd_runners = {
            "full pipeline": lambda images: detect_with_engine(engine, images, spec, THRESHOLD)
        }
        bare_runners = {"bare": create_bare_runner(engine)}
        compare_with_peers(
            f"GPU, {architecture} against its bare engine",
            flawd_runners,
            bare_runners,
            images,
            FRAME_COUNT,
        )
        if peer_runners := create_peer_runners():
            for count in (batch_size, FRAME_COUNT) if batch_size > 1 else (1,):
                compare_with_peers(
                    f"GPU, paper-size {architecture}", flawd_runners, peer_runners, images, count
                )


def measure_ut_yolo(directory, batch_size):
    measure_paper_network(
        directory, "ut-yolo", "wheel", PAPER_WHEEL_SIZE, batch_size, create_ultralytics_runners
    )


def measure_faster_rcnn(directory):
    measure_paper_network(
        directory, "faster-rcnn", "rail", PAPER_RAIL_SIZE, 1, create_torchvision_runners
    )


ROWS = {
    "wheel": measure_built_in_wheel,
    "ut-yolo": partial(measure_ut_yolo, batch_size=1),
    "ut-yolo-batches": partial(measure_ut_yolo, batch_size=BATCH_SIZE),
    "faster-rcnn": measure_faster_rcnn,
}


def run_gpu_benchmarks(directory, names=tuple(ROWS)):
    for name in names:
        ROWS[name](directory)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        run_gpu_benchmarks(Path(temporary_directory), sys.argv[1:] or ROWS)
