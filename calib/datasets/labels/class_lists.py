"""The files that name a dataset's classes and landmarks, and the index of each class."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

import yaml

from calib.datasets.annotation_index import AnnotationIndex, normalise_class_name
from calib.datasets.labels.labelme import IGNORE_LABEL
from calib.datasets.labels.text import (
    collect_errors,
    create_field_error,
    read_decoded_text,
    read_lines,
)
from edge.core.errors import InputError

LANDMARK_FILE = "landmarks.txt"
PLACEHOLDER_NAMES = (IGNORE_LABEL, "_background_", "__background__")
_NAME_FILES = {"classes.txt", "_classes.txt", "predefined_classes.txt", "class_names.txt"}
_NAME_FILES |= {"labels.txt", "label_list.txt", "_darknet.labels"}

Numbering = dict[int, str]  # Class names by index.


@dataclass(frozen=True, eq=False)
class ClassList:
    path: Path
    numberings: tuple[Numbering, ...]  # One for each convention of `_assign_indices`.
    table: dict[str, object]  # The other keys of a data.yaml.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.numberings[0].values())


def is_class_list(path: Path) -> bool:
    return path.name.lower() in _NAME_FILES or path.suffix.lower() in (".yaml", ".yml", ".names")


def _is_class_name(line: str) -> bool:
    return line not in ("", *PLACEHOLDER_NAMES) and not line.startswith("# ")


def _assign_indices(lines: Sequence[str]) -> tuple[Numbering, ...]:
    """Number a text file's classes by each convention for lines that name no class.

    Darknet, Label Studio and LabelImg's writer count every line. LabelImg's reader skips leading
    blank lines, as LabelMe skips a leading `__ignore__`. CVAT skips all blank lines.
    """
    conventions = (
        lines,
        dropwhile(lambda line: line in ("", IGNORE_LABEL), lines),
        filter(_is_class_name, lines),
    )
    return tuple(
        {index: line for index, line in enumerate(counted_lines) if _is_class_name(line)}
        for counted_lines in conventions
    )


def _check_names(path: Path, numbered_names: Sequence[tuple[int, str]]) -> None:
    """Require at least one (line number, name) pair, and no repeated name."""
    if not numbered_names:
        raise InputError(f"{path}: no class names; it must list the classes")
    line_numbers: dict[str, int] = {}
    for line_number, name in numbered_names:
        if name in line_numbers:
            expected = f"a unique name, but line {line_numbers[name]} has it too"
            raise create_field_error(f"{path}: line {line_number}", "class name", name, expected)
        line_numbers[name] = line_number


def _read_yaml_names(path: Path, root: yaml.Node, class_count: object) -> Numbering:
    """Read `names` from the node tree, which keeps line numbers and duplicate keys."""
    *duplicates, node = (value for key, value in root.value if key.value == "names")
    location = f"{path}: line {node.start_mark.line + 1}"
    if duplicates:
        raise InputError(f"{location}: names is defined twice; expected one definition")
    if isinstance(node, yaml.ScalarNode):
        raise create_field_error(location, "names", node.value, "a list or mapping of class names")
    is_mapping = isinstance(node, yaml.MappingNode)
    items = [(key.value, item) for key, item in node.value] if is_mapping else enumerate(node.value)
    names: Numbering = {}
    numbered_names = []
    for key, item in items:
        line_number = item.start_mark.line + 1
        item_location = f"{path}: line {line_number}"
        if not str(key).isdecimal() or int(key) in names:
            raise create_field_error(item_location, "names key", key, "a unique class index")
        if not isinstance(item, yaml.ScalarNode):
            raise InputError(f"{item_location}: names[{key}] is a {item.id}; expected a class name")
        names[int(key)] = normalise_class_name(item.value)
        numbered_names.append((line_number, normalise_class_name(item.value)))
    _check_names(path, [pair for pair in numbered_names if pair[1]])
    if class_count and class_count not in (str(len(names)), str(max(names) + 1)):
        raise create_field_error(str(path), "nc", class_count, f"{len(names)}, the length of names")
    return {index: name for index, name in sorted(names.items()) if name}


def _read_class_list(path: Path) -> ClassList | None:
    if path.suffix.lower() not in (".yaml", ".yml"):
        lines = list(map(normalise_class_name, read_lines(path)))
        _check_names(path, [pair for pair in enumerate(lines, 1) if _is_class_name(pair[1])])
        return ClassList(path, _assign_indices(lines), {})
    text = read_decoded_text(path)
    # BaseLoader keeps scalars as text, since a class may be named "no" or "007".
    table = yaml.load(text, yaml.BaseLoader)
    root = yaml.compose(text, yaml.BaseLoader)
    if root is None or not isinstance(table, dict) or "names" not in table:
        return None
    names = _read_yaml_names(path, root, table.get("nc"))
    return ClassList(path, (names, names, names), table)


def read_class_lists(annotation_index: AnnotationIndex, files: list[Path]) -> list[ClassList]:
    """Read the class lists among `files`, ordered by directory depth."""
    class_lists = []
    for path in sorted(filter(is_class_list, files), key=lambda path: len(path.parts)):
        with collect_errors(annotation_index, path):
            class_lists.append(_read_class_list(path))
    return [class_list for class_list in class_lists if class_list]


def select_class_lists(label_path: Path, class_lists: Sequence[ClassList]) -> tuple[ClassList, ...]:
    """Return the lists in the nearest directory at or above `label_path`, or else all lists."""
    for directory in label_path.parents:
        if nearest := tuple(item for item in class_lists if item.path.parent == directory):
            return nearest
    return tuple(class_lists)


def _merge_numberings(class_lists: Sequence[ClassList]) -> list[Numbering]:
    """Return the union of `lists` under each convention by which they agree."""
    numberings: list[Numbering] = []
    conflicts: list[str] = []
    for convention in range(len(class_lists[0].numberings)):
        sources: dict[int, tuple[str, Path]] = {}
        conflict_count = len(conflicts)
        for class_list in class_lists:
            for index, name in class_list.numberings[convention].items():
                first_name, first_path = sources.setdefault(index, (name, class_list.path))
                if first_name.casefold() != name.casefold():
                    conflicts.append(
                        f"{first_path} and {class_list.path} disagree: class {index} is "
                        f"{first_name!r} in the first and {name!r} in the second"
                    )
        if len(conflicts) == conflict_count:
            numberings.append({index: name for index, (name, _) in sources.items()})
    if not numberings:
        raise InputError(conflicts[0])
    return numberings


def resolve_numbering(
    annotation_index: AnnotationIndex,
    class_lists: Sequence[ClassList],
    used_indices: Collection[int],
) -> Numbering:
    """Return the numbering that names all `used_indices`, or raise if several do and they differ.

    If none names them all, return the first, so that the caller reports each unnamed index.
    """
    numberings = _merge_numberings(class_lists)
    indices = sorted(set(used_indices) & set().union(*numberings))
    selected, *alternatives = [
        numbering for numbering in numberings if numbering.keys() >= set(indices)
    ] or numberings[:1]
    path = next(
        (item.path for item in class_lists if item.numberings[0] != item.numberings[-1]), None
    )
    if not path:
        return selected
    line_number, line = next(
        pair
        for pair in enumerate(read_lines(path), 1)
        if not _is_class_name(normalise_class_name(pair[1]))
    )
    location = f"{path}: line {line_number} is {repr(line) if line else 'blank'}"
    for alternative in alternatives:
        for index in indices:
            if selected[index].casefold() != alternative[index].casefold():
                raise InputError(
                    f"{location}, and tools disagree on whether such a line has an index: class "
                    f"{index} is {selected[index]!r} if it has, and {alternative[index]!r} if not. "
                    "Write a class name on that line, or delete the line"
                )
    if selected is not numberings[0]:
        mapping = ", ".join(f"{index}={selected[index]}" for index in indices)
        annotation_index.warnings.append(
            f"{location} and is skipped, since only then has every used index a name: {mapping}"
        )
    return selected


def read_landmarks(annotation_index: AnnotationIndex) -> None:
    classes_by_key = {name.casefold(): name for name in annotation_index.classes}
    if isinstance(metadata_landmarks := annotation_index.metadata.get("landmarks"), list):
        annotation_index.landmarks += map(normalise_class_name, metadata_landmarks)
    for path in annotation_index.file_index.files:
        if path.name.lower() == LANDMARK_FILE:
            with collect_errors(annotation_index, path):
                for line_number, name in enumerate(map(normalise_class_name, read_lines(path)), 1):
                    if name.casefold() in classes_by_key:
                        annotation_index.landmarks.append(classes_by_key[name.casefold()])
                    elif name:
                        raise InputError(
                            f"{path}: line {line_number}: the dataset has no class {name!r}; "
                            f"expected one of {annotation_index.classes}"
                        )
