"""State that a released version of flawd stored opens without loss."""

import csv
import json
import re
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from calib.demo import RECIPE
from calib.harness import InstrumentClient, find_free_port, wait_until
from calib.plc import PlcSimulator
from calib.simulators.wheel.wheel import SimulatedWheel
from edge.bundle.archive import load_built_in_bundle, open_bundle
from edge.bundle.canary import CanaryState
from edge.link.protocol import Encoder
from edge.rail.quality.reference_check import LatestCheck
from edge.rail.run.state import RunState
from edge.wheel.inspection import CellState
from testkit.cli_runner import run_cli
from testkit.rail_builders import run_scan, shift_positions, simulate_rail
from tests.released.states import read_state_table, run_daemon, unpack_device

RELEASED_ROOT = Path(__file__).parent / "released"
RELEASED_RESPONSES = json.loads((RELEASED_ROOT / "said.json").read_text())


def contains_released_values(actual, released):
    """Return whether `actual` contains every value of `released`, recursively."""
    if isinstance(released, dict):
        return all(
            contains_released_values(actual.get(key), value) for key, value in released.items()
        )
    if isinstance(released, list):
        return len(actual) == len(released) and all(map(contains_released_values, actual, released))
    # This is a number in a CSV cell.
    if isinstance(released, str) and re.fullmatch(r"[\d.]+", released):
        return float(actual) == pytest.approx(float(released), abs=0.06)
    return actual == released


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [{key: cell for key, cell in row.items() if cell} for row in csv.DictReader(file)]


def test_released_trolley_journal_resumes_its_run_and_deliveries(
    tmp_path, buzzer, start_daemon, register_cleanup
):
    shutil.copytree(RELEASED_ROOT / "trolley", tmp_path / "state")
    daemon = start_daemon(outputs=[buzzer.settings])
    assert contains_released_values(daemon.call_api("/api/alarms"), RELEASED_RESPONSES["alarms"])
    assert contains_released_values(daemon.call_api("/api/runs"), RELEASED_RESPONSES["runs"])
    for suffix in ("csv", "html"):
        run_cli(
            "report",
            RELEASED_RESPONSES["runs"][1]["run"],
            "--config",
            daemon.config_path,
            "--out",
            tmp_path / f"a.{suffix}",
        )
    assert contains_released_values(
        read_csv_rows(tmp_path / "a.csv"), read_csv_rows(RELEASED_ROOT / "north.csv")
    )
    assert (tmp_path / "a.html").read_text().count("data:image/png") == 1
    register_cleanup(InstrumentClient(daemon.link_address, Encoder(7))).send(
        [simulate_rail(13_000, [7500, 11_000]).slice_steps(3800, 7000)]
    )
    wait_until(lambda: len(buzzer.get_alarms()) == 3)
    new_alarm, *old_alarms = daemon.call_api("/api/alarms")
    assert {alarm["id"] for alarm in buzzer.get_alarms()} == {
        alarm["id"] for alarm in (new_alarm, *old_alarms)
    }
    assert (new_alarm["line"], new_alarm["chainage_m"], len(old_alarms)) == (
        "South",
        pytest.approx(2987.7, abs=0.05),
        2,
    )


@pytest.mark.parametrize("name", RELEASED_RESPONSES["scans"])
def test_released_recording_gives_the_same_flaws_and_coverage(name):
    def select_fields(events):
        keys = ("event", "class", "reason", "from_mm", "to_mm", "inspected_mm")
        return [{key: event.get(key) for key in keys} for event in events]

    assert select_fields(run_scan(RELEASED_ROOT / "trolley/recordings" / name)) == select_fields(
        RELEASED_RESPONSES["scans"][name]
    )


def test_released_cell_keeps_signed_bundle_and_requires_reference_wheel(tmp_path, start_daemon):
    shutil.copytree(RELEASED_ROOT / "cell", tmp_path / "state")
    recipes = [RECIPE.model_dump(exclude_defaults=True)]
    daemon = start_daemon(
        instrument="paut120",
        keys=RELEASED_ROOT / "keys",
        modbus={"port": find_free_port()},
        recipes=recipes,
    )
    status = daemon.call_api("/api/status")
    assert (status["bundle"], status["needs_reference"]) == (
        RELEASED_RESPONSES["wheel_alarms"][0]["bundle"],
        ["demo"],
    )
    assert contains_released_values(
        daemon.call_api("/api/alarms"), RELEASED_RESPONSES["wheel_alarms"]
    )


@pytest.mark.parametrize(
    ("device_name", "row_name", "model"),
    [
        ("trolley", "rail", RunState),
        ("trolley", "rail reference", LatestCheck),
        ("cell", "wheel", CellState),
    ],
)
def test_state_row_keeps_every_value_when_rewritten(tmp_path, device_name, row_name, model):
    stored = read_state_table(unpack_device(device_name, tmp_path))[row_name]
    rewritten = model.model_validate_json(stored).model_dump_json()
    assert contains_released_values(json.loads(rewritten), json.loads(stored))


def assert_stored_responses_are_unchanged(device):
    """Compare with the 0.2.0 responses. The newest run was open, so its record may have grown."""
    stored = json.loads((device.config_path.parent / "responses.json").read_text())
    assert contains_released_values(device.call_api("/api/alarms"), stored["/api/alarms"])
    assert contains_released_values(device.call_api("/api/runs")[1:], stored["/api/runs"][1:])
    return stored["/api/runs"][0]["run"]


def test_trolley_resumes_its_open_run_with_the_reference_check_still_failed(tmp_path):
    device = unpack_device("trolley", tmp_path)
    with (
        run_daemon(device),
        closing(InstrumentClient(device.link_address, Encoder(7))) as instrument,
    ):
        open_run = assert_stored_responses_are_unchanged(device)
        status = device.call_api("/api/status")
        assert status["run"] == open_run
        assert {"reference_failed", "damaged_file"} & {*status["fault_codes"]} == {
            "reference_failed"
        }
        echoes = shift_positions(simulate_rail(3000), status["position_mm"] + 1.9)
        instrument.send([echoes])
        wait_until(lambda: device.call_api("/api/status")["position_mm"] > echoes.position_mm[-2])
        status = device.call_api("/api/status")
        assert (status["chainage_m"], status["unsure"]) == (pytest.approx(3008, abs=0.05), False)
        device.call_api("/api/end", {})
        reasons = {entry["reason"] for entry in device.call_api("/api/coverage")}
        assert ("reference" in reasons, None in reasons) == (True, False)  # None: inspected


def test_cell_passes_a_wheel_with_its_stored_reference_and_calibration(tmp_path):
    device = unpack_device("cell", tmp_path)
    with run_daemon(device) as config, closing(InstrumentClient(device.link_address)) as instrument:
        open_job = assert_stored_responses_are_unchanged(device)
        assert [
            verdict["code"] for verdict in device.call_api(f"/api/runs/{open_job}")["verdicts"]
        ] == ["restart"]
        assert device.call_api("/api/status")["needs_reference"] == []
        wait_until(lambda: "no_frames" not in device.call_api("/api/status")["fault_codes"])
        with closing(PlcSimulator("127.0.0.1", config.modbus.port)) as plc:
            plc.start_job(5, "D")
            rng = np.random.default_rng(3)
            instrument.send(
                SimulatedWheel(config.instrument, config.recipes[0], rng, []).generate_a_scans()
            )
            assert plc.wait_for_result()["verdict"] == "ok"
    assert json.loads(read_state_table(device)["wheel"])["passed"] == {"1": ["A", "D"]}


def test_format_2_bundle_starts_and_stays_on_probation(tmp_path):
    device = unpack_device("flashed_cell", tmp_path)
    (path,) = device.state_directory.glob("bundles/*.bundle")
    bundle = open_bundle(path)
    stored = json.loads(bundle.read("manifest.json"))
    assert stored["format"] == 2
    assert contains_released_values(bundle.manifest.model_dump(mode="json", by_alias=True), stored)
    with run_daemon(device):
        status = device.call_api("/api/status")
    assert (status["bundle"], "damaged_file" in status["fault_codes"]) == (path.stem, False)
    assert CanaryState(path.parent).is_canary(path.stem)


def test_built_in_wheel_bundle_keeps_its_released_id():
    """A cell's reference checks name the bundle, so another id needs an upgrade step."""
    assert load_built_in_bundle("wheel").id == "wheel-30e29be3bc"
