"""Loading of TOML files, validated against a pydantic model."""

import sys
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
)

from edge.core.errors import InputError, convert_validation_error

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")
MAX_BYTES = 1 << 20


def resolve_config_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve a relative `path` against the directory of the configuration file."""
    return Path((info.context or {}).get("directory", "")) / path


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    return path


LocalPath = Annotated[Path, AfterValidator(resolve_config_path)]
FilePath = Annotated[LocalPath, AfterValidator(_require_file)]


class StrictModel(BaseModel):
    """The base class for external input. Unknown keys and non-finite numbers are errors."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, populate_by_name=True
    )


def read_toml(path: Path, adapter: TypeAdapter[T]) -> T:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: larger than 1 MiB, the limit for a settings file")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return adapter.validate_python(table, context={"directory": path.resolve().parent})
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValidationError as error:
        raise convert_validation_error(path, error) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid UTF-8 TOML: {error}") from error
