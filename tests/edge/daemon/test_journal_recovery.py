"""Recovery of undelivered alarms from a corrupt journal."""

import os
import resource
import sqlite3
from contextlib import closing

import pytest

from calib.harness import DaemonProcess, wait_until
from edge.app.config import load_config
from edge.core.events import RailAlarm
from edge.daemon.publisher import Publisher
from edge.daemon.thread_supervisor import ThreadSupervisor
from edge.journal.writer import JournalWriter
from testkit.services import WebhookServer

PAGE_BYTES, PENDING_ALARM_COUNT = 4096, 60
ALARM_FIELDS = {"class_": "c" * 200, "score": 1, "depth_mm": 1, "by": "rule", "bundle": "b"}


@pytest.fixture
def webhook(register_cleanup):
    return register_cleanup(WebhookServer())


@pytest.fixture
def settings(tmp_path, webhook):
    settings = load_config(
        DaemonProcess(tmp_path, instrument="avicon31", outputs=[webhook.settings]).config_path
    )
    settings.state.mkdir()
    with closing(JournalWriter(settings.journal, ["http"])) as journal:
        journal.add_events(
            RailAlarm(**ALARM_FIELDS, severity="low", position_mm=index)
            for index in range(PENDING_ALARM_COUNT)
        )
        journal.commit({})
    return settings


def clear_page(path, page):
    with path.open("r+b") as file:
        file.seek(page * PAGE_BYTES)
        file.write(bytes(PAGE_BYTES))


def drain_publisher(publisher):
    """Wait until the backlog is empty, stop the outputs, and return the faults as text."""
    wait_until(
        lambda: publisher.commit_state({}) and not publisher.get_output_statuses()["http"].waiting
    )
    publisher.stop_outputs()
    return " ".join(map(str, publisher.get_faults()))


def test_corrupt_page_loses_only_its_events_and_reports_the_count(
    settings, webhook, register_cleanup
):
    original_bytes = settings.journal.read_bytes()
    # Skip the root pages of the schema and of the events table.
    for page in range(2, len(original_bytes) // PAGE_BYTES):
        if b"CREATE TABLE events" in original_bytes[page * PAGE_BYTES :][:PAGE_BYTES]:
            continue
        settings.journal.write_bytes(original_bytes)
        clear_page(settings.journal, page)
        webhook.bodies.clear()
        with closing(Publisher(settings, [], register_cleanup(ThreadSupervisor()))) as publisher:
            faults = drain_publisher(publisher)
        lost_count = PENDING_ALARM_COUNT - len({body["id"] for body in webhook.bodies})
        assert lost_count <= original_bytes[page * PAGE_BYTES :][:PAGE_BYTES].count(b'"event"')
        assert (f"; {lost_count} events" in faults) == (lost_count > 0)


def test_truncated_journal_retains_remaining_events(settings, webhook, register_cleanup):
    os.truncate(settings.journal, settings.journal.stat().st_size - PAGE_BYTES)
    assert "damaged-1" in drain_publisher(
        register_cleanup(Publisher(settings, [], register_cleanup(ThreadSupervisor())))
    )
    assert len(webhook.bodies) > PENDING_ALARM_COUNT - 10


@pytest.mark.parametrize("damage", ["emptied", "removed", "directory"])
def test_missing_journal_is_a_fault_and_its_wal_is_quarantined(settings, register_cleanup, damage):
    settings.journal.unlink()
    if damage != "removed":
        settings.journal.touch() if damage == "emptied" else settings.journal.mkdir()
    (settings.state / "journal.sqlite-wal").write_bytes(b"log")
    assert "any events that were owed" in drain_publisher(
        register_cleanup(Publisher(settings, [], register_cleanup(ThreadSupervisor())))
    )
    assert (settings.state / "journal.sqlite.damaged-1-wal").read_bytes() == b"log"


def test_journal_deleted_while_open_is_rewritten(settings, register_cleanup):
    journal = register_cleanup(JournalWriter(settings.journal, ["http"]))
    settings.journal.unlink()
    journal.commit({})
    with closing(sqlite3.connect(settings.journal)) as database:
        assert database.execute("SELECT count(*) FROM events").fetchone() == (PENDING_ALARM_COUNT,)
    assert "gone" in str(journal.corruption_fault)


def test_recovery_on_full_disk_waits_for_free_space(settings, webhook):
    os.truncate(settings.journal, settings.journal.stat().st_size - PAGE_BYTES)
    device = DaemonProcess(settings.state.parent, instrument="avicon31", outputs=[webhook.settings])
    with closing(device.start(command_prefix=["prlimit", "--fsize=0:unlimited"])):
        assert "journal" in device.call_api("/api/status")["fault_codes"]
        resource.prlimit(device.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        wait_until(lambda: len(webhook.bodies) > PENDING_ALARM_COUNT - 10)
    assert not list(settings.state.glob("*damaged-2*"))


def test_status_shows_backlog_of_removed_output(settings, register_cleanup):
    publisher = register_cleanup(
        Publisher(
            settings.model_copy(update={"outputs": ()}), [], register_cleanup(ThreadSupervisor())
        )
    )
    assert publisher.get_output_statuses()["http"].waiting == PENDING_ALARM_COUNT
