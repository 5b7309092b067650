"""Configuration files, events, link frames, stored state and manifests, by their stored keys."""

import json

from edge.app.config import Config
from edge.bundle.canary import _CanaryRecord
from edge.bundle.manifest import Manifest
from edge.bundle.slots import SlotTable
from edge.console.request_models import (
    LoginRequest,
    MarkRequest,
    MissedRequest,
    ReviewRequest,
    StateRequest,
)
from edge.core.digest import compute_short_digest
from edge.core.faults import FaultCode
from edge.core.messages import End, InstrumentSettings, Mark, RecordingHeader, Start
from edge.core.run_config import ReferenceRail, RunConfig
from edge.link.profile import RailProfile, WheelProfile, load_profile
from edge.link.protocol import HEADER_BYTES, Encoder, encode_device_frame
from edge.rail.quality.reference_check import LatestCheck
from edge.rail.run.state import RunState
from edge.register.coverage.line_coverage import Piece
from edge.register.defects import Defect
from edge.wheel.inspection import CellState
from edge.wheel.recipe import Recipe
from tests.contracts.key_paths import describe_event, describe_type, list_event_classes

CRC_BYTES = 4


def describe_types(annotations, **options):
    return [(name, describe_type(value, **options)) for name, value in annotations.items()]


def test_configuration_matches_snapshot(assert_snapshot):
    files = {"flawd.toml": Config, "reference rail file": ReferenceRail}
    assert_snapshot("configuration", describe_types(files))


def test_profile_and_recipe_field_order_matches_snapshot(assert_snapshot):
    files = {"rail profile": RailProfile, "wheel profile": WheelProfile, "recipe": Recipe}
    assert_snapshot("profiles_and_recipes", describe_types(files, ordered=True))


def test_profile_and_recipe_digests_match_snapshot(assert_snapshot):
    """A different digest invalidates each stored reference wheel, or an open run's position."""
    models = {f"profile {name}": load_profile(name) for name in ("avicon31", "egt60", "paut120")}
    reflector = {"angle_deg": 90, "depth_mm": 25, "channel": 3, "percent": 80}
    models["default recipe"] = Recipe()
    models["recipe with a reflector"] = Recipe.model_validate({"reflectors": [reflector]})
    digests = {
        name: compute_short_digest(x.model_dump_json().encode()) for name, x in models.items()
    }
    assert_snapshot("digests", [(name, [digest]) for name, digest in digests.items()])


def test_events_match_snapshot(assert_snapshot):
    """A kind is listed once for each of its variants: rail, wheel and test."""
    sections = [(event.kind, describe_event(event)) for event in list_event_classes()]
    assert_snapshot("events", sorted(sections))


def test_fault_codes_match_snapshot(assert_snapshot):
    assert_snapshot("fault_codes", [("fault_codes", sorted(x.name.lower() for x in FaultCode))])


def test_request_bodies_match_snapshot(assert_snapshot):
    requests = {
        "POST /api/alarms/{id}/reviews, /api/runs/{id}/reviews": ReviewRequest,
        "POST /api/defects/{id}/state": StateRequest,
        "POST /api/login": LoginRequest,
        "POST /api/mark": MarkRequest,
        "POST /api/runs/{id}/missed": MissedRequest,
        "POST /api/start": RunConfig,
    }
    assert_snapshot("http_request_bodies", describe_types(requests))


def test_stored_state_matches_snapshot(assert_snapshot):
    models = {
        "journal state 'rail'": RunState,
        "journal state 'rail reference'": LatestCheck,
        "journal state 'wheel'": CellState,
        "journal view of defects": Defect,
        "journal view of line coverage": Piece,
        "probation.json": _CanaryRecord,
        "slots.json": SlotTable,
    }
    assert_snapshot("stored_state", describe_types(models))


def test_manifest_matches_snapshot(assert_snapshot):
    """Aliases for reading and for writing are declared separately, and must agree."""
    read, written = (describe_type(Manifest, mode=x) for x in ("validation", "serialization"))
    assert [line.split(":")[0] for line in written] == [x.split(":")[0] for x in read]
    assert_snapshot("manifest", [("manifest.json", read)])


def test_link_json_matches_snapshot(assert_snapshot):
    messages = {
        "settings": InstrumentSettings("egt60", 40.0, 900.0),
        "mark": Mark("post", 3000.0, True, True, 120.0, 2),
        "heading": RecordingHeader(
            "egt60", {"task": "rail"}, "0123456789abcdef", "2026-01-01T00:00:00Z"
        ),
        "start": Start(RunConfig.model_validate({"line": "North"}), True, True),
        "end": End(True),
    }
    frames = {f"link {name}": Encoder(7)(messages[name]) for name in ("settings", "mark")}
    for name in ("heading", "start", "mark", "end"):
        frames[f"recording {name}"] = encode_device_frame(messages[name], "egt60")
    payloads = [
        (name, [json.dumps(json.loads(frame[HEADER_BYTES:-CRC_BYTES]), sort_keys=True)])
        for name, frame in frames.items()
    ]
    schemas = {f"{name} schema": type(message) for name, message in messages.items()}
    assert_snapshot("link", payloads + describe_types(schemas))
