"""Compare the compact model with YOLO26n, trained on the same images for equally many epochs.

In the peers' environment: python -m bench.equal_accuracy rail|wheel DIRECTORY [--epochs N]

Both models train concurrently, on the GPU if there is one. Each step caches its result in DIRECTORY
and is skipped on a rerun.
"""

import argparse
import subprocess
import sys
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch

from bench.figures import print_metrics
from bench.peer_setup import import_ultralytics
from bench.peer_training import BATCH_SIZE, LOADER_COUNT, ON_GPU
from calib.calibration_set import select_calibration_set
from calib.datasets.dataset import SimulatedDataset
from calib.datasets.image_dataset import ImageDataset, create_model_spec, load_annotation_index
from calib.samples import Sample
from edge.core.boxes import NMS_IOU_THRESHOLD, Boxes
from edge.engine.onnx_engine import CpuEngine
from export.evaluation.scoring import DetectionScores, predict_flaws
from export.evaluation.threshold import CANDIDATE_THRESHOLDS
from export.gate_data import MAX_CALIBRATION_IMAGES
from export.graphs.calibration import calibrate_ranges
from export.graphs.onnx_export import to_onnx
from export.graphs.quantise import quantise_graph
from export.models.checkpoint import Checkpoint, CheckpointHeader, load_checkpoint
from export.models.factory import build_network
from export.models.network import NetworkConfig
from export.training.batches import load_batches
from export.training.loop import train_model
from testkit.cli_runner import run_cli_process

TRAINING_IMAGE_COUNT, TEST_IMAGE_COUNT, EPOCHS = 90_000, 4000, 6 if ON_GPU else 3


def train_compact_model(directory, spec, sample_count):
    """Train the compact model on `sample_count` images without augmentation, like the peer."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset = ImageDataset(load_annotation_index(directory / "train"), spec, use_all_images=True)

    def iter_samples(stream_index):
        for epoch in count(stream_index * EPOCHS):
            yield from dataset.iter_split_samples("train", epoch)

    config = NetworkConfig(architecture="compact", spec=spec)
    header = CheckpointHeader(
        config=config, seed=0, step=0, steps=sample_count // BATCH_SIZE, batch=BATCH_SIZE
    )
    partial_path = directory / "unfinished.safetensors"
    for _ in train_model(
        Checkpoint(header, build_network(config)),
        load_batches(iter_samples, 0, BATCH_SIZE, LOADER_COUNT),
        partial_path,
    ):
        pass
    partial_path.rename(directory / "compact.safetensors")


@torch.inference_mode()
def predict_with_peer(weights_path, samples, spec):
    """Apply the NMS of the peer's validator, but with flawd's IoU, at which it scores better."""
    ultralytics, detections = import_ultralytics(), []
    network = ultralytics.YOLO(weights_path).model.float().eval()
    for sample in samples:
        planes = torch.from_numpy(sample.image).permute(2, 0, 1).expand(3, -1, -1)
        raw = network(planes[None] / 255)[0]
        [rows] = ultralytics.utils.nms.non_max_suppression(
            raw, 0.001, NMS_IOU_THRESHOLD, multi_label=True
        )
        rows = rows[rows[:, 5] < len(spec.flaws)].numpy()
        detections.append(Boxes(rows[:, :4], rows[:, 4], rows[:, 5].astype(int)))
    return detections


def score_at_best_f1(samples, detections, spec, labels):
    """Return the scores for the classes in `labels`, and the threshold with the best F1."""

    def filter_classes(boxes):
        return boxes[np.isin(boxes.label, labels)]

    filtered_samples = [
        Sample.from_boxes(sample.image, filter_classes(sample.boxes), sample.source)
        for sample in samples
    ]
    scores = DetectionScores(
        filtered_samples, [filter_classes(boxes) for boxes in detections], spec
    )
    return scores, max(
        CANDIDATE_THRESHOLDS, key=lambda threshold: scores.compute_rates(threshold).f1 or 0
    )


def compare_models(samples, detections_by_model, spec):
    """Print accuracy on all classes and on the ten best of the first model, the peer."""
    all_labels = list(range(len(spec.flaws)))
    scores, best_threshold = score_at_best_f1(
        samples, next(iter(detections_by_model.values())), spec, all_labels
    )
    ranked = sorted(
        all_labels,
        key=lambda label: scores.compute_rates(best_threshold, slice(label, label + 1)).f1 or 0,
    )
    for labels in (all_labels, ranked[-10:]) if len(all_labels) > 10 else (all_labels,):
        excluded_classes = [spec.flaws[label] for label in all_labels if label not in labels]
        for name, detections in detections_by_model.items():
            scores, best_threshold = score_at_best_f1(samples, detections, spec, labels)
            print_metrics(
                model=name,
                excluded_classes=excluded_classes,
                **scores.compute_accuracy(best_threshold).model_dump(),
            )


def train_models(task, directory, epochs, image_count):
    """Train any model that is not cached. Return the test set's index and the model spec."""
    if not (directory / "test").exists():
        run_cli_process(
            "simulate",
            task,
            f"--dataset={directory}/test",
            "--pictures",
            TEST_IMAGE_COUNT,
            "--seed=101",
        )
    test_index = load_annotation_index(directory / "test")
    spec = create_model_spec(test_index, task, None, False)
    needs_peer = not (directory / "peer.pt").exists()
    needs_compact = not (directory / "compact.safetensors").exists()
    if (needs_peer or needs_compact) and not (directory / "train").exists():
        run_cli_process(
            "simulate",
            task,
            f"--dataset={directory}/train",
            "--pictures",
            image_count,
            "--seed=100",
        )
    command = sys.executable, "-m", "bench.peer_training", directory, str(epochs), str(spec.width)
    peer_process = subprocess.Popen(command) if needs_peer else None
    if needs_compact:
        train_compact_model(directory, spec, epochs * image_count)
    if peer_process and peer_process.wait():
        sys.exit(f"bench.peer_training exited with status {peer_process.returncode}")
    return test_index, spec


def main(task, directory, epochs, image_count):
    test_index, spec = train_models(task, directory.resolve(), epochs, image_count)
    samples = list(
        ImageDataset(test_index, spec, use_all_images=True).iter_split_samples("test", 0)
    )
    graph = to_onnx(load_checkpoint(directory / "compact.safetensors").model, spec)
    pool = list(islice(SimulatedDataset(task).iter_split_samples("calibration", 0), 2000))
    ranges = calibrate_ranges(
        graph, [sample.image for sample in select_calibration_set(pool, MAX_CALIBRATION_IMAGES)]
    )

    def predict_with_graph(graph):
        return predict_flaws(CpuEngine(graph.SerializeToString()), samples, spec)

    detections_by_model = {
        "YOLO26n, FP32": predict_with_peer(directory / "peer.pt", samples, spec),
        "flawd compact, FP32": predict_with_graph(graph),
        "flawd compact, INT8": predict_with_graph(quantise_graph(graph, ranges, "cpu")),
    }
    print_metrics(data="simulated", task=task, training_samples=epochs * image_count)
    compare_models(samples, detections_by_model, spec)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=("rail", "wheel"))
    parser.add_argument("directory", type=Path)
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--pictures", dest="image_count", type=int, default=TRAINING_IMAGE_COUNT)
    main(**vars(parser.parse_args()))
