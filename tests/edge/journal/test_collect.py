import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calib.harness import wait_until
from edge.core.events import Alarm, ReferenceCheckResult, RunStarted, Travel
from edge.journal import collect as collecting
from edge.journal.reader import open_journal
from edge.journal.schema import open_secondary_writer
from edge.register import materialized_views
from testkit.cli_runner import run_cli
from testkit.register_builders import (
    TrackFeature,
    build_run_events,
    create_joints,
    read_line_coverage,
    read_line_defects,
    write_runs,
)

JOINTS = create_joints(0, 900, seed=3)
RELEASED_DIRECTORY = Path(__file__).parents[2] / "released"


def collect_journal(source, destination, *lines):
    with open_secondary_writer(destination) as database:
        return collecting.collect_runs(source, database, lines)


def read_register_state(journal):
    return [defect.to_history_dict() for defect in read_line_defects(journal)], read_line_coverage(
        journal
    )


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Return source journals, and the register state that results from collecting them all.

    The sources are three devices, a mid-run copy of one of them, and an office journal.
    """
    directory, flaws = (
        tmp_path_factory.mktemp("fleet"),
        [TrackFeature(200), TrackFeature(500, is_weak=True)],
    )
    last_run = build_run_events(
        [*JOINTS, TrackFeature(200, db=14), TrackFeature(700)], 0, 900, day=4, gaps=[(600, 610)]
    )
    partial_run = [
        *last_run[:12],
        Travel(run=last_run[0].run, rail=0, pass_=1, from_mm=0, to_mm=250_000),
    ]
    device_journals = [
        write_runs(
            directory / "a",
            build_run_events(JOINTS + flaws, 0, 900, day=1),
            build_run_events(JOINTS, 0, 400, day=-5000),
        ),
        write_runs(
            directory / "b",
            build_run_events(JOINTS + flaws, 900, 0, day=2, start_error_m=40),
            last_run,
        ),
        write_runs(directory / "c", build_run_events(JOINTS + flaws, 100, 600, day=2, scale=1.01)),
    ]
    earlier_copy = shutil.copy(device_journals[1], directory / "earlier")
    with closing(sqlite3.connect(earlier_copy)) as database, database:
        database.execute("DROP TRIGGER no_removal")
        for table in ("events", "travel"):
            database.execute(f"DELETE FROM {table} WHERE run = ?", (last_run[0].run,))
    for device_journal in device_journals[:2]:
        collect_journal(device_journal, office_journal := directory / "office")
    for index, (journal, state) in enumerate(
        [(device_journals[0], "watched"), (office_journal, "clamped")]
    ):
        annotation = read_line_defects(journal)[0].create_state_change(state, "n", "")
        write_runs(journal, [replace(annotation, time=f"2026-02-0{index + 1}T00:00:00.000+00:00")])
    sources = [*device_journals, write_runs(earlier_copy, partial_run), office_journal]
    for source in sources:
        collect_journal(source, directory / "all")
    return sources, read_register_state(directory / "all")


@settings(max_examples=30)
@given(st.permutations(range(5)), st.lists(st.tuples(st.integers(0, 4), st.integers(0, 40))))
@pytest.mark.slow
def test_register_is_independent_of_collection_order_repeats_and_interruptions(
    tmp_path_factory, fleet, order, kills
):
    (sources, expected), office_journal = fleet, tmp_path_factory.mktemp("office") / "journal"
    assert [(defect["state"], defect["trend"]) for defect in expected[0]][:1] == [
        ("clamped", "grown")
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collecting, "EVENTS_PER_COMMIT", 10)
        patch.setattr(materialized_views, "MIN_EVENTS_TO_CACHE", 0)
        for index, step_count in kills[:4]:
            with suppress(Exception), open_secondary_writer(office_journal) as database:
                steps = iter(range(step_count))
                database.set_progress_handler(lambda steps=steps: next(steps, None) is None, 300)
                collecting.collect_runs(sources[index], database)
            read_register_state(office_journal)
        for index in (*order, order[0]):
            assert not collect_journal(sources[index], office_journal).errors
            materialized_views.refresh_all_views(office_journal)
        assert read_register_state(office_journal) == expected
        assert collect_journal(sources[order[1]], office_journal).event_count == 0


@pytest.mark.slow
def test_killed_collect_leaves_only_complete_runs(tmp_path):
    runs = [build_run_events(JOINTS, 0, 900, day, line=str(day)) for day in range(400)]
    device_journal, office_journal = write_runs(tmp_path / "box", *runs), tmp_path / "office"

    def get_event_counts():
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(f"file:{office_journal}?mode=ro", uri=True)) as database,
        ):
            return [
                count for (count,) in database.execute("SELECT count(*) FROM events GROUP BY run")
            ]

    with subprocess.Popen(
        [sys.executable, "-m", "edge", "collect", device_journal, "--into", office_journal]
    ) as process:
        wait_until(get_event_counts)
        process.kill()
    run_cli("defects", "--journal", office_journal)
    assert set(get_event_counts()) == {len(runs[0]) - 1}
    run_cli("collect", device_journal, "--into", office_journal)
    assert len(get_event_counts()) == 400


def test_first_release_journal_is_collected_unmodified(tmp_path):
    for name in ("trolley", "cell"):
        shutil.copytree(RELEASED_DIRECTORY / name, tmp_path / name)
    run_cli("collect", "trolley", "cell/journal.sqlite", "--into", "office/all", cwd=tmp_path)
    assert (tmp_path / "trolley/journal.sqlite").read_bytes() == (
        RELEASED_DIRECTORY / "trolley/journal.sqlite"
    ).read_bytes()
    for journal_path in ("office/all", "trolley"):
        defects_output = run_cli(
            "defects", "--journal", journal_path, "--json", cwd=tmp_path
        ).stdout
        assert [json.loads(row)["line"] for row in defects_output.splitlines()] == [
            "North",
            "South",
        ]
        coverage_output = run_cli(
            "coverage", "--journal", journal_path, "--line", "north", cwd=tmp_path
        ).stdout
        assert "0.0000 km of rail tested" not in coverage_output
    with open_journal(tmp_path / "office/all") as reader:
        assert all(
            reader.get_detection_image(alarm.id) for alarm in reader.get_events_by_type(Alarm)
        )
        assert not reader.get_output_names(pending_only=False)


def test_corrupt_source_or_run_is_skipped_and_others_are_collected(tmp_path):
    good_run, corrupt_run = (
        build_run_events(JOINTS, 0, 900),
        build_run_events(JOINTS, 0, 900, day=1),
    )
    device_journal = write_runs(tmp_path / "box", corrupt_run, good_run)
    with closing(sqlite3.connect(device_journal)) as database, database:
        database.execute("DROP TRIGGER no_change")
        database.execute("UPDATE events SET body = replace(body, 'class', 'clasz') WHERE seq = 9")
    (tmp_path / "text").write_text("no journal")
    result = run_cli("collect", "text", "gone", "box", "--into", "all", cwd=tmp_path, check=False)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 3)
    with open_journal(tmp_path / "all") as reader:
        assert [event.run for event in reader.get_events_by_type(RunStarted)] == [good_run[0].run]
    assert run_cli("collect", "box", "--into", "text", cwd=tmp_path, check=False).returncode == 2
    assert (tmp_path / "text").read_text() == "no journal"


def test_line_collection_applies_reference_checks_only_to_their_device(tmp_path):
    def build_check_events(run_id, passed, invalidated_runs=()):
        start_event = RunStarted(task="rail", instrument="i", bundle="b", about={})
        check_result = ReferenceCheckResult(
            passed=passed, bundle="b", found=(), missed=(), in_doubt=invalidated_runs
        )
        return [
            replace(event, run=run_id, time=local_run[0].time)
            for event in (start_event, check_result)
        ]

    local_run, remote_run = (
        build_run_events(JOINTS, 0, 900),
        build_run_events(JOINTS, 0, 900, day=1),
    )
    device_journal = write_runs(tmp_path / "box", build_check_events("own check", True))
    remote_runs = [
        remote_run,
        build_run_events(JOINTS, 0, 900, line="Branch"),
        build_check_events("their check", False, (remote_run[0].run,)),
    ]
    collect_journal(write_runs(tmp_path / "other", *remote_runs), tmp_path / "office")
    collect_journal(tmp_path / "office", device_journal, "MAIN")
    with open_journal(write_runs(device_journal, local_run)) as reader:
        assert reader.list_lines() == ["Main"]
        (local_start,), (collected_start,) = (
            reader.get_run_events(events[0].run, RunStarted) for events in (local_run, remote_run)
        )
        assert [event.run for event in reader.get_preceding_reference_checks(local_start)] == [
            "own check"
        ]
        assert reader.get_preceding_reference_checks(collected_start) == []
        assert reader.get_invalidating_reference_check(collected_start).run == "their check"
