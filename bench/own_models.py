"""Compare third-party models imported into flawd with their original `predict`.

In the peers' environment: python -m bench.own_models DIRECTORY [MODEL...]

Each model is trained briefly on synthetic images. Each flawd box is compared with the nearest
reference box. flawd's NMS is stricter, so a reference box that is at least one pixel wide only has
to overlap a flawd box.
"""

import shutil
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torchvision.models import detection

from bench.figures import print_metrics
from bench.peer_setup import import_ultralytics
from edge.bundle.detector import detect_with_engine
from edge.core.boxes import NMS_IOU_THRESHOLD, Boxes, compute_iou
from edge.core.image_codec import cv2, encode_png
from edge.engine.onnx_engine import CpuEngine
from export.config import ImportOptions
from export.pipeline import open_model

CLASSES = ("dash", "spot")
YOLO_INPUT_SIZE, RCNN_SIZE_RANGE = (
    160,
    (96, 224),
)  # YOLO's input, and torchvision's min_size and max_size
SHAPES = {  # rows and columns
    "square, smaller": (80, 80),
    "square, as large": (YOLO_INPUT_SIZE, YOLO_INPUT_SIZE),
    "square, larger": (400, 400),
    "wide, smaller": (61, 140),
    "wide, larger": (160, 384),
    "tall, smaller": (131, 70),
    "tall, larger": (700, 301),
}
IMAGE_COUNT, THRESHOLD, SCORE_TOLERANCE = 12, 0.25, 0.02
EPOCHS, TWO_STAGE_STEPS = 25, 160


def draw_sample(rng, rows, columns):
    """Return an image with one or two disjoint objects, and their labels and corners."""
    image, labels, corners = rng.integers(20, 70, (rows, columns, 3), np.uint8), [], []
    for label in rng.permutation(2)[: rng.integers(1, 3)]:
        size = (rng.uniform(0.2, 0.35, 2) * min(rows, columns) * (1.4 - 0.4 * label, 1)).astype(int)
        top_left = rng.integers(0, np.array([columns, rows]) - size)
        if (
            not corners
            or not compute_iou(np.array(corners), np.r_[top_left, top_left + size][None]).any()
        ):
            colour = (230, 60, 40) if label else (50, 120, 240)
            cv2.rectangle(image, top_left.tolist(), (top_left + size - 1).tolist(), colour, -1)
            labels.append(label)
            corners.append(np.r_[top_left, top_left + size])
    return image, np.array(labels), np.array(corners, np.float32)


def generate_samples(seed):
    rng, shapes = np.random.default_rng(seed), list(SHAPES.values())
    while True:
        yield draw_sample(rng, *shapes[rng.integers(len(shapes))])


def write_dataset(directory, samples):
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for index, (image, labels, corners) in enumerate(samples):
        normalised = corners / (image.shape[1::-1] * 2)
        rows = np.c_[
            labels,
            (normalised[:, :2] + normalised[:, 2:]) / 2,
            normalised[:, 2:] - normalised[:, :2],
        ]
        (directory / f"images/{index}.png").write_bytes(encode_png(image))
        np.savetxt(directory / f"labels/{index}.txt", rows, "%g")
    (directory / "data.yaml").write_text(f"train: images\nval: images\nnames: {list(CLASSES)}\n")
    return directory


def export_yolo_variants(directory, name):
    """Yield (title, ONNX path, input size, reference predict function) for each export variant."""
    ultralytics, weights = import_ultralytics(), directory / name / "weights/last.pt"
    if not weights.exists():
        data = write_dataset(directory / "training", islice(generate_samples(0), 128)) / "data.yaml"
        training_options = {
            "epochs": EPOCHS,
            "batch": 8,
            "nbs": 8,
            "mosaic": 0,
            "val": False,
            "plots": False,
        }
        ultralytics.YOLO(f"{name}.yaml").train(
            data=data,
            imgsz=YOLO_INPUT_SIZE,
            project=directory,
            name=name,
            amp=False,
            workers=0,
            **training_options,
        )
    exports = {"": {}, ", batch of 4": {"batch": 4}, ", dynamic": {"dynamic": True}}
    if name == "yolo26n":
        exports |= {", end to end": {"nms": False}, ", end to end of 2": {"nms": False, "batch": 2}}
    for index, (suffix, options) in enumerate(exports.items()):
        file = ultralytics.YOLO(weights).export(format="onnx", opset=19, simplify=False, **options)
        model, head_options = (
            ultralytics.YOLO(weights),
            {key: value for key, value in options.items() if key == "nms"},
        )

        def predict_boxes(image, model=model, head_options=head_options):
            settings = {
                "conf": THRESHOLD - SCORE_TOLERANCE,
                "rect": False,
                "verbose": False,
                **head_options,
            }
            (result,) = model.predict(image[..., ::-1].copy(), **settings)
            return Boxes.from_rows(result.boxes.data.numpy())

        yield (
            name + suffix,
            shutil.move(file, directory / f"{name}-{index}.onnx"),
            None,
            predict_boxes,
        )


def _to_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1) / 255


def _train_two_stage(model):
    for module in model.backbone.modules():
        if hasattr(module, "bn3"):
            torch.nn.init.zeros_(module.bn3.weight)
    optimiser, samples = torch.optim.AdamW(model.parameters(), 2e-4), generate_samples(0)
    for _ in range(TWO_STAGE_STEPS):
        batch = list(islice(samples, 2))
        targets = [
            {"labels": torch.tensor(labels + 1), "boxes": torch.tensor(corners)}
            for _, labels, corners in batch
        ]
        sum(model([_to_tensor(image) for image, *_ in batch], targets).values()).backward()
        optimiser.step()
        optimiser.zero_grad()


def export_faster_rcnn(directory, name):
    torch.manual_seed(0)
    sizes, path = (
        {"min_size": RCNN_SIZE_RANGE[0], "max_size": RCNN_SIZE_RANGE[1]},
        directory / f"{name}.pth",
    )
    model = getattr(detection, name)(
        weights_backbone=None, num_classes=len(CLASSES) + 1, box_batch_size_per_image=24, **sizes
    )
    if not path.exists():
        _train_two_stage(model)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))

    @torch.inference_mode()
    def predict_boxes(image):
        (result,) = model.eval()([_to_tensor(image)])
        boxes = Boxes(*(result[key].numpy() for key in ("boxes", "scores", "labels")))
        return Boxes(boxes.corners, boxes.score, boxes.label - 1)

    yield name, path, RCNN_SIZE_RANGE, predict_boxes


def compare_boxes(actual, expected):
    """Return (distance in px, score error) per actual box, and the count of missed boxes."""
    distances_px = abs(actual.corners[:, None] - expected.corners).max(2)
    distances_px[actual.label[:, None] != expected.label] = np.inf
    errors = [
        (row.min(), abs(score - expected.score[row.argmin()])) if len(row) else (np.inf, score)
        for row, score in zip(distances_px, actual.score, strict=True)
    ]
    is_wide_enough = (expected.corners[:, 2:] - expected.corners[:, :2]).min(1) >= 1
    confident = expected[is_wide_enough & (expected.score >= THRESHOLD + SCORE_TOLERANCE)]
    return errors, int(
        (~(compute_iou(confident.corners, actual.corners) > NMS_IOU_THRESHOLD).any(1)).sum()
    )


def compare_model(directory, title, path, size, predict_boxes):
    """Export a state dict once per image shape, because its input size depends on the dataset."""
    errors, missed_count, source = [], 0, None
    for index, shape in enumerate(SHAPES.values()):
        rng = np.random.default_rng([1, index])
        samples = [draw_sample(rng, *shape) for _ in range(IMAGE_COUNT)]
        if size or not source:
            data = write_dataset(directory / f"shape{index}", samples)
            source, _ = open_model(path, data, options=ImportOptions(input_size=size))
        with closing(CpuEngine(source.graph.SerializeToString())) as engine:
            for image, *_ in samples:
                (actual,) = detect_with_engine(engine, [image], source.spec, THRESHOLD)
                image_errors, image_missed_count = compare_boxes(actual, predict_boxes(image))
                errors, missed_count = errors + image_errors, missed_count + image_missed_count
    distances_px, score_errors = np.transpose(errors)
    print_metrics(
        model=title,
        boxes=len(errors),
        within_1_px_and_0_02=int(((distances_px <= 1) & (score_errors <= SCORE_TOLERANCE)).sum()),
        max_distance_px=round(float(distances_px.max()), 3),
        max_score_error=round(float(score_errors.max()), 4),
        missed_reference_boxes=missed_count,
    )


MODELS = dict.fromkeys(("yolov8n", "yolo11n", "yolo26n"), export_yolo_variants)
MODELS |= dict.fromkeys(
    ("fasterrcnn_resnet50_fpn", "fasterrcnn_resnet50_fpn_v2"), export_faster_rcnn
)

if __name__ == "__main__":
    work_directory = Path(sys.argv[1]).resolve()
    work_directory.mkdir(parents=True, exist_ok=True)
    for model_name in sys.argv[2:] or MODELS:
        for export in MODELS[model_name](work_directory, model_name):
            compare_model(work_directory, *export)
