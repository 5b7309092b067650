"""Unpack the devices that flawd 0.2.0 stored, and run the current daemon on them in process."""

import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from calib.harness import DaemonProcess, find_free_port, wait_until
from edge.app.config import load_config
from edge.app.daemon_factory import serve_daemon
from edge.core.errors import InputError
from edge.wheel.recipe import load_recipe

RELEASED_DIRECTORY = Path(__file__).parent
WHEEL_BUNDLE_PATH = RELEASED_DIRECTORY / "cell/bundles/small-e4d1d6c436.bundle"


def unpack_device(name, directory, **overrides):
    """Return a device that has the state in 0.2.0/NAME.zip and the settings that wrote it."""
    shutil.unpack_archive(RELEASED_DIRECTORY / "0.2.0" / f"{name}.zip", directory)
    settings = {"backend": "cpu", "instrument": "avicon31"}
    if name == "cell":  # its bundle and key are those of the 0.1.1 cell
        shutil.copytree(RELEASED_DIRECTORY / "keys", directory / "keys")
        shutil.copy(WHEEL_BUNDLE_PATH, directory / "state/bundles")
    if name != "trolley":
        recipe = load_recipe(directory / "recipe.toml").model_dump(exclude_defaults=True)
        settings |= {"instrument": "profile.toml", "recipes": [recipe]}
        settings["modbus"] = {"port": find_free_port()}
    return DaemonProcess(directory, **settings | overrides)


@contextmanager
def run_daemon(device):
    """Yield the device's configuration once its daemon responds on the control socket."""
    config, stop_event = load_config(device.config_path), threading.Event()

    def get_status():
        if future.done():
            future.result()
        with suppress(InputError):
            return device.call_api("/api/status")

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(serve_daemon, config, stop_event)
        try:
            wait_until(get_status)
            yield config
        finally:
            stop_event.set()
    future.result()


def read_state_table(device):
    with closing(sqlite3.connect(device.journal_path)) as database:
        return dict(database.execute("SELECT name, value FROM state"))


def write_state_row(device, name, value):
    with closing(sqlite3.connect(device.journal_path)) as database, database:
        database.execute("REPLACE INTO state VALUES (?, ?)", (name, value))
