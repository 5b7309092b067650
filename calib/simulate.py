"""The outputs of `flawd simulate`: a live stream, a recording, an echo list or B-scan images."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import numpy as np

from calib.simulators.rail.motion import MAX_REVERSE_DISTANCE_MM, simulate_motion
from calib.simulators.rail.track import TrackSection
from calib.simulators.wheel.micropulse import encode_micropulse
from calib.simulators.wheel.wheel import SimulatedWheel
from edge.core.errors import InputError
from edge.core.image_codec import encode_png
from edge.core.intervals import Interval
from edge.core.messages import AScans, Echoes, InstrumentSettings, LinkMessage
from edge.files.echo_csv import write_echo_list
from edge.link.profile import Profile, RailProfile, WheelProfile
from edge.link.protocol import Encoder
from edge.link.replay import open_connection, pace_messages, split_into_frames
from edge.link.transports import Address


def parse_interval_options(option: str, texts: Sequence[str]) -> list[Interval]:
    """Parse FROM:TO values in metres, and return intervals in mm."""
    intervals_mm = []
    for text in texts:
        try:
            low_m, high_m = sorted(map(float, text.split(":")))
        except ValueError:
            raise InputError(
                f"{option} {text}: expected FROM:TO in metres, such as 20:28"
            ) from None
        intervals_mm.append((1000 * low_m, 1000 * high_m))
    return intervals_mm


def _print_ground_truth(sections: Iterable[TrackSection], rail: int) -> Iterator[Echoes]:
    """Yield the echoes of each section, and print each of its flaws as a JSON line."""
    for section in sections:
        for flaw in section.flaws:
            location = {"from_mm": round(flaw.from_mm, 1), "to_mm": round(flaw.to_mm, 1)}
            optional_fields = {"rail": rail, "change": flaw.change}
            details = {"echoes": flaw.echo_count} | {
                key: value for key, value in optional_fields.items() if value
            }
            print(
                json.dumps({"event": "planted", "class": flaw.name, **location, **details}),
                flush=True,
            )
        yield section.echoes


def generate_rail_messages(
    profile: RailProfile,
    rails: Sequence[Iterable[TrackSection]],
    link_outages: Sequence[Interval] = (),
    reversals: Sequence[Interval] = (),
) -> Iterator[LinkMessage]:
    if any(high_mm - low_mm > MAX_REVERSE_DISTANCE_MM for low_mm, high_mm in reversals):
        raise InputError(
            f"--back-up: expected a distance of at most {MAX_REVERSE_DISTANCE_MM / 1000:g} m"
        )
    streams = [_print_ground_truth(sections, rail) for rail, sections in enumerate(rails)]
    is_simple_run = len(rails) == 1 and not (link_outages or reversals)
    messages = (
        streams[0]
        if is_simple_run
        else simulate_motion(zip(*streams, strict=True), link_outages, reversals)
    )
    return chain([InstrumentSettings(profile.name)], messages)


def generate_wheel_messages(wheel: SimulatedWheel, revolutions: float) -> Iterator[LinkMessage]:
    """Print the flaws as JSON lines, then yield the messages; forever if `revolutions` is 0."""
    for flaw in wheel.flaws:
        location = {
            "angle_deg": round(flaw.position_mm / wheel.circumference_mm * 360, 1),
            "depth_mm": round(flaw.depth_mm, 1),
        }
        strength = {"channel": flaw.channel, "over_noise_db": round(flaw.snr_db, 1)}
        print(
            json.dumps({"event": "planted", "class": flaw.name, **location, **strength}), flush=True
        )
    yield InstrumentSettings(wheel.profile.name, diameter_mm=wheel.circumference_mm / np.pi)
    if revolutions:
        yield from wheel.generate_a_scans(revolutions)
        return
    one_revolution = list(wheel.generate_a_scans())
    for step_offset in count(0, wheel.step_count):
        yield from (
            replace(scans, first_step=scans.first_step + step_offset) for scans in one_revolution
        )


def write_simulation(path: Path, messages: Iterable[LinkMessage], profile: Profile) -> None:
    """Write NAME.flawd, NAME.csv (rail only), or a directory with a PNG per wheel channel."""
    suffix = path.suffix.lower()
    if suffix == ".flawd":
        with path.open("xb") as file:
            file.writelines(map(Encoder(session=1), split_into_frames(messages, 256)))
    elif suffix == ".csv" and isinstance(profile, RailProfile):
        with path.open("x", newline="", encoding="utf-8") as csv_file:
            write_echo_list(
                csv_file, (message for message in messages if isinstance(message, Echoes)), profile
            )
    elif not suffix and isinstance(profile, WheelProfile):
        path.mkdir(parents=True)
        scans = np.concatenate(
            [message.samples for message in messages if isinstance(message, AScans)]
        )
        for channel in range(profile.channels):
            (path / f"channel_{channel:03}.png").write_bytes(
                encode_png(scans[:, channel].T[..., None])
            )
    else:
        raise InputError(
            f"{path}: expected NAME.flawd, NAME.csv for rail, or a directory for a wheel"
        )


def send_micropulse_stream(
    address: str, messages: Iterable[LinkMessage], profile: Profile, speed_kmh: float
) -> None:
    with open_connection(Address.from_url(address)) as port:
        script = port.read() + port.read()
        print(f"received a set-up script of {len(script)} bytes", file=sys.stderr)
        for message in pace_messages(messages, profile, speed_kmh):
            port.write(encode_micropulse(message) if isinstance(message, AScans) else b"")
        with suppress(OSError):  # Closing with unread bytes would reset the connection.
            port.read()
