"""Save and load checkpoints as safetensors files, so that loading cannot execute code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError, field_serializer
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from edge.core.atomic_files import write_atomically
from edge.core.errors import InputError, convert_validation_error
from edge.core.toml_config import StrictModel
from export.models.factory import build_network
from export.models.network import Network, NetworkConfig
from export.models.weights import load_weights

BUILT_IN = Path(__file__).parents[1] / "checkpoints"
OPTIMISER_PREFIX, BEST_WEIGHTS_PREFIX = "optimiser/", "best/"


class ValidationMetrics(StrictModel):
    """The mean training loss since the previous validation, and metrics on the validation split."""

    step: int
    loss: float
    map50: float | None
    map50_95: float | None
    recall: float | None
    precision: float | None


class CheckpointHeader(StrictModel):
    format: Literal[1, 2] = 2
    config: NetworkConfig = Field(validation_alias="spec", serialization_alias="spec")
    seed: int
    step: int
    steps: int
    batch: int = 32
    pace: float = 1  # multiplies the learning rate
    adamw: bool = False  # instead of the rail paper's SGD and schedule
    rehearses: bool = False  # simulated images are mixed in, against catastrophic forgetting
    checks: tuple[ValidationMetrics, ...] = ()
    learnt: frozenset[str] = frozenset()  # fingerprints of the training image files

    @field_serializer("learnt")
    def _serialize_fingerprints(self, fingerprints: frozenset[str]) -> list[str]:
        return sorted(fingerprints)

    @property
    def best_metrics(self) -> ValidationMetrics | None:
        """The validation with the highest mAP; the latest one in a tie.

        A run with rehearsal has none, because it validates on simulated images, which do not
        measure what it learns.
        """
        scored = [
            metrics for metrics in reversed(self.checks) if metrics.map50 and not self.rehearses
        ]
        return max(
            scored, key=lambda metrics: (metrics.map50 or 0) + (metrics.map50_95 or 0), default=None
        )


@dataclass(frozen=True)
class Checkpoint:
    header: CheckpointHeader
    model: Network
    # These are empty unless the run is unfinished.
    optimiser_state: Mapping[str, Tensor] = field(default_factory=dict)
    best_weights: Mapping[str, Tensor] = field(default_factory=dict)


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write the checkpoint atomically. A finished run stores only its weights, in FP16."""
    header, tensors = checkpoint.header, dict(checkpoint.model.state_dict())
    if header.step < header.steps:
        tensors |= {
            OPTIMISER_PREFIX + name: tensor for name, tensor in checkpoint.optimiser_state.items()
        }
        tensors |= {
            BEST_WEIGHTS_PREFIX + name: tensor for name, tensor in checkpoint.best_weights.items()
        }
    else:
        tensors = {
            name: tensor.half() if tensor.dim() > 1 else tensor for name, tensor in tensors.items()
        }
    cpu_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    header_json = header.model_copy(update={"format": 2}).model_dump_json(by_alias=True)
    write_atomically(path, save(cpu_tensors, {"flawd": header_json}))


def load_checkpoint(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            header = CheckpointHeader.model_validate_json(
                (file.metadata() or {}).get("flawd", "{}")
            )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: not a flawd checkpoint ({error})") from error
    except ValidationError as error:
        raise convert_validation_error(
            f"{path}: not a flawd checkpoint of format 1 or 2", error
        ) from error

    def pop_tensors(prefix: str) -> dict[str, Tensor]:
        names = [name for name in tensors if name.startswith(prefix)]
        return {name.removeprefix(prefix): tensors.pop(name) for name in names}

    optimiser_state, best_weights, model = (
        pop_tensors(OPTIMISER_PREFIX),
        pop_tensors(BEST_WEIGHTS_PREFIX),
        build_network(header.config),
    )
    load_weights(model, tensors, path)
    return Checkpoint(header, model.eval(), optimiser_state, best_weights)


def resolve_checkpoint_path(name: str | Path) -> Path:
    return BUILT_IN / f"{name}.safetensors" if name in ("rail", "wheel") else Path(name)


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` is a safetensors file that has flawd's metadata or is damaged."""
    with path.open("rb") as file:
        if file.read(9)[8:] != b"{":  # the header's JSON follows its 8-byte length
            return False
    try:
        with safe_open(path, "pt") as tensors:
            return "flawd" in (tensors.metadata() or {})
    except SafetensorError:
        return True
