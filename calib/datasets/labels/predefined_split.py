"""Reads a data set's predefined split from its data.yaml, image lists or directory names."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from calib.datasets.annotation_index import AnnotationIndex
from calib.datasets.file_index import Subset, infer_subset
from calib.datasets.labels.class_lists import ClassList
from calib.datasets.labels.text import collect_errors, read_non_blank_lines


def _match_path_suffix(
    annotation_index: AnnotationIndex, stated_path: str, paths: Collection[Path]
) -> list[Path]:
    """Return the `paths` that share the longest suffix with `stated_path`.

    Only the suffix can match, since `stated_path` refers to the machine of the data set's author.
    """
    expected_parts = [
        name.casefold() for name in PureWindowsPath(stated_path).parts if name not in (".", "..")
    ]
    parts_by_path = {
        path: [name.casefold() for name in path.relative_to(annotation_index.root).parts]
        for path in paths
    }
    for length in range(len(expected_parts), 0, -1):
        matches = [
            path for path in paths if parts_by_path[path][-length:] == expected_parts[-length:]
        ]
        if matches and (length == len(expected_parts) or expected_parts[-length:] != ["images"]):
            return matches
    return []


def _assign_listed_images(annotation_index: AnnotationIndex, file: Path, subset: Subset) -> None:
    with collect_errors(annotation_index, file):
        for line in filter(
            annotation_index.file_index.find_images_by_name, read_non_blank_lines(file)
        ):
            if entry := annotation_index.entries.get(
                annotation_index.file_index.resolve_image(file, line)
            ):
                entry.assign_subset(subset)


def _assign_by_path(annotation_index: AnnotationIndex, stated_path: str, subset: Subset) -> None:
    if stated_path.lower().endswith(".txt"):
        for file in _match_path_suffix(
            annotation_index, stated_path, annotation_index.file_index.filter_by_suffix(".txt")
        ):
            _assign_listed_images(annotation_index, file, subset)
        return
    directories = {parent for path in annotation_index.entries for parent in path.parents}
    matched_directories = set(
        _match_path_suffix(
            annotation_index,
            stated_path,
            directories - {annotation_index.root, *annotation_index.root.parents},
        )
    )
    for entry in annotation_index.entries.values():
        if matched_directories.intersection(entry.path.parents):
            entry.assign_subset(subset)


def _assign_by_list_files(annotation_index: AnnotationIndex) -> None:
    """Assign subsets from files such as train.txt. VOC keeps its detection lists in Main."""
    file_index = annotation_index.file_index
    subsets_by_file = {
        file: subset
        for file in file_index.filter_by_suffix(".txt")
        if (subset := infer_subset(file.stem)) and not file_index.find_images_by_name(file.stem)
    }
    for file in [
        file for file in subsets_by_file if file.parent.name.lower() == "main"
    ] or subsets_by_file:
        _assign_listed_images(annotation_index, file, subsets_by_file[file])


def _drop_duplicate_originals(annotation_index: AnnotationIndex) -> None:
    """Drop unassigned images that have a copy in a subset, as a copying split tool leaves them."""
    split_fingerprints = {
        entry.fingerprint for entry in annotation_index.entries.values() if entry.subset
    }
    originals = [
        entry.path
        for entry in annotation_index.entries.values()
        if not entry.subset and entry.fingerprint in split_fingerprints
    ]
    for path in originals:
        del annotation_index.entries[path]
    if originals:
        count, first = len(originals), originals[0]
        annotation_index.warnings.append(
            f"{count} images such as {first} have copies in the split, and are skipped"
        )


def read_predefined_split(annotation_index: AnnotationIndex, class_lists: list[ClassList]) -> None:
    for class_list in class_lists:
        for key, value in class_list.table.items():
            if subset := infer_subset(key):
                for stated_path in value if isinstance(value, list) else [value]:
                    _assign_by_path(annotation_index, str(stated_path), subset)
    if not any(entry.subset for entry in annotation_index.entries.values()):
        _assign_by_list_files(annotation_index)
    for entry in annotation_index.entries.values():
        entry.subset = entry.subset or infer_subset(
            *annotation_index.file_index.get_directory_names(entry.path)
        )
    _drop_duplicate_originals(annotation_index)
