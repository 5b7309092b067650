"""The receive loop for a GNSS receiver."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import closing, suppress

from edge.core.messages import GnssFix
from edge.link.gnss import NmeaReader
from edge.link.transports import Address, ReconnectingTransport

RETRY_INTERVAL_S = 0.5


def receive_gnss_fixes(
    address: str, on_fix: Callable[[GnssFix], None], stop_event: threading.Event
) -> None:
    """Call `on_fix` for each fix until `stop_event` is set, reconnecting after errors.

    A missing receiver is not a fault: alarms then have no coordinates.
    """
    with closing(ReconnectingTransport(Address.from_url(address))) as transport:
        while not stop_event.is_set():
            with suppress(OSError), closing(transport.open()) as port:
                reader = NmeaReader()
                while not stop_event.is_set():
                    for fix in reader(port.read()):
                        on_fix(fix)
            stop_event.wait(RETRY_INTERVAL_S)
