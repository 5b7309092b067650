"""One invocation of `flawd reanalyse`: its jobs, its progress and its report of changes."""

from __future__ import annotations

import json
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from edge.core.errors import InputError, escape_unprintable, format_error, print_error
from edge.core.events import ReferenceCheckResult, RunStarted, Verdict
from edge.journal.reader import JournalReader, open_journal
from edge.journal.run_import import store_run_batches
from edge.journal.schema import JOURNAL_FILE_NAME, open_secondary_writer
from edge.reanalysis import archive, run_lookup
from edge.reanalysis.analysis import AnalysisConfig, ReanalysisJob
from edge.reanalysis.changes import BaselineLookup, find_alarm_changes
from edge.reanalysis.executors import ReanalysisResult
from edge.register.materialized_views import refresh_all_views


def find_default_journal(path: Path) -> Path:
    """Return the journal path for `path`.

    For a state directory's `recordings`, this is the daemon's journal. Otherwise the journal is in
    the directory that `path` is, or that contains it.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    directory = (path if path.is_dir() else path.parent).resolve()
    is_in_state_directory = (
        directory.name == "recordings" and (directory.parent / JOURNAL_FILE_NAME).exists()
    )
    return (directory.parent if is_in_state_directory else directory) / JOURNAL_FILE_NAME


class ReanalysisBatch:
    def __init__(self, paths: Sequence[Path], config: AnalysisConfig, journal_path: Path) -> None:
        self._journal_path, self.failed = journal_path, 0
        recordings = list(self._iter_recordings(paths, echo_lists=config.profile is not None))
        with open_secondary_writer(journal_path), open_journal(journal_path) as journal:
            recordings = run_lookup.match_runs_by_travel(
                journal,
                list(archive.join_recordings(run_lookup.match_runs_by_id(journal, recordings))),
            )
            self._jobs = [ReanalysisJob(recording, config, Path.cwd()) for recording in recordings]
            self._pending_jobs = [
                job
                for job in self._jobs
                if not journal.get_run_events(job.derive_run_id(0), RunStarted)
            ]

    def _report_failure(self, path: Path, error: BaseException) -> None:
        message = format_error(error)
        print_error(InputError(message if path.name in message else f"{path}: {message}"))
        self.failed += 1

    def _iter_recordings(
        self, paths: Sequence[Path], echo_lists: bool
    ) -> Iterator[archive.Recording]:
        files: dict[Path, Path] = {}
        for path in paths:
            try:
                files |= {
                    file_path.resolve(): file_path
                    for file_path in archive.list_recording_files(path, echo_lists)
                }
            except (InputError, OSError) as error:
                self._report_failure(path, error)
        for file_path in files.values():
            try:
                yield archive.read_recording_metadata(file_path)
            except (InputError, OSError) as error:
                self._report_failure(file_path, error)

    def get_pending_jobs(self) -> list[ReanalysisJob]:
        """Return the pending jobs, largest first, to balance the load across workers."""
        return sorted(self._pending_jobs, key=lambda job: -job.recording.size_bytes)

    def store_results(self, results: Iterable[ReanalysisResult]) -> None:
        """Store each recording's results atomically on arrival, so that a batch can resume."""
        completed_count, started_s = len(self._jobs) - len(self._pending_jobs), time.monotonic()
        if completed_count:
            print(
                f"{completed_count} of {len(self._jobs)} recordings are analysed already",
                file=sys.stderr,
            )
        total_bytes, completed_bytes = (
            sum(job.recording.size_bytes for job in self._pending_jobs),
            0,
        )
        with open_secondary_writer(self._journal_path) as database:
            for job_number, (job, result) in enumerate(results, completed_count + 1):
                path = job.recording.files[0]
                if isinstance(result, BaseException):
                    self._report_failure(path, result)
                else:
                    store_run_batches(database, result)
                completed_bytes += job.recording.size_bytes
                remaining_s = (time.monotonic() - started_s) * (
                    total_bytes / max(completed_bytes, 1) - 1
                )
                progress = (
                    f"{job_number} of {len(self._jobs)}, about {max(remaining_s, 0):.0f} s left"
                )
                print(escape_unprintable(f"{progress}: {path}"), file=sys.stderr, flush=True)
        refresh_all_views(self._journal_path)

    def _iter_analyses(self, journal: JournalReader) -> Iterator[tuple[str, RunStarted]]:
        for job in self._jobs:
            for run_index in count():
                if not (
                    start_events := journal.get_run_events(job.derive_run_id(run_index), RunStarted)
                ):
                    break
                yield str(job.recording.files[0]), start_events[0]

    def print_changes(self, as_json: bool) -> None:
        def print_result(body: dict[str, Any], text: str) -> None:
            print(json.dumps(body) if as_json else escape_unprintable(text))

        counts = Counter(dict.fromkeys(("runs", "without_old_results", "new", "gone"), 0))
        with open_journal(self._journal_path) as journal:
            baselines = BaselineLookup(journal)
            for source, start_event in self._iter_analyses(journal):
                baseline = baselines.find_baseline(start_event)
                counts.update(runs=1, without_old_results=int(baseline is None))
                provenance = {
                    "source": source,
                    "run": baseline.run
                    if baseline and not baseline.reanalyses
                    else start_event.reanalyses,
                }
                provenance |= {"analysis": start_event.run, "time": start_event.time}
                for kind, alarm, has_indication in find_alarm_changes(
                    journal, baseline, start_event
                ):
                    counts[kind] += 1
                    suffix = (
                        f"; {'was' if kind == 'new' else 'now'} an indication"
                        if has_indication
                        else ""
                    )
                    line_or_wheel = " ".join(
                        filter(
                            None, (start_event.about.get("line"), start_event.about.get("wheel"))
                        )
                    )
                    body = {key: value for key, value in alarm.to_dict().items() if key != "seq"}
                    print_result(
                        body | provenance | {"event": kind, "indication": has_indication},
                        f"{source}: {kind.upper()} {alarm.class_} at {line_or_wheel} "
                        f"{alarm.format_location()}{suffix}",
                    )
                for verdict in journal.get_run_events(start_event.run, Verdict):
                    previous_verdicts = (
                        [
                            previous.verdict
                            for previous in journal.get_run_events(baseline.run, Verdict)
                        ]
                        if baseline
                        else []
                    )
                    if previous_verdicts != [verdict.verdict] and not (
                        baseline and journal.get_run_events(baseline.run, ReferenceCheckResult)
                    ):
                        body = (
                            verdict.to_dict()
                            | provenance
                            | {"was": previous_verdicts[0] if previous_verdicts else None}
                        )
                        print_result(
                            body,
                            f"{source}: verdict {verdict.verdict}, was {body['was'] or 'none'}",
                        )
        print_result(
            {"event": "summary", **counts, "failed": self.failed},
            f"runs: {counts['runs']}, of which {counts['without_old_results']} have no old "
            f"results; alarms: {counts['new']} new, {counts['gone']} gone; "
            f"files failed: {self.failed}",
        )
