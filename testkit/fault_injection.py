"""Injects kills and other faults into a real daemon, and audits what it delivered."""

from __future__ import annotations

import random
import resource
import time
from bisect import bisect
from contextlib import ExitStack, closing
from itertools import pairwise

from calib.harness import DaemonProcess, FakeSerialReceiver, wait_until
from edge.core.events import Alarm, RunStarted
from edge.core.rail_classes import get_flaw_kind
from edge.journal.reader import open_journal
from testkit.live_trolley import LiveTrolley
from testkit.services import Broker, WebhookServer, read_coverage_entries

# A sitecustomize module that shifts the daemon's wall clock, but not the system clock.
CLOCK_SHIFT_SOURCE = """import os, time
real_time = time.time
shift_path = os.path.join(os.path.dirname(__file__), "shift")
time.time = lambda: real_time() + int(os.readlink(shift_path))
"""


class FaultCampaign:
    def __init__(self, directory, stack, seed):
        self.rng, self.directory, self.serial_events = random.Random(seed), directory, []
        self.buzzer = FakeSerialReceiver(directory / "serial", self.serial_events.append)
        stack.callback(lambda: self.buzzer.close())
        self.broker, self.webhook_server = (
            stack.enter_context(closing(service))
            for service in (Broker(directory), WebhookServer())
        )
        outputs = [service.settings for service in (self.buzzer, self.broker, self.webhook_server)]
        (directory / "clock").mkdir()
        (directory / "clock/sitecustomize.py").write_text(CLOCK_SHIFT_SOURCE)
        self.shift_clock(0)
        self.environment = {"PYTHONPATH": str(directory / "clock")}
        self.daemon = DaemonProcess(directory, instrument="avicon31", outputs=outputs)
        stack.enter_context(closing(self.daemon.start(self.environment)))
        self.trolley = stack.enter_context(
            closing(LiveTrolley(self.daemon.link_address, 40, seed, flaw_mm=2000, loop_m=200))
        )
        wait_until(lambda: self.serial_events)

    def sleep_randomly(self, low_s, high_s):
        time.sleep(self.rng.uniform(low_s, high_s))

    def kill_daemon(self):
        """Kill and restart the daemon. One time in five, do not wait for startup to finish."""
        self.daemon.process.kill()
        self.daemon.process.wait()
        self.daemon.start(self.environment, wait=self.rng.random() < 0.8)
        self.sleep_randomly(0, 0.7)

    def restart_broker(self):
        self.broker.stop()
        self.sleep_randomly(0.5, 1.5)
        self.broker.start()

    def pause_serial(self):
        self.buzzer.is_stalled = True
        self.sleep_randomly(1, 2)
        self.buzzer.is_stalled = False

    def disconnect_serial(self):
        self.buzzer.close()
        self.sleep_randomly(0.5, 1.5)
        self.buzzer = FakeSerialReceiver(self.directory / "serial", self.serial_events.append)

    def disconnect_link(self):
        self.trolley.is_unplugged = True
        self.sleep_randomly(0.2, 2.5)
        self.trolley.is_unplugged = False

    def fill_disk(self):
        """Simulate a full disk with a file size limit of 0, until an unrecorded alarm is sent."""
        pid, unlimited = self.daemon.process.pid, resource.RLIM_INFINITY
        wait_until(self.daemon.poll_status)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, unlimited))
        previous_count = len(self.webhook_server.bodies)
        wait_until(
            lambda: any(
                body.get("unrecorded") and body["event"] == "alarm"
                for body in self.webhook_server.bodies[previous_count:]
            )
        )
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        self.wait_for_journal_recovery()
        self.sleep_randomly(0, 0.4)

    def wait_for_journal_recovery(self):
        """Wait until a new heartbeat has no `journal` fault.

        Until then, unrecorded alarms exist only in memory, and no daemon could keep them across a
        kill. The current heartbeat does not count, because it may predate the failed commit.
        """
        previous_beat = self.daemon.call_api("/api/status")["beat"]

        def is_journal_recovered():
            status = self.daemon.call_api("/api/status")
            return status["beat"] > previous_beat and "journal" not in status["fault_codes"]

        wait_until(is_journal_recovered)

    def shift_clock(self, seconds=None):
        seconds = self.rng.randint(-(10**9), 10**9) if seconds is None else seconds
        (self.directory / "clock/new").symlink_to(str(seconds))
        (self.directory / "clock/new").replace(self.directory / "clock/shift")

    def collect_results(self):
        wait_until(self.daemon.poll_status)
        sent_count = self.trolley.sent_frame_count
        wait_until(lambda: self.trolley.sent_frame_count > sent_count + 100)
        self.trolley.close()
        wait_until(
            lambda: self.daemon.call_api("/api/status")["position_mm"] == self.trolley.position_mm
        )
        self.daemon.call_api("/api/end", {})
        wait_until(
            lambda: (
                not any(
                    output["waiting"]
                    for output in self.daemon.call_api("/api/status")["outputs"].values()
                )
            ),
            300,
        )
        time.sleep(2.5)  # The broker's subscriber may be reconnecting.
        with open_journal(self.daemon.journal_path) as reader:
            alarms, runs = (
                list(reader.get_events_by_type(Alarm)),
                reader.get_latest_events(RunStarted),
            )
        entries = read_coverage_entries(self.daemon.journal_path)
        alarm_ids = {alarm.id for alarm in alarms}
        flaw_positions = sorted(
            (get_flaw_kind(alarm.class_), alarm.position_mm) for alarm in alarms
        )
        outputs = {
            "serial": self.serial_events,
            "mqtt": self.broker.get_payloads("alarm"),
            "http": self.webhook_server.bodies,
        }
        delivered_ids = {
            name: {body["id"] for body in bodies if body["event"] == "alarm"}
            for name, bodies in outputs.items()
        }
        starts_mm = [entry.from_mm for entry in entries]
        unreported_losses = [
            (low_mm, high_mm)
            for low_mm, high_mm in self.trolley.lost_intervals_mm
            if low_mm >= starts_mm[0]
            and not all(
                entries[bisect(starts_mm, position_mm) - 1].reason
                for position_mm in (low_mm, high_mm)
            )
        ]
        return {
            "alarms": len(alarm_ids),
            "runs": len(runs),
            "km": round(entries[-1].to_mm / 1e6, 2),
            "inspected_km": round(
                sum(entry.to_mm - entry.from_mm for entry in entries if not entry.reason) / 1e6, 2
            ),
            "frames_lost": len(self.trolley.lost_intervals_mm),
            "failures": {
                "alarms_not_delivered": sum(
                    len(alarm_ids - output_ids) for output_ids in delivered_ids.values()
                ),
                "ids_not_in_journal": sum(
                    len(output_ids - alarm_ids) for output_ids in delivered_ids.values()
                ),
                "flaws_under_two_ids": sum(
                    first[0] == second[0] and second[1] - first[1] < 20
                    for first, second in pairwise(flaw_positions)
                ),
                "lost_frames_called_inspected": len(unreported_losses),
                "holes_in_ledger": sum(
                    first.to_mm != second.from_mm for first, second in pairwise(entries)
                )
                + (abs(entries[-1].to_mm - self.trolley.position_mm) > 0.01),
            },
        }


def run_campaign(directory, kill_count, seed=0):
    with ExitStack() as stack:
        campaign = FaultCampaign(directory, stack, seed)
        other_faults = [
            campaign.restart_broker,
            campaign.pause_serial,
            campaign.disconnect_serial,
            campaign.disconnect_link,
            campaign.fill_disk,
            campaign.shift_clock,
        ]
        faults = [campaign.kill_daemon] * kill_count + other_faults * max(1, kill_count // 40)
        campaign.rng.shuffle(faults)
        for inject_fault in faults:
            inject_fault()
        return {
            "kills": kill_count,
            "other_faults": len(faults) - kill_count,
        } | campaign.collect_results()
