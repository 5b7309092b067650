"""Merges several devices' journals into one."""

from collections.abc import Sequence
from pathlib import Path

from edge.app.journal_path import resolve_journal_path
from edge.core.errors import InputError, escape_unprintable, print_error
from edge.daemon.state_lock import restore_file_ownership
from edge.journal.collect import collect_runs
from edge.journal.schema import open_secondary_writer
from edge.register.materialized_views import refresh_all_views


def collect_journals(sources: Sequence[Path], destination: Path, lines: Sequence[str]) -> bool:
    """Return False if a source was partly unreadable. Empty `lines` selects all events."""
    journal_path, is_complete = resolve_journal_path(destination), True
    with open_secondary_writer(journal_path) as database:
        for source in map(resolve_journal_path, sources):
            if source.exists() and source.samefile(journal_path):
                continue
            stats = collect_runs(source, database, lines)
            for error_message in stats.errors:
                print_error(InputError(error_message))
                is_complete = False
            if stats.event_count or not stats.errors:
                print(
                    escape_unprintable(
                        f"{source}: {stats.event_count} new events, in {stats.run_count} runs"
                    )
                )
    refresh_all_views(journal_path)
    if destination.is_dir():
        restore_file_ownership(destination, journal_path.name)
    return is_complete
