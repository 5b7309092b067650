"""Splits a data set into training, validation and test: as predefined, or 6:2:2 by recording."""

from __future__ import annotations

import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from calib.datasets.annotation_index import AnnotationIndex, ImageEntry
from calib.datasets.file_index import SUBSETS, Subset, remove_upload_prefix
from edge.files.images import get_natural_sort_key

SPLIT_FRACTIONS: dict[Subset, float] = {"train": 0.6, "test": 0.2, "validation": 0.2}
# With fewer recordings, they are chunked if a split would otherwise lack a class.
MIN_RECORDING_COUNT = 5
CHUNKS_PER_RECORDING = 5
SPLIT_ATTEMPT_COUNT = 30
PREDEFINED_SPLIT_METHOD = "the set's own"
EntryGroup = list[ImageEntry]
EntriesBySubset = dict[Subset, list[ImageEntry]]


@dataclass(frozen=True)
class DatasetSplit:
    subsets: EntriesBySubset
    method: str


def infer_recording_name(entry: ImageEntry) -> str:
    """Return the image's stem without its last number and any Roboflow or Windows copy suffix."""
    stem = re.sub(r"_[a-zA-Z]+\.rf\.\w+$| - Copy( \(\d+\))?$", "", entry.path.stem)
    return re.sub(r"[\s_-]*\(?\d+\)?(?=\D*$)", "", remove_upload_prefix(stem)).casefold()


def _group_entries(
    entries: Iterable[ImageEntry], key: Callable[[ImageEntry], Hashable]
) -> list[EntryGroup]:
    groups: dict[Hashable, EntryGroup] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: get_natural_sort_key(entry.path.as_posix())):
        groups[key(entry)].append(entry)
    return list(groups.values())


def group_by_recording(entries: Sequence[ImageEntry]) -> list[EntryGroup]:
    """Group by name, and also by directory if names alone do not distinguish the recordings.

    The directory is not used by default, since one recording may be sorted into class directories.
    """
    groups_by_name = _group_entries(entries, infer_recording_name)
    has_duplicate_names = len({entry.path.name for entry in entries}) < len(entries)
    if has_duplicate_names or len(groups_by_name) < len(SUBSETS):
        return _group_entries(
            entries, lambda entry: (entry.path.parent, infer_recording_name(entry))
        )
    return groups_by_name


def _count_classes(entries: Iterable[ImageEntry]) -> Counter[str]:
    return Counter(name for entry in entries for name in dict.fromkeys(entry.class_names))


def _are_named_by_class(groups: Sequence[EntryGroup]) -> bool:
    """Return whether most groups are named after their dominant class, or no two share one."""

    def normalise_name(text: str) -> str:
        return re.sub(r"[\W_]", "", text.casefold())

    dominant_classes = [
        (group[0], name) for group in groups for name, _ in _count_classes(group).most_common(1)
    ]
    match_count = sum(
        normalise_name(name)
        in (normalise_name(infer_recording_name(entry)), normalise_name(entry.path.parent.name))
        for entry, name in dominant_classes
    )
    has_distinct_classes = len({name for _, name in dominant_classes}) == len(dominant_classes) > 1
    return 2 * match_count > len(dominant_classes) or has_distinct_classes


def _split_into_chunks(group: EntryGroup) -> list[EntryGroup]:
    """Split a recording into chunks of consecutive images. Copies of an image stay together."""
    originals = _group_entries(group, lambda entry: re.split(r"\.rf\.| - Copy", entry.path.stem)[0])
    chunks: dict[int, EntryGroup] = defaultdict(list)
    for index, copies in enumerate(originals):
        chunks[index * CHUNKS_PER_RECORDING // len(originals)] += copies
    return list(chunks.values())


def _count_missing_classes(subsets: EntriesBySubset, classes: Iterable[str]) -> tuple[int, int]:
    """Return the number of classes missing from training, and the total over all subsets."""
    missing = {
        subset: set(classes) - set(_count_classes(entries)) for subset, entries in subsets.items()
    }
    return len(missing["train"]), sum(map(len, missing.values()))


def _assign_groups(groups: Sequence[EntryGroup], rng: random.Random) -> EntriesBySubset:
    """Assign groups to subsets by iterative stratification.

    Classes are processed rarest first. Each group goes to a subset that lacks the class, or else to
    the one with the largest deficit.
    """
    remaining = [(group, _count_classes(group) + Counter({"": len(group)})) for group in groups]
    rng.shuffle(remaining)
    totals: Counter[str] = Counter()
    for _, counts in remaining:
        totals.update(counts)
    assigned_counts = {subset: Counter[str]() for subset in SPLIT_FRACTIONS}
    subsets: EntriesBySubset = {subset: [] for subset in SUBSETS}
    for name in sorted(totals, key=lambda name: (not name, totals[name])):
        for group, counts in remaining:
            if counts[name]:
                deficits = {
                    subset: (
                        not assigned_counts[subset][name],
                        fraction * totals[name] - assigned_counts[subset][name],
                    )
                    for subset, fraction in SPLIT_FRACTIONS.items()
                }
                subset = max(deficits, key=deficits.__getitem__)
                subsets[subset] += group
                assigned_counts[subset].update(counts)
        remaining = [(group, counts) for group, counts in remaining if not counts[name]]
    return subsets


def _find_best_assignment(groups: Sequence[EntryGroup]) -> EntriesBySubset:
    classes = _count_classes(entry for group in groups for entry in group)
    image_count = sum(map(len, groups))

    def compute_cost(subsets: EntriesBySubset) -> tuple[tuple[int, int], float]:
        size_error = sum(
            abs(len(subsets[subset]) - fraction * image_count)
            for subset, fraction in SPLIT_FRACTIONS.items()
        )
        return _count_missing_classes(subsets, classes), size_error

    # With many recordings, a single assignment is already balanced.
    attempt_count = SPLIT_ATTEMPT_COUNT if len(groups) < 10 * SPLIT_ATTEMPT_COUNT else 1
    return min(
        (_assign_groups(groups, random.Random(seed)) for seed in range(attempt_count)),
        key=compute_cost,
    )


def _split_by_recording(entries: Sequence[ImageEntry]) -> DatasetSplit:
    groups = group_by_recording(entries)
    recording_subsets = _find_best_assignment(groups)
    if all(recording_subsets.values()) and not any(
        _count_missing_classes(recording_subsets, _count_classes(entries))
    ):
        return DatasetSplit(recording_subsets, f"{len(groups)} recordings, each kept whole")
    if _are_named_by_class(groups):
        reason = "the files are named for their class"
    elif len(groups) < MIN_RECORDING_COUNT:
        reason = f"too few recordings ({len(groups)})"
    else:
        return DatasetSplit(recording_subsets, f"{len(groups)} recordings, each kept whole")
    chunks = [chunk for group in groups for chunk in _split_into_chunks(group)]
    return DatasetSplit(_find_best_assignment(chunks), f"runs of neighbouring images: {reason}")


def split_dataset(annotation_index: AnnotationIndex) -> DatasetSplit:
    entries = list(annotation_index.entries.values())
    predefined: EntriesBySubset = {
        subset: [entry for entry in entries if entry.subset == subset] for subset in SUBSETS
    }
    unassigned = [entry for entry in entries if not entry.subset]
    if not (
        (predefined["train"] or unassigned) and (predefined["validation"] or predefined["test"])
    ):
        return _split_by_recording(entries)
    if not predefined["train"]:  # Only the held-out subsets are predefined.
        if not _count_classes(unassigned):
            return _split_by_recording(entries)
        return DatasetSplit(predefined | {"train": unassigned}, PREDEFINED_SPLIT_METHOD)
    unassigned_subsets = _split_by_recording(unassigned).subsets
    for subset in SUBSETS:  # Unassigned images never create a subset that is not predefined.
        predefined[subset if predefined[subset] else "train"] += unassigned_subsets[subset]
    return DatasetSplit(predefined, PREDEFINED_SPLIT_METHOD)
