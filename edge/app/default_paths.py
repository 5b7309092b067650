"""Where an installed device keeps its configuration."""

from pathlib import Path

DEFAULT_CONFIG = Path("/etc/flawd/flawd.toml")
