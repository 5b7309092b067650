"""Signal handling and logging for the daemon's process."""

import logging
import os
import signal
import threading
from pathlib import Path


def _configure_logging() -> None:
    logging.getLogger("edge").setLevel(logging.INFO)
    if "JOURNAL_STREAM" in os.environ:  # journald adds the time, and reads the level from a prefix
        for level, priority in ((logging.ERROR, 3), (logging.WARNING, 4), (logging.INFO, 6)):
            logging.addLevelName(level, f"<{priority}>{logging.getLevelName(level)}")


def run_daemon_process(config_path: Path) -> None:
    """Run until SIGTERM or SIGINT. The handlers are installed before the slow imports."""
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    _configure_logging()

    from edge.app.config import load_config
    from edge.app.daemon_factory import serve_daemon

    serve_daemon(load_config(config_path), stop_event)
