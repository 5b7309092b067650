import copy
import csv
from itertools import islice

import numpy as np
import pytest
import torch

from calib.datasets.dataset import SimulatedDataset
from calib.datasets.image_dataset import ImageDataset, create_model_spec
from calib.datasets.labels.reader import read_labels
from export.models.checkpoint import (
    Checkpoint,
    CheckpointHeader,
    load_checkpoint,
    resolve_checkpoint_path,
)
from export.models.factory import build_network
from export.models.network import NetworkConfig
from export.training import initialization, loop
from export.training.batches import collate_batches
from export.training.muon import Muon
from export.training.optimiser import Optimiser
from export.training.validation import Validation
from testkit.cli_runner import run_cli


@pytest.fixture
def dataset(vendor_dataset):
    annotation_index = read_labels(vendor_dataset)
    return ImageDataset(annotation_index, create_model_spec(annotation_index, "rail", None, False))


def create_checkpoint(dataset, steps):
    torch.manual_seed(0)
    config = NetworkConfig(architecture="compact", spec=dataset.spec)
    return Checkpoint(
        CheckpointHeader(config=config, seed=0, step=0, steps=steps, batch=8), build_network(config)
    )


def test_training_is_seeded_and_resumes(tmp_path, vendor_dataset, dataset, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_S", 0)

    def collect_losses(path):
        steps = loop.train_model(
            create_checkpoint(dataset, 40),
            collate_batches(dataset.iter_training_samples(0, 0), 8),
            path,
        )
        return [step.loss for step in islice(steps, 30)]

    def run_train(*options):
        return run_cli(
            "train", vendor_dataset, "--out", tmp_path / "a", *options, check=False
        ).stderr

    first_losses = collect_losses(tmp_path / "a")
    assert first_losses == collect_losses(tmp_path / "b")
    assert load_checkpoint(tmp_path / "a").optimiser_state
    assert "--resume" in run_train()
    lines = run_train("--resume").splitlines()
    assert lines[0].startswith("step 31 of 40")
    assert float(lines[0].split()[-1]) < first_losses[0] / 2
    assert "already trained for 40 steps" in run_train("--resume")
    assert "validation at step 60: mAP50 " in run_train("--resume", "--steps", 60)
    steps = [int(row["step"]) for row in csv.DictReader((tmp_path / "a.log.csv").open())]
    assert (40 in steps, steps[-1], load_checkpoint(tmp_path / "a").header.step) == (True, 60, 60)
    assert (tmp_path / "a.curves.png").stat().st_size > 10_000


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
@pytest.mark.parametrize(
    ("precision", "tolerance"), [(torch.bfloat16, 1e-6), (torch.float32, 1e-3)]
)
def test_muon_matches_pytorch_and_loads_its_state(shape, precision, tolerance):
    torch.manual_seed(0)
    initial, expected = (weights := torch.randn(shape)), weights.clone()
    reference_optimiser = torch.optim.Muon([expected], 0.004, 0.05, adjust_lr_fn="match_rms_adamw")
    expected.grad = torch.randn(shape)
    reference_optimiser.step()
    actual = expected.clone()
    muon = Muon([actual], 0.004, 0.05, precision)
    muon.load_state_dict(copy.deepcopy(reference_optimiser.state_dict()))
    for _ in range(10):
        actual.grad = expected.grad = torch.randn(shape)
        muon.step()
        reference_optimiser.step()
    assert (actual - expected).abs().max() < tolerance
    assert (actual - initial).abs().max() > 0.01


@pytest.mark.parametrize(("step", "rate"), [(99, 0.005), (100, 0.00165), (250, 0.0005445)])
def test_faster_rcnn_follows_the_paper_learning_rate_schedule(dataset, step, rate):
    config = NetworkConfig(architecture="faster-rcnn", spec=dataset.spec)
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    optimiser = Optimiser(
        layer, CheckpointHeader(config=config, seed=0, step=0, steps=1000, batch=2)
    )
    layer(torch.ones(1)).backward()
    optimiser.step(step, 1000)
    assert layer.weight.item() == pytest.approx(-rate)


def test_early_stopping_restores_the_best_weights(tmp_path, dataset):
    def iter_degrading_batches():
        """Yield batches whose labels are removed after 100 steps."""
        for index, batch in enumerate(collate_batches(dataset.iter_training_samples(0, 0), 8)):
            empty_labels = [truth[truth.label < 0] for truth in batch.ground_truths]
            yield batch if index < 100 else batch._replace(ground_truths=empty_labels)

    initial, path = create_checkpoint(dataset, 400), tmp_path / "a"
    validation = Validation(dataset.iter_split_samples("validation", 0), initial.header, patience=3)
    *_, last = loop.train_model(initial, iter_degrading_batches(), path, validation)
    saved = load_checkpoint(path)
    header, best = saved.header, saved.header.best_metrics
    after_best = [metrics for metrics in header.checks if metrics.step > best.step]
    assert len(after_best) == 3
    assert last.header.step == header.steps == after_best[-1].step < 400
    revalidated = validation.run_validation(saved.model, header, 0).checks[-1]
    assert revalidated.map50 == pytest.approx(best.map50, abs=0.01)
    assert (
        revalidated.map50 + revalidated.map50_95
        > header.checks[-1].map50 + header.checks[-1].map50_95
    )


@pytest.mark.parametrize("name", ["rail", "wheel"])
@pytest.mark.parametrize("planes", [1, 3])
def test_transfer_learning_preserves_the_built_in_body_output(dataset, name, planes):
    checkpoint = load_checkpoint(resolve_checkpoint_path(name))
    _, model = initialization.prepare_transfer_learning(
        checkpoint, dataset.spec.model_copy(update={"planes": planes})
    )
    grey = torch.rand(1, 1, 64, 160)
    (before,) = checkpoint.model.body(grey.repeat(1, checkpoint.header.config.spec.planes, 1, 1))
    (after,) = model.eval().body(grey.repeat(1, planes, 1, 1))
    assert torch.allclose(before, after, atol=1e-2)


def test_boxes_of_a_folded_revolution_contain_its_flaws():
    is_above_noise = []
    for sample in islice(SimulatedDataset("wheel", folded=True).iter_split_samples("test", 0), 12):
        for corners in sample.boxes.corners[sample.strength > 15].round().astype(int):
            left, top, right, bottom = corners
            rows = sample.image[(2 * top + bottom) // 3 : (top + 2 * bottom) // 3 + 1]
            is_above_noise.append(rows[:, left:right].max() > 2 * np.median(rows))
    assert len(is_above_noise) > 10
    assert np.mean(is_above_noise) > 0.9


def test_transfer_learning_to_folded_revolutions_keeps_ut_yolo_weights():
    config = NetworkConfig(architecture="ut-yolo", spec=SimulatedDataset("wheel").spec)
    checkpoint = Checkpoint(
        CheckpointHeader(config=config, seed=0, step=1, steps=1), build_network(config)
    )
    new_config, model = initialization.prepare_transfer_learning(
        checkpoint, SimulatedDataset("wheel", folded=True).spec
    )
    assert (new_config.architecture, new_config.spec.origin) == ("ut-yolo", "simulated")
    assert torch.equal(
        model.body.up[2].refine[0].mix[0].weight,
        checkpoint.model.body.up[2].refine[0].mix[0].weight,
    )


@pytest.mark.parametrize("options", [("rail", "--fold"), ("wheel", "--size", "64x64")])
def test_options_unsupported_by_the_simulator_are_rejected(tmp_path, options):
    assert "simulator" in run_cli("train", *options, "--out", tmp_path / "a", check=False).stderr
