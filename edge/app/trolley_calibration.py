"""Measures probe offsets from a recording of one joint, and writes the resulting profile."""

import json
from collections.abc import Iterable
from pathlib import Path

import tomli_w

from edge.core.atomic_files import write_atomically
from edge.core.errors import InputError, escape_unprintable
from edge.core.messages import Echoes, LinkMessage
from edge.files.reader import read_file
from edge.link.profile import RailProfile, load_rail_profile, serialize_profile
from edge.rail.calibration import probe_offsets
from edge.reports.annotators import render_joint_png

MAX_STEPS = 500_000  # about a kilometre


def _join_rail_echoes(messages: Iterable[LinkMessage], rail: int, path: Path) -> Echoes:
    blocks, step_count = [], 0
    for message in messages:
        if isinstance(message, Echoes) and message.rail == rail:
            blocks.append(message)
            step_count += len(message.position_mm)
            if step_count > MAX_STEPS:
                raise InputError(f"{path}: over {MAX_STEPS:,} steps; record one joint by itself")
    if not blocks:
        raise InputError(f"{path}: contains no steps of rail {rail}")
    return Echoes.concatenate(blocks)


def _print_result(
    result: probe_offsets.RailCalibration, profile_path: Path, image_path: Path, as_json: bool
) -> None:
    height_mm = result.profile.rail_height_mm
    if as_json:
        paths = {"profile": str(profile_path), "picture": str(image_path)}
        probes = [vars(probe) for probe in result.probes]
        print(json.dumps(paths | {"rail_height_mm": height_mm, "probes": probes}))
        return
    print(f"Rail height {height_mm:g} mm; rail end at {result.rail_end_mm / 1000:.3f} m")
    print(f"{'Probe':8}{'Was':>7}{'Offset':>8}{'Within':>8}  (in mm)")
    for probe in result.probes:
        numbers = f"{probe.was_mm:7g}{probe.offset_mm:8g}{probe.within_mm or '':>8}"
        name, reason = escape_unprintable(probe.name), escape_unprintable(probe.why)
        print(f"{name:8}{numbers}  {probe.finding}: {reason}")
    print(f"wrote {escape_unprintable(profile_path)} and {escape_unprintable(image_path)}")


def calibrate_trolley(
    path: Path, profile_path: Path, instrument: str | None, rail: int, as_json: bool
) -> bool:
    """Write the profile and an image of the joint. Return False if a probe is dead or swapped."""
    if profile_path.exists():
        raise InputError(f"{profile_path}: already exists; choose a new file name")
    image_path = profile_path.with_name(f"{profile_path.stem}-joint.png")
    profile, messages = read_file(path, load_rail_profile(instrument) if instrument else None)
    if not isinstance(profile, RailProfile):
        raise InputError(f"{path}: contains wheel A-scans; expected rail echoes")
    echoes = _join_rail_echoes(messages, rail, path)
    try:
        result = probe_offsets.calibrate_offsets(echoes, profile)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    write_atomically(
        image_path, render_joint_png(echoes, profile, result.profile, result.rail_end_mm)
    )
    profile_text = tomli_w.dumps({"format": 1} | serialize_profile(result.profile))
    write_atomically(profile_path, profile_text.encode())
    _print_result(result, profile_path, image_path, as_json)
    return not any(probe.finding in ("dead", "swapped") for probe in result.probes)
