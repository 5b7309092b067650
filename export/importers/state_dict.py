"""Import of a torchvision Faster R-CNN's state dict, and errors for other torch.save files."""

from __future__ import annotations

import math
import pickle
import shlex
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from calib.datasets.summary import DataSummary
from edge.core.errors import InputError
from edge.core.letterbox import LetterboxConfig, compute_resized_shape
from export.graphs.onnx_export import OPSET
from export.models.factory import build_network
from export.models.network import Network, NetworkConfig
from export.models.weights import load_weights

DEFAULT_SIDES = (800, 1333)  # torchvision's min_size and max_size
MEAN_RGB = (124, 116, 104)  # torchvision pads with zeros after subtracting this
MODULE_ADVICE = (
    "In Python, load it and pass the module to flawd.export_model(model, ...), or write a file "
    'with torch.export.save(torch.export.export(model.eval(), (images,)), "model.pt2")'
)
_PREDICTOR = "roi_heads.box_predictor."
_CLASS_BIAS = f"{_PREDICTOR}cls_score.bias"


def _describe_pickle(path: Path) -> str:
    """Say how to convert a file of pickled objects. Their names are read without loading them."""
    names, quoted_path = [], shlex.quote(str(path))
    with suppress(ValueError, RuntimeError, pickle.UnpicklingError):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if any(name.startswith("ultralytics.") for name in names):
        command = f"yolo export model={quoted_path} format=onnx opset={OPSET}"
    elif any(name.startswith("models.yolo.") for name in names):
        command = f"python export.py --weights {quoted_path} --include onnx"
    else:
        return f"it holds more than weights, so loading it could run code. {MODULE_ADVICE}"
    onnx_path = shlex.quote(str(path.with_suffix(".onnx")))
    return f"only YOLO's own code can load it. Run `{command}`, and export {onnx_path}"


def load_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix.lower() == ".safetensors":
        raise InputError(
            f"{path}: not a flawd checkpoint, so it has no architecture. {MODULE_ADVICE}"
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of TorchScript, just before the error
            tensors = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path}: {_describe_pickle(path)}") from error
    except (RuntimeError, EOFError, LookupError, ValueError) as error:
        if "TorchScript" in str(error):
            raise InputError(f"{path}: a TorchScript program. {MODULE_ADVICE}") from error
        raise InputError(
            f"{path}: not a checkpoint, .pt2 file, state dict or .onnx file"
        ) from error
    for key in ("model", "state_dict", "model_state_dict"):
        tensors = tensors.get(key, tensors) if isinstance(tensors, dict) else tensors
    if not isinstance(tensors, dict) or _CLASS_BIAS not in tensors:
        raise InputError(
            f"{path}: a state dict holds no architecture, and this one is not that of a "
            f"torchvision Faster R-CNN. {MODULE_ADVICE}"
        )
    return tensors


def load_state_dict(
    path: Path,
    data: DataSummary,
    class_lists: Sequence[Sequence[str]],
    size: tuple[int, int] | None,
) -> tuple[NetworkConfig, Network]:
    """The input size is that of the data's typical image after torchvision's resize and padding."""
    tensors = load_tensors(path)
    class_count = len(tensors[_CLASS_BIAS]) - 1
    names = next((names for names in class_lists if len(names) == class_count), None)
    if names is None:
        raise InputError(
            f"{path}: it has {class_count} classes after the background: name that many with "
            "--classes or class_names"
        )
    sides = (min(size), max(size)) if size else DEFAULT_SIDES
    rows, columns = compute_resized_shape(*data.image_size[::-1], sides)
    shape = (
        math.ceil(rows / 32) * 32,
        math.ceil(columns / 32) * 32,
        1 if data.task == "wheel" else 3,
    )
    spec = data.create_spec(
        names, shape, LetterboxConfig(ground=MEAN_RGB, shrinking="linear", sides=sides)
    )
    order = [0, *(names.index(name) + 1 for name in spec.classes)]
    for key in [key for key in tensors if key.startswith(_PREDICTOR)]:
        tensors[key] = torch.unflatten(tensors[key], 0, (len(order), -1))[order].flatten(0, 1)
    is_v2 = "roi_heads.box_head.0.0.weight" in tensors
    config = NetworkConfig(architecture="torchvision-v2" if is_v2 else "torchvision", spec=spec)
    model = build_network(config)
    load_weights(model.get_submodule("net"), tensors, path)
    return config, model
