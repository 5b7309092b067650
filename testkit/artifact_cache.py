"""Expensive test inputs, created once per test run and shared by all of its processes."""

import fcntl
import hashlib
import os
from pathlib import Path

CACHE_DIRECTORY_VARIABLE = "FLAWD_TEST_ARTIFACTS"


def get_or_create_artifact(key, create):
    """Return the bytes that `create()` returned for `repr(key)`. None is not cached."""
    directory = os.environ.get(CACHE_DIRECTORY_VARIABLE)
    if directory is None:  # a benchmark
        return create()
    path = Path(directory, hashlib.sha256(repr(key).encode()).hexdigest())
    with path.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not path.exists():
            if (content := create()) is None:
                return None
            path.with_suffix(".partial").write_bytes(content)  # tests kill their child processes
            path.with_suffix(".partial").replace(path)
    return path.read_bytes()
