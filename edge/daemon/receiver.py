"""The thread that reads from the instrument."""

from __future__ import annotations

import threading

from edge.core.errors import InputError, format_error
from edge.core.protocols import Source
from edge.daemon.spool import Spool

RETRY_S = 0.1
REFUSED_RETRY_S = 2.0


class Receiver:
    """Receives and records frames, and does no other work that could delay reading."""

    def __init__(self, source: Source, spool: Spool) -> None:
        self.source, self._spool = source, spool
        self.error_message: str | None = None  # the last read error, until data arrives

    def run(self, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            try:
                content = self.source.read()
            except (OSError, InputError) as error:
                self.error_message = format_error(error)
                stop_event.wait(RETRY_S if isinstance(error, OSError) else REFUSED_RETRY_S)
                continue
            if content:
                self.error_message = None
                self._spool.receive_content(content)
