"""Runs a re-analysis on local cores or on a Dask cluster, and prints the changes."""

import sys
from pathlib import Path

from edge.app.journal_path import resolve_journal_path
from edge.core.errors import escape_unprintable
from edge.reanalysis.analysis import AnalysisConfig
from edge.reanalysis.batch import ReanalysisBatch, find_default_journal
from edge.reanalysis.executors import run_on_cluster, run_on_cores


def reanalyse_archive(
    paths: list[Path],
    config: AnalysisConfig,
    journal: Path | None,
    scheduler_address: str | None,
    max_workers: int | None,
    as_json: bool,
) -> bool:
    """Return False if a recording failed. `journal` defaults to the one next to `paths[0]`."""
    journal_path = resolve_journal_path(journal) if journal else find_default_journal(paths[0])
    batch = ReanalysisBatch(paths, config, journal_path)
    print(escape_unprintable(f"results go into {journal_path}"), file=sys.stderr)
    jobs = batch.get_pending_jobs()
    batch.store_results(
        run_on_cluster(jobs, scheduler_address)
        if scheduler_address
        else run_on_cores(jobs, max_workers)
    )
    batch.print_changes(as_json)
    return not batch.failed
