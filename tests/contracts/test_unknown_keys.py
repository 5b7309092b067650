"""Stored state with an unknown key is damaged state: a fault, and never a passed check."""

import json
from functools import reduce
from operator import getitem

import pytest
from pydantic import ValidationError

from edge.bundle.canary import CanaryState, _CanaryRecord
from edge.bundle.slots import SlotTable
from edge.rail.quality.reference_check import LatestCheck
from edge.rail.run.state import RunState
from edge.wheel.inspection import CellState
from tests.released.states import read_state_table, run_daemon, unpack_device, write_state_row

CALIBRATION = {"depths_mm": [25], "heights": [200], "channel_db": [0], "steady_hex": "00"}
JOB = {"number": 1, "recipe": 1, "kind": 0, "diameter_mm": None, "wheel": "A"}
# A valid document for each root model, which contains each of its nested models.
DOCUMENTS = {
    RunState: {
        "waiting_marks": [{"text": "post"}],
        "pictures": {"series": {"scan": {"number": 1, "left_mm": 0}}},
        "probes": {"0": {"trail": {}, "wall": {}, "joints": {"levels": {"F42": {}}}}},
    },
    LatestCheck: {},
    CellState: {
        "calibrations": {"1": CALIBRATION},
        "baselines": {"1": {"setup": "", "heights": []}},
        "open_job": JOB,
    },
    _CanaryRecord: {},
    SlotTable: {"active": {}},
}
NESTED_PATHS = {
    RunState: [
        ("waiting_marks", 0),
        ("pictures",),
        ("pictures", "series", "scan"),
        ("probes", "0"),
        ("probes", "0", "trail"),
        ("probes", "0", "wall"),
        ("probes", "0", "joints"),
        ("probes", "0", "joints", "levels", "F42"),
    ],
    CellState: [("calibrations", "1"), ("baselines", "1"), ("open_job",)],
    SlotTable: [("active",)],
}


@pytest.mark.parametrize(
    ("model", "path"),
    [(model, path) for model in DOCUMENTS for path in [(), *NESTED_PATHS.get(model, [])]],
)
@pytest.mark.parametrize("key", ["unknown", "plan"])  # flawd 0.1.1 wrote `plan`, but never alone
def test_unknown_key_is_rejected_at_every_depth(model, path, key):
    document = json.loads(json.dumps(DOCUMENTS[model]))
    reduce(getitem, path, document)[key] = 1
    with pytest.raises(ValidationError) as raised:
        model.model_validate_json(json.dumps(document))
    assert [error["loc"] for error in raised.value.errors()] == [(*path, key)]


def rename_stored_key(device, row_name, key):
    stored = read_state_table(device)[row_name]
    assert f'"{key}":' in stored
    write_state_row(device, row_name, stored.replace(f'"{key}":', '"renamed":'))


def get_fault_codes_after_start(device):
    with run_daemon(device):
        return set(device.call_api("/api/status")["fault_codes"])


def test_unknown_key_in_the_open_run_is_a_fault_and_keeps_the_failed_check(tmp_path):
    device = unpack_device("trolley", tmp_path)
    rename_stored_key(device, "rail", "doubt")
    assert get_fault_codes_after_start(device) >= {"damaged_file", "reference_failed"}


@pytest.mark.parametrize("key", ["missed", "stated_gain_db", "wrong"])
def test_unknown_key_in_the_cell_state_requires_a_new_reference_wheel(tmp_path, key):
    device = unpack_device("cell", tmp_path)
    rename_stored_key(device, "wheel", key)
    assert get_fault_codes_after_start(device) >= {"damaged_file", "reference_due"}
    assert "reference_due" in get_fault_codes_after_start(device)


def test_unknown_key_in_the_slot_table_is_a_fault_and_keeps_the_flashed_bundle(tmp_path):
    device = unpack_device("cell", tmp_path)
    path = device.state_directory / "bundles/slots.json"
    path.write_text(path.read_text().replace('"active"', '"renamed"'))
    assert get_fault_codes_after_start(device) & {"damaged_file", "reference_due"} == {
        "damaged_file"
    }


def test_unknown_key_in_the_reference_check_counts_as_a_failed_check(tmp_path):
    device = unpack_device("trolley", tmp_path)
    rename_stored_key(device, "rail reference", "missed")
    assert get_fault_codes_after_start(device) >= {"damaged_file", "reference_failed"}
    assert "reference_failed" in get_fault_codes_after_start(device)


def test_unknown_key_in_the_probation_record_is_a_fault_and_restarts_the_probation(tmp_path):
    device = unpack_device("flashed_cell", tmp_path)
    (bundle_path,) = device.state_directory.glob("bundles/*.bundle")
    path = bundle_path.with_name("probation.json")
    content = path.read_text().replace('"pictures_left"', '"renamed"')
    path.write_text(content)
    assert "damaged_file" in get_fault_codes_after_start(device)
    assert CanaryState(path.parent).is_canary(bundle_path.stem)
    assert path.with_name("probation.json.damaged-1").read_text() == content
