"""A process pool with one worker pinned to each core."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.queues import SimpleQueue
from typing import Literal

MAX_WORKERS = 8  # a worker can use 300 MB


def get_usable_cores(max_count: int | None) -> list[int]:
    return sorted(os.sched_getaffinity(0), reverse=True)[:max_count]


def _init_worker(free_cores: SimpleQueue[int]) -> None:
    """Pin this worker to one core, and make it exit when its parent does."""
    os.sched_setaffinity(0, {free_cores.get()})
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def wait_for_parent_exit() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()


def create_process_pool(
    cores: Sequence[int], start_method: Literal["fork", "spawn"]
) -> ProcessPoolExecutor:
    """Create one worker per core in `cores`.

    "fork" avoids repeating the imports, but is safe only before any thread or engine has started.
    """
    context = multiprocessing.get_context(start_method)
    free_cores: SimpleQueue[int] = context.SimpleQueue()
    for core in cores:
        free_cores.put(core)
    return ProcessPoolExecutor(len(cores), context, _init_worker, (free_cores,))
