"""Classifies images without boxes as flaw-free or excluded, with a warning in both cases."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

from calib.datasets.annotation_index import AnnotationIndex, compute_image_fingerprint
from calib.datasets.file_index import infer_subset
from calib.datasets.labels.text import collect_errors

_FLAW_FREE_NAME = re.compile(
    r"(sound|good|ok|normal|clean|negative|background|none|(flaw|defect) ?free|no ?(flaw|defect))s?"
    r"( (image|picture|scan|sample|rail|wheel)s?)?"
)
_NON_SCAN_DIRECTORY = re.compile(
    r"mask|segmentation|thumb|preview|visuali|\bvi[sz]\b|predict|unlabel|todo"
)
FLAW_FREE_OUTCOME = "count as flaw-free"


def _normalise_words(name: str) -> str:
    return re.sub(r"[\W\d_]+", " ", name.lower()).strip()


def is_flaw_free_name(name: str) -> bool:
    return bool(_FLAW_FREE_NAME.fullmatch(_normalise_words(name)))


class _UnlabelledImageClassifier:
    def __init__(self, annotation_index: AnnotationIndex, has_per_image_labels: bool) -> None:
        self._file_index = annotation_index.file_index
        self._has_per_image_labels = has_per_image_labels
        self._labelled_directories = {image_path.parent for image_path in annotation_index.entries}
        self._labelled_parents = {directory.parent for directory in self._labelled_directories}
        self._labelled_subsets = {
            infer_subset(*self._file_index.get_directory_names(image_path))
            for image_path in annotation_index.entries
        }
        self._table_directories = {
            table.parent for table in self._file_index.filter_by_suffix(".csv", ".xlsx")
        }
        self._flawed_fingerprints = {
            entry.fingerprint for entry in annotation_index.entries.values() if entry.labels
        }

    def classify_image(self, image_path: Path) -> str:
        """Return the outcome for an image without labels, as the predicate of a warning."""
        directory_names = self._file_index.get_directory_names(image_path)
        directory = image_path.parent
        if any(map(is_flaw_free_name, directory_names)):
            return FLAW_FREE_OUTCOME
        if not self._has_per_image_labels:
            return "are left out, since the label file does not list them"
        if directory in self._labelled_directories:
            return FLAW_FREE_OUTCOME
        if (subset := infer_subset(*directory_names)) and subset not in self._labelled_subsets:
            return f"are left out, since nothing in the {subset} split is labelled"
        if directory in self._table_directories:
            return "are left out, since a table in their directory may contain their labels"
        if compute_image_fingerprint(image_path) in self._flawed_fingerprints:
            return "are left out, as copies of labelled images"
        if directory.parent in self._labelled_parents and not _NON_SCAN_DIRECTORY.search(
            _normalise_words(directory.name)
        ):
            return FLAW_FREE_OUTCOME
        return "are left out: if they are flaw-free, put them in a directory named sound"


def classify_unlabelled_images(
    annotation_index: AnnotationIndex, has_per_image_labels: bool
) -> None:
    """Add the flaw-free images to the index, and warn about each group of unlabelled images.

    In formats with one label file per image, tools write no file for an image without boxes.
    """
    classifier = _UnlabelledImageClassifier(annotation_index, has_per_image_labels)
    paths_by_outcome = defaultdict(list)
    for image_path in annotation_index.file_index.images:
        entry = annotation_index.entries.get(image_path)
        if not entry:
            paths_by_outcome[classifier.classify_image(image_path)].append(image_path)
        elif not entry.labels and not all(map(is_flaw_free_name, entry.tags)):
            paths_by_outcome["are left out, since a tag on them may name a flaw"].append(image_path)
            del annotation_index.entries[image_path]
    for image_path in paths_by_outcome.get(FLAW_FREE_OUTCOME, ()):
        with collect_errors(annotation_index, image_path):
            annotation_index.ensure_entry(image_path)
    for outcome, image_paths in paths_by_outcome.items():
        directories = list(dict.fromkeys(str(image_path.parent) for image_path in image_paths))
        location = ", ".join(directories[:3]) + (" and more" if directories[3:] else "")
        annotation_index.warnings.append(
            f"{len(image_paths)} images in {location} have no labels and {outcome}"
        )
