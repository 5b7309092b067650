"""A directory of labelled images as a data set, resized for a detector and augmented."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from calib.datasets.annotation_index import AnnotationIndex, ImageEntry
from calib.datasets.dataset import Split
from calib.datasets.file_index import Subset
from calib.datasets.labels.reader import read_labels
from calib.datasets.quality_checks import check_dataset_quality
from calib.datasets.splits import infer_recording_name, split_dataset
from calib.samples import Sample
from edge.core.array_types import Flags, Floats, Pixels
from edge.core.boxes import Boxes
from edge.core.errors import InputError, convert_validation_error, escape_unprintable
from edge.core.image_codec import cv2
from edge.core.letterbox import LetterboxConfig, letterbox_image
from edge.core.model_spec import ModelSpec, Task
from edge.files.images import read_image
from edge.wheel.bscan.rendering import fold_b_scan, fold_boxes

CACHE_BYTES = 2 << 30
MAX_WARNINGS = 12
BACKGROUND_SAMPLE_COUNT = 16
LIGHT_BACKGROUND_LEVEL = 128


def _print_warning(text: str) -> None:
    print(f"warning: {escape_unprintable(text)}", file=sys.stderr)


def load_annotation_index(path: Path) -> AnnotationIndex:
    """Read the labels at `path`. Raise the first error, if any, or else print the warnings."""
    annotation_index = read_labels(path)
    if errors := annotation_index.errors:
        raise InputError(f"{errors[0]} (`flawd dataset` lists all {len(errors)} faults)")
    warnings = (
        check_dataset_quality(annotation_index, split_dataset(annotation_index))
        + annotation_index.warnings
    )
    if omitted_count := len(warnings[MAX_WARNINGS:]):
        warnings[MAX_WARNINGS:] = [f"`flawd dataset` lists {omitted_count} more"]
    for warning in warnings:
        _print_warning(warning)
    return annotation_index


def estimate_background(images: Iterable[Pixels]) -> tuple[int, int, int]:
    """Return the median colour of RGB or grey images."""
    medians = [np.broadcast_to(np.median(image[::4, ::4], (0, 1)), 3) for image in images]
    red, green, blue = np.median(medians, 0).astype(int).tolist()
    return red, green, blue


def estimate_dataset_background(annotation_index: AnnotationIndex) -> tuple[int, int, int]:
    paths = list(annotation_index.entries)[
        :: len(annotation_index.entries) // BACKGROUND_SAMPLE_COUNT + 1
    ]
    return estimate_background(map(read_image, paths))


def get_modal_image_size(annotation_index: AnnotationIndex) -> tuple[int, int]:
    return Counter(entry.size for entry in annotation_index.entries.values()).most_common(1)[0][0]


def create_model_spec(
    annotation_index: AnnotationIndex, task: Task, size: tuple[int, int] | None, folded: bool
) -> ModelSpec:
    """Describe a new detector. Without `size`, use the modal image size, up to 1280 pixels."""
    width, height = get_modal_image_size(annotation_index)
    scale = min(1, 1280 / max(width, height))
    width, height = size or (
        (640, 640) if folded else (round(width * scale), round(height * scale))
    )
    classes = (
        annotation_index.classes if annotation_index.metadata else annotation_index.used_classes
    )
    landmark_keys = {name.casefold() for name in annotation_index.landmarks}
    fields: dict[str, Any] = {
        "task": task,
        "rendering": "folded" if folded else "picture",
        "origin": annotation_index.root.resolve().name,
        **annotation_index.metadata,
        "width": math.ceil(width / 32) * 32,
        "height": math.ceil(height / 32) * 32,
        "flaws": [name for name in classes if name.casefold() not in landmark_keys],
        "landmarks": [name for name in classes if name.casefold() in landmark_keys],
    }
    if not fields["flaws"]:
        raise InputError(f"{annotation_index.root}: no flaw is labelled in it")
    if fields["rendering"] == "picture":
        fields["fitting"] = LetterboxConfig(ground=estimate_dataset_background(annotation_index))
    try:
        return ModelSpec.model_validate(fields | {"planes": 1 if fields["task"] == "wheel" else 3})
    except ValidationError as error:
        raise convert_validation_error(annotation_index.root, error) from error


def fold_image(pixels: Pixels, spec: ModelSpec) -> Pixels:
    """Fold a B-scan of a full revolution, as bright echoes on a dark background."""
    return fold_b_scan(
        255 - pixels if np.median(pixels) > LIGHT_BACKGROUND_LEVEL else pixels, spec.shape
    )


def load_sample(entry: ImageEntry, spec: ModelSpec) -> Sample:
    """Load an image and its boxes, with the same preprocessing as on the device."""
    pixels = read_image(entry.path)
    corners = np.reshape([label.corners for label in entry.labels], (-1, 4))
    if spec.rendering == "folded":
        corners, source_indices = fold_boxes(corners, pixels, spec.shape)
        image = fold_image(pixels, spec)
    else:
        image, placement = letterbox_image(pixels, spec.shape, spec.fitting or LetterboxConfig())
        corners, source_indices = placement.map_to_input(corners), np.arange(len(corners))
    class_keys = [name.casefold() for name in spec.classes]
    labels = [entry.labels[index] for index in source_indices]
    is_scored = np.array([label.is_scored for label in labels], bool)
    class_indices = [class_keys.index(label.name.casefold()) for label in labels if label.is_scored]
    sample = Sample.from_boxes(
        image,
        Boxes.from_ground_truth(corners[is_scored], class_indices),
        infer_recording_name(entry),
    )
    return replace(sample, ignored_regions=corners[~is_scored])


def _create_box_mask(corners: Floats, image: Pixels) -> Flags:
    inside = np.zeros(image.shape[:2], bool)
    for left, top, right, bottom in corners.round().astype(int):
        inside[top:bottom, left:right] = True
    return inside


def mask_ignored_regions(sample: Sample) -> Sample:
    """Fill the ignored regions, so that they train neither as flaws nor as background."""
    if not len(sample.ignored_regions):
        return sample
    image = sample.image.copy()
    ignore_mask = _create_box_mask(sample.ignored_regions, image) & ~_create_box_mask(
        sample.boxes.corners, image
    )
    image[ignore_mask] = np.median(image, (0, 1))
    return replace(sample, image=image, ignored_regions=sample.ignored_regions[:0])


def augment_sample(
    sample: Sample, background: tuple[int, int, int], rng: np.random.Generator
) -> Sample:
    """Apply random shift, scale, gain and noise. Flips or colour changes would alter the class."""
    height, width, _ = sample.image.shape
    scale = rng.uniform((0.9, 0.97), (1.1, 1.03))
    shift = rng.uniform(-1, 1, 2) * (0.15 * width, 0.02 * height)
    corners = sample.boxes.corners * np.tile(scale, 2) + np.tile(shift, 2)
    # This transform would truncate a box.
    if (corners < -2).any() or (corners > (width + 2, height + 2) * 2).any():
        scale, shift, corners = np.ones(2), np.zeros(2), sample.boxes.corners
    matrix = np.column_stack([np.diag(scale), shift])
    warped = cv2.warpAffine(
        sample.image, matrix, (width, height), flags=cv2.INTER_NEAREST, borderValue=background
    )
    image = np.asarray(cv2.convertScaleAbs(warped, alpha=rng.uniform(0.85, 1.15)), np.uint8)
    noise_indices = rng.integers(0, image.size, rng.poisson(image.size / 20_000))
    image.flat[noise_indices] = np.maximum(
        image.flat[noise_indices], rng.integers(0, 60, len(noise_indices))
    )
    boxes = Boxes.from_ground_truth(corners.clip(0, (width, height) * 2), sample.boxes.label)
    return Sample(image.reshape(sample.image.shape), boxes, sample.strength, sample.source)


class ImageDataset:
    def __init__(
        self,
        annotation_index: AnnotationIndex,
        spec: ModelSpec,
        use_all_images: bool = False,
        trained_fingerprints: frozenset[str] = frozenset(),
    ) -> None:
        """Split the images and check their classes against `spec`.

        With `use_all_images`, every split contains all images. `trained_fingerprints` identifies
        the images that the model was trained on, which are removed from the held-out splits.
        """
        class_keys = {name.casefold() for name in spec.classes}
        for entry in annotation_index.entries.values():
            if unknown_classes := [
                name for name in entry.class_names if name.casefold() not in class_keys
            ]:
                raise InputError(f"{entry.path}: the detector has no class {unknown_classes[0]!r}")
        if (
            spec.is_native_rendering
            and annotation_index.metadata.get("rendering") != spec.rendering
        ):
            raise InputError(
                f"{annotation_index.root}: the detector requires flawd's {spec.rendering!r} "
                "rendering, which these images do not have"
            )
        for name in annotation_index.used_classes:
            is_landmark = name in annotation_index.landmarks
            if is_landmark != (name.casefold() in map(str.casefold, spec.landmarks)):
                dataset_role, detector_role = (
                    ("landmark", "flaw") if is_landmark else ("flaw", "landmark")
                )
                raise InputError(
                    f"{annotation_index.root}: {name} is a {dataset_role} in the data set, but a "
                    f"{detector_role} in the detector; train on the current data set"
                )
        self.spec, self._root, self._use_all_images = spec, annotation_index.root, use_all_images
        self._subsets = split_dataset(annotation_index).subsets
        for subset in ("validation", "test") if trained_fingerprints and not use_all_images else ():
            self._exclude_trained_images(subset, trained_fingerprints)
        self._entries = list(annotation_index.entries.values())
        self._load_sample = lru_cache(CACHE_BYTES // math.prod(spec.shape))(
            lambda path: load_sample(annotation_index.entries[path], spec)
        )

    def _exclude_trained_images(self, subset: Subset, trained_fingerprints: frozenset[str]) -> None:
        """Move trained images out of `subset`. A data set that has changed splits differently."""
        train_fingerprints = {entry.fingerprint for entry in self._subsets["train"]}
        leaked = {entry.fingerprint for entry in self._subsets[subset]} & (
            trained_fingerprints - train_fingerprints
        )
        if leaked and all(entry.fingerprint in leaked for entry in self._subsets[subset]):
            _print_warning(
                f"the model was trained on all {subset} images, so its metrics are optimistic"
            )
        elif leaked:
            self._subsets["train"] += [
                entry for entry in self._subsets[subset] if entry.fingerprint in leaked
            ]
            self._subsets[subset] = [
                entry for entry in self._subsets[subset] if entry.fingerprint not in leaked
            ]
            _print_warning(
                f"the model was trained on {len(leaked)} of the {subset} images: they are left out"
            )

    def get_split_entries(self, name: Split) -> list[ImageEntry]:
        """Return the entries of a split. A single held-out subset serves as validation and test."""
        subsets = self._subsets
        if self._use_all_images:
            return self._entries
        if name in ("validation", "test"):
            entries = subsets[name] or subsets["validation"] or subsets["test"]
        else:
            entries = subsets["train"]
        if not entries:
            raise InputError(f"{self._root}: too few images for a {name} split")
        return entries

    def iter_training_samples(self, seed: int, step: int) -> Iterator[Sample]:
        rng, entries = np.random.default_rng([seed, step]), self.get_split_entries("train")
        background = (self.spec.fitting or LetterboxConfig()).ground
        while True:
            for index in rng.permutation(len(entries)):
                yield augment_sample(
                    mask_ignored_regions(self._load_sample(entries[index].path)), background, rng
                )

    def iter_split_samples(self, name: Split, seed: int) -> Iterator[Sample]:
        entries = self.get_split_entries(name)
        return (
            self._load_sample(entries[index].path)
            for index in np.random.default_rng(seed).permutation(len(entries))
        )
