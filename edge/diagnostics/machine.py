"""Checks disk space, the clock and the temperature."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from edge.app.config import Config
from edge.diagnostics.check import Check

MAX_TEMPERATURE_C = 85
THERMAL = Path("/sys/class/thermal")


def check_machine(settings: Config) -> Iterator[Check]:
    directory = next(path for path in (settings.state, *settings.state.parents) if path.exists())
    free_mb = shutil.disk_usage(directory).free / 1e6
    if free_mb < settings.storage.keep_free_mb:
        yield Check(
            "disk",
            "fault",
            f"{free_mb:.0f} MB free",
            "remove other files, or move `state` to a larger disk",
        )
    else:
        yield Check("disk", "ok", f"{free_mb:.0f} MB free")
    now = time.strftime("%Y-%m-%d %H:%M %Z")
    newest_mtime_s = max(
        path.stat().st_mtime
        for path in (Path(__file__), settings.journal)
        if os.access(path, os.F_OK)
    )
    if time.time() < newest_mtime_s - 3600:
        yield Check(
            "clock",
            "fault",
            f"{now} is before files on this device were written",
            "timedatectl set-time, and check the RTC's battery",
        )
    else:
        yield Check("clock", "ok", now)
    temperatures_c = []
    for zone in THERMAL.glob("thermal_zone*/temp"):
        with suppress(OSError, ValueError, TypeError):  # a Jetson's idle zones cannot be read
            temperatures_c.append(int(zone.read_text()) / 1000)
    if max(temperatures_c, default=0) > MAX_TEMPERATURE_C:
        yield Check(
            "temperature",
            "fault",
            f"{max(temperatures_c):.0f} °C",
            "shade the device and clear its fan: it is throttling",
        )
    else:
        yield Check(
            "temperature", "ok", f"{max(temperatures_c):.0f} °C" if temperatures_c else "no sensor"
        )
