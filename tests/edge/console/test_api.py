import csv
import http.client
import io
import json
import re
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from calib.harness import InstrumentClient, find_free_port, wait_until
from edge.core.events import RailAlarm, RunStarted
from edge.journal.reader import open_journal
from edge.journal.writer import JournalWriter
from edge.link.protocol import Encoder
from edge.reports import run_report
from testkit.cli_runner import run_cli
from testkit.rail_builders import simulate_rail

HOSTILE_TEXT = '=cmd|"/c calc"!A1 <script>alert(1)</script>\n\'; ,'
TOKEN = "a-long-enough-token"


@pytest.fixture
def start_console(start_daemon):
    def start_console_daemon(**settings):
        port = find_free_port()

        def send_request(path, body=None, **headers):
            headers = {"Content-Type": "application/json"} | {
                name.replace("_", "-"): value for name, value in headers.items()
            }
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request(
                    "GET" if body is None else "POST",
                    path,
                    (body is not None and json.dumps(body)) or None,
                    headers,
                )
                response = connection.getresponse()
                return response.status, response.read().decode(errors="replace")

        return start_daemon(console={"port": port, **settings}), send_request

    return start_console_daemon


def test_cross_site_requests_are_rejected(start_console):
    daemon, send_request = start_console()
    assert send_request("/api/status")[0] == 200
    for path, body in (("/api/status", None), ("/api/scan.png", None), ("/api/start", {})):
        for headers in (
            {"Origin": "http://other.example"},
            {"Origin": "null"},
            {"Host": "other.example"},
            {"Sec_Fetch_Site": "same-site"},
        ):
            assert send_request(path, body, **headers)[0] == 403
    assert send_request("/api/start", {}, Content_Type="text/plain")[0] == 415
    assert send_request("/api/rollback", {})[0] == send_request("/api/flash", {})[0] == 404
    assert daemon.call_api("/api/runs") == []


def test_token_is_required_for_reads(start_console):
    _, send_request = start_console(token=TOKEN)
    for path in (
        "/",
        "/api/status",
        "/api/alarms",
        "/metrics",
        "/healthz",
        "/static/../api/status",
    ):
        assert send_request(path)[0] in (401, 403, 404)
        assert send_request(path, Authorization="Bearer wrong", Cookie="flawd=wrong")[0] in (
            401,
            403,
            404,
        )
    assert send_request("/api/status", Authorization=f"Bearer {TOKEN}", Host="box.local")[0] == 200


def test_invalid_requests_return_json_errors(start_console):
    _, send_request = start_console()
    for path, body, expected_status in (
        ("/api/alarms?limit=-1", None, 400),
        ("/api/alarms/absent", None, 404),
        ("/api/runs/absent/report.html", None, 400),
        ("/api/start", {"start_km": "far"}, 400),
        ("/api/start", {"line": "x" * 99_999}, 413),
        ("/api/end", {}, 400),
        ("/api/mark", {"text": "no run"}, 400),
    ):
        actual_status, text = send_request(path, body)
        assert (actual_status, list(json.loads(text))) == (expected_status, ["error"])


def test_reviews_are_appended_and_reports_escape_user_text(start_console, register_cleanup):
    daemon, send_request = start_console()
    run = json.loads(
        send_request("/api/start", {"line": HOSTILE_TEXT, "operator": HOSTILE_TEXT})[1]
    )["run"]
    register_cleanup(InstrumentClient(daemon.link_address)).send(
        [simulate_rail(5000, cracks=[2000])]
    )
    (alarm,) = wait_until(lambda: daemon.call_api("/api/alarms"))
    signature = {"judgement": "signed", "name": "chief"}
    assert send_request(f"/api/runs/{run}/reviews", signature)[0] == 400
    for path, body in (
        ("/api/mark", {"text": HOSTILE_TEXT}),
        (f"/api/alarms/{alarm['id']}/reviews", {"judgement": "watch", "name": "first"}),
        (
            f"/api/alarms/{alarm['id']}/reviews",
            {"judgement": "confirmed", "name": HOSTILE_TEXT, "note": HOSTILE_TEXT},
        ),
        ("/api/end", {}),
        (f"/api/runs/{run}/reviews", signature),
    ):
        assert send_request(path, body)[0] == 200
    html = send_request(f"/api/runs/{run}/report.html")[1]
    assert (html.count("&lt;script&gt;"), html.count("<script")) == (9, 0)
    assert re.search(
        r"not all beams.*watch</b> by first.*confirmed</b>.*signed</b> by chief", html, re.S
    )
    rows = list(
        csv.DictReader(io.StringIO(send_request(f"/api/runs/{run}/report.csv")[1].lstrip("\ufeff")))
    )
    assert [row["event"] for row in rows] == ["alarm", "untested", "untested"]
    assert (rows[0]["id"], rows[0]["judgement"], rows[0]["note"]) == (
        alarm["id"],
        "confirmed",
        "'" + HOSTILE_TEXT,
    )
    assert run_cli("report", "--config", daemon.config_path).stdout.count("\n") == 1


def test_health_endpoint_and_metrics_cover_example_alert_rules(start_console, register_cleanup):
    daemon, send_request = start_console()
    assert send_request("/healthz")[0] == 503
    register_cleanup(InstrumentClient(daemon.link_address))
    wait_until(lambda: send_request("/healthz")[0] == 200)
    families = list(text_string_to_metric_families(send_request("/metrics")[1]))
    values = {sample.name: sample.value for family in families for sample in family.samples}
    rules = (Path(__file__).parents[3] / "systemd/alerts.yml").read_text()
    assert set(re.findall(r"flawd_\w+", rules)) <= {*values, *(family.name for family in families)}
    assert (values["flawd_ready"], values["flawd_alarms_total"]) == (1, 0)


def test_geojson_contains_only_alarms_with_gnss_fix(tmp_path):
    alarm_fields = {
        "run": "r",
        "class_": "c",
        "score": 1,
        "severity": "low",
        "depth_mm": 1,
        "by": "rule",
        "bundle": "b",
        "position_mm": 0,
    }
    with closing(JournalWriter(tmp_path / "journal")) as writer:
        run_started = RunStarted(run="r", task="rail", instrument="i", bundle="b", about={})
        writer.add_events(
            [
                run_started,
                RailAlarm(**alarm_fields),
                RailAlarm(**alarm_fields, latitude=50.5, longitude=8.25),
            ]
        )
        writer.commit({})
    with open_journal(tmp_path / "journal") as journal:
        (feature,) = json.loads(
            run_report.render_run_report(run_report.load_run_report(journal, None), "geojson")
        )["features"]
    assert feature["geometry"] == {"type": "Point", "coordinates": [8.25, 50.5]}


def test_scan_writes_reports_and_alarm_images(tmp_path):
    (tmp_path / "run.flawd").write_bytes(Encoder()(simulate_rail(5000, cracks=[2000])))
    run_cli("scan", "run.flawd", "--instrument", "avicon31", "--report", "out", cwd=tmp_path)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "run.report.html",
        "run.report.csv",
        "run-alarm1.png",
    }
    assert "base crack" in (tmp_path / "out/run.report.html").read_text()
