"""The metadata that makes an exported ONNX file usable without its bundle."""

from __future__ import annotations

from onnx import ModelProto, helper
from pydantic import ValidationError

from edge.core.errors import convert_validation_error
from edge.core.model_spec import ModelSpec
from edge.core.toml_config import StrictModel

METADATA_KEY = "flawd"


class GraphMetadata(StrictModel):
    spec: ModelSpec
    threshold: float


def write_metadata(model: ModelProto, metadata: GraphMetadata) -> None:
    helper.set_model_props(model, {METADATA_KEY: metadata.model_dump_json()})


def read_metadata(model: ModelProto, source: object) -> GraphMetadata | None:
    """Return None for a model that flawd did not export."""
    text = next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)
    try:
        return None if text is None else GraphMetadata.model_validate_json(text)
    except ValidationError as error:
        raise convert_validation_error(f"{source}: its {METADATA_KEY} metadata", error) from error
