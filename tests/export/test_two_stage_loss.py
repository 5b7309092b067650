from itertools import islice

import numpy as np
import pytest
import torch

from calib.datasets.dataset import SimulatedDataset
from edge.core.boxes import NO_BOXES
from export.models.factory import build_network
from export.models.network import NetworkConfig
from export.models.two_stage_loss import assign_targets, pad_targets


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    spec = SimulatedDataset("rail").spec
    return build_network(NetworkConfig(architecture="faster-rcnn", spec=spec, backbone="resnet18"))


@pytest.fixture(scope="module")
def batch():
    samples = (
        sample
        for sample in SimulatedDataset("rail").iter_split_samples("train", 1)
        if len(sample.boxes)
    )
    samples = list(islice(samples, 2))
    images = np.stack([sample.image for sample in samples] + [np.zeros_like(samples[0].image)])
    return torch.from_numpy(images), [sample.boxes for sample in samples] + [NO_BOXES]


def test_batched_loss_equals_torchvision_loss_without_sampling(model, batch, monkeypatch):
    images, truths = batch
    for stage in (model.net.rpn, model.net.roi_heads):
        monkeypatch.setattr(stage.fg_bg_sampler, "batch_size_per_image", 10**6)
        monkeypatch.setattr(stage.fg_bg_sampler, "positive_fraction", 1)
    targets = [
        {"boxes": torch.tensor(truth.corners), "labels": torch.tensor(truth.label + 1)}
        for truth in truths
    ]
    model.train()
    with torch.no_grad():
        expected = sum(model.net(list(model.normalise_images(images[:2])), targets[:2]).values())
        assert model.compute_loss(images[:2], truths[:2]).item() == pytest.approx(
            expected.item(), rel=1e-3
        )


def test_gradients_are_finite_with_an_image_without_boxes(model, batch):
    model.train().compute_loss(*batch).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_sampling_limits_positives_and_skips_invalid_boxes(model, batch):
    targets = pad_targets(batch[1][:1], torch.device("cpu"))
    positive, negative = targets.corners[0, 0], torch.tensor([500.0, 500, 510, 510])
    boxes = torch.stack([positive] * 100 + [negative] * 100)[None]
    is_valid = torch.arange(200)[None] < 150
    assignment = assign_targets(model.net.roi_heads, boxes, is_valid, targets)
    assert (assignment.labels > 0).sum() == 32
    assert assignment.is_sampled.sum() == 32 + 50
    assert assignment.indices[assignment.is_sampled].max() < 150
