"""Checks the serial ports named in the configuration."""

from __future__ import annotations

import os
import stat
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from edge.app.config import Config
from edge.diagnostics import sandbox
from edge.diagnostics.check import Check
from edge.link.transports import Address
from edge.outputs.serial_line import SerialSettings


def _get_access_error(device: Path, as_service: bool) -> str | None:
    """Test permissions without opening `device`, because opening a port resets some buzzers."""
    if not as_service:
        return None if os.access(device, os.R_OK | os.W_OK) else "permission denied"
    process = sandbox.run_as_service(["test", "-r", str(device), "-a", "-w", str(device)])
    if process.returncode:
        return process.stderr.strip() or "permission denied to the service"
    return None


def _is_nvgetty_active() -> bool:
    with suppress(OSError, subprocess.TimeoutExpired):
        return not subprocess.run(
            ["systemctl", "is-active", "-q", "nvgetty"], capture_output=True, timeout=5
        ).returncode
    return False


def check_port(name: str, as_service: bool = False) -> Check:
    device, component = Path(name), f"port {name}"
    if not device.exists() or not stat.S_ISCHR(device.stat().st_mode):
        return Check(
            component,
            "fault",
            "no such serial device",
            "plug it in, and take its name from /dev/serial/by-id",
        )
    if access_error := _get_access_error(device, as_service):
        fix = "the daemon's user needs the group in `ls -lL` of it; see `systemctl cat flawd` too"
        return Check(component, "fault", access_error, fix)
    if device.resolve().name.startswith("ttyTHS") and _is_nvgetty_active():
        return Check(
            component, "fault", "nvgetty holds the Jetson's UART", "systemctl disable --now nvgetty"
        )
    if device.name.startswith(("ttyUSB", "ttyACM")):
        return Check(
            component,
            "note",
            "this name can change when it is plugged in again",
            "use its name in /dev/serial/by-id",
        )
    return Check(component, "ok", "present")


def check_ports(settings: Config) -> Iterator[Check]:
    addresses = [Address.from_url(text) for text in (settings.link.address, settings.gnss) if text]
    device_paths = [address.host_or_path for address in addresses if address.scheme == "serial"]
    device_paths += [
        output.device for output in settings.outputs if isinstance(output, SerialSettings)
    ]
    as_service = sandbox.can_run_as_service(settings)
    if device_paths and not as_service and sandbox.is_service_config(settings):
        yield Check("ports", "note", "they are tested as you, not as the service", "use sudo")
    for name in device_paths:
        yield check_port(name, as_service)
    if not settings.outputs and not settings.modbus:
        yield Check(
            "outputs", "note", "none: alarms show only in the console", "add an [[outputs]] table"
        )
