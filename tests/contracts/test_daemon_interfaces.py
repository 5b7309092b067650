"""HTTP routes, metrics, `--json` outputs and the journal's schema, observed on running daemons.

The daemons start from stored journals, so the keys do not depend on the built-in detectors.
"""

import json
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection

import numpy as np
import pytest
from aiohttp import web

from calib.harness import InstrumentClient, find_free_port, wait_until
from calib.simulators.wheel.reflectors import Reflector
from calib.simulators.wheel.wheel import SimulatedWheel
from edge.journal.schema import open_for_writing
from edge.link.protocol import Encoder
from testkit.rail_builders import shift_positions, simulate_rail
from tests.contracts.application import run_json_command
from tests.contracts.key_paths import list_key_paths
from tests.released.states import read_state_table, run_daemon, unpack_device

BYTE_ORDER_MARK = "\ufeff"
REVIEW = {"name": "Ada", "note": "checked"}


def create_line_sets():
    return defaultdict(set)


@dataclass
class Observations:
    """Snapshot lines, by heading."""

    routes: dict = field(default_factory=create_line_sets)
    commands: dict = field(default_factory=create_line_sets)
    metrics: dict = field(default_factory=create_line_sets)
    state_names: dict = field(default_factory=create_line_sets)
    registered_routes: set = field(default_factory=set)

    def record_command(self, name, *arguments):
        outputs = run_json_command(*name.split(), *arguments)
        self.commands[f"flawd {name}"].update(*map(list_key_paths, outputs))
        return outputs


def format_route(route):
    return f"{route.method} {route.resource.canonical}"


def describe_response(response):
    if isinstance(response, web.FileResponse):
        return {"response static file"}
    if response.content_type.endswith("json"):
        return {f"response {path}" for path in list_key_paths(json.loads(response.text))}
    if response.content_type == "text/csv":
        return {f"response columns {response.text.lstrip(BYTE_ORDER_MARK).splitlines()[0]}"}
    return {f"response {response.content_type}"}


def trace_http_servers(monkeypatch, observations):
    """Record each server's routes, the query keys that handlers read, and the response keys."""
    create_runner = web.AppRunner

    class TracedQuery(dict):
        def __init__(self, request):
            super().__init__(request.rel_url.query)
            self._lines = observations.routes[format_route(request.match_info.route)]

        def get(self, key, default=None):
            self._lines.add(f"query {key}")
            return super().get(key, default)

    @web.middleware
    async def trace_response(request, handler):
        response = await handler(request)
        if response.status < 400 or request.path == "/healthz":
            route = request.match_info.route
            name = format_route(route) if route.resource else f"{request.method} {request.path}"
            observations.routes[name] |= describe_response(response)
        return response

    def create_traced_runner(application, **options):
        routes = (route for route in application.router.routes() if route.method != "HEAD")
        observations.registered_routes.update(map(format_route, routes))
        application.middlewares.insert(0, trace_response)
        return create_runner(application, **options)

    monkeypatch.setattr(web.Request, "query", property(TracedQuery))
    monkeypatch.setattr(web, "AppRunner", create_traced_runner)


def send_request(config, target, body=None):
    """Send a GET, or a POST if there is a `body`, to the console."""
    with closing(HTTPConnection("127.0.0.1", config.console.port)) as connection:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, target, content, {"Content-Type": "application/json"})
        response = connection.getresponse()
        content = response.read()
    assert response.status == 200 or target == "/healthz", (target, content)
    return content


def observe_trolley(device, config, observations):
    _, _, run, _, _ = (record["run"] for record in device.call_api("/api/runs"))
    alarm = device.call_api(f"/api/findings?run={run}&state=all")["findings"][0]["id"]
    echoes = shift_positions(
        simulate_rail(1500), device.call_api("/api/status")["position_mm"] + 1.9
    )
    with closing(InstrumentClient(device.link_address, Encoder(7))) as instrument:
        instrument.send([echoes])
        wait_until(lambda: device.call_api("/api/status")["position_mm"] > echoes.position_mm[-2])
        wait_until(lambda: device.call_api("/api/live")["ahead"] and device.call_api("/api/here"))
        position_mm = device.call_api(f"/api/alarms/{alarm}")["position_mm"]
        interval_mm = position_mm - 50, position_mm + 50
        targets = f"""
            / /static/login.html /healthz /api/scan.png /api/coverage /api/alarms /api/findings
            /api/alarms/{alarm}/picture.png /api/unreviewed /api/lines /api/records
            /api/runs/{run} /api/runs/{run}/outline
            /api/runs/{run}/echoes?from_mm={interval_mm[0]}&to_mm={interval_mm[1]}
            /api/runs/{run}/previous?position_mm={position_mm}
            /api/runs/{run}/report.html /api/runs/{run}/report.csv /api/runs/{run}/report.geojson
            /api/defects?line=North /api/defects/{alarm} /api/defects/report.csv?line=North
            /api/line-coverage?line=North /api/line-coverage/report.csv?line=North
        """
        for target in targets.split():
            send_request(config, target)
        for line in send_request(config, "/metrics").decode().splitlines():
            if re.match("(# TYPE )?flawd_", line):
                name = line[2:] if line[0] == "#" else re.sub(r'="[^"]*"| \S+$', "", line)
                observations.metrics["GET /metrics"].add(name)
        for name in ("status", "doctor", "defects"):
            observations.record_command(f"{name} --json", "--config", device.config_path)
        observations.record_command("defect --json", alarm, "--config", device.config_path)
        observations.record_command(
            "coverage --json", "--line=North", "--config", device.config_path
        )
        missed = {"class": "base_crack", "along": interval_mm, "depth_mm": [100, 170]}
        bodies = {
            "/api/login": {"token": ""},
            f"/api/alarms/{alarm}/reviews": REVIEW | {"judgement": "watch"},
            f"/api/runs/{run}/reviews": REVIEW | {"judgement": "signed"},
            f"/api/runs/{run}/missed": REVIEW | missed,
            f"/api/defects/{alarm}/state": REVIEW | {"state": "repaired"},
            "/api/mark": {"text": "bridge"},
            "/api/end": {},
            "/api/start": {"line": "South"},
        }
        for target, body in bodies.items():
            send_request(config, target, body)
        device.call_api("/api/test", {})


def observe_cell(device, config, observations):
    """The stored cell has no recordings, so the viewer routes need a new job."""
    crack = Reflector("internal", 600, 40, 1, 15)
    wheel = SimulatedWheel(config.instrument, config.recipes[0], np.random.default_rng(2), [crack])
    arguments = f"127.0.0.1:{config.modbus.port}", "--job=5", "--wheel=B", "--wheelset=SET1"
    with (
        closing(InstrumentClient(device.link_address)) as instrument,
        ThreadPoolExecutor(1) as pool,
    ):
        wait_until(lambda: "no_frames" not in device.call_api("/api/status")["fault_codes"])
        job = pool.submit(observations.record_command, "plc --json", *arguments, "--datum=10")
        run = wait_until(lambda: device.call_api("/api/status")["run"])
        instrument.send(wheel.generate_a_scans())
        job.result()
    targets = f"""
        /api/live /api/alarms /api/runs /api/wheel?name=B /api/wheel/report.csv?name=B
        /api/runs/{run}/turn /api/runs/{run}/turn/polar.png
        /api/runs/{run}/sector?angle_deg=210
    """
    for target in targets.split():
        send_request(config, target)
    observations.record_command("defects --json", "--config", device.config_path)
    (bundle,) = device.state_directory.glob("bundles/*.bundle")
    observations.record_command("inspect --json", bundle)
    observations.record_command("flash --json", bundle, "--config", device.config_path)
    observations.record_command("rollback --json", "--config", device.config_path)


def observe_file_commands(directory, observations):
    recording = directory / "trolley/state/recordings/000002.findings.flawd"
    observations.record_command("calibrate --json", recording, "--out", directory / "profile.toml")
    observations.record_command("scan --json", recording)


@pytest.fixture(scope="module")
def observations(tmp_path_factory):
    directory, observations = tmp_path_factory.mktemp("contracts"), Observations()
    with pytest.MonkeyPatch.context() as monkeypatch:
        trace_http_servers(monkeypatch, observations)
        for name, observe in (("trolley", observe_trolley), ("cell", observe_cell)):
            outputs = [{"type": "serial", "device": "disconnected"}]
            console = {"port": find_free_port()}
            device = unpack_device(name, directory / name, console=console, outputs=outputs)
            with run_daemon(device) as config:
                observe(device, config, observations)
            observations.state_names[f"state rows of a {name}"].update(read_state_table(device))
    observe_file_commands(directory, observations)
    return observations


def sort_sections(sections):
    return [(heading, sorted(lines)) for heading, lines in sorted(sections.items())]


def test_http_routes_match_snapshot(observations, assert_snapshot):
    assert observations.registered_routes <= observations.routes.keys(), "a route was not requested"
    assert_snapshot("http_routes", sort_sections(observations.routes))


def test_json_outputs_match_snapshot(observations, assert_snapshot):
    assert_snapshot("json_outputs", sort_sections(observations.commands))


def test_metrics_match_snapshot(observations, assert_snapshot):
    assert_snapshot("metrics", sort_sections(observations.metrics))


def test_journal_schema_matches_snapshot(observations, assert_snapshot, tmp_path):
    """Triggers and indexes are pinned by name; their SQL is behaviour, and has its own tests."""
    with closing(open_for_writing(tmp_path / "journal.sqlite")) as database:
        sections = {"user_version": map(str, database.execute("PRAGMA user_version").fetchone())}
        query = "SELECT type, name, tbl_name FROM sqlite_master WHERE sql IS NOT NULL"
        for kind, name, table in database.execute(query).fetchall():
            lines = sections.setdefault(f"table {table}", [])
            if kind != "table":
                lines.append(f"{kind} {name}")
                continue
            columns = database.execute("SELECT * FROM pragma_table_info(?)", [name])
            for index, column, type_name, not_null, _, key in columns:
                constraints = ", not null" * not_null + ", primary key" * bool(key)
                lines.append(f"column {index:2} {column}: {type_name}{constraints}")
    assert_snapshot("journal", sort_sections(sections | observations.state_names))
