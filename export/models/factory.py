"""Build a network from its configuration."""

from __future__ import annotations

from export.models.network import Network, NetworkConfig


def build_network(config: NetworkConfig) -> Network:
    if config.architecture in ("compact", "ut-yolo"):
        from export.models.ut_yolo import UTYolo

        return UTYolo(config)
    from export.models.faster_rcnn import FasterRcnnNetwork

    return FasterRcnnNetwork(config)
