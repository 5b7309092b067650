"""Warnings about data set properties that degrade training or bias its metrics."""

from __future__ import annotations

import re
from collections import Counter

from calib.datasets.annotation_index import AnnotationIndex
from calib.datasets.labels.class_lists import LANDMARK_FILE
from calib.datasets.splits import PREDEFINED_SPLIT_METHOD, DatasetSplit

MIN_BOXES_PER_CLASS = 10
_LANDMARK_NAME = re.compile(
    r"((normal|sound|bolt|screw|plate|rail)[ _-]?)*(hole|joint|weld)s?|螺孔|接头|焊缝|стык", re.I
)


def _check_splits(splits: DatasetSplit, classes: list[str]) -> list[str]:
    warnings = []
    for subset, entries in splits.subsets.items():
        present_classes = {name for entry in entries for name in entry.class_names}
        if not entries:
            suffix = (
                ", so one split serves both" if splits.method == PREDEFINED_SPLIT_METHOD else ""
            )
            warnings.append(f"there is no {subset} split{suffix}")
        elif missing_classes := [name for name in classes if name not in present_classes]:
            warnings.append(f"the {subset} split has no box of {', '.join(missing_classes)}")
    train_fingerprints = {entry.fingerprint for entry in splits.subsets["train"] if entry.labels}
    held_out = splits.subsets["validation"] + splits.subsets["test"]
    if copies := [entry.path for entry in held_out if entry.fingerprint in train_fingerprints]:
        warnings.append(f"{len(copies)} held-out images are in training too, such as {copies[0]}")
    if "neighbouring" in splits.method:
        warnings.append(f"it is split into {splits.method}, so its metrics may be optimistic")
    return warnings


def check_dataset_quality(annotation_index: AnnotationIndex, splits: DatasetSplit) -> list[str]:
    entries, warnings = annotation_index.entries.values(), []
    landmarks = set(annotation_index.landmarks)
    if all(set(entry.class_names) - landmarks for entry in entries):
        warnings.append("no image is free of flaws, so false alarms are not trained or measured")
    if blank_paths := [entry.path for entry in entries if entry.is_blank and entry.labels]:
        warnings.append(
            f"{len(blank_paths)} images with boxes are blank or transparent: {blank_paths[0]}"
        )
    counts = Counter(name for entry in entries for name in entry.class_names)
    warnings += [
        f"class {name} has only {count} boxes"
        for name, count in counts.items()
        if count < MIN_BOXES_PER_CLASS
    ]
    warnings += [
        f"class {name} will alarm: if it is not a flaw, "
        f"list it in {annotation_index.root / LANDMARK_FILE}"
        for name in counts
        if _LANDMARK_NAME.fullmatch(name) and name not in landmarks
    ]
    return warnings + _check_splits(splits, list(counts))
