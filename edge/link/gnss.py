"""Parsing of NMEA sentences. Unreliable fixes are dropped: a wrong one is worse than none."""

from __future__ import annotations

import re
from typing import Any

import pynmea2

from edge.core.messages import GnssFix

MAX_SENTENCE_BYTES = 200  # the standard allows 82 characters, and precise receivers exceed that
MAX_HDOP = 6.0  # above this horizontal dilution, the error is tens of metres
MIN_SATELLITES = 4  # with three, the receiver assumes its height
COORDINATE_DECIMALS = 7  # of a degree, which is about 1 cm
# GGA: standalone, differential, PPS, RTK, float RTK, and SBAS on some receivers.
# Not none (0), estimated (6), manual (7) or simulated (8).
MEASURED_QUALITIES = (1, 2, 3, 4, 5, 9)
# RMC: autonomous, differential, float RTK, precise, RTK, or blank before NMEA 2.3.
# Not estimated (E), manual (M), none (N) or simulated (S).
MEASURED_MODES = ("A", "D", "F", "P", "R", "")
# RMC: safe, not provided (V, or blank before NMEA 4.1), or a repeat of a measured mode.
# Not caution (C) or unsafe (U).
USABLE_STATUSES = ("S", "V", "", "A", "D")
FIX_TYPE_3D = "3"  # GSA's fix type
GSA_SATELLITES = slice(2, 14)
_DEGREES_AND_MINUTES = re.compile(r"\d{1,3}[0-5]\d\.\d+")


class NmeaReader:
    """An incremental parser that extracts fixes from GGA and RMC sentences.

    RMC has no dilution of precision, so it is validated by the latest GGA and GSA.
    """

    def __init__(self) -> None:
        self._partial_line = b""
        self._is_gga_valid = self._is_gsa_valid = self._is_rmc_valid = True  # until one is received
        self._previous_was_gsa = False
        self._rmc_time: object = None
        self._gga_follows_rmc = False

    def __call__(self, data: bytes) -> list[GnssFix]:
        *lines, partial_line = (self._partial_line + data).split(b"\n")
        self._partial_line = partial_line[-MAX_SENTENCE_BYTES:]
        sentences = [sentence for line in lines if (sentence := _parse_sentence(line)) is not None]
        return [fix for sentence in sentences if (fix := self._read_sentence(sentence))]

    def _read_sentence(self, sentence: Any) -> GnssFix | None:
        previous_was_gsa, self._previous_was_gsa = (
            self._previous_was_gsa,
            isinstance(sentence, pynmea2.GSA),
        )
        if isinstance(sentence, pynmea2.GGA):
            return self._read_gga(sentence)
        if isinstance(sentence, pynmea2.RMC):
            return self._read_rmc(sentence)
        if isinstance(sentence, pynmea2.GSA):
            # A receiver sends one GSA per constellation. That of an unused one is ignored.
            is_unused = previous_was_gsa and not any(sentence.data[GSA_SATELLITES])
            if not is_unused:
                self._is_gsa_valid = _is_valid_gsa(sentence)
        return None

    def _read_gga(self, gga: Any) -> GnssFix | None:
        self._is_gga_valid = _is_valid_gga(gga)
        self._gga_follows_rmc = gga.timestamp is not None and gga.timestamp == self._rmc_time
        if not self._is_gsa_valid or (self._gga_follows_rmc and not self._is_rmc_valid):
            return None
        return _parse_position(gga) if self._is_gga_valid else None

    def _read_rmc(self, rmc: Any) -> GnssFix | None:
        self._rmc_time, self._is_rmc_valid = rmc.timestamp, _is_valid_rmc(rmc)
        if self._gga_follows_rmc:  # that GGA has the same position, and also its quality
            self._gga_follows_rmc = False
            return None
        if not (self._is_gga_valid and self._is_gsa_valid):
            return None
        return _parse_position(rmc) if self._is_rmc_valid else None


def _parse_sentence(line: bytes) -> Any:
    """Return the parsed sentence, or None if it is malformed or fails its checksum."""
    sentence = line[line.rfind(b"$") :]
    if len(sentence) > MAX_SENTENCE_BYTES:
        return None
    try:
        return pynmea2.parse(sentence.decode("ascii").strip(), check=True)
    except (ValueError, TypeError, AttributeError, IndexError):
        return None


def _has_low_dilution(field: str) -> bool:
    try:
        return not field or 0 <= float(field) <= MAX_HDOP
    except ValueError:
        return False


def _has_enough_satellites(field: str) -> bool:
    return not field or (field.isdigit() and int(field) >= MIN_SATELLITES)


def _is_valid_gga(gga: Any) -> bool:
    return (
        gga.gps_qual in MEASURED_QUALITIES
        and _has_enough_satellites(gga.num_sats)
        and _has_low_dilution(gga.horizontal_dil)
    )


def _is_valid_gsa(gsa: Any) -> bool:
    return gsa.mode_fix_type == FIX_TYPE_3D and _has_low_dilution(gsa.hdop)


def _is_valid_rmc(rmc: Any) -> bool:
    return (
        rmc.status == "A"
        and rmc.mode_indicator in MEASURED_MODES
        and rmc.nav_status in USABLE_STATUSES
    )


def _parse_position(sentence: Any) -> GnssFix | None:
    """Return the sentence's fix, or None. pynmea2 would parse a blank coordinate as 0 degrees."""
    if sentence.lat_dir not in ("N", "S") or sentence.lon_dir not in ("E", "W"):
        return None
    if not all(map(_DEGREES_AND_MINUTES.fullmatch, (sentence.lat, sentence.lon))):
        return None
    fix = GnssFix(
        round(sentence.latitude, COORDINATE_DECIMALS),
        round(sentence.longitude, COORDINATE_DECIMALS),
    )
    return fix if abs(fix.latitude) <= 90 and abs(fix.longitude) <= 180 else None
