"""Calibration data without labels: image files, recordings or arrays."""

from __future__ import annotations

import os
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import yaml

from calib.datasets.file_index import FileIndex
from calib.datasets.image_dataset import estimate_background
from calib.datasets.labels.text import read_decoded_text
from calib.datasets.summary import EXAMPLE_COUNT, DataSummary
from calib.recording_images import render_recording
from edge.core.array_types import Pixels
from edge.core.errors import InputError
from edge.core.image_codec import check_image_sequence, validate_image
from edge.core.model_spec import Task
from edge.files.images import is_image, read_images
from edge.link.profile import Profile

PathLike = str | os.PathLike[str]
CalibrationSource = PathLike | Iterable[Pixels] | Iterable[PathLike]
RECORDING_SUFFIXES = (".flawd", ".a31", ".nde")
ECHO_LIST_SUFFIXES = (".csv", ".tsv")
UNKNOWN_ORIGIN = "user-supplied"


class ImageKind(NamedTuple):
    task: str
    rendering: str


@dataclass(frozen=True)
class UnlabelledData:
    summary: DataSummary
    images: Iterator[Pixels]  # All images, at their original size, read lazily.


def _list_files(directory: Path) -> list[Path]:
    """List images and recordings. If there are images, CSV files are not read as echo lists."""
    files = sorted(FileIndex(directory).files)
    images = [path for path in files if is_image(path)]
    suffixes = RECORDING_SUFFIXES + (() if images else ECHO_LIST_SUFFIXES)
    return images + [path for path in files if path.suffix.lower() in suffixes]


def _read_image_kind(image: Path, task: Task) -> ImageKind:
    """Read the kind from the data.yaml of `flawd simulate` or `flawd reviewed`, if present."""
    for path in (directory / "data.yaml" for directory in image.parents[:2]):
        try:
            table = yaml.safe_load(read_decoded_text(path)) if path.is_file() else None
        except yaml.YAMLError as error:
            raise InputError(f"{path}: invalid YAML: {error}") from error
        if isinstance(table, dict) and isinstance(metadata := table.get("flawd"), dict):
            return ImageKind(str(metadata.get("task")), str(metadata.get("rendering")))
    return ImageKind(task, "picture")


def _read_files(
    paths: Sequence[Path], profile: Profile | None, task: Task
) -> Iterator[tuple[Pixels, ImageKind]]:
    """Yield the images in a fixed random order, so that any prefix is a representative sample."""
    paths = random.Random(0).sample(paths, len(paths))
    recordings = [path for path in paths if not is_image(path)]
    if recordings and len(recordings) < len(paths):
        raise InputError(
            f"{recordings[0]}: a recording among image files; give only one of the two kinds"
        )
    if paths and not recordings:
        kind = _read_image_kind(paths[0].absolute(), task)
        yield from ((image, kind) for image in read_images(paths))
    for path in recordings:
        for image, spec in render_recording(path, profile):
            yield image, ImageKind(spec.task, spec.rendering)


def _read_source(
    source: CalibrationSource, profile: Profile | None, task: Task
) -> Iterator[tuple[Pixels, ImageKind]]:
    items: Iterator[object] = iter([source] if isinstance(source, str | os.PathLike) else source)
    first_items = list(islice(items, 1))
    items = chain(first_items, items)
    if first_items and isinstance(first_items[0], str | os.PathLike):
        paths = [Path(item) for item in items]  # type: ignore[arg-type]
        files = [_list_files(path) if path.is_dir() else [path] for path in paths]
        return _read_files(list(chain.from_iterable(files)), profile, task)
    return (
        (validate_image(item, f"calibration_data[{index}]").copy(), ImageKind(task, "picture"))
        for index, item in enumerate(items)
    )


def open_unlabelled_data(
    source: CalibrationSource, profile: Profile | None, task: Task
) -> UnlabelledData:
    """Open `source`. `profile` and `task` are defaults for files that do not specify them."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "calibration_data"
    if not isinstance(source, os.PathLike):
        check_image_sequence(source, name)
    stream = _read_source(source, profile, task)
    first_items = list(islice(stream, EXAMPLE_COUNT))
    if not first_items:
        raise InputError(f"{name}: it holds no image, and no recording with echoes in it")
    examples, kind = [image for image, _ in first_items], first_items[0][1]

    def iterate_images() -> Iterator[Pixels]:
        for image, image_kind in chain(first_items, stream):
            if image_kind != kind:
                raise InputError(f"{name}: it mixes {kind.task} and {image_kind.task} recordings")
            yield image

    [(size, _)] = Counter((image.shape[1], image.shape[0]) for image in examples).most_common(1)
    summary = DataSummary(
        name,
        kind.task,
        kind.rendering,
        UNKNOWN_ORIGIN,
        size,
        estimate_background(examples),
        examples,
    )
    return UnlabelledData(summary, iterate_images())
