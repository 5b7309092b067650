"""Scan the real Avicon-31 excerpts, and score the alarms against their labels."""

from __future__ import annotations

import csv
import json
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from calib.baseline_gate import ALARM_MERGE_DISTANCE_MM, find_gate_alarm_positions
from edge.core.messages import Echoes
from edge.files.reader import read_file
from edge.link.profile import load_profile
from testkit.cli_runner import run_cli_process

FLAW_FREE_LABELS = ("plain", "noisy", "weld")


def scan_for_alarms(files, instrument, *options):
    alarms_by_file = defaultdict(list)
    for line in run_cli_process(
        "scan", "--instrument", instrument, "--json", *options, *files
    ).stdout.splitlines():
        if (event := json.loads(line))["event"] == "alarm":
            alarms_by_file[Path(event["source"]).name].append(event)
    return alarms_by_file


def find_gate_alarms(path):
    """Return the baseline gate's alarm positions, merged within 0.5 m and unmerged.

    The gate does not classify its alarms.
    """
    profile, messages = read_file(path, load_profile("avicon31"))
    positions_mm = find_gate_alarm_positions(Echoes.concatenate(list(messages)), profile)
    return positions_mm[
        np.diff(positions_mm, prepend=-np.inf) > ALARM_MERGE_DISTANCE_MM
    ], positions_mm


def score_baseline_gate(directory, excerpts, flaw_free_km):
    counts = Counter(flaws_found=0, false_alarms=0, joint_alarmed=0)
    for excerpt in excerpts:
        merged_mm, positions_mm = find_gate_alarms(directory / "avicon31" / excerpt["file"])
        if excerpt["label"] == "flaw":
            low_mm, high_mm = float(excerpt["flaw_from_mm"]) - 50, float(excerpt["flaw_to_mm"]) + 50
            counts["flaws_found"] += any(low_mm <= x_mm <= high_mm for x_mm in positions_mm)
        counts["false_alarms"] += len(merged_mm) * (excerpt["label"] in FLAW_FREE_LABELS)
        counts["joint_alarmed"] += bool(len(merged_mm)) and excerpt["label"] == "joint"
    return dict(counts, false_alarms_per_km=round(counts["false_alarms"] / flaw_free_km, 1))


def score_excerpts(directory, *options):
    """Return the metrics of the network, the rules, both together, and the baseline gate."""
    with (directory / "avicon31-labels.csv").open() as file:
        excerpts = list(csv.DictReader(file))
    alarms_by_file = scan_for_alarms(
        [directory / "avicon31" / excerpt["file"] for excerpt in excerpts], "avicon31", *options
    )
    flaw_free_km = (
        sum(
            float(excerpt["length_mm"])
            for excerpt in excerpts
            if excerpt["label"] in FLAW_FREE_LABELS
        )
        / 1e6
    )
    metrics = {"plain_gate": score_baseline_gate(directory, excerpts, flaw_free_km)}
    for name, sources in {
        "both": ("network", "rule"),
        "network": ("network",),
        "rules": ("rule",),
    }.items():
        counts = Counter(flaws_found=0, false_alarms=0, joint_alarmed=0, others_in_flaw_cuts=0)
        for excerpt in excerpts:
            positions_mm = [
                alarm["position_mm"]
                for alarm in alarms_by_file[excerpt["file"]]
                if alarm["by"] in sources
            ]
            if excerpt["label"] == "flaw":
                hit_count = sum(
                    float(excerpt["flaw_from_mm"]) - 50 <= x_mm <= float(excerpt["flaw_to_mm"]) + 50
                    for x_mm in positions_mm
                )
                counts.update(
                    flaws_found=hit_count > 0,
                    others_in_flaw_cuts=len(positions_mm) - (hit_count > 0),
                )
            elif excerpt["label"] in FLAW_FREE_LABELS:
                counts["false_alarms"] += len(positions_mm)
            else:
                counts[f"{excerpt['label']}_alarmed"] += bool(positions_mm)
        metrics[name] = dict(
            counts, false_alarms_per_km=round(counts["false_alarms"] / flaw_free_km, 2)
        )
    return {
        "cuts": Counter(excerpt["label"] for excerpt in excerpts),
        "sound_km": round(flaw_free_km, 2),
    } | metrics
