"""Detects the label formats in a directory, and reads them into one AnnotationIndex."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from calib.datasets.annotation_index import AnnotationIndex
from calib.datasets.labels import coco, cvat, label_studio, labelme, voc, yolo
from calib.datasets.labels.class_lists import (
    LANDMARK_FILE,
    PLACEHOLDER_NAMES,
    is_class_list,
    read_class_lists,
    read_landmarks,
)
from calib.datasets.labels.predefined_split import read_predefined_split
from calib.datasets.labels.text import collect_errors, read_decoded_text, read_xml
from calib.datasets.labels.unlabelled import classify_unlabelled_images
from edge.core.errors import InputError
from edge.files.images import get_natural_sort_key

PER_IMAGE_FORMATS = ("voc", "labelme", "yolo")
# A format name and its reader. The reader is None for YOLO, whose files are read together.
FormatReader = tuple[str, Callable[[], None] | None]


def _detect_xml_format(annotation_index: AnnotationIndex, path: Path) -> FormatReader | None:
    root = read_xml(path)
    if root.tag == "annotation":
        return "voc", partial(voc.read, annotation_index, path, root)
    if root.tag == "annotations":
        return "cvat", partial(cvat.read, annotation_index, path, root)
    return None


def _detect_json_format(annotation_index: AnnotationIndex, path: Path) -> FormatReader | None:
    content = json.loads(read_decoded_text(path))
    if isinstance(content, list) and content and isinstance(content[0], dict):
        if "data" in content[0]:
            return "label-studio", partial(label_studio.read, annotation_index, path, content)
        if "annotation_id" in content[0]:
            raise InputError(f"{path}: Label Studio's JSON-MIN is not read: export it as JSON")
    elif isinstance(content, dict):
        if "shapes" in content:
            return "labelme", partial(labelme.read, annotation_index, path, content)
        if "annotations" in content and not path.name.startswith("captions"):
            return "coco", partial(coco.read, annotation_index, path, content)
    return None


def _detect_format(annotation_index: AnnotationIndex, path: Path) -> FormatReader | None:
    if path.suffix.lower() == ".txt":
        is_name_list = is_class_list(path) or path.name.lower() == LANDMARK_FILE
        if is_name_list or not yolo.is_label_file(annotation_index, path):
            return None
        return "yolo", None
    reader = (_detect_xml_format if path.suffix.lower() == ".xml" else _detect_json_format)(
        annotation_index, path
    )
    if not reader:
        if annotation_index.file_index.find_images_by_name(path.stem):
            raise InputError(f"{path}: its name matches an image, but its format is not supported")
        annotation_index.warnings.append(f"{path}: not a supported label format, so it is skipped")
    return reader


def _check_duplicate_label_files(
    annotation_index: AnnotationIndex, formats_by_file: dict[Path, str]
) -> None:
    """Record an error for each image with different label files of the same format."""
    for entry in annotation_index.entries.values():
        for format_name in PER_IMAGE_FORMATS:
            files = [file for file in entry.label_files if formats_by_file[file] == format_name]
            if len(files) > 1 and len({file.read_bytes() for file in files}) > 1:
                annotation_index.errors.append(
                    f"{files[1]}: it labels {entry.path}, and so does {files[0]}"
                )


def _select_input_files(
    annotation_index: AnnotationIndex, path: Path
) -> tuple[list[Path], list[Path]]:
    """Return the label files and the candidate class lists.

    YOLO files come last, since they contain no class names.
    """
    file_index = annotation_index.file_index
    label_files = [
        *file_index.filter_by_suffix(".json"),
        *file_index.filter_by_suffix(".xml"),
        *file_index.filter_by_suffix(".txt"),
    ]
    if path.is_dir():
        return label_files, file_index.files
    if is_class_list(path):
        return label_files, [
            path,
            *(file for file in file_index.files if file.parent != path.parent),
        ]
    return [path], file_index.files


def read_labels(path: Path) -> AnnotationIndex:
    """Read the labels at `path`: a directory, or one label file or data.yaml in it."""
    path.stat()
    annotation_index = AnnotationIndex(path if path.is_dir() else path.parent)
    if (
        path.is_file()
        and not annotation_index.file_index.images
        and "annot" in path.parent.name.lower()
    ):
        annotation_index = AnnotationIndex(path.parent.parent)
    files, class_list_candidates = _select_input_files(annotation_index, path)
    class_lists, readers = read_class_lists(annotation_index, class_list_candidates), {}
    for class_list in class_lists:
        for name in class_list.names:
            annotation_index.register_class(name)
        if isinstance(metadata := class_list.table.get("flawd"), dict):
            annotation_index.metadata = metadata
    for file in files:
        with collect_errors(annotation_index, file):
            if reader := _detect_format(annotation_index, file):
                readers[file] = reader
    if not (readers or annotation_index.errors):
        raise InputError(f"{path}: no VOC, YOLO, COCO, LabelMe, CVAT or Label Studio labels")
    annotation_index.formats = list(
        dict.fromkeys(format_name for format_name, _ in readers.values())
    )
    if annotation_index.formats == ["yolo"] and not class_lists:
        annotation_index.warnings.append(
            "no classes.txt or data.yaml: the class indices are used as names"
        )
    if (
        "yolo" in annotation_index.formats
        and len({class_list.names for class_list in class_lists}) > 1
    ):
        annotation_index.warnings.append(
            "the class lists differ: each label file uses the nearest one at or above its directory"
        )
    listed_class_count = len(annotation_index.classes)
    for file, (_, read) in readers.items():
        if read:
            with collect_errors(annotation_index, file):
                read()
    yolo.read_files(
        annotation_index, [file for file, (_, read) in readers.items() if not read], class_lists
    )
    # These two formats define their own class order.
    if not {"coco", "cvat"} & set(annotation_index.formats):
        annotation_index.classes[listed_class_count:] = sorted(
            annotation_index.classes[listed_class_count:], key=get_natural_sort_key
        )
    formats_by_file = {file: format_name for file, (format_name, _) in readers.items()}
    annotation_index.classes = [
        name for name in annotation_index.classes if name not in PLACEHOLDER_NAMES
    ]
    _check_duplicate_label_files(annotation_index, formats_by_file)
    read_landmarks(annotation_index)
    classify_unlabelled_images(
        annotation_index, set(annotation_index.formats) <= set(PER_IMAGE_FORMATS)
    )
    read_predefined_split(annotation_index, class_lists)
    annotation_index.errors = list(dict.fromkeys(annotation_index.errors))
    if not (annotation_index.entries or annotation_index.errors):
        raise InputError(f"{path}: the labels refer to no image")
    return annotation_index
