"""Builds the events that a device would journal for runs on a synthetic line."""

from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from edge.core.events import (
    Indication,
    Landmark,
    RailAlarm,
    RunEnded,
    RunStarted,
    Stretch,
    Travel,
    generate_id,
)
from edge.core.run_config import RunConfig
from edge.core.timestamps import format_timestamp
from edge.journal.reader import open_journal
from edge.journal.run_import import RunBatch, store_run_batches
from edge.journal.schema import open_for_writing
from edge.rail.position.chainage import Chainage
from edge.register.materialized_views import LineView

FIRST_DAY_S = 1_767_225_600  # 2026-01-01


@dataclass(frozen=True)
class TrackFeature:
    at_m: float  # true chainage
    name: str = "base_crack"
    db: float = 6
    depth_mm: float = 170
    is_weak: bool = False
    side: str = "left"


def create_joints(from_m, to_m, seed=None, name="joint"):
    """Return joints at a spacing of 25 m, or at irregular spacings if `seed` is set."""
    chainages_m = np.arange(from_m + 3, to_m, 25.0)
    if seed is not None:
        chainages_m += np.random.default_rng(seed).uniform(-2, 18, len(chainages_m))
    return [TrackFeature(at_m, name) for at_m in chainages_m.tolist()]


def create_posts(from_m, to_m, spacing_m=1000):
    return [TrackFeature(at_m, "post") for at_m in range(from_m, to_m, spacing_m)]


def _create_event(feature, feature_mm, rail):
    location = {"position_mm": round(feature_mm, 1), "rail": rail, "pass_": 1}
    if feature.name == "post":
        return Landmark(class_="mark", text="post", post=True, position_mm=location["position_mm"])
    if feature.name in ("joint", "weld"):
        return Landmark(class_=feature.name, **location)
    return (Indication if feature.is_weak else RailAlarm)(
        class_=feature.name,
        score=0.6 if feature.is_weak else 0.99,
        severity="medium",
        depth_mm=feature.depth_mm,
        by="network",
        bundle="b",
        amplitude_db=feature.db,
        energy_db=feature.db + 10,
        extent_mm=50,
        **location,
    )


def build_run_events(
    features,
    from_m,
    to_m,
    day=0,
    start_error_m=0,
    scale=1,
    gaps=(),
    missed_fraction=0,
    gnss_error_m=None,
    rails=1,
    **config_overrides,
):
    """Return the events of a run between the true chainages `from_m` and `to_m`.

    `start_error_m` is the error in the entered start chainage, and `scale` is the encoder's scale
    factor. `gaps` lists the chainage intervals with lost frames. `config_overrides` sets fields of
    the RunConfig.
    """
    rng, direction_sign, run_id = (
        np.random.default_rng([abs(day), int(abs(from_m))]),
        1 if to_m > from_m else -1,
        generate_id(),
    )
    defaults = {
        "line": "Main",
        "track": "1",
        "side": "left",
        "direction": "up" if direction_sign > 0 else "down",
    }
    run_config = RunConfig(
        **defaults | {"start_km": (from_m + start_error_m) / 1000} | config_overrides
    )
    chainage, metadata = (
        Chainage(run_config),
        run_config.model_dump(exclude_defaults=True, mode="json"),
    )

    def to_position_mm(at_m):
        return (at_m - from_m) * direction_sign * 1000 * scale

    start_m = None if run_config.start_km is None else run_config.start_km * 1000
    stretch = Stretch(pass_=1, position_mm=0, chainage_m=start_m, sweep_mm=(-200, 200))
    events = [RunStarted(task="rail", instrument="avicon31", bundle="b", about=metadata), stretch]
    chainage.add_event(stretch)
    end_mm, gaps_mm = to_position_mm(to_m), [sorted(map(to_position_mm, gap)) for gap in gaps]
    for feature in sorted(features, key=lambda feature: direction_sign * feature.at_m):
        feature_mm, rail = (
            to_position_mm(feature.at_m),
            int(feature.side != (run_config.side or "left")),
        )
        is_hidden = (
            any(low_mm <= feature_mm <= high_mm for low_mm, high_mm in gaps_mm) or rail >= rails
        )
        if not 0 < feature_mm < end_mm or (is_hidden and feature.name != "post"):
            continue
        if feature.name in ("joint", "weld") and rng.random() < missed_fraction:
            continue
        event = _create_event(
            feature, feature_mm + rng.normal(0, 1500 if feature.name == "post" else 10), rail
        )
        if feature.name == "post":
            chainage.add_event(
                event := chainage.add_track_fields(replace(event, chainage_m=feature.at_m), 1)
            )
        else:
            event = chainage.locate_point(event, 1)
        if gnss_error_m is not None and feature.name != "post":
            north_m = feature.at_m + rng.normal(0, gnss_error_m)
            event = replace(event, latitude=round(50 + north_m / 111_320, 7), longitude=8.0)
        events.append(event)
    for rail in range(rails):
        events.append(Travel(rail=rail, pass_=1, from_mm=0, to_mm=end_mm))
        events += [
            Travel(rail=rail, pass_=1, from_mm=low_mm, to_mm=high_mm, reason="lost_frames")
            for low_mm, high_mm in gaps_mm
        ]
    time = format_timestamp(FIRST_DAY_S + 86_400 * day)
    return [replace(event, run=run_id, time=time) for event in (*events, RunEnded())]


def write_runs(journal_path, *runs):
    """Store `runs` as local runs of the journal, and return `journal_path`."""
    with closing(open_for_writing(journal_path)) as database:
        store_run_batches(
            database, [RunBatch.from_events(events[0].run, None, events) for events in runs]
        )
    return journal_path


def read_line_defects(journal_path, line="Main"):
    with open_journal(journal_path) as reader:
        return LineView(reader, line, journal_path).get_defects()


def read_line_coverage(journal_path, since="", line="Main"):
    with open_journal(journal_path) as reader:
        return LineView(reader, line, journal_path).get_coverage(since)
