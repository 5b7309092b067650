"""Exclusive locking of the state directory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edge.core.errors import InputError


@contextmanager
def lock_state_directory(state_directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `state_directory`, or raise InputError if it is locked.

    A directory that cannot be created or opened is not locked; writes to it raise faults later.
    """
    try:
        state_directory.mkdir(0o750, parents=True, exist_ok=True)
        descriptor = os.open(state_directory, os.O_RDONLY)
    except OSError:
        yield
        return
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{state_directory}: another flawd is using it") from None
        yield
    finally:
        os.close(descriptor)


def restore_file_ownership(state_directory: Path, name_prefix: str = "") -> None:
    """If running as root, give the files to the directory's owner, which runs the daemon."""
    directory_stat = state_directory.stat()
    for _, directories, files, parent_descriptor in (
        os.fwalk(state_directory) if os.geteuid() == 0 else ()
    ):
        for name in (*directories, *files):
            if name.startswith(name_prefix):
                os.chown(
                    name,
                    directory_stat.st_uid,
                    directory_stat.st_gid,
                    dir_fd=parent_descriptor,
                    follow_symlinks=False,
                )
