"""Exports a device's reviewed alarms as a data set in YOLO format."""

from collections import Counter
from contextlib import closing
from pathlib import Path

from calib.datasets.labels.yolo import write_yolo
from calib.datasets.reviewed import ReviewedDataset
from edge.app.config import load_config
from edge.daemon.engine_loader import EngineLoader
from edge.journal.reader import open_journal


def export_reviewed_alarms(config_path: Path, output_directory: Path) -> Counter[str]:
    """Return the number of findings for each of "confirmed", "false" and "left out"."""
    config = load_config(config_path)
    loader = EngineLoader(config)
    with (
        open_journal(config.journal) as journal,
        closing(loader.load_slot(loader.slots.read_table().active, "cpu")) as detector,
    ):
        dataset = ReviewedDataset(journal, detector)
        write_yolo(output_directory, dataset.iter_samples(), dataset.spec)
    return dataset.counts
