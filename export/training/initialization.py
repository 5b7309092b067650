"""Create the model that a training run starts from, either new or from a checkpoint."""

from __future__ import annotations

from itertools import islice

import numpy as np

from calib.datasets.annotation_index import AnnotationIndex
from calib.datasets.dataset import Dataset
from calib.datasets.image_dataset import estimate_dataset_background
from edge.core.errors import InputError
from edge.core.model_spec import ModelSpec
from edge.core.rail_classes import BENIGN
from export.models.checkpoint import Checkpoint
from export.models.factory import build_network
from export.models.network import Network, NetworkConfig
from export.models.ut_yolo import UTYolo
from export.training.train_config import TrainConfig

KMEANS_IMAGE_COUNT = 2000
MAX_BACKGROUND_DIFFERENCE = 64  # in 8-bit intensity levels
InitialModel = tuple[NetworkConfig, Network]


def create_initial_model(train_config: TrainConfig, dataset: Dataset) -> InitialModel:
    config = NetworkConfig(
        architecture=train_config.architecture, spec=dataset.spec, backbone=train_config.backbone
    )
    if train_config.architecture != "faster-rcnn":
        if train_config.pretrained or train_config.kmeans:
            raise InputError("--pretrained and --kmeans require --model faster-rcnn")
        return config, build_network(config)
    from export.models.faster_rcnn import FasterRcnnNetwork, cluster_anchors

    if train_config.kmeans:
        samples = islice(dataset.iter_split_samples("train", train_config.seed), KMEANS_IMAGE_COUNT)
        sides, ratios = cluster_anchors(np.vstack([sample.boxes.corners for sample in samples]))
        config = config.model_copy(update={"anchor_sides": sides, "anchor_ratios": ratios})
    model = FasterRcnnNetwork(config)
    if train_config.pretrained:
        model.load_pretrained_backbone(train_config.pretrained)
    return config, model


def is_compatible_dataset(spec: ModelSpec, annotation_index: AnnotationIndex) -> bool:
    """Return whether the dataset has the rendering and classes of `spec`, as fine-tuning needs."""
    if spec.is_native_rendering:
        return annotation_index.metadata.get("rendering") == spec.rendering
    if (
        spec.fitting
        and max(
            abs(np.subtract(spec.fitting.ground, estimate_dataset_background(annotation_index)))
        )
        > MAX_BACKGROUND_DIFFERENCE
    ):
        return False
    is_landmark = {name.casefold(): name in spec.landmarks for name in spec.classes}
    return all(
        is_landmark.get(name.casefold()) == (name in annotation_index.landmarks)
        for name in annotation_index.used_classes
    )


def prepare_fine_tuning(
    checkpoint: Checkpoint, annotation_index: AnnotationIndex | None
) -> InitialModel:
    """Return the model to fine-tune, with the BENIGN landmark added if the dataset has it."""
    config, spec = checkpoint.header.config, checkpoint.header.config.spec
    if annotation_index is None:
        return config, checkpoint.model
    spec = spec.model_copy(
        update={"origin": f"{spec.origin} and {annotation_index.root.resolve().name}"}
    )
    adds_benign = BENIGN in annotation_index.classes and BENIGN not in spec.classes
    if not (adds_benign and isinstance(checkpoint.model, UTYolo)):
        return config.model_copy(update={"spec": spec}), checkpoint.model
    spec = spec.model_copy(update={"landmarks": (*spec.landmarks, BENIGN)})
    config = config.model_copy(update={"spec": spec})
    model = UTYolo(config)
    model.body = checkpoint.model.body
    model.head.copy_weights_from(checkpoint.model.head)
    return config, model


def prepare_transfer_learning(checkpoint: Checkpoint, spec: ModelSpec) -> InitialModel:
    """Return a one-stage model's body with a new head, for other images or classes."""
    old_config = checkpoint.header.config
    if not isinstance(checkpoint.model, UTYolo):
        raise InputError(
            "--init: a Faster R-CNN checkpoint needs the same image type, classes and size"
        )
    if spec.origin != old_config.spec.origin:
        spec = spec.model_copy(update={"origin": f"{old_config.spec.origin} and {spec.origin}"})
    config = NetworkConfig(
        architecture=old_config.architecture, spec=spec, narrow=old_config.is_narrow
    )
    model, weights = UTYolo(config), checkpoint.model.body.state_dict()
    if spec.planes != old_config.spec.planes:  # preserves the response to a grey image
        plane_weight = weights["stem.0.weight"].sum(1, keepdim=True) / spec.planes
        weights["stem.0.weight"] = plane_weight.repeat(1, spec.planes, 1, 1)
    # A Swin block's window size, and so its relative position table, depends on the image size.
    initial_weights = model.body.state_dict()
    compatible_weights = {
        name: tensor
        for name, tensor in weights.items()
        if tensor.shape == initial_weights[name].shape
    }
    model.body.load_state_dict(initial_weights | compatible_weights)
    return config, model
