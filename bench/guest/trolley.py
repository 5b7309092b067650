"""Drive the guest as a trolley device through its shell, link, serial output and journal."""

from __future__ import annotations

import json
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bench.guest.machine import CheckFailedError, VirtualMachine
from calib.harness import FakeSerialReceiver, InstrumentClient
from edge.core.messages import End
from edge.files.reader import read_file
from edge.link.profile import load_profile

WAIT_TIMEOUT_S = 180
FLAW_CLASS = "base_crack"
CONFIG = """\
box = "guest"
instrument = "avicon31"
link.address = "serial:///dev/ttyS1?baud=115200"
storage.keep_free_mb = 50

[[outputs]]
type = "serial"
device = "/dev/serial/by-id/usb-QEMU_QEMU_USB_SERIAL_BUZZER-if00-port0"
"""
_READ_JOURNAL = """
import json, sqlite3
journal = sqlite3.connect("file:/var/lib/flawd/journal.sqlite?mode=ro", uri=True, timeout=30)
print(json.dumps({
    "integrity": journal.execute("PRAGMA integrity_check").fetchone()[0],
    "events": journal.execute("SELECT id, kind, body FROM events ORDER BY seq").fetchall(),
}))
"""


def require_condition(condition: object, message: str) -> None:
    if not condition:
        raise CheckFailedError(message)


def wait_until(
    condition: Callable[[], object], description: str, poll_interval_s: float = 0.1
) -> float:
    """Poll `condition` until it is true, and return the elapsed seconds."""
    start_s = time.monotonic()
    while not condition():
        require_condition(
            time.monotonic() - start_s < WAIT_TIMEOUT_S,
            f"timed out after {WAIT_TIMEOUT_S} s waiting for: {description}",
        )
        time.sleep(poll_interval_s)
    return round(time.monotonic() - start_s, 1)


class GuestDevice:
    def __init__(self, machine: VirtualMachine, excerpt_path: Path) -> None:
        self.machine, self.run, self.try_command = machine, machine.run, machine.try_command
        self.cut_power_at_next_alarm = False
        self.receiver = FakeSerialReceiver(machine.receiver_path, self._on_event)
        self._excerpt_messages = list(read_file(excerpt_path, load_profile("avicon31"))[1])
        self._instrument: InstrumentClient | None = None
        self._events: list[list[str]] = []

    def _on_event(self, event: dict[str, str]) -> None:
        """Handle an event from the serial receiver, before the receiver acknowledges it."""
        if self.cut_power_at_next_alarm and event["event"] == "alarm":
            self.machine.power_off()
            self.cut_power_at_next_alarm = False

    def start_guest(self) -> None:
        self._close_instrument()
        self.machine.power_on()
        self._instrument = InstrumentClient(self.machine.link_address)

    def _close_instrument(self) -> None:
        if self._instrument:
            with suppress(OSError):
                self._instrument.close()

    def close(self) -> None:
        self.machine.power_off()
        self._close_instrument()
        self.receiver.close()

    def install_release(self, release: str, kind: str = "trolley") -> tuple[int, str]:
        self.run("mountpoint -q /mnt || mount -o ro /dev/vdb /mnt")
        return self.try_command(f"bash /mnt/{release}/install {kind}")

    def write_config(self) -> None:
        self.run(f"printf %s {shlex.quote(CONFIG)} >/etc/flawd/flawd.toml; sync")
        self.run("systemctl restart flawd")

    def get_unit_property(self, name: str) -> str:
        return self.run(f"systemctl show flawd --value --property={name}")

    def run_doctor(self) -> list[dict[str, str]]:
        return json.loads(self.try_command("flawd doctor --json 2>/dev/null")[1])["checks"]

    def wait_for_heartbeats(self) -> float:
        """Wait for several heartbeats, because one may already have been in transit."""
        initial_count = self.receiver.heartbeat_count
        return wait_until(
            lambda: self.receiver.heartbeat_count > initial_count + 4, "heartbeats on the USB port"
        )

    def send_excerpt(self) -> None:
        """Send the excerpt as a separate run, so that its flaw raises a new alarm."""
        self._instrument.send([*self._excerpt_messages, End()])

    def get_received_alarm_ids(self) -> set[str]:
        return {alarm["id"] for alarm in self.receiver.get_alarms()}

    def raise_alarm(self) -> float:
        """Send the excerpt, and return the seconds until its alarm reaches the serial receiver."""
        self.wait_for_heartbeats()
        previous_ids = self.get_received_alarm_ids()
        self.send_excerpt()
        seconds = wait_until(
            lambda: self.get_received_alarm_ids() - previous_ids,
            "the excerpt's alarm on the USB port",
        )
        alarm = self.receiver.get_alarms()[-1]
        require_condition(alarm["class"] == FLAW_CLASS, f"expected class {FLAW_CLASS}, got {alarm}")
        return seconds

    def read_journal_alarm_ids(self) -> set[str]:
        """Return the journalled alarm ids, and verify that earlier events are unchanged."""
        command = f"runuser -u flawd -- python3 -c {shlex.quote(_READ_JOURNAL)}"
        journal = json.loads(self.run(command))
        require_condition(
            journal["integrity"] == "ok", f"journal integrity_check failed: {journal['integrity']}"
        )
        events = journal["events"]
        require_condition(
            events[: len(self._events)] == self._events,
            "earlier journal events were changed or removed",
        )
        self._events = events
        return {event_id for event_id, kind, _ in events if kind == "alarm"}

    def wait_for_delivery(self) -> int:
        """Wait until the receiver and the journal hold the same alarms, and return their count."""
        received_ids = self.get_received_alarm_ids()
        lost_ids = received_ids - self.read_journal_alarm_ids()
        require_condition(not lost_ids, f"alarms were received but not journalled: {lost_ids}")
        wait_until(
            lambda: self.read_journal_alarm_ids() <= self.get_received_alarm_ids(),
            "each journalled alarm is delivered",
            1,
        )
        return len(self.get_received_alarm_ids())
