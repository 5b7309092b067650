"""Client for the daemon's API on its Unix socket."""

from __future__ import annotations

import http.client
import json
import os
import socket
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from edge.app.sockets import get_fallback_address, get_peer_uid, open_socket_address
from edge.core.errors import InputError


class NotRunningError(InputError):
    pass


def _connect_to_daemon(connection: socket.socket, path: Path) -> None:
    try:
        with open_socket_address(path) as address:
            connection.connect(address)
        return
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        pass
    except PermissionError:
        raise InputError(f"{path}: permission denied: use sudo, or join the group flawd") from None
    with suppress(OSError):
        connection.connect(get_fallback_address(path))
        owner_uid = path.parent.stat().st_uid if path.parent.exists() else 0
        if get_peer_uid(connection) in (0, os.geteuid(), owner_uid):
            return
    raise NotRunningError("the daemon is not running: `systemctl start flawd`, or `flawd run`")


def send_request(
    socket_path: Path, target: str, body: object = None, timeout_s: float | None = 30
) -> Any:
    """Send a GET, or a POST if `body` is set, and return the decoded JSON response.

    A `body` of bytes is sent unchanged. Any other value is encoded as JSON.
    """
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(timeout_s)
        _connect_to_daemon(connection.sock, socket_path)
        try:
            content = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request(
                "GET" if body is None else "POST",
                target,
                content,
                {"Content-Type": "application/json"},
            )
            response = connection.getresponse()
            response_body = json.load(response)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InputError(f"the daemon did not answer: {error}") from error
    if response.status != 200:
        raise InputError(response_body["error"])
    return response_body


def send_daemon_request(
    config_path: Path, target: str, body: object = None, timeout_s: float | None = 30
) -> Any:
    """Send a request to the daemon that `config_path` configures."""
    from edge.app.config import load_config

    return send_request(load_config(config_path).socket, target, body, timeout_s)
