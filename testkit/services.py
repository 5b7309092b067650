"""Real services for the daemon to connect to in tests and benchmarks, all on loopback."""

import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from paho.mqtt import client as mqtt

from calib.harness import find_free_port, wait_until
from edge.bundle import archive, keys
from edge.bundle.manifest import Manifest
from edge.core.events import RunStarted
from edge.core.status import Status
from edge.journal.reader import open_journal
from edge.journal.runs import compute_run_coverage

MOSQUITTO_PATH = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"


class Signer:
    """A signing key for the device in `directory`, which re-signs modified built-in bundles."""

    def __init__(self, directory, name="workshop"):
        self.directory = directory
        self.private_key_path, self.public_key_path = keys.generate_key_pair(directory / name)

    def add_to_trust_store(self):
        keys.TrustStore(self.directory / "keys").add_key(self.public_key_path)
        return self

    def sign_content(self, content):
        return archive.sign_bundle(content, keys.load_private_key(self.private_key_path))

    def create_bundle(self, task, name, members=(), **changes):
        source = archive.load_built_in_bundle(task)
        files = {member: source.read(member) for member in source.archive.namelist()[1:]}
        manifest = Manifest.model_validate(source.manifest.model_dump() | {"name": name, **changes})
        path = self.directory / f"{name}.bundle"
        path.write_bytes(self.sign_content(archive.pack_bundle(manifest, files | dict(members))))
        return path


class Broker:
    """A Mosquitto broker, with a subscriber whose session persists across broker restarts."""

    def __init__(self, directory, *config_lines):
        self.port, self.messages = find_free_port(), []
        self.settings = {"type": "mqtt", "host": "127.0.0.1", "port": self.port}
        self._config_path = directory / "mosquitto.conf"
        defaults = [
            "per_listener_settings true",
            "user root",
            "persistence true",
            f"persistence_location {directory}/",
            "max_queued_messages 0",
            f"listener {self.port} 127.0.0.1",
            "allow_anonymous true",
        ]
        self._config_path.write_text("\n".join([*defaults, *config_lines, ""]))
        self.start()
        subscribed = threading.Event()
        self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "witness", clean_session=False)
        self._client.on_connect = lambda client, *_: client.subscribe("flawd/#", 1)
        self._client.on_subscribe = lambda *_: subscribed.set()
        self._client.on_message = lambda _client, _userdata, message: self.messages.append(
            (message.topic, json.loads(message.payload))
        )
        self._client.reconnect_delay_set(1, 1)
        self._client.connect("127.0.0.1", self.port)
        self._client.loop_start()
        wait_until(subscribed.is_set)

    def start(self):
        self._process = subprocess.Popen(
            [MOSQUITTO_PATH, "-c", self._config_path], stderr=subprocess.DEVNULL
        )
        wait_until(self._is_listening)

    def _is_listening(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def get_payloads(self, topic):
        return [body for name, body in self.messages if name.endswith(f"/{topic}")]

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()
        self.stop()


class WebhookServer:
    """An HTTP server that records webhooks, and responds with `get_status_code(body)`."""

    def __init__(self, get_status_code=lambda body: 200):
        self.bodies, self.headers = bodies, headers = [], []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                with suppress(OSError, ValueError):  # the daemon may be killed in mid-request
                    body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)))
                    if (status := get_status_code(body)) == 200:
                        bodies.append(body)
                    headers.append(self.headers)
                    self.send_response(status)
                    self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.settings = {"type": "http", "url": f"http://127.0.0.1:{self._server.server_port}/hook"}
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def read_coverage_entries(journal):
    """Return the coverage intervals of the latest run."""
    with open_journal(journal) as reader:
        return compute_run_coverage(reader, reader.get_latest_events(RunStarted)[0]).entries


def build_status(**changes):
    """Return the status of a ready device, with `changes` applied."""
    unset = dict.fromkeys(("run", "position_mm", "last_alarm"))
    zero = dict.fromkeys(("speed_kmh", "lag_s", "lag_m"), 0)
    empty = dict.fromkeys(("faults", "rails", "needs_reference"), ())
    names = {"box": "box", "task": "rail", "bundle": "b", "trained_on": "t", "engine": "cpu-int8"}
    defaults = {"state": "ready", "beat": 1, "gpu_fallback": False, "unsure": False}
    return Status(**unset | zero | empty | names | defaults | changes, counts={}, outputs={})
