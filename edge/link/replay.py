"""Instrument emulation: sending messages over a link at a given speed."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np

from edge.core.errors import InputError, format_error
from edge.core.messages import AScans, Echoes, End, KeepAlive, LinkMessage
from edge.link.profile import Profile
from edge.link.protocol import Encoder
from edge.link.transports import Address, Port, ReconnectingTransport

STEPS_PER_FRAME = 32
MAX_JUMP_MM = 10_000  # a longer jump starts a new frame, because a frame spans at most 2 km
CONNECT_TIMEOUT_S = 30.0
KEEP_ALIVE_INTERVAL_S = 0.4  # the link protocol requires a frame at least every 0.5 s
UDP_SPEED_KMH = 200.0  # UDP has no flow control, so an unpaced sender would lose frames


def split_into_frames(
    messages: Iterable[LinkMessage], steps_per_frame: int = STEPS_PER_FRAME, append_end: bool = True
) -> Iterator[LinkMessage]:
    """Split echo blocks into frames as an instrument does. `append_end` adds a missing End."""
    message: LinkMessage = KeepAlive()
    for message in messages:
        if not isinstance(message, Echoes):
            yield message
            continue
        jump_indices = np.flatnonzero(abs(np.diff(message.position_mm)) > MAX_JUMP_MM) + 1
        for start, stop in zip(
            (0, *jump_indices), (*jump_indices, len(message.position_mm)), strict=True
        ):
            yield from message.slice_steps(start, stop).split_into_blocks(steps_per_frame)
    if append_end and not isinstance(message, End):
        yield End()


def pace_messages(
    messages: Iterable[LinkMessage], profile: Profile, speed_kmh: float
) -> Iterator[LinkMessage]:
    """Yield each message when a probe at `speed_kmh` would reach it. A speed of 0 does not wait."""
    start_s, previous_mm = time.monotonic(), None
    travelled_mm, pacing_stream = 0.0, None
    for message in messages:
        if isinstance(message, Echoes | AScans) and speed_kmh:
            if isinstance(message, Echoes):
                position_mm, stream = float(message.position_mm[-1]), message.rail
            else:
                position_mm = (message.first_step + len(message.samples)) * profile.step_mm
                stream = message.first_channel
            pacing_stream = stream if pacing_stream is None else pacing_stream
            if stream == pacing_stream:
                travelled_mm += (
                    min(abs(position_mm - previous_mm), 500) if previous_mm is not None else 0
                )
                previous_mm = position_mm
                time.sleep(max(0, start_s + travelled_mm * 0.0036 / speed_kmh - time.monotonic()))
        yield message


@contextmanager
def open_connection(address: Address) -> Iterator[Port]:
    """Connect to `address`, retrying while the daemon is starting or reconnecting."""
    with closing(ReconnectingTransport(address, is_sender=True)) as transport:
        deadline_s = time.monotonic() + CONNECT_TIMEOUT_S
        while True:
            try:
                port = transport.open()
                break
            except OSError as error:
                if time.monotonic() > deadline_s or not isinstance(
                    error, ConnectionRefusedError | TimeoutError
                ):
                    raise InputError(f"{address}: {format_error(error)}") from error
                time.sleep(0.05)
        with closing(port):
            yield port


class InstrumentClient:
    """The instrument's end of a link.

    A thread sends keep-alive frames, so the daemon keeps the connection however long the caller
    takes to produce the next message.
    """

    def __init__(self, address: str, encoder: Encoder | None = None) -> None:
        self._resources, self._lock = ExitStack(), threading.Lock()
        self._closed = threading.Event()
        self._port = self._resources.enter_context(open_connection(Address.from_url(address)))
        self._encode = encoder or Encoder()
        threading.Thread(target=self._send_keep_alives, daemon=True).start()

    def _send_keep_alives(self) -> None:
        with suppress(OSError):  # the caller's next send raises it
            while True:
                with self._lock:
                    if self._closed.is_set():
                        return
                    self._port.write(self._encode(KeepAlive()))
                self._closed.wait(KEEP_ALIVE_INTERVAL_S)

    def send(self, messages: Iterable[LinkMessage | bytes]) -> None:
        """Encode and write each message; `bytes` are written unchanged. Raises OSError."""
        for message in messages:
            with self._lock:
                self._port.write(message if isinstance(message, bytes) else self._encode(message))

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._resources.close()


def replay_messages(
    address: str,
    messages: Iterable[LinkMessage],
    profile: Profile,
    speed_kmh: float,
    append_end: bool,
) -> None:
    speed_kmh = speed_kmh or (UDP_SPEED_KMH if Address.from_url(address).scheme == "udp" else 0)
    with closing(InstrumentClient(address)) as instrument:
        instrument.send(
            pace_messages(split_into_frames(messages, append_end=append_end), profile, speed_kmh)
        )
