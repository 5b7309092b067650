"""Executors for re-analysis jobs. Each yields every job once, with its result or exception."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool

from edge.app.process_pool import create_process_pool, get_usable_cores
from edge.core.errors import InputError, format_error
from edge.journal.run_import import RunBatch
from edge.reanalysis.analysis import ReanalysisJob, analyse_recording

ReanalysisResult = tuple[ReanalysisJob, list[RunBatch] | BaseException]
MAX_WORKER_DEATHS = 3  # per job, before the job is reported as failed
CONNECT_TIMEOUT_S, FIRST_WORKER_TIMEOUT_S = 10, 60


def _run_until_pool_breaks(
    pending_jobs: deque[ReanalysisJob], cores: Sequence[int], crash_counts: Counter[str]
) -> Iterator[ReanalysisResult]:
    """Run jobs until none is pending or a worker crashes, which breaks the whole pool.

    The jobs that were running during a crash are requeued, and then run one at a time.
    """
    running: dict[Future[list[RunBatch]], ReanalysisJob] = {}
    with create_process_pool(cores, "spawn") as pool:
        is_broken = False
        while running or (pending_jobs and not is_broken):
            while pending_jobs and not is_broken and len(running) < len(cores):
                if running and any(
                    crash_counts[job.derive_run_id(0)]
                    for job in (pending_jobs[0], *running.values())
                ):
                    break
                try:
                    running[pool.submit(analyse_recording, pending_jobs[0])] = pending_jobs[0]
                    pending_jobs.popleft()
                except BrokenProcessPool:
                    is_broken = True
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, error = running.pop(future), future.exception()
                if isinstance(error, BrokenProcessPool):
                    is_broken = True
                    crash_counts[job.derive_run_id(0)] += 1
                    if crash_counts[job.derive_run_id(0)] < MAX_WORKER_DEATHS:
                        pending_jobs.appendleft(job)
                        continue
                yield job, error or future.result()


def run_on_cores(
    jobs: Sequence[ReanalysisJob], max_workers: int | None
) -> Iterator[ReanalysisResult]:
    cores = get_usable_cores(max_workers)
    pending_jobs, crash_counts = deque(jobs), Counter[str]()
    while pending_jobs:
        yield from _run_until_pool_breaks(pending_jobs, cores, crash_counts)


def run_on_cluster(jobs: Sequence[ReanalysisJob], address: str) -> Iterator[ReanalysisResult]:
    """Run `jobs` on the Dask scheduler at `address`, which retries a job if its worker dies."""
    import distributed

    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{address}: no Dask scheduler answers: {format_error(error)}") from error
    with client:
        try:
            client.wait_for_workers(1, FIRST_WORKER_TIMEOUT_S)
        except TimeoutError:
            raise InputError(f"{address}: the scheduler has no worker") from None
        futures = {client.submit(analyse_recording, job, pure=False): job for job in jobs}
        for future, result in distributed.as_completed(
            futures, loop=client.loop, with_results=True, raise_errors=False
        ):
            # Dask returns a failure as a (type, exception, traceback) tuple.
            yield futures.pop(future), result[1] if isinstance(result, tuple) else result
