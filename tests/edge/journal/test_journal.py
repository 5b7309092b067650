import sqlite3
from contextlib import closing

import pytest

from edge.core.errors import InputError
from edge.core.events import RailAlarm, RunStarted, Travel
from edge.core.faults import FaultCode
from edge.journal.reader import open_journal
from edge.journal.schema import open_for_writing
from edge.journal.writer import JournalWriter


def create_alarm():
    return RailAlarm(
        run="r",
        class_="base_crack",
        score=1,
        severity="high",
        depth_mm=170,
        by="network",
        bundle="b",
        rail=0,
        position_mm=5,
    )


def test_failed_commit_is_retried_with_its_deliveries(tmp_path):
    path = tmp_path / "absent/journal"
    with closing(JournalWriter(path, ["serial", "mqtt"])) as journal:
        (message,) = journal.add_events([event := create_alarm()])
        journal.commit({})
        assert (message.seq, bool(journal.fault)) == (None, True)
        journal.mark_delivered("serial", event.id)
        path.parent.mkdir()
        journal.commit({})
        assert (message.seq, journal.fault) == (1, None)
    with open_journal(path) as reader:
        assert (
            reader.get_run_events("r", RailAlarm),
            list(reader.get_pending_messages(["serial"])),
        ) == ([event], [])
        assert [
            reader.get_pending_message_body(pending.seq)["id"]
            for pending in reader.get_pending_messages(["mqtt"])
        ] == [event.id]


def test_travel_is_compacted_and_events_are_immutable(tmp_path):
    with closing(JournalWriter(tmp_path / "journal")) as journal:
        journal.add_events([RunStarted(run="r", task="rail", instrument="i", bundle="b", about={})])
        for start_mm in range(5):
            journal.add_events(
                [Travel(run="r", rail=0, pass_=1, from_mm=start_mm, to_mm=start_mm + 1)]
            )
            journal.commit({})
    with closing(open_for_writing(tmp_path / "journal")) as database:
        assert database.execute("SELECT from_mm, to_mm FROM travel").fetchall() == [(0, 5)]
        assert database.execute("PRAGMA synchronous").fetchone() == (2,)
        for statement in ("UPDATE events SET body = ''", "DELETE FROM events"):
            with pytest.raises(sqlite3.IntegrityError, match="append only"):
                database.execute(statement)


def test_newer_schema_version_is_rejected_without_modification(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "newer")) as database:
        database.execute("PRAGMA user_version = 2")
    original_bytes = path.read_bytes()
    fault = JournalWriter(path).fault
    assert (fault.code, "newer flawd" in fault.detail) == (FaultCode.JOURNAL, True)
    with pytest.raises(InputError, match="newer flawd"), open_journal(path):
        pass
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (original_bytes, [path])


def test_corrupt_journal_is_quarantined_and_open_run_is_recovered(tmp_path):
    path, start_event = (
        tmp_path / "journal",
        RunStarted(run="r", task="rail", instrument="i", bundle="b", about={}),
    )
    with closing(JournalWriter(path, ["serial"], ["serial"])) as journal:
        journal.add_events([start_event, pending_alarm := create_alarm()])
        journal.commit({"rail": "open"})
    with closing(sqlite3.connect(path)) as database:
        (page,) = database.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = 'travel'"
        ).fetchone()
    with path.open("r+b") as file:
        file.seek(4096 * (page - 1))
        file.write(b"x" * 4096)
    corrupt_bytes = path.read_bytes()
    with closing(JournalWriter(path, ["serial"], ["serial"])) as journal:
        assert journal.corruption_fault is None
        journal.add_events(
            [Travel(run="r", rail=0, pass_=1, from_mm=0, to_mm=9), new_alarm := create_alarm()]
        )
        journal.commit({"rail": "further"})
        assert (journal.fault, journal.corruption_fault.code) == (None, FaultCode.DAMAGED_FILE)
        assert "journal.damaged-1" in journal.corruption_fault.detail
    assert (tmp_path / "journal.damaged-1").read_bytes() == corrupt_bytes
    with open_journal(path) as reader:
        assert [
            reader.get_pending_message_body(message.seq)["id"]
            for message in reader.get_pending_messages(["serial"])
        ] == [
            pending_alarm.id,
            new_alarm.id,
        ]
        assert (reader.get_latest_events(RunStarted), reader.load_state()) == (
            [start_event],
            {"rail": "further"},
        )
        assert [travel.to_mm for travel in reader.iter_travel_events("r")] == [9]
