"""Where an export writes its files, and which existing files it may replace."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edge.bundle.archive import open_bundle
from edge.bundle.manifest import Precision
from edge.core.errors import InputError

GPU_PRECISIONS: tuple[Precision, ...] = ("fp16", "int8")
ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


def compute_sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@dataclass(frozen=True)
class OutputPaths:
    bundle: Path
    engine_directory: Path
    name: str
    # An engine or ONNX file that the caller asked for by name, and its precision.
    requested: tuple[Path, Precision] | None = None

    @property
    def description(self) -> Path:
        return self.engine_directory / f"{self.name}.engines.json"

    def list_targets(self, precision: Precision, suffix: str) -> list[Path]:
        """The paths for one precision's ".onnx" or ".engine" file, the standard one first."""
        paths = [self.engine_directory / f"{self.name}.{precision}{suffix}"]
        if self.requested and self.requested[1] == precision:
            is_engine = self.requested[0].suffix.lower() in ENGINE_SUFFIXES
            paths += [self.requested[0]] if is_engine == (suffix == ".engine") else []
        return paths

    def find_earlier_files(self) -> list[Path]:
        """The files that an earlier export of this name wrote, and that are still unchanged."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            digests = dict(json.loads(self.description.read_bytes())["sha256"])
            paths = {self.engine_directory / name: digest for name, digest in digests.items()}
            existing = [path for path in paths if path.is_file()]
            return [self.description, *(p for p in existing if compute_sha256(p) == paths[p])]
        return []

    def check_writable(self) -> None:
        """Raise InputError if a path is not writable, or holds a file that is not an export's."""
        replaceable = {path.resolve() for path in self.find_earlier_files()}
        with suppress(OSError, InputError):
            open_bundle(self.bundle)
            replaceable.add(self.bundle.resolve())
        paths = [self.bundle, self.description]
        for precision in GPU_PRECISIONS:
            paths += self.list_targets(precision, ".onnx") + self.list_targets(precision, ".engine")
        for path in paths:
            directory = next(parent for parent in path.absolute().parents if parent.exists())
            if path.is_dir() or not directory.is_dir() or not os.access(directory, os.W_OK):
                raise InputError(f"{path}: expected a file in a writable directory")
            if path.exists() and path.stat().st_size and path.resolve() not in replaceable:
                raise InputError(
                    f"{path}: it exists, and no earlier export of this name wrote it: move it, or "
                    "choose another name"
                )


def choose_output_paths(name: str, directory: Path, output_file: Path | None) -> OutputPaths:
    """output_file is the bundle, unless its suffix is that of an engine or an ONNX file.

    Such a file is FP16, unless its name ends in another precision.
    """
    if Path(name).name != name:
        raise InputError(f"name is {name!r}; expected a file name without a directory")
    if output_file is None:
        return OutputPaths(directory / f"{name}.bundle", directory, name)
    name, precision = output_file.stem, GPU_PRECISIONS[0]
    if output_file.suffix.lower() not in (*ENGINE_SUFFIXES, ".onnx"):
        return OutputPaths(output_file, directory, name)
    for candidate in GPU_PRECISIONS:
        if name.lower().endswith(candidate):
            name, precision = name[: -len(candidate)].rstrip("._-") or "model", candidate
    bundle = output_file.with_name(f"{name}.bundle")
    return OutputPaths(bundle, directory, name, (output_file, precision))
