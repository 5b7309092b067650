"""YOLO: one text file per image, with boxes or polygons in fractions of the image size."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml
from pydantic import BaseModel

from calib.datasets.annotation_index import AnnotationIndex, ImageEntry
from calib.datasets.labels.class_lists import ClassList, resolve_numbering, select_class_lists
from calib.datasets.labels.text import collect_errors, create_field_error, read_lines
from calib.datasets.labels.yolo_line import YoloLabel, parse_line
from calib.samples import Sample
from edge.core.errors import InputError
from edge.core.image_codec import encode_png
from edge.core.model_spec import ModelSpec

MAX_CLASSES = 256
_LABEL_LINE = re.compile(rb"\W*\d+([ \t]+-?[\d.,]+){4}")


class _PoseSettings(BaseModel):
    kpt_shape: tuple[int, int] = (0, 0)  # The keypoint count, and the columns per keypoint.


def is_label_file(annotation_index: AnnotationIndex, path: Path) -> bool:
    """Return whether `path` has the name of an image or starts with a label line.

    Other text files are notes or lists.
    """
    return bool(
        annotation_index.file_index.find_images_by_name(path.stem)
        or _LABEL_LINE.match(path.read_bytes())
    )


def _parse_file(
    annotation_index: AnnotationIndex, path: Path, keypoint_column_count: int
) -> list[YoloLabel]:
    labels = []
    for line_number, line in enumerate(read_lines(path), 1):
        if line.strip("; \t"):
            with collect_errors(annotation_index, path):
                labels.append(
                    parse_line(f"{path}: line {line_number}", line, keypoint_column_count)
                )
    return labels


def _add_label(
    annotation_index: AnnotationIndex, entry: ImageEntry, label: YoloLabel, names: dict[int, str]
) -> None:
    if label.class_index not in names:
        first, last = min(names), max(names)
        indices = f"{first} to {last}" if len(names) > last - first else sorted(names)
        expected = f"the index of a named class: {indices}"
        raise create_field_error(label.location, "column 1 (class)", label.class_index, expected)
    points = [value * entry.size[index % 2] for index, value in enumerate(label.points)]
    annotation_index.add_polygon(label.location, entry, names[label.class_index], points)


def _read_group(
    annotation_index: AnnotationIndex, paths: Sequence[Path], class_lists: Sequence[ClassList]
) -> None:
    """Read files that share `lists`. The indices in all of them determine the class numbering."""
    keypoint_column_count = max(
        (math.prod(_PoseSettings.model_validate(item.table).kpt_shape) for item in class_lists),
        default=0,
    )
    labels_by_path = {}
    for path in paths:
        with collect_errors(annotation_index, path):
            labels_by_path[path] = _parse_file(annotation_index, path, keypoint_column_count)
    used_indices = {label.class_index for labels in labels_by_path.values() for label in labels}
    names = {index: str(index) for index in range(MAX_CLASSES)}
    if class_lists:
        names = resolve_numbering(annotation_index, class_lists, used_indices)
    for path, labels in labels_by_path.items():
        with collect_errors(annotation_index, path):
            entry = annotation_index.register_label_file(
                annotation_index.file_index.resolve_paired_image(path), path
            )
            if not class_lists and len(annotation_index.formats) > 1:
                # This is a converted copy of labels with class names.
                if len(entry.label_files) > 1:
                    continue
                raise InputError(f"{path}: its class numbers need a classes.txt in its directory")
            for label in labels:
                with collect_errors(annotation_index, path):
                    _add_label(annotation_index, entry, label, names)


def read_files(
    annotation_index: AnnotationIndex, paths: Iterable[Path], class_lists: Sequence[ClassList]
) -> None:
    groups = defaultdict(list)
    for path in paths:
        groups[select_class_lists(path, class_lists)].append(path)
    for group_lists, group_paths in groups.items():
        with collect_errors(
            annotation_index, group_lists[0].path if group_lists else annotation_index.root
        ):
            _read_group(annotation_index, group_paths, group_lists)


def write_yolo(output_directory: Path, samples: Iterable[Sample], spec: ModelSpec) -> int:
    if output_directory.exists() and any(output_directory.iterdir()):
        raise InputError(f"{output_directory}: not empty; expected a new or empty directory")
    for subdirectory in ("images", "labels"):
        (output_directory / subdirectory).mkdir(parents=True)
    metadata = spec.model_dump(mode="json", include={"task", "rendering", "landmarks", "origin"})
    table = {"train": "images", "val": "images", "names": list(spec.classes), "flawd": metadata}
    (output_directory / "data.yaml").write_text(
        yaml.safe_dump(table, sort_keys=False), encoding="utf-8"
    )
    image_count = 0
    for image_count, sample in enumerate(samples, 1):
        height, width, _ = sample.image.shape
        corners = sample.boxes.corners / ((width, height) * 2)
        lines = [
            f"{label} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"
            for label, (x1, y1, x2, y2) in zip(sample.boxes.label, corners, strict=True)
        ]
        stem = f"{sample.source}_{image_count:06}"
        (output_directory / "images" / f"{stem}.png").write_bytes(encode_png(sample.image))
        (output_directory / "labels" / f"{stem}.txt").write_text("".join(lines))
    return image_count
