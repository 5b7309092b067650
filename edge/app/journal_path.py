"""Resolves a command's journal argument."""

from pathlib import Path

from edge.app.default_paths import DEFAULT_CONFIG
from edge.journal.schema import JOURNAL_FILE_NAME


def resolve_journal_path(path: Path | None, config_path: Path = DEFAULT_CONFIG) -> Path:
    """`path` is a journal or a state directory. None selects the configuration's journal."""
    if path is None:
        from edge.app.config import load_config

        return load_config(config_path).journal
    return path / JOURNAL_FILE_NAME if path.is_dir() else path
