"""Status notifications to systemd (the sd_notify protocol)."""

import os
import socket
from contextlib import suppress


def notify_systemd(message: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.setblocking(False)
        notify_socket.sendto(message.encode(), address)
