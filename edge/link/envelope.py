"""Conversion of RF samples to envelopes."""

import numpy as np

from edge.core.array_types import Floats, Ints, Pixels


def scale_to_screen_height(amplitude: Floats | Ints, full_scale: float) -> Pixels:
    scaled = amplitude * np.float32(255 / full_scale)
    screen: Pixels = np.clip(scaled + 0.5, 0, 255).astype(np.uint8)
    return screen


def compute_envelope(rf: Floats | Ints, full_scale: float) -> Pixels:
    """Return the Hilbert envelope of signed `rf` along its last axis, scaled from 0 to 255."""
    signal = rf.astype(np.float32)
    spectrum = np.fft.rfft(signal)
    spectrum[..., 0] = 0
    quadrature = np.fft.irfft(-1j * spectrum, signal.shape[-1])
    return scale_to_screen_height(np.sqrt(signal * signal + quadrature * quadrature), full_scale)
