"""Checkpoints and `evaluate --json`. This is the only contract test file that imports torch."""

import re
from typing import get_args

import torch

from edge.bundle.archive import load_built_in_bundle
from export.models.checkpoint import CheckpointHeader
from export.models.factory import build_network
from export.models.network import Architecture, NetworkConfig
from tests.contracts.application import run_json_command
from tests.contracts.key_paths import describe_type, list_key_paths
from tests.released.states import WHEEL_BUNDLE_PATH


def list_tensor_names(architecture):
    """Layer indices are replaced by N, and the tensors of one module share a line."""
    spec = load_built_in_bundle("rail").manifest.spec
    config = NetworkConfig.model_validate({"architecture": architecture, "subject": spec})
    with torch.device("meta"):
        names = build_network(config).state_dict()
    modules = {}
    for name in names:
        module, _, tensor = re.sub(r"(?<=\.)\d+(?=\.)", "N", name).rpartition(".")
        modules.setdefault(module, set()).add(tensor)
    return [f"{module}: {' '.join(sorted(tensors))}" for module, tensors in sorted(modules.items())]


def test_checkpoint_matches_snapshot(assert_snapshot):
    read, written = (
        describe_type(CheckpointHeader, mode=x) for x in ("validation", "serialization")
    )
    assert [line.split(":")[0] for line in written] == [line.split(":")[0] for line in read]
    tensors = [(f"tensors of {name}", list_tensor_names(name)) for name in get_args(Architecture)]
    assert_snapshot("checkpoint", [("header", read), *tensors])


def test_evaluate_json_matches_snapshot(assert_snapshot):
    output = run_json_command("evaluate", WHEEL_BUNDLE_PATH, "--pictures=8", "--json")
    assert_snapshot("evaluate", [("flawd evaluate --json", sorted(list_key_paths(output[0])))])
