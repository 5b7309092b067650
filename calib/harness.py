"""A test harness: the daemon as a subprocess, and a fake receiver for its serial output."""

from __future__ import annotations

import json
import os
import select
import socket
import subprocess
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from edge.app.control_client import send_request
from edge.core.errors import InputError
from edge.link.replay import InstrumentClient as InstrumentClient
from edge.outputs.serial_line import encode_line

T = TypeVar("T")


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def wait_until(predicate: Callable[[], T | None], timeout_s: float = 30) -> T:
    deadline_s = time.monotonic() + timeout_s
    while not (result := predicate()):
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"the condition was not met within timeout_s={timeout_s:g}")
        time.sleep(0.02)
    return result


def format_toml_value(value: object) -> str:
    """Format `value` as TOML, with inline tables."""
    if isinstance(value, Mapping):
        return (
            "{"
            + ", ".join(f"{key} = {format_toml_value(item)}" for key, item in value.items())
            + "}"
        )
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_toml_value, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)


class DaemonProcess:
    """`flawd run` as a subprocess, with its configuration, state and log in one directory."""

    def __init__(self, directory: Path, **settings: object) -> None:
        self.link_address = f"tcp://127.0.0.1:{find_free_port()}"
        link = {"address": self.link_address.replace("tcp", "tcp-listen")}
        defaults = {
            "box": "bench",
            "state": "state",
            "link": link,
            "console": {"port": 0},
            "storage": {"keep_free_mb": 20},
        }
        self.config_path = directory / "flawd.toml"
        self.state_directory = directory / "state"
        self.log_path = directory / "log"
        self.config_path.write_text(
            "".join(
                f"{key} = {format_toml_value(value)}\n"
                for key, value in (defaults | settings).items()
            )
        )
        self.journal_path = self.state_directory / "journal.sqlite"
        self.process: subprocess.Popen[bytes]

    def start(
        self,
        environment: Mapping[str, str] = {},
        wait: bool = True,
        command_prefix: Sequence[str] = (),
    ) -> DaemonProcess:
        """Start the daemon. `command_prefix` is a wrapper that execs it, such as prlimit."""
        with self.log_path.open("ab") as log:
            command = [
                *command_prefix,
                sys.executable,
                "-m",
                "edge",
                "run",
                "--config",
                str(self.config_path),
            ]
            self.process = subprocess.Popen(
                command, stderr=log, env=os.environ | dict(environment), cwd=self.config_path.parent
            )
        if wait:
            wait_until(self.poll_status, 1800)  # On a GPU, the daemon first builds a TensorRT plan.
        return self

    def poll_status(self) -> object:
        if self.process.poll() is not None:
            raise InputError(f"the daemon stopped: {self.log_path.read_text().strip()[-300:]}")
        with suppress(InputError):
            return self.call_api("/api/status")
        return None

    def call_api(self, target: str, body: object = None) -> Any:
        return send_request(self.state_directory / "control.sock", target, body, 120)

    def close(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class FakeSerialReceiver:
    """The receiving end of a serial output, on a pseudo-terminal symlinked at `device`."""

    def __init__(self, device: Path, on_event: Callable[[dict[str, str]], object] = id) -> None:
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        device.unlink(missing_ok=True)
        device.symlink_to(os.ttyname(self._slave))
        self.settings = {"type": "serial", "device": device}
        self.events: list[dict[str, str]] = []
        self.state, self.heartbeat_count, self.is_stalled = "", 0, False
        self._on_event, self._is_open = on_event, True
        self._thread = threading.Thread(target=self._receive_lines, daemon=True)
        self._thread.start()

    def _receive_lines(self) -> None:
        partial_line = b""
        while self._is_open:
            if self.is_stalled:
                time.sleep(0.02)
            elif select.select([self._master], [], [], 0.05)[0]:
                *lines, partial_line = (partial_line + os.read(self._master, 4096)).split(b"\r\n")
                for line in lines:
                    if (
                        encode_line(content := line[1:-5].decode(errors="replace"))
                        == line + b"\r\n"
                    ):
                        self._handle_message(*content.split(","))

    def _handle_message(self, kind: str, *fields: str) -> None:
        if kind == "HB":
            self.state, self.heartbeat_count = fields[1], self.heartbeat_count + 1
            return
        event = {"event": kind.lower()} | {
            name: unquote(value) for name, value in (field.split("=") for field in fields)
        }
        self._on_event(event)
        self.events.append(event)
        if select.select([], [self._master], [], 0)[1]:
            os.write(self._master, encode_line(f"ACK,{event['id']}"))

    def clear_events(self) -> None:
        """Discard the received events and any unread input."""
        termios.tcflush(self._master, termios.TCIFLUSH)
        self.events.clear()

    def get_alarms(self) -> list[dict[str, str]]:
        """Return the received alarms, deduplicated by id."""
        return list(
            {event["id"]: event for event in self.events if event["event"] == "alarm"}.values()
        )

    def close(self) -> None:
        self._is_open = False
        self._thread.join()
        os.close(self._master)
        os.close(self._slave)
