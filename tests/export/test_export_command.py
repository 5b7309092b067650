"""Test `flawd export` without labels, and the files that it writes."""

import json
import shutil

import pytest
import torch

from calib.demo import RECIPE
from calib.harness import DaemonProcess, InstrumentClient, find_free_port, wait_until
from calib.plc import PlcSimulator
from calib.simulators.wheel.wheel import create_reference_wheel
from edge.bundle.archive import load_built_in_bundle, open_bundle
from edge.core.image_codec import encode_png
from edge.wheel.plc.handshake import REFERENCE
from export.api import export_model
from export.models.checkpoint import load_checkpoint, resolve_checkpoint_path
from testkit.cli_runner import run_cli
from testkit.rail_builders import run_scan, simulate_rail
from tests.support.small_detectors import (
    RowDetector,
    convert_images,
    draw_bscans,
    train_detector,
)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A directory with images, a .pt2 file and its export, and the command's output."""
    root, images = tmp_path_factory.mktemp("export"), draw_bscans(30, 1)
    (root / "bscans/day 1").mkdir(parents=True)
    for index, image in enumerate(images):
        (root / f"bscans/day 1/{index}.PNG").write_bytes(encode_png(image))
    (root / "bscans/notes.csv").write_text("operator,date\n")
    example = (convert_images(images[:1]).contiguous(),)
    torch.export.save(torch.export.export(train_detector(RowDetector), example), root / "own.pt2")
    arguments = "--calibration", "bscans", "--classes", "red, blue", "--out", "model.engine"
    return root, run_cli("export", "own.pt2", *arguments, cwd=root).stdout


def test_engine_suffix_writes_an_engine_with_its_bundle(exported):
    root, output = exported
    assert (root / "model.engine").read_bytes() == (root / "model.fp16.engine").read_bytes()
    manifest = open_bundle(root / "model.bundle").manifest
    assert (manifest.spec.flaws, manifest.ground_truth) == (("red", "blue"), "float_model")
    assert all(layer in output for graph in manifest.graphs for layer in graph.layer_sensitivity)


def test_image_bundle_runs_in_scan_and_in_the_daemon(
    exported, tmp_path, signer, buzzer, start_daemon
):
    bundle, image = (
        shutil.copy(exported[0] / "model.bundle", tmp_path),
        exported[0] / "bscans/day 1/2.PNG",
    )
    assert run_scan(image, "--bundle", bundle)[0]["class"] == "blue"
    run_cli("sign", bundle, "--key", signer.private_key_path)
    (tmp_path / "in").mkdir()
    shutil.copy(image, tmp_path / "in")
    settings = {
        "instrument": "egt60",
        "link": {"folder": tmp_path / "in"},
        "outputs": [buzzer.settings],
    }
    run_cli("flash", bundle, "--config", DaemonProcess(tmp_path, **settings).config_path)
    start_daemon(**settings)
    assert wait_until(buzzer.get_alarms)[0]["class"] == "blue"


def test_evaluate_accepts_an_exported_onnx_file_and_a_named_graph(exported, vendor_dataset):
    def run_evaluate(name, *options):
        arguments = exported[0] / name, "--data", vendor_dataset, "--all", "--json", *options
        return json.loads(run_cli("evaluate", *arguments).stdout)

    graph, file = (
        run_evaluate("model.bundle", "--graph", "tensorrt-int8"),
        run_evaluate("model.int8.onnx"),
    )
    assert (graph["engine"], graph["backend"]) == ("tensorrt-int8", "onnxruntime")
    assert graph["map50"] == file["map50"] > 0.5


def test_evaluate_takes_a_foreign_onnx_file(shared_data):
    directory = shared_data / "models/fp16_inside"
    output = run_cli(
        "evaluate", directory / "half.onnx", "--data", directory / "set", "--all", "--json"
    )
    assert json.loads(output.stdout)["map50"] > 0.5


class BuiltInAsModule(torch.nn.Module):
    """A built-in network behind the interface of a user's module."""

    def __init__(self, task):
        super().__init__()
        self.network = load_checkpoint(resolve_checkpoint_path(task)).model

    def forward(self, images):
        return self.network.head.decode_candidates(self.network.head(self.network.body(images)))


def export_from_recording(task, recording, directory, signer):
    spec = load_built_in_bundle(task).manifest.spec
    return export_model(
        BuiltInAsModule(task),
        recording,
        spec.classes,
        name="own",
        output_directory=directory,
        landmark_names=spec.landmarks,
        threshold=load_built_in_bundle(task).manifest.threshold,
        signing_key=signer.private_key_path,
    ).bundle_path


def test_module_calibrated_on_a_rail_recording_runs_in_the_daemon(
    tmp_path, signer, start_daemon, register_cleanup
):
    run_cli("simulate", "rail", "--metres", 150, "--out", tmp_path / "run.flawd")
    bundle = export_from_recording("rail", tmp_path / "run.flawd", tmp_path, signer)
    daemon = start_daemon()
    run_cli("flash", bundle, "--config", daemon.config_path)
    register_cleanup(InstrumentClient(daemon.link_address)).send(
        [simulate_rail(5000, cracks=[2000])]
    )
    (alarm,) = wait_until(lambda: daemon.call_api("/api/alarms"))
    assert (alarm["class"], alarm["by"], alarm["bundle"][:4]) == ("base_crack", "network", "own-")


def test_module_calibrated_on_a_wheel_recording_runs_in_scan_and_in_the_daemon(
    tmp_path, signer, start_daemon, register_cleanup, paut_profile
):
    recording = tmp_path / "wheel.flawd"
    run_cli("simulate", "wheel", "--flaws", 3, "--out", recording)
    bundle = export_from_recording("wheel", recording, tmp_path, signer)
    actual, expected = (
        [
            (event["class"], event["by"])
            for event in run_scan(recording, *options)
            if "class" in event
        ]
        for options in (("--bundle", bundle), ())
    )
    assert actual == expected
    assert "network" in dict(actual).values()
    port, recipes = find_free_port(), [RECIPE.model_dump(exclude_defaults=True)]
    daemon = start_daemon(instrument="paut120", modbus={"port": port}, recipes=recipes)
    run_cli("flash", bundle, "--config", daemon.config_path)
    plc = register_cleanup(PlcSimulator("127.0.0.1", port))
    plc.start_job(1, "reference", kind=REFERENCE)
    register_cleanup(InstrumentClient(daemon.link_address)).send(
        create_reference_wheel(paut_profile, RECIPE, [1]).generate_a_scans()
    )
    assert plc.wait_for_result(60)["verdict"] == "ok"
    assert daemon.call_api("/api/status")["bundle"].startswith("own-")
