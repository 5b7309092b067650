"""A reader for Evident's .nde files, versions 3 and 4: HDF5 with a JSON set-up."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from edge.core.array_types import Flags, Floats
from edge.core.errors import InputError
from edge.core.messages import AScans
from edge.link.envelope import compute_envelope, scale_to_screen_height

MAX_SAMPLES = 1 << 31
BLOCK_SAMPLES = 1 << 22
MAX_GROUPS = 32
MM_PER_M, US_PER_S = 1e3, 1e6  # the file uses metres and seconds

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class AScanStatusLayout:
    """The dataset path of a group's A-scan status, and the bit masks that determine validity."""

    path: str
    has_data_mask: int
    no_synchro_mask: int  # set if the entry echo did not trigger the A-scan


@dataclass(frozen=True)
class NdeGroup:
    """The A-scans of one group."""

    path: Path
    name: str
    data_path: str
    status: AScanStatusLayout | None
    shape: tuple[int, int, int]  # steps, beams, samples
    step_mm: float
    sample_us: float
    range_mm: float  # of sound path
    start_mm: float  # sound path to the first sample; negative if that is above the surface
    positions_mm: tuple[float, ...]
    angles_deg: tuple[float, ...]
    percent_scale: tuple[float, float]  # (gain, offset): screen percent = stored * gain + offset
    is_rf: bool

    def read_amplitude_percent(self, start: int = 0, stop: int | None = None) -> Floats:
        with _open_hdf5(self.path) as file:
            stored: Floats = np.nan_to_num(file[self.data_path][start:stop].astype(np.float32))
        return stored * np.float32(self.percent_scale[0]) + np.float32(self.percent_scale[1])

    def _read_valid_mask(self) -> Flags:
        """Return a [steps, beams] mask of the A-scans that have synchronised data."""
        if self.status is None:
            return np.ones(self.shape[:2], bool)
        with _open_hdf5(self.path) as file:
            bits = file[self.status.path][:].reshape(self.shape[:2])
            is_valid: Flags = (bits & self.status.has_data_mask > 0) & (
                bits & self.status.no_synchro_mask == 0
            )
        return is_valid

    def iter_a_scans(self) -> Iterator[AScans]:
        """Yield the valid A-scans. Invalid ones are omitted, and so are reported as untested."""
        block_steps = max(1, BLOCK_SAMPLES // (self.shape[1] * self.shape[2]))
        is_valid = self._read_valid_mask()
        yield AScans(0, 0, np.zeros((0, *self.shape[1:]), np.uint8))  # sets the origin of angles
        for start in range(0, self.shape[0], block_steps):
            screen = (compute_envelope if self.is_rf else scale_to_screen_height)(
                self.read_amplitude_percent(start, start + block_steps), 100
            )
            block_mask = is_valid[start : start + block_steps]
            change_indices = np.flatnonzero((block_mask[1:] != block_mask[:-1]).any(1)) + 1
            for first, stop in zip(
                (0, *change_indices), (*change_indices, len(block_mask)), strict=True
            ):
                edges = np.flatnonzero(np.diff(block_mask[first], prepend=False, append=False))
                for low, high in edges.reshape(-1, 2).tolist():
                    yield AScans(start + int(first), low, screen[first:stop, low:high])


@contextmanager
def _open_hdf5(path: Path) -> Iterator[Any]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, RuntimeError) as error:
        raise InputError(f"{path}: damaged, or not an .nde file: {error}") from error
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        StopIteration,
        ZeroDivisionError,
    ) as error:
        cause = f"{type(error).__name__} {error}".strip()
        raise InputError(
            f"{path}: invalid set-up; expected A-scans in .nde version 3 or 4 ({cause})"
        ) from error


@dataclass(frozen=True)
class _GroupDescription:
    """The description of a group, independent of the format version."""

    name: str
    data: JsonObject
    status: JsonObject | None
    limits: list[float]  # the minimum and maximum stored value, then their screen percentages
    probe: JsonObject


def _parse_version_3_groups(setup: JsonObject) -> Iterator[_GroupDescription]:
    for number, group in enumerate(setup["groups"], 1):
        if scans := group.get("dataset", {}).get("ascan"):
            data, bounds = scans["amplitude"], ("min", "max")
            limits = [
                data[kind][bound] for kind in ("dataSampling", "dataValue") for bound in bounds
            ]
            probe = group.get("paut") or group["ut"]
            yield _GroupDescription(
                group.get("name", str(number)), data, scans.get("status"), limits, probe
            )


def _parse_version_4_groups(setup: JsonObject) -> Iterator[_GroupDescription]:
    kinds = ("ultrasonicPhasedArray", "ultrasonicConventional")
    for number, group in enumerate(setup["groups"], 1):
        datasets = {entry["dataClass"]: entry for entry in reversed(group.get("datasets", ()))}
        if data := datasets.get("AScanAmplitude"):
            limits = [data["dataValue"][bound] for bound in ("min", "max", "unitMin", "unitMax")]
            probe = [entry[kind] for entry in group["processes"] for kind in kinds if kind in entry]
            status = datasets.get("AScanStatus")
            yield _GroupDescription(group.get("name", str(number)), data, status, limits, probe[0])


def _describe_beams(beam_axis: JsonObject, probe: JsonObject, beam_count: int) -> list[JsonObject]:
    """Return one description per beam, from an explicit beam axis or a uniformly spaced one."""
    if "beams" in beam_axis:
        return list(beam_axis["beams"])
    beams = probe["beams"] if len(probe["beams"]) == beam_count else probe["beams"][:1] * beam_count
    offset_m, spacing_m = beam_axis.get("offset", 0), beam_axis.get("resolution", 0)
    return [
        beam | {"vCoordinateOffset": offset_m + index * spacing_m}
        for index, beam in enumerate(beams)
    ]


def _create_group(path: Path, file: Any, group: _GroupDescription) -> NdeGroup:
    scan_axis, beam_axis, time_axis = group.data["dimensions"]
    stored, status = file[group.data["path"]], None
    if (scan_axis["axis"], time_axis["axis"]) != ("UCoordinate", "Ultrasound"):
        raise InputError(
            f"{path}: A-scan axes are {scan_axis['axis']} and {time_axis['axis']}; "
            "expected UCoordinate (encoder position) and Ultrasound"
        )
    if stored.ndim != 3 or stored.shape[::2] != (scan_axis["quantity"], time_axis["quantity"]):
        raise InputError(
            f"{path}: A-scans have shape {stored.shape}; "
            f"expected ({scan_axis['quantity']}, beams, {time_axis['quantity']}) from the set-up"
        )
    if not 0 < stored.size <= MAX_SAMPLES:
        raise InputError(f"{path}: sample count is {stored.size}; expected 1 to {MAX_SAMPLES}")
    if group.status:
        bits = group.status["dataValue"]
        status = AScanStatusLayout(group.status["path"], bits["hasData"], bits.get("noSynchro", 0))
    beams = _describe_beams(beam_axis, group.probe, stored.shape[1])
    starts_s = [time_axis.get("offset", 0) + beam.get("ultrasoundOffset", 0) for beam in beams]
    path_mm_per_s = group.probe["velocity"] / 2 * MM_PER_M
    if np.ptp(starts_s) * path_mm_per_s > 1:
        raise InputError(f"{path}: the beams of group {group.name} start at different times")
    low, high, low_percent, high_percent = group.limits
    gain = (high_percent - low_percent) / (high - low)
    # A beam with a skew of 270° points towards lower positions.
    signs = [math.copysign(1, 180 - beam.get("skewAngle", 0) % 360) for beam in beams]
    return NdeGroup(
        path=path,
        name=str(group.name),
        data_path=group.data["path"],
        status=status,
        shape=stored.shape,
        step_mm=scan_axis["resolution"] * MM_PER_M,
        sample_us=time_axis["resolution"] * US_PER_S,
        range_mm=time_axis["quantity"] * time_axis["resolution"] * path_mm_per_s,
        start_mm=max(starts_s) * path_mm_per_s,
        positions_mm=tuple(beam.get("vCoordinateOffset", 0) * MM_PER_M for beam in beams),
        angles_deg=tuple(
            sign * beam["refractedAngle"] for sign, beam in zip(signs, beams, strict=True)
        ),
        percent_scale=(gain, low_percent - low * gain),
        is_rf=low_percent < 0,
    )


def open_nde(path: Path) -> list[NdeGroup]:
    """Return each group that has A-scans."""
    path.stat()
    with _open_hdf5(path) as file:
        is_version_4 = "Public/Setup" in file
        setup = json.loads(file["Public/Setup" if is_version_4 else "Domain/Setup"][()])
        if setup["version"].split(".")[0] not in ("3", "4"):
            raise InputError(f"{path}: .nde version is {setup['version']}; expected 3 or 4")
        groups = list((_parse_version_4_groups if is_version_4 else _parse_version_3_groups)(setup))
        if not 0 < len(groups) <= MAX_GROUPS:
            raise InputError(
                f"{path}: {len(groups)} groups have A-scans; expected 1 to {MAX_GROUPS}"
            )
        return [_create_group(path, file, group) for group in groups]
