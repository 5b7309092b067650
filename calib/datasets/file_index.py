"""Indexes the files of a data set, and resolves the image that a label refers to."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Literal

from edge.core.errors import InputError
from edge.files.images import IMAGE_SUFFIXES, is_image

Subset = Literal["train", "validation", "test"]
SUBSETS: tuple[Subset, ...] = ("train", "validation", "test")
_SUBSETS_BY_WORD: dict[str, Subset] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_NEUTRAL_WORDS = {"", "image", "images", "label", "labels", "annotation", "annotations", "coco"}
_NEUTRAL_WORDS |= {"instances", "obj", "data", "set"}


@cache
def infer_subset(*names: str) -> Subset | None:
    """Return the subset of the last matching name, such as val, train2017 or instances_test.

    A name with other words, such as test_track, does not match.
    """
    for name in reversed(names):
        words = set(re.split(r"[^a-z]+", re.sub(r"20\d\d", "", name.lower()))) - _NEUTRAL_WORDS
        has_number = re.search(r"\d", re.sub(r"20\d\d", "", name))
        if len(words) == 1 and not has_number and (subset := _SUBSETS_BY_WORD.get(words.pop())):
            return subset
    return None


def _iter_files(root: Path) -> Iterator[Path]:
    """Yield the non-hidden files under `root`, following each directory symlink once."""
    resolved_root, visited = root.resolve(), set()
    for directory, directories, names in os.walk(root, followlinks=True):
        resolved = Path(directory).resolve()
        is_alias = (
            Path(directory).is_symlink()
            and Path(directory) != root
            and resolved_root in resolved.parents
        )
        if resolved in visited or is_alias:
            directories.clear()
            continue
        visited.add(resolved)
        directories[:] = [name for name in directories if not name.startswith((".", "__MACOSX"))]
        yield from (Path(directory, name) for name in names if not name.startswith("."))


def remove_upload_prefix(stem: str) -> str:
    """Remove Label Studio's prefix of 8 hex digits. A prefix of 8 decimal digits is a date."""
    return re.sub(r"^(?!\d{8})[0-9a-f]{8}-", "", stem)


def _normalise_stem(stem: str) -> str:
    return stem.casefold().replace(" ", "_")


class FileIndex:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.files = sorted(filter(Path.is_file, _iter_files(root)))
        self.images = list(filter(is_image, self.files))
        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        self._images_by_location: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        # The keys are the name of an ancestor directory, and then the stem.
        self._images_by_ancestor: dict[str, dict[str, list[Path]]] = {}
        for path in self.images:
            stem = _normalise_stem(path.stem)
            self._images_by_stem[stem].append(path)
            self._images_by_location[path.parent, stem].append(path)
            for directory in set(map(str.casefold, self.get_directory_names(path))):
                self._images_by_ancestor.setdefault(directory, {}).setdefault(stem, []).append(path)
        self._self_labelled_directories = {
            (file.parent, file.suffix.lower())
            for file in self.files
            if self._find_sibling_images(file)
        }

    def _find_sibling_images(self, file: Path) -> list[Path]:
        return self._images_by_location.get((file.parent, _normalise_stem(file.stem)), [])

    def filter_by_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def get_directory_names(self, path: Path) -> tuple[str, ...]:
        return path.parts[len(self._root.parts) : -1]

    def _extract_stem(self, stated_name: str) -> str:
        path = PureWindowsPath(stated_name.strip())
        stem = _normalise_stem(path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name)
        return stem if stem in self._images_by_stem else remove_upload_prefix(stem)

    def find_images_by_name(self, stated_name: str) -> list[Path]:
        return self._images_by_stem.get(self._extract_stem(stated_name), [])

    def _find_in_directories(self, stated_name: str, directory_names: Sequence[str]) -> list[Path]:
        """Return the images named `stated_name`, narrowed by `directory_names`.

        If any image is under a directory with the last of those names, a match must be too.
        """
        stem = self._extract_stem(stated_name)
        stem_tables = [self._images_by_ancestor.get(name.casefold()) for name in directory_names]
        if stem_tables and stem_tables[-1] and stem not in stem_tables[-1]:
            return []
        candidate_lists = [
            stem_table[stem]
            for stem_table in reversed(stem_tables)
            if stem_table and stem in stem_table
        ]
        return min(candidate_lists, key=len, default=self.find_images_by_name(stated_name))

    def resolve_image(self, label_path: Path, stated_name: str, subset: str = "") -> Path:
        """Return the image that a multi-image label file refers to as `stated_name`."""
        path_parts = PureWindowsPath(stated_name.strip()).parts
        for directory in (label_path.parent, self._root):
            if (
                exact_matches := self._find_sibling_images(directory.joinpath(*path_parts))
                if path_parts[1:]
                else []
            ):
                return self._select_nearest_image(label_path, stated_name, exact_matches)
        subset = subset or label_path.stem.removeprefix("instances_")
        image_paths = self._find_in_directories(stated_name, path_parts[:-1])
        if len(image_paths) > 1:
            in_subset = self._images_by_ancestor.get(subset.casefold(), {}).get(
                self._extract_stem(stated_name), []
            )
            image_paths = [path for path in image_paths if path in in_subset] or image_paths
        if not image_paths:
            raise InputError(f"{label_path}: its image {stated_name} is missing")
        return self._select_nearest_image(label_path, stated_name, image_paths)

    def resolve_paired_image(self, label_path: Path, stated_name: str = "") -> Path:
        """Return the image of a per-image label file.

        Files are often copied and renamed, so the label file's name takes precedence over
        `stated_name`.
        """
        if siblings := self._find_sibling_images(label_path):
            return self._select_nearest_image(label_path, stated_name, siblings)
        for name in (label_path.stem, stated_name):
            candidates = self._find_in_directories(name, self.get_directory_names(label_path))
            if eligible := [path for path in candidates if self._can_pair(path, label_path)]:
                return self._select_nearest_image(label_path, stated_name, eligible)
        raise InputError(f"{label_path}: its image {label_path.stem} is missing")

    def _can_pair(self, image_path: Path, label_path: Path) -> bool:
        """Reject an image in another subset, or in another directory that has its own labels."""
        subsets = {
            infer_subset(*self.get_directory_names(path)) for path in (image_path, label_path)
        } - {None}
        has_sibling_labels = (
            image_path.parent,
            label_path.suffix.lower(),
        ) in self._self_labelled_directories
        return image_path.parent == label_path.parent or not (
            len(subsets) > 1 or has_sibling_labels
        )

    def _select_nearest_image(
        self, label_path: Path, stated_name: str, image_paths: list[Path]
    ) -> Path:
        if len(image_paths) == 1:
            return image_paths[0]
        stated_path = PureWindowsPath(stated_name.strip())

        def count_shared_names(image_path: Path, names: Iterable[str]) -> int:
            return len(
                {*map(str.casefold, names)}
                & {*map(str.casefold, self.get_directory_names(image_path))}
            )

        def compute_distance(image_path: Path) -> tuple[int, ...]:
            return (
                -count_shared_names(
                    image_path, (*self.get_directory_names(label_path), label_path.stem)
                ),
                -count_shared_names(image_path, stated_path.parent.parts),
                image_path.name.casefold() != stated_path.name.casefold(),
                infer_subset(*self.get_directory_names(image_path))
                != infer_subset(*self.get_directory_names(label_path), label_path.stem),
                not any("image" in name.lower() for name in self.get_directory_names(image_path)),
                len(image_path.parts),
            )

        first, *others = sorted(image_paths, key=compute_distance)
        if others and compute_distance(first) == compute_distance(others[0]):
            raise InputError(
                f"{label_path}: its image is ambiguous: it may be {first} or {others[0]}"
            )
        return first
