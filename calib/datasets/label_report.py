"""Prints the counts, warnings and errors of a labelled data set."""

from collections import Counter
from pathlib import Path

from calib.datasets.contact_sheet import get_class_placeholders, render_contact_sheet
from calib.datasets.labels.reader import read_labels
from calib.datasets.quality_checks import check_dataset_quality
from calib.datasets.splits import split_dataset
from edge.app.table_output import print_table
from edge.core.errors import InputError, print_error
from edge.core.image_codec import encode_png


def print_label_report(path: Path, contact_sheet_path: Path | None, as_json: bool) -> bool:
    """Return False if the labels at `path` have errors."""
    annotation_index = read_labels(path)
    entries, splits = list(annotation_index.entries.values()), split_dataset(annotation_index)
    labels = [label for entry in entries for label in entry.labels]
    box_counts = Counter(label.name for label in labels)
    warnings = check_dataset_quality(annotation_index, splits) + annotation_index.warnings
    if contact_sheet_path and entries:
        contact_sheet_path.write_bytes(encode_png(render_contact_sheet(annotation_index)))
        warnings += [
            f"no font has {name}, so the sheet shows {placeholder}: install fonts-noto-cjk"
            for name, placeholder in get_class_placeholders(annotation_index).items()
        ]
    summary = {
        "format": "+".join(annotation_index.formats),
        "images": len(entries),
        "boxes": len(labels),
        "boxes_ignored": sum(not label.is_scored for label in labels),
        "images_without_boxes": sum(not entry.labels for entry in entries),
        "classes": {name: box_counts[name] for name in annotation_index.used_classes},
        "landmarks": annotation_index.landmarks,
        "split": {name: len(subset_entries) for name, subset_entries in splits.subsets.items()},
        "split_by": splits.method,
        "warnings": warnings,
    }
    print_table(summary | {"errors": annotation_index.errors} if as_json else summary, as_json)
    for error_message in annotation_index.errors:
        print_error(InputError(error_message))
    return not annotation_index.errors
