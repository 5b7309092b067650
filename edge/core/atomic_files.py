"""Atomic file writes that survive a power failure, and quarantine of damaged files."""

import os
from itertools import count
from pathlib import Path


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.part")
    with open(temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    directory_fd = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_fd)
    finally:
        os.close(directory_fd)


def quarantine_file(path: Path, companion_suffixes: tuple[str, ...] = ()) -> Path:
    """Rename `path` to NAME.damaged-N, and return the new path.

    Each file named `path` plus one of `companion_suffixes` is renamed with it.
    """
    candidates = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
    quarantine_path = next(
        candidate for candidate in candidates if not any(path.parent.glob(f"{candidate.name}*"))
    )
    for suffix in companion_suffixes:
        if (companion := Path(f"{path}{suffix}")).exists():
            companion.rename(f"{quarantine_path}{suffix}")
    return path.rename(quarantine_path) if os.path.lexists(path) else quarantine_path
