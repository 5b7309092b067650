"""Import of a detector from a .pt2 file, as torch.export.save writes it."""

from __future__ import annotations

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from edge.core.errors import InputError, summarize_error
from export.importers.network import ImportedNetwork, resolve_input_shape
from export.importers.pytorch_module import TensorOutputs, trace_detector

_PLAIN_MEMBER = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|models/model\.json"
    r"|data/weights/(weight_\d+|model_weights_config\.json)"
    r"|data/constants/(tensor_\d+|model_constants_config\.json)"
)
_UNUSED_MEMBER = re.compile(r"data/sample_inputs/model\.pt|extra/.*")
# PyTorch passes shape expressions to eval. These are calls of sympy's classes on numbers and names.
_SHAPE_EXPRESSION = re.compile(r"(?:\b[A-Z][A-Za-z]*\b|\b[a-z]+=|'[\w.+-]+'|[-\d(), ])*")


def is_exported_program(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/archive_format") for name in archive.namelist())


def _check_json_object(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("use_pickle"):
        raise ValueError(f"{fields.get('path_name')} is pickled, so loading it could run code")
    if not _SHAPE_EXPRESSION.fullmatch(fields.get("expr_str", "")):
        raise ValueError("a shape expression is not plain arithmetic, so loading it could run code")
    return fields


def _load_without_pickles(path: Path) -> ExportedProgram:
    """torch.export.load unpickles sample inputs and some constants, so it reads a filtered copy."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(path) as original, zipfile.ZipFile(buffer, "w") as filtered:
        for name in original.namelist():
            member = name.partition("/")[2]
            if _UNUSED_MEMBER.fullmatch(member):
                filtered.writestr(name, b"")
                continue
            if not _PLAIN_MEMBER.fullmatch(member):
                raise ValueError(f"{member} is no graph or tensor, so loading it could run code")
            content = original.read(name)
            if member.endswith(".json"):
                json.loads(content, object_hook=_check_json_object)
            filtered.writestr(name, content)
    buffer.seek(0)
    return torch.export.load(buffer)


def import_exported_program(
    path: Path, input_size: tuple[int, int] | None, default_size: tuple[int, int]
) -> ImportedNetwork:
    try:
        program = move_to_device_pass(_load_without_pickles(path), "cpu")
    except Exception as error:  # PyTorch's deserializer raises many types
        raise InputError(f"{path}: not a loadable .pt2 file: {summarize_error(error)}") from error
    input_names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in input_names]
    if len(inputs) != 1 or getattr(inputs[0], "dtype", None) != torch.float32:
        types = [str(getattr(value, "dtype", type(value))) for value in inputs]
        raise InputError(
            f"{path}: its input types are {types}; export model.float(), with one image input"
        )
    for node in program.graph.nodes:
        named_arguments = node.op == "call_function" and node.normalized_arguments(
            program.graph_module, normalize_to_only_use_kwargs=True
        )
        arguments = named_arguments.kwargs if named_arguments else {}
        if arguments.get("training") or arguments.get("train"):
            raise InputError(
                f"{path}: {node.name} is in training mode; call model.eval() before torch.export"
            )
    dimensions = [size if isinstance(size, int) else 0 for size in inputs[0].shape]
    shape = resolve_input_shape(str(path), dimensions, input_size, default_size)
    if not all(dimensions):  # the ONNX tracer takes no symbolic sizes
        try:
            program = torch.export.export(program.module(check_guards=False), (torch.zeros(shape),))
        except Exception as error:  # the program's own shape checks raise many types
            raise InputError(f"{path}: it fails on {shape}: {summarize_error(error)}") from error
    detector = TensorOutputs(program.module(check_guards=False))
    graph = trace_detector(detector, shape, str(path))
    return ImportedNetwork(str(path), graph, module=detector if shape[0] == 1 else None)
