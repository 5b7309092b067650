"""The settings of one export."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import Field, field_validator

from edge.bundle.manifest import BundleName
from edge.core.model_spec import ClassName
from edge.core.toml_config import StrictModel

DEFAULT_MAX_IMAGES = 4000
DEFAULT_MIN_RECALL = 0.8


class ExportConfig(StrictModel):
    """See `export_model` for each field."""

    name: BundleName
    max_images: int = Field(default=DEFAULT_MAX_IMAGES, ge=8)
    threshold: float | None = Field(default=None, ge=0.01, le=0.999)
    min_recall: float = Field(default=DEFAULT_MIN_RECALL, ge=0, le=1)
    instruments: tuple[str, ...] = ()
    pack_plans: bool = False
    seed: int = Field(default=0, ge=0)


class ImportOptions(StrictModel):
    """What the caller says about a model that was defined outside flawd."""

    class_names: Sequence[ClassName] = ()
    landmark_names: Sequence[ClassName] = ()
    input_size: tuple[int, int] | None = None  # width, height
    bgr: bool = False

    @field_validator("class_names")
    @classmethod
    def _check_unique(cls, names: Sequence[str]) -> Sequence[str]:
        if len({name.casefold() for name in names}) < len(names):
            raise ValueError("a name is listed twice")
        return names
