"""Addresses of the daemon's control socket: a file in the state directory, or a fallback."""

from __future__ import annotations

import hashlib
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_CREDENTIALS = struct.Struct("3i")  # struct ucred: pid, uid, gid


@contextmanager
def open_socket_address(path: Path) -> Iterator[str]:
    """Yield an alias of `path` through its directory's descriptor, to fit the 107-byte limit."""
    directory_fd = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory_fd}/{path.name}"
    finally:
        os.close(directory_fd)


def get_fallback_address(path: Path) -> str:
    """Return an abstract socket address, for a state directory in which no file can be created.

    An abstract socket has no file mode, so the caller must check the peer's uid.
    """
    return f"\0flawd-{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]}"


def get_peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])
