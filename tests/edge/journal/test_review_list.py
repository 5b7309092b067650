"""The review list after a re-analysis: each flaw once, and no flaw omitted."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from edge.core.events import Indication, RailAlarm, Review, RunStarted, WheelAlarm
from edge.core.timestamps import format_timestamp
from edge.journal import review_queue
from edge.journal.reader import open_journal
from edge.journal.run_import import RunBatch, append_annotations, store_run_batches
from edge.journal.schema import open_for_writing

# The trigger in a journal of flawd 0.2.0.
RELEASED_TRIGGER = """
CREATE TRIGGER list_finding AFTER INSERT ON events
WHEN NEW.kind IN ('alarm', 'indication') BEGIN
    DELETE FROM findings WHERE id = json_extract(NEW.body, '$.raises');
    INSERT OR IGNORE INTO findings SELECT * FROM to_review AS found WHERE seq = NEW.seq AND (
        NOT again OR NOT EXISTS (
            SELECT 1 FROM findings AS known JOIN events USING (seq)
            WHERE known.run = found.run AND known.rail IS found.rail AND known.rank <= found.rank
            AND known.along_mm BETWEEN found.along_mm - 60 AND found.along_mm + 60
            AND events.run != NEW.run
        )
    );
END"""
DEFAULTS = {"score": 0.99, "severity": "high", "by": "network", "bundle": "b"}


def create_rail_finding(event_type=RailAlarm, **fields):
    head_flaw = {"class_": "head_inside", "depth_mm": 20, "rail": 0, "position_mm": 5000}
    return event_type(**DEFAULTS | head_flaw | {"extent_mm": 40} | fields)


def create_wheel_alarm(**fields):
    flaw = {"class_": "internal", "depth_mm": 20, "angle_deg": 1, "channels": (10, 11)}
    return WheelAlarm(**DEFAULTS | flaw | {"zone": "rim"} | fields)


def create_run_batch(run_id, findings, reanalyses=None):
    start_event = RunStarted(
        task="rail", instrument="i", bundle="b", about={}, reanalyses=reanalyses
    )
    events = [
        replace(event, run=run_id, time=format_timestamp(0)) for event in (start_event, *findings)
    ]
    return RunBatch.from_events(run_id, None, events)


def write_analyses(journal_path, original, *reanalyses):
    batches = [create_run_batch("original", original)]
    batches += [
        create_run_batch(f"reanalysis {index}", findings, "original")
        for index, findings in enumerate(reanalyses)
    ]
    with closing(open_for_writing(journal_path)) as database:
        store_run_batches(database, batches)


def get_judgements(journal_path):
    with open_journal(journal_path) as journal:
        listed = review_queue.list_findings(
            journal, review_queue.ReviewFilter(run="original"), 100, 0
        )
    return {finding.id: judgement for finding, judgement in listed}


@pytest.fixture
def journal_path(tmp_path):
    return tmp_path / "journal.sqlite"


@pytest.mark.parametrize(
    ("fields", "is_listed"),
    [
        ({"position_mm": 5030, "class_": "base_crack", "depth_mm": 170}, True),
        ({"position_mm": 5030, "class_": "split_head"}, True),
        ({"depth_mm": 70}, True),
        ({"position_mm": 5070}, True),
        ({"rail": 1}, True),
        ({"severity": "critical"}, True),
        ({"position_mm": 5030, "class_": "head_outside", "depth_mm": 30}, False),
        ({"position_mm": 5100, "extent_mm": 300}, False),
        ({"event_type": Indication}, False),
    ],
)
def test_reanalysed_rail_finding_is_listed_unless_same_flaw(journal_path, fields, is_listed):
    original_finding, new_finding = create_rail_finding(), create_rail_finding(**fields)
    write_analyses(journal_path, [original_finding], [new_finding])
    assert get_judgements(journal_path).keys() == {
        original_finding.id,
        *[new_finding.id] * is_listed,
    }


@pytest.mark.parametrize(
    ("fields", "is_listed"),
    [({"depth_mm": 60}, True), ({"channels": (80, 81)}, True), ({"angle_deg": 359.5}, False)],
)
def test_reanalysed_wheel_alarm_is_listed_unless_same_flaw(journal_path, fields, is_listed):
    original_finding, new_finding = create_wheel_alarm(), create_wheel_alarm(**fields)
    write_analyses(journal_path, [original_finding], [new_finding])
    assert get_judgements(journal_path).keys() == {
        original_finding.id,
        *[new_finding.id] * is_listed,
    }


def test_known_finding_hides_only_its_nearest_match(journal_path):
    original_finding = create_rail_finding()
    first, second = (
        [create_rail_finding(position_mm=position_mm) for position_mm in (4945, 5010)]
        for _ in range(2)
    )
    write_analyses(journal_path, [original_finding], first, second)
    assert get_judgements(journal_path).keys() == {original_finding.id, first[0].id}


def test_released_journal_lists_omitted_findings_once_opened_for_writing(journal_path):
    original_finding, repeated = create_rail_finding(), create_rail_finding(position_mm=5010)
    base_cracks = [
        create_rail_finding(class_="base_crack", depth_mm=170, position_mm=position_mm)
        for position_mm in (4950, 5030)
    ]
    write_analyses(journal_path, [original_finding])
    with closing(sqlite3.connect(journal_path)) as database, database:
        query = "SELECT name FROM sqlite_master WHERE type = 'trigger' AND sql LIKE '%to_review%'"
        ((trigger_name,),) = database.execute(query)
        database.execute(f"DROP TRIGGER {trigger_name}")
        database.execute(RELEASED_TRIGGER)
        rows = create_run_batch("reanalysis", [repeated, *base_cracks], "original").events
        review = Review(of=base_cracks[0].id, judgement="watch", name="n", time=format_timestamp(1))
        rows += RunBatch.from_events("reanalysis", None, [review]).events
        database.executemany("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)
    assert get_judgements(journal_path) == {original_finding.id: ""}

    append_annotations(
        journal_path, [Review(run="original", of=original_finding.id, judgement="false", name="n")]
    )
    expected = {original_finding.id: "false", base_cracks[0].id: "watch", base_cracks[1].id: ""}
    assert get_judgements(journal_path) == expected

    web_crack = create_rail_finding(class_="web_crack", depth_mm=90)
    with closing(open_for_writing(journal_path)) as database:
        store_run_batches(database, [create_run_batch("later", [web_crack], "original")])
    assert get_judgements(journal_path) == expected | {web_crack.id: ""}
