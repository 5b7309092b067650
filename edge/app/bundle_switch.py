"""Flash and rollback: through the daemon, or directly on the state directory if it is stopped."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from edge.app.config import Config, load_config
from edge.app.control_client import NotRunningError, send_request
from edge.bundle.archive import read_bundle_bytes


def _switch_offline(config: Config, content: bytes | None, source_name: str) -> dict[str, Any]:
    from edge.daemon.engine_loader import EngineLoader
    from edge.daemon.state_lock import lock_state_directory, restore_file_ownership

    with lock_state_directory(config.state):
        try:
            engine = EngineLoader(config).replace_offline(content, source_name)
        finally:
            restore_file_ownership(config.state)
        engine.detector.close()
    return engine.create_summary()


def switch_bundle(config_path: Path, bundle_path: Path | None) -> dict[str, Any]:
    """Flash `bundle_path`, or roll back if it is None. Return the new engine's summary."""
    config = load_config(config_path)
    content, route = b"{}", "/api/rollback"
    if bundle_path:
        content = read_bundle_bytes(bundle_path)
        route = f"/api/flash?name={quote(os.fsencode(bundle_path))}"
    try:
        summary: dict[str, Any] = send_request(config.socket, route, content, None)
    except NotRunningError:
        return _switch_offline(config, content if bundle_path else None, str(bundle_path))
    return summary
