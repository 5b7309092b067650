"""End-to-end tests from labelled images to a running daemon."""

import json
import shutil

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file

from calib.datasets.image_dataset import ImageDataset
from calib.datasets.labels.reader import read_labels
from calib.harness import DaemonProcess, InstrumentClient, wait_until
from edge.bundle.archive import open_bundle
from edge.bundle.detector import postprocess_candidates
from edge.engine.onnx_engine import CpuEngine
from export.graphs.onnx_export import to_onnx
from export.models.checkpoint import load_checkpoint
from export.models.faster_rcnn import cluster_anchors
from testkit.cli_runner import run_cli
from testkit.rail_builders import run_scan, simulate_rail


def test_model_trained_on_vendor_images_alarms_from_a_watched_directory(
    tmp_path, vendor_dataset, signer, buzzer, start_daemon
):
    checkpoint, bundle, watched_directory = (
        tmp_path / "own.safetensors",
        tmp_path / "own.bundle",
        tmp_path / "in",
    )
    assert (
        "loss"
        in run_cli(
            "train", vendor_dataset, "--out", checkpoint, "--steps", 250, "--batch", 16
        ).stderr
    )
    output = run_cli(
        "export",
        checkpoint,
        "--data",
        vendor_dataset,
        "--out",
        bundle,
        "--key",
        signer.private_key_path,
        "--plans",
    ).stdout
    assert output.count(".engine: for tensorrt") == 2
    assert sum(name.startswith("plans/") for name in open_bundle(bundle).archive.namelist()) == 2
    assert (
        json.loads(run_cli("evaluate", checkpoint, "--data", vendor_dataset, "--json").stdout)[
            "recall"
        ]
        > 0.9
    )
    red, blue, clean = (vendor_dataset / f"run0_{index}.png" for index in range(3))
    assert [event.get("class") for event in run_scan(red, clean, "--bundle", bundle)] == [
        "red",
        None,
        None,
    ]
    assert "trained on such images" in run_cli("scan", red, check=False).stderr

    watched_directory.mkdir()
    shutil.copy(red, watched_directory / "1.png")
    settings = {
        "instrument": "egt60",
        "link": {"folder": watched_directory},
        "outputs": [buzzer.settings],
    }
    run_cli("flash", bundle, "--config", DaemonProcess(tmp_path, **settings).config_path)
    daemon = start_daemon(**settings)
    wait_until(buzzer.get_alarms)
    daemon.close()
    (watched_directory / "2.png").write_bytes(b"no picture")
    shutil.copy(blue, watched_directory / "3.png")
    daemon.start()
    wait_until(lambda: len(buzzer.get_alarms()) == 2)
    assert [
        (alarm["class"], float(alarm["position_mm"]) // 1000) for alarm in buzzer.get_alarms()
    ] == [
        ("red", 0),
        ("blue", 2),
    ]
    assert [
        (interval["from_mm"], interval["to_mm"])
        for interval in daemon.call_api("/api/coverage")
        if interval["reason"]
    ] == [(1000, 2000)]


def test_fine_tuning_on_reviews_removes_false_alarms(
    tmp_path, signer, start_daemon, register_cleanup
):
    """The simulated track has a flaw-free fitting that resembles a web crack."""
    daemon = start_daemon()
    trolley = register_cleanup(InstrumentClient(daemon.link_address))

    def inspect_track(seed, **features):
        previous_count = len(daemon.call_api("/api/alarms?limit=999"))
        trolley.send(simulate_rail(16_000, seed=seed, **features).split_into_blocks(900))
        wait_until(
            lambda: (
                (daemon.call_api("/api/status")["position_mm"] or 0) > 15_900
                and daemon.call_api("/api/status")["run"]
            )
        )
        daemon.call_api("/api/end", {})
        return daemon.call_api("/api/alarms?limit=999")[: -previous_count or None]

    fittings = range(1500, 15_000, 1130)
    alarms = [alarm for seed in (1, 2) for alarm in inspect_track(seed, fittings=fittings)]
    assert len(alarms) > 20
    for alarm in alarms:
        daemon.call_api(
            f"/api/alarms/{alarm['id']}/reviews", {"judgement": "false", "name": "crew"}
        )
    assert (
        f"{len(alarms)} false"
        in run_cli("reviewed", tmp_path / "set", "--config", daemon.config_path).stdout
    )
    run_cli(
        "train",
        tmp_path / "set",
        "--init",
        "rail",
        "--steps",
        100,
        "--batch",
        16,
        "--out",
        tmp_path / "tuned.safetensors",
    )
    run_cli(
        "export",
        tmp_path / "tuned.safetensors",
        "--out",
        tmp_path / "tuned.bundle",
        "--pictures",
        150,
        "--key",
        signer.private_key_path,
    )
    run_cli("flash", tmp_path / "tuned.bundle", "--config", daemon.config_path)
    (alarm,) = inspect_track(3, fittings=fittings, cracks=[7700])
    assert (alarm["class"], alarm["trained_on"]) == ("base_crack", "simulated and set")


def test_static_graph_matches_the_trained_torchvision_model(tmp_path, vendor_dataset):
    torch.manual_seed(0)
    weights = torchvision.models.resnet18(zero_init_residual=True).state_dict()
    save_file(weights, tmp_path / "model.safetensors")
    model_options = (
        "--model=faster-rcnn",
        "--backbone=resnet18",
        f"--pretrained={tmp_path}",
        "--kmeans",
    )
    # A higher learning rate gives tied proposal scores, which PyTorch and ONNX order differently.
    training_options = "--adamw", "--steps=70", "--batch=2", "--pace=2"
    run_cli("train", vendor_dataset, *model_options, *training_options, "--out", tmp_path / "light")
    checkpoint = load_checkpoint(tmp_path / "light")
    spec, model = checkpoint.header.config.spec, checkpoint.model
    images = [
        sample.image
        for sample in ImageDataset(read_labels(vendor_dataset), spec).iter_split_samples("test", 0)
    ]
    static_detections = postprocess_candidates(
        CpuEngine(to_onnx(model, spec).SerializeToString()).infer_batch(images), spec, 0.5
    )
    with torch.no_grad():
        results = model.net(list(model.normalise_images(torch.from_numpy(np.stack(images)))))
    for actual, result in zip(static_detections, results, strict=True):
        rows = np.column_stack([result["boxes"], result["scores"], result["labels"] - 1])
        [expected] = postprocess_candidates(rows[None], spec, 0.5)
        assert actual.label.tolist() == expected.label.tolist()
        assert actual.corners == pytest.approx(expected.corners, abs=1)
        assert actual.score == pytest.approx(expected.score, abs=0.01)
    assert sum(map(len, static_detections)) >= 10


def test_kmeans_recovers_anchor_sides_and_ratios():
    sizes = np.repeat(
        [[0, 0, side, side * ratio] for side in (8, 16, 32, 64, 128) for ratio in (0.8, 1, 1.25)],
        4,
        0,
    )
    assert cluster_anchors(sizes) == (pytest.approx((8, 16, 32, 64, 128), rel=0.01), (0.8, 1, 1.25))


def test_landmark_class_is_excluded_from_alarms_and_metrics(tmp_path, vendor_dataset):
    dataset_directory, checkpoint, bundle = (
        tmp_path / "set",
        tmp_path / "own.safetensors",
        tmp_path / "own.bundle",
    )
    shutil.copytree(vendor_dataset, dataset_directory)
    (dataset_directory / "landmarks.txt").write_text("Red\n")
    (dataset_directory / "run0_900.png").write_bytes(
        (dataset_directory / "run0_2.png").read_bytes()
    )
    options = "--init", "rail", "--steps", 150, "--batch", 16
    output = run_cli("train", dataset_directory, *options, "--out", checkpoint).stderr
    assert "warning: 1 images" in output
    assert (
        "warning: 1 images"
        in run_cli("export", checkpoint, "--data", dataset_directory, "--out", bundle).stderr
    )
    manifest = open_bundle(bundle).manifest
    assert (manifest.spec.flaws, manifest.spec.landmarks) == (("blue",), ("red",))
    assert (manifest.format, manifest.graphs[0].accuracy.flaws) == (3, 10)
    events = run_scan(
        dataset_directory / "run0_0.png", dataset_directory / "run0_1.png", "--bundle", bundle
    )
    assert [event["class"] for event in events if event["event"] == "alarm"] == ["blue"]
