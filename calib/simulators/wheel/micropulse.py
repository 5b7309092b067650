"""Encodes A-scans in the Peak NDT MicroPulse protocol."""

import numpy as np

from edge.core.messages import AScans
from edge.link.micropulse import A_SCAN, A_SCAN_HEADER_BYTES, END_OF_CYCLE, POINT


def encode_micropulse(scans: AScans, first_test: int = 1) -> bytes:
    """Encode each step as a location, one 8-bit A-scan per test, and an end-of-cycle message."""
    step_count, channel_count, sample_count = scans.samples.shape
    messages = np.zeros((step_count, channel_count, A_SCAN_HEADER_BYTES + sample_count), np.uint8)
    messages[..., :4] = A_SCAN, *(A_SCAN_HEADER_BYTES + sample_count).to_bytes(3, "little")
    test_numbers = np.arange(channel_count) + scans.first_channel + first_test - 1
    messages[..., 4:6] = test_numbers.astype("<u2").view(np.uint8).reshape(-1, 2)
    messages[..., 6] = 1
    messages[..., A_SCAN_HEADER_BYTES:] = scans.samples
    return b"".join(
        bytes([POINT, 1, *(step % 2**24).to_bytes(3, "little")])
        + step_messages.tobytes()
        + bytes([END_OF_CYCLE, 1])
        for step, step_messages in enumerate(messages, scans.first_step)
    )
