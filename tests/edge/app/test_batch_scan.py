import os
import signal

import pytest

from edge.app.batch_scan import ScanJob, create_scan_jobs, print_scans
from edge.link.protocol import Encoder
from testkit.cli_runner import run_cli_process
from testkit.rail_builders import simulate_rail


@pytest.mark.slow
def test_parallel_scan_output_matches_single_file_scans(tmp_path):
    names = [f"{directory}/run.flawd" for directory in "abcde"]
    for index, name in enumerate(names):
        (tmp_path / name).parent.mkdir()
        echoes = simulate_rail(9000 - 1500 * index, cracks=[1000 + 200 * index])
        (tmp_path / name).write_bytes(b"".join(map(Encoder(), echoes.split_into_blocks(32))))
    (tmp_path / names[2]).write_bytes(b"FLWD")

    def run_scan(*arguments):
        return run_cli_process(
            "scan", "--instrument=avicon31", *arguments, cwd=tmp_path, check=False
        )

    batch_result, single_results = (
        run_scan("--report=out", *names),
        [run_scan(name) for name in names],
    )
    assert batch_result.returncode == 2
    assert batch_result.stdout == "".join(result.stdout for result in single_results)
    assert batch_result.stderr == single_results[2].stderr
    assert batch_result.stdout.count("ALARM") == 4
    reports = sorted(path.name for path in tmp_path.glob("out/*.html"))
    assert reports == [f"{stem}.report.html" for stem in ("run-2", "run-4", "run-5", "run")]


def test_report_stems_are_unique(tmp_path):
    jobs = create_scan_jobs(["a/7.csv", "7.flawd", "7-2.csv", "b/7.csv"], tmp_path)
    assert [job.report_stem.name for job in jobs] == ["7", "7-2", "7-2-2", "7-3"]


def test_jobs_of_killed_worker_are_rescanned(capsys):
    parent_pid = os.getpid()

    def scan_or_crash(source, _):
        if source == "3" and os.getpid() != parent_pid:
            os.kill(os.getpid(), signal.SIGKILL)
        return [source]

    assert print_scans(
        scan_or_crash, [ScanJob(str(number), None) for number in range(8)], may_fork=True
    )
    assert capsys.readouterr().out.split() == list("01234567")
