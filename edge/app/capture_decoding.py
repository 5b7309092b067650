"""Decodes a vendor's capture or a recording into an echo list."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from edge.core.errors import InputError
from edge.core.messages import Echoes, FrameLoss, LinkMessage
from edge.files.echo_csv import write_echo_list
from edge.files.reader import read_file
from edge.link.profile import RailProfile, load_profile


def _select_echoes(
    messages: Iterable[LinkMessage], profile: RailProfile, rail: int, path: Path
) -> Iterator[Echoes]:
    """Yield the echoes of `rail`, and report each frame loss on stderr."""
    for message in messages:
        if isinstance(message, FrameLoss):
            print(f"{path}: {message.reason}", file=sys.stderr)
        elif isinstance(message, Echoes):
            if len(message.step) and message.channel.max() >= len(profile.channels):
                raise InputError(
                    f"{path}: echo on channel {message.channel.max()}; "
                    f"instrument {profile.name} has only {len(profile.channels)} channels"
                )
            if message.rail == rail:
                yield message


def print_echo_list(path: Path, instrument: str | None, rail: int) -> None:
    profile, messages = read_file(path, load_profile(instrument) if instrument else None)
    if not isinstance(profile, RailProfile):
        raise InputError(f"{path}: contains wheel A-scans; expected rail echoes")
    write_echo_list(sys.stdout, _select_echoes(messages, profile, rail, path), profile)
