"""Serial, TCP and UDP transports behind one interface, selected by an address URL."""

from __future__ import annotations

import math
import re
import select
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import Protocol
from urllib.parse import parse_qs, urlsplit

import serial

from edge.core.errors import InputError

READ_TIMEOUT_S = 0.1
TCP_CONNECT_TIMEOUT_S = 1.0
LINK_TIMEOUT_S = 1.5  # an instrument sends at least every 0.5 s
MAX_PENDING_CONNECTIONS = 8
READ_BUFFER_BYTES = 1 << 20
MAX_DATAGRAM_BYTES = 60_000
_HOST_NAME_PATTERN = re.compile(rb"([\w-]{1,63}\.)*[\w-]{1,63}\.?")  # or an IPv4 address
_IPV6_PATTERN = re.compile(rb"[\w:.]+(%[\w.-]+)?")  # ipaddress accepts any text as the zone id
ADDRESS_FORMATS = (
    "tcp://HOST:PORT, tcp-listen://HOST:PORT, udp://HOST:PORT or serial:///dev/NAME?baud=N"
)


def validate_host(host: str) -> str:
    """Return `host`, or raise ValueError if it is neither a host name nor an IP address."""
    with suppress(ValueError):
        name = host.encode("idna")  # the socket does the same later, in another thread
        if _HOST_NAME_PATTERN.fullmatch(name) or (
            _IPV6_PATTERN.fullmatch(name) and IPv6Address(host)
        ):
            return host
    raise ValueError("expected a host name or an IP address, with no scheme, port or space")


@dataclass(frozen=True)
class Address:
    scheme: str
    host_or_path: str  # a host, or a device's path
    port_or_baud: int  # a port, or a baud rate

    @staticmethod
    def from_url(text: str) -> Address:
        try:
            url = urlsplit(text)
            query = parse_qs(url.query)
            if url.scheme == "serial" and url.path and not url.netloc and set(query) <= {"baud"}:
                return Address("serial", url.path, int(query.get("baud", ["115200"])[0]))
            if url.scheme in ("tcp", "tcp-listen", "udp") and url.port:
                return Address(url.scheme, validate_host(url.hostname or "127.0.0.1"), url.port)
        except ValueError as error:
            raise InputError(f"{text}: {error}") from error
        raise InputError(f"{text}: an address is {ADDRESS_FORMATS}")

    def __str__(self) -> str:
        return (
            self.host_or_path
            if self.scheme == "serial"
            else f"{self.scheme}://{self.host_or_path}:{self.port_or_baud}"
        )


class Port(Protocol):
    """A byte stream. Each method raises OSError if the peer has disconnected."""

    def read(self) -> bytes:
        """Return the received bytes, or no bytes after READ_TIMEOUT_S."""

    def write(self, data: bytes) -> None: ...

    def close(self) -> None: ...


class SerialPort:
    def __init__(self, device: str, baud: int, write_timeout_s: float = 10) -> None:
        try:
            self._serial = serial.Serial(
                device, baud, timeout=READ_TIMEOUT_S, write_timeout=write_timeout_s, exclusive=True
            )
        except ValueError as error:
            raise OSError(str(error)) from error

    def read(self) -> bytes:
        return self._serial.read(self._serial.in_waiting or 1)

    def write(self, data: bytes) -> None:
        self._serial.write(data)

    def close(self) -> None:
        self._serial.close()


class SocketPort:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        # recv() would allocate 1 MiB per call, and fragment the heap.
        self._buffer = memoryview(bytearray(READ_BUFFER_BYTES))
        connection.settimeout(30)
        if connection.type == socket.SOCK_STREAM:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
                connection.setsockopt(socket.IPPROTO_TCP, option, 1)  # detects link loss in 2 s

    def read(self) -> bytes:
        if not select.select([self._socket], [], [], READ_TIMEOUT_S)[0]:
            return b""
        data = bytes(self._buffer[: self._socket.recv_into(self._buffer)])
        if not data:
            raise ConnectionError("the peer closed the connection")
        return data

    def discard_input(self) -> None:
        """Discard received bytes without blocking."""
        if select.select([self._socket], [], [], 0)[0]:
            self.read()

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def close(self) -> None:
        self._socket.close()


class DatagramPort(SocketPort):
    """A UDP port that follows a sender to a new source port, as after the sender's restart.

    If the previous source then sends again, there are two senders, and only the first is read.
    """

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self._sender: object = None
        self._previous_sender: object = None
        self._sender_changed_s = self._last_received_s = self._second_sender_seen_s = -math.inf
        self._second_sender = ""

    def read(self) -> bytes:
        if not select.select([self._socket], [], [], READ_TIMEOUT_S)[0]:
            return b""
        size, sender = self._socket.recvfrom_into(self._buffer)
        now_s = time.monotonic()
        if sender != self._sender:
            if self.get_second_sender() and now_s - self._last_received_s < LINK_TIMEOUT_S:
                self._second_sender, self._second_sender_seen_s = sender[0], now_s
                return b""
            if sender == self._previous_sender and now_s - self._sender_changed_s < LINK_TIMEOUT_S:
                self._second_sender, self._second_sender_seen_s = "another sender", now_s
            self._previous_sender, self._sender, self._sender_changed_s = (
                self._sender,
                sender,
                now_s,
            )
        self._last_received_s = now_s
        return bytes(self._buffer[:size])

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), MAX_DATAGRAM_BYTES):
            self._socket.send(data[start : start + MAX_DATAGRAM_BYTES])

    def get_second_sender(self) -> str | None:
        return (
            self._second_sender
            if time.monotonic() - self._second_sender_seen_s < LINK_TIMEOUT_S
            else None
        )


@dataclass(frozen=True)
class _PendingConnection:
    port: SocketPort
    host: str
    accepted_s: float


class ReconnectingTransport:
    """Opens an address repeatedly. A listening socket stays open between connections."""

    def __init__(self, address: Address, is_sender: bool = False) -> None:
        self.address, self._is_sender = address, is_sender
        self._listener: socket.socket | None = None
        self._pending_connections: list[_PendingConnection] = []
        self._datagram_port: DatagramPort | None = None

    def open(self) -> Port:
        address = self.address
        endpoint = address.host_or_path, address.port_or_baud
        if address.scheme == "serial":
            return SerialPort(*endpoint)
        if address.scheme == "tcp":
            return SocketPort(socket.create_connection(endpoint, TCP_CONNECT_TIMEOUT_S))
        family = socket.AF_INET6 if ":" in address.host_or_path else socket.AF_INET
        if address.scheme == "tcp-listen":
            self._listener = self._listener or socket.create_server(endpoint, family=family)
            self._accept_connection(0 if self._pending_connections else 3 * READ_TIMEOUT_S)
            if not self._pending_connections:
                raise TimeoutError("no client has connected")
            return self._pending_connections.pop(0).port
        udp_socket = socket.socket(family, socket.SOCK_DGRAM)
        try:
            udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
            (udp_socket.connect if self._is_sender else udp_socket.bind)(endpoint)
        except OSError:
            udp_socket.close()
            raise
        self._datagram_port = DatagramPort(udp_socket)
        return self._datagram_port

    def _accept_connection(self, timeout_s: float) -> None:
        if not self._listener or len(self._pending_connections) >= MAX_PENDING_CONNECTIONS:
            return
        if select.select([self._listener], [], [], timeout_s)[0]:
            connection, (host, *_) = self._listener.accept()
            self._pending_connections.append(
                _PendingConnection(SocketPort(connection), host, time.monotonic())
            )

    def poll_second_sender(self) -> str | None:
        """Return the host of a second sender, or None. Call this after each read that gave data.

        A new connection stays unread for LINK_TIMEOUT_S, because it may be the same instrument
        reconnecting. If the old connection is still active then, the new one's data is discarded.
        """
        if self._datagram_port:
            return self._datagram_port.get_second_sender()
        self._accept_connection(0)
        host = None
        for pending in list(self._pending_connections):
            if time.monotonic() - pending.accepted_s < LINK_TIMEOUT_S:
                continue
            host = pending.host
            try:
                pending.port.discard_input()
            except OSError:
                pending.port.close()
                self._pending_connections.remove(pending)
        return host

    def close(self) -> None:
        for pending in self._pending_connections:
            pending.port.close()
        if self._listener:
            self._listener.close()
