"""The rail paper's Faster R-CNN on torchvision modules, with batched loss and static inference."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock

from edge.core.array_types import Floats
from edge.core.boxes import Boxes
from edge.core.errors import InputError
from edge.core.image_codec import cv2
from export.models.network import Network, NetworkConfig
from export.models.two_stage import compute_static_candidates
from export.models.two_stage_loss import compute_two_stage_loss
from export.models.weights import load_weights

# Reduced for speed. An imported torchvision model keeps its default of 1,000 for both.
PRE_NMS_TOP_N, POST_NMS_TOP_N = 300, 200


class BottomUpPath(ExtraFPNBlock):  # type: ignore[misc]
    """The bottom-up path T2 to T6, which carries fine localisation features to coarser levels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.shrink = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for _ in range(3))
        self.refine = nn.ModuleList(nn.Conv2d(width, width, 3, 1, 1) for _ in range(3))

    def forward(
        self, pyramid: list[Tensor], _: list[Tensor], names: list[str]
    ) -> tuple[list[Tensor], list[str]]:
        levels = [pyramid[0]]
        for shrink, refine, level in zip(self.shrink, self.refine, pyramid[1:], strict=True):
            levels.append(refine(shrink(levels[-1]) + level))
        return [*levels, functional.max_pool2d(levels[-1], 1, 2)], [*names, "pool"]


def _build_paper_model(config: NetworkConfig, settings: dict[str, Any]) -> Any:
    resnet = getattr(torchvision.models, config.backbone)(zero_init_residual=True)
    for module in list(resnet.modules()):
        if hasattr(module, "relu"):
            module.relu = nn.Mish()
    finest_channels, width, hidden_size = (
        (256, 256, 1024) if config.backbone == "resnet50" else (64, 64, 256)
    )
    layers = OrderedDict((f"layer{index + 1}", str(index)) for index in range(4))
    backbone = BackboneWithFPN(
        resnet, layers, [finest_channels << index for index in range(4)], width, BottomUpPath(width)
    )
    class_count = settings.pop("num_classes")
    return detection.FasterRCNN(
        backbone,
        rpn_anchor_generator=AnchorGenerator(
            (config.anchor_sides,) * 5, (config.anchor_ratios,) * 5
        ),
        box_head=detection.faster_rcnn.TwoMLPHead(width * 49, hidden_size),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(hidden_size, class_count),
        box_batch_size_per_image=128,
        rpn_pre_nms_top_n_train=PRE_NMS_TOP_N,
        rpn_post_nms_top_n_train=POST_NMS_TOP_N,
        rpn_pre_nms_top_n_test=PRE_NMS_TOP_N,
        rpn_post_nms_top_n_test=POST_NMS_TOP_N,
        **settings,
    )


class FasterRcnnNetwork(Network):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        sides = config.spec.height, config.spec.width
        settings: dict[str, Any] = {
            "num_classes": len(config.spec.classes) + 1,
            "min_size": min(sides),
            "max_size": max(sides),
        }
        if config.architecture == "faster-rcnn":
            self.net = _build_paper_model(config, settings)
        elif config.architecture == "torchvision":
            self.net = detection.fasterrcnn_resnet50_fpn(weights_backbone=None, **settings)
        else:
            self.net = detection.fasterrcnn_resnet50_fpn_v2(**settings)

    def _prepare_images(self, images: Tensor) -> Tensor:
        normalised = self.normalise_images(images)
        return normalised if images.shape[3] == 3 else torch.cat([normalised] * 3, 1)

    def forward(self, images: Tensor) -> Tensor:
        normalised = self._prepare_images(images)
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return compute_static_candidates(self.net, normalised)
        return torch.cat([compute_static_candidates(self.net, image[None]) for image in normalised])

    def compute_loss(self, images: Tensor, truths: Sequence[Boxes]) -> Tensor:
        return compute_two_stage_loss(self.net, self._prepare_images(images), truths)

    def load_pretrained_backbone(self, source: str) -> None:
        """Load backbone weights from `source`: a Hugging Face hub model name or a directory."""
        try:
            if Path(source).is_dir():
                path = str(Path(source) / "model.safetensors")
            else:
                from huggingface_hub import hf_hub_download

                path = hf_hub_download(source, "model.safetensors")
            tensors = load_file(path)
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(
                f"{source}: cannot load backbone weights: {str(error).splitlines()[0]}"
            ) from error
        body_weights = {
            name: tensor for name, tensor in tensors.items() if not name.startswith("fc.")
        }
        load_weights(self.net.backbone.body, body_weights, source)


def cluster_anchors(corners: Floats) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return five anchor sides and three height-to-width ratios, by k-means in log space."""
    if len(corners) < 5:
        raise InputError(f"--kmeans needs at least 5 labelled boxes, got {len(corners)}")
    log_sizes = np.log(corners[:, 2:] - corners[:, :2]).astype(np.float32)

    def find_centres(values: Floats, cluster_count: int) -> tuple[float, ...]:
        initial_labels = (values.argsort().argsort() * cluster_count // len(values)).astype(
            np.int32
        )[:, None]
        criteria = (cv2.TERM_CRITERIA_MAX_ITER, 100, 0.0)
        flags = cv2.KMEANS_USE_INITIAL_LABELS
        _, _, log_centres = cv2.kmeans(
            values[:, None], cluster_count, initial_labels, criteria, 1, flags
        )
        return tuple(round(float(centre), 2) for centre in np.sort(np.exp(log_centres.ravel())))

    return find_centres(log_sizes.mean(1), 5), find_centres(log_sizes[:, 1] - log_sizes[:, 0], 3)
