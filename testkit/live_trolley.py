"""A simulated real-time instrument without backpressure: frames that cannot be sent are lost."""

import socket
import threading
from contextlib import suppress
from dataclasses import replace
from itertools import count

from calib.simulators.rail.track import simulate_track
from edge.link.profile import load_rail_profile
from edge.link.protocol import Encoder
from edge.link.replay import STEPS_PER_FRAME, pace_messages
from edge.link.transports import Address

TROLLEY_PROFILE = load_rail_profile("avicon31").model_copy(update={"step_mm": 1.9})


def generate_looped_track(seed, flaw_mm, loop_m=500):
    """Repeat `loop_m` metres of simulated track indefinitely, at increasing positions."""
    blocks = [
        block
        for segment in simulate_track(TROLLEY_PROFILE, seed, loop_m * 1000, flaw_mm)
        for block in segment.echoes.split_into_blocks(STEPS_PER_FRAME)
    ]
    for shift_mm in count(0, blocks[-1].position_mm[-1] + TROLLEY_PROFILE.step_mm):
        yield from (replace(block, position_mm=block.position_mm + shift_mm) for block in blocks)


class LiveTrolley:
    def __init__(self, link, speed_kmh, seed=0, flaw_mm=4000, loop_m=500):
        address = Address.from_url(link)
        self._address = address.host_or_path, address.port_or_baud
        self._socket, self._is_running, self.is_unplugged = None, True, False
        self.sent_frame_count, self.lost_intervals_mm, self.position_mm = 0, [], 0.0
        blocks = pace_messages(
            generate_looped_track(seed, flaw_mm, loop_m), TROLLEY_PROFILE, speed_kmh
        )
        self._thread = threading.Thread(target=self._send_blocks, args=(blocks,), daemon=True)
        self._thread.start()

    def _send_blocks(self, blocks):
        encode = Encoder()
        for block in blocks:
            if not self._is_running:
                return
            frame = encode(block)
            try:
                if self.is_unplugged:
                    raise ConnectionError
                self._socket = self._socket or socket.create_connection(self._address)
                self._socket.sendall(frame)
                self.sent_frame_count = self.sent_frame_count + 1
                self.position_mm = round(block.position_mm[-1] * 1000) / 1000
            except OSError:
                self.lost_intervals_mm.append((block.position_mm[0], block.position_mm[-1]))
                self._close_socket()

    def _close_socket(self):
        if self._socket:
            with suppress(OSError):
                self._socket.close()
        self._socket = None

    def close(self):
        self._is_running = False
        self._thread.join()
        self._close_socket()
