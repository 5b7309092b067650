import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from calib.harness import InstrumentClient, find_free_port, wait_until
from calib.simulate import write_simulation
from edge.core.events import RunStarted
from edge.core.messages import InstrumentSettings
from edge.journal.reader import open_journal
from edge.link.protocol import Encoder
from edge.reanalysis.archive import read_recording_metadata
from testkit.cli_runner import run_cli_process
from testkit.rail_builders import AVICON_PROFILE, simulate_rail
from testkit.register_builders import read_line_defects
from tests.support import a31_writer

RELEASED_DIRECTORY = Path(__file__).parents[2] / "released"
COMMAND = [sys.executable, "-m", "edge", "reanalyse"]


def run_reanalyse(*arguments, **options):
    result = run_cli_process("reanalyse", "--json", *arguments, **options)
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def read_journal_content(journal):
    with closing(sqlite3.connect(journal)) as database:
        tables = ("id, body FROM events", "* FROM travel", "* FROM evidence")
        return [set(database.execute(f"SELECT {table}")) for table in tables]


def test_reanalysis_preserves_line_time_and_run_id_across_restart(start_daemon, register_cleanup):
    device = start_daemon()
    instrument = register_cleanup(InstrumentClient(device.link_address, encoder := Encoder()))
    run_id = device.call_api("/api/start", {"line": "Main", "start_km": 7})["run"]
    echoes = simulate_rail(9000, cracks=[2000], fittings=[6000])
    instrument.send([echoes.slice_steps(0, 2200)])
    wait_until(lambda: device.call_api("/api/alarms"))
    instrument.close()
    device.close()
    device.start()
    register_cleanup(InstrumentClient(device.link_address, encoder)).send(
        [echoes.slice_steps(2200, 9000)]
    )
    wait_until(lambda: (device.call_api("/api/status")["position_mm"] or 0) > 8900)
    device.call_api("/api/end", {})
    original_alarms = device.call_api("/api/alarms")
    (summary,), _ = run_reanalyse(device.state_directory)
    assert (summary["runs"], summary["without_old_results"], summary["new"], summary["gone"]) == (
        1,
        0,
        0,
        0,
    )
    with open_journal(device.journal_path) as reader:
        first, second = reader.get_events_by_type(RunStarted)
    assert (second.reanalyses, second.time, second.about["line"]) == (run_id, first.time, "Main")
    assert [
        (defect.trend, len(defect.visits)) for defect in read_line_defects(device.journal_path)
    ] == [("new", 1)] * len(original_alarms)
    assert device.call_api("/api/alarms") == original_alarms


def test_changed_profile_reports_new_and_gone_alarms(tmp_path):
    (tmp_path / "a.a31").write_bytes(
        a31_writer.encode_header()
        + a31_writer.encode_body([simulate_rail(5000, cracks=[2000]), simulate_rail(5000)])
        + a31_writer.END_MARKER
    )
    (new, _), _ = run_reanalyse(tmp_path)
    assert (new["event"], new["time"][:16], round(new["chainage_m"])) == (
        "new",
        "2024-05-17T09:30",
        12_422,
    )
    profile = (Path(__file__).parents[3] / "edge/link/instruments/avicon31.toml").read_text()
    (tmp_path / "shifted.toml").write_text(
        re.sub(r"(?<=offset_mm = )\S+", lambda match: str(int(match[0]) + 600), profile)
    )
    rows, _ = run_reanalyse(tmp_path, "--instrument", tmp_path / "shifted.toml")
    assert [(row["event"], round(row["position_mm"], -2)) for row in rows[:-1]] == [
        ("gone", 2000),
        ("new", 2600),
    ]
    assert [
        defect.state for defect in read_line_defects(tmp_path / "journal.sqlite", "Лужский")
    ] == ["open"] * 2


def test_fingerprint_covers_middle_of_file(tmp_path):
    for byte in (0, 1):
        (tmp_path / f"{byte}.nde").write_bytes(bytes(2 << 20) + bytes([byte]) + bytes(2 << 20))
    assert len({read_recording_metadata(path).fingerprint for path in tmp_path.iterdir()}) == 2


def test_truncated_copy_is_matched_to_same_run(tmp_path):
    rails = [simulate_rail(40_000, cracks=[20_000, 38_000]), simulate_rail(40_000)]
    content = a31_writer.encode_header() + a31_writer.encode_body(rails) + a31_writer.END_MARKER
    for name, file_content in (("torn", content[: len(content) * 2 // 3]), ("whole", content)):
        (tmp_path / f"{name}.a31").write_bytes(file_content)
    _, stderr = run_reanalyse(tmp_path)
    defects = read_line_defects(journal := tmp_path / "journal.sqlite", "Лужский")
    assert [(len(defect.visits), defect.trend) for defect in defects] == [(1, "new")] * 2
    assert "torn.a31: it is cut short" in stderr
    run_cli_process(
        "report", defects[0].visits[0].run, "--journal", journal, "--out", tmp_path / "a.html"
    )
    assert "Лужский" in (tmp_path / "a.html").read_text()


def test_first_release_recordings_are_matched_by_travel(tmp_path):
    shutil.copytree(RELEASED_DIRECTORY / "trolley", tmp_path / "state")
    (summary,), _ = run_reanalyse(tmp_path / "state")
    assert (summary["without_old_results"], summary["new"], summary["gone"]) == (0, 0, 0)
    with open_journal(tmp_path / "state/journal.sqlite") as reader:
        north, _, reanalysis, *_ = reader.get_events_by_type(RunStarted)
        assert (reanalysis.reanalyses, reanalysis.time) == (north.run, north.time)
        original_chainages_m, new_chainages_m = (
            [
                event.chainage_m
                for event in reader.get_run_history(start_event.run)
                if event.kind == "alarm"
            ]
            for start_event in (north, reanalysis)
        )
    assert new_chainages_m == pytest.approx(original_chainages_m, abs=0.02)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Return an archive with one corrupt file, and its single-process output and journal."""
    directory = tmp_path_factory.mktemp("archive")
    for index in range(6):
        echoes = simulate_rail(60_000, cracks=[2000 + 900 * index], joints=[20_000], seed=index)
        write_simulation(
            directory / f"{index}.flawd", [InstrumentSettings("avicon31"), echoes], AVICON_PROFILE
        )
    (directory / "3b.flawd").write_bytes(b"nothing")
    rows, stderr = run_reanalyse(directory, "--jobs", 1, check=False)
    assert (rows[-1]["runs"], rows[-1]["new"], rows[-1]["failed"]) == (6, 6, 1)
    assert "7 of 7" in stderr
    assert "3b.flawd: no recording" in stderr
    return directory, rows, read_journal_content(directory / "journal.sqlite")


def run_with_fault(archive, journal, inject_fault, *options):
    """Run the command, call `inject_fault` after the first result, and return the JSON rows."""
    command = [*COMMAND, archive[0], "--json", "--journal", journal, *options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("1 of"))
        inject_fault(process)
        return [json.loads(line) for line in process.communicate(timeout=200)[0].splitlines()]


def list_worker_pids(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [
        int(pid) for pid in children if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text()
    ]


def test_process_pool_gives_same_results_after_worker_is_killed(archive, tmp_path):
    rows = run_with_fault(
        archive,
        tmp_path / "j",
        lambda process: os.kill(list_worker_pids(process)[0], signal.SIGKILL),
    )
    assert (rows, read_journal_content(tmp_path / "j")) == archive[1:]


def test_killed_reanalysis_resumes_and_leaves_no_workers(archive, tmp_path):
    assert not run_with_fault(archive, tmp_path / "j", subprocess.Popen.kill)
    rows, stderr = run_reanalyse(archive[0], "--journal", tmp_path / "j", check=False)
    assert "are analysed already" in stderr
    assert (rows, read_journal_content(tmp_path / "j")) == archive[1:]


def test_cluster_gives_same_results_after_worker_is_killed(archive, tmp_path):
    distributed = pytest.importorskip("distributed")
    port = find_free_port()
    address, loopback_options = f"tcp://127.0.0.1:{port}", ("--host", "127.0.0.1", "--no-dashboard")
    loopback_options += ("--dashboard-address", "127.0.0.1:0")
    with ExitStack() as stack:

        def start_dask(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *loopback_options]
            process = stack.enter_context(
                subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            return process

        start_dask("scheduler", "--port", str(port))
        workers = [start_dask("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(2)]
        with distributed.Client(address, timeout=90) as client:
            client.wait_for_workers(2, 90)
        rows = run_with_fault(
            archive, tmp_path / "j", lambda _: workers[0].kill(), "--scheduler", address
        )
    assert (rows, read_journal_content(tmp_path / "j")) == archive[1:]
