"""Runs `flawd scan` over several files in parallel, and prints the results in input order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from edge.app.process_pool import MAX_WORKERS, create_process_pool, get_usable_cores
from edge.core.errors import print_error

MIN_FILES_PER_WORKER = 2  # a single large file is faster with all cores working on it
ScanOutput = Iterable[str | Exception]


class ScanJob(NamedTuple):
    source: str
    report_stem: Path | None  # the report's path, without a suffix


ScanFunction = Callable[[str, Path | None], ScanOutput]
# Workers inherit this through fork, because a scanner cannot be pickled.
_worker_scan_functions: list[ScanFunction] = []


def create_scan_jobs(files: Sequence[str], report_directory: Path | None) -> list[ScanJob]:
    jobs, used_names = [], set[str]()
    next_number = defaultdict[str, Iterator[int]](lambda: count(2))
    for source in files:
        name = stem = Path(source).stem
        while name in used_names:
            name = f"{stem}-{next(next_number[stem])}"
        used_names.add(name)
        jobs.append(ScanJob(source, report_directory and report_directory / name))
    return jobs


def _run_worker_job(job: ScanJob) -> ScanOutput:
    return list(_worker_scan_functions[-1](*job))


def _scan_in_parallel(
    scan: ScanFunction, jobs: Sequence[ScanJob], cores: Sequence[int]
) -> Iterator[ScanOutput]:
    """Yield each job's output in order. Stop early if a worker dies, as in an OOM kill."""
    _worker_scan_functions.append(scan)
    pool = create_process_pool(cores, "fork")
    try:
        with suppress(BrokenProcessPool):
            yield from pool.map(_run_worker_job, jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def _iter_scan_outputs(
    scan: ScanFunction, jobs: Sequence[ScanJob], may_fork: bool
) -> Generator[ScanOutput, None, None]:
    cores, completed_count = (
        get_usable_cores(min(MAX_WORKERS, len(jobs) // MIN_FILES_PER_WORKER)),
        0,
    )
    if may_fork and len(cores) > 1:
        for output in _scan_in_parallel(scan, jobs, cores):
            completed_count += 1
            yield output
    yield from (scan(*job) for job in jobs[completed_count:])


def print_scans(scan: ScanFunction, jobs: Sequence[ScanJob], may_fork: bool) -> bool:
    """Return whether every file was analysed. An invalid file does not stop the others."""
    all_succeeded = True
    with closing(_iter_scan_outputs(scan, jobs, may_fork)) as results:
        for line in chain.from_iterable(results):
            if isinstance(line, Exception):
                print_error(line)
                all_succeeded = False
            else:
                print(line)
    return all_succeeded
