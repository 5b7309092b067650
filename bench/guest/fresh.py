"""Install this checkout on a clean disk, and check that the service recovers from failures."""

from __future__ import annotations

import random
import time

from bench.guest.trolley import GuestDevice, require_condition, wait_until

POWER_CUT_COUNT = 10
STATE_DIRECTORY = "/var/lib/flawd"


def check_offline_install(device: GuestDevice):
    device.start_guest()
    status, output = device.install_release("new")
    require_condition(status == 0, output)
    device.write_config()
    exposure = float(device.run("systemd-analyze security flawd").rpartition(": ")[2].split()[0])
    require_condition(
        exposure <= 3, f"systemd-analyze security exposure is {exposure}; expected at most 3"
    )
    return {"exposure": exposure}


def check_usb_hotplug(device: GuestDevice):
    require_condition(
        "ttyUSB" not in device.run("cat /proc/devices"),
        "the ttyUSB driver was loaded before the adapter was connected",
    )
    daemon_pid = device.get_unit_property("MainPID")
    device.machine.connect_usb_serial()
    metrics = {
        "heartbeats_after_s": device.wait_for_heartbeats(),
        "alarm_after_s": device.raise_alarm(),
    }
    require_condition(
        device.get_unit_property("MainPID") == daemon_pid,
        "the daemon restarted to open the USB port",
    )
    alarm = device.receiver.get_alarms()[-1]
    return metrics | {name: alarm[name] for name in ("class", "position_mm", "depth_mm")}


def check_watchdog(device: GuestDevice):
    daemon_pid = device.get_unit_property("MainPID")
    device.run(f"kill -STOP {daemon_pid}")
    killed_s = wait_until(
        lambda: device.get_unit_property("MainPID") != daemon_pid,
        "the stopped daemon is killed",
        0.5,
    )
    recovery_s = killed_s + device.wait_for_heartbeats()
    require_condition(
        "Watchdog timeout" in device.run("journalctl -b -u flawd"),
        "the systemd journal has no watchdog timeout",
    )
    device.raise_alarm()
    return {"killed_after_s": killed_s, "heartbeats_after_s": round(recovery_s, 1)}


def check_flash_out_of_memory(device: GuestDevice):
    """Trigger the kernel's OOM killer on the child process that verifies a flashed bundle."""
    daemon_pid = device.get_unit_property("MainPID")
    output = device.run(f"""
        cd /root
        cp "$(find /opt/flawd/ -name rail.bundle)" new.bundle
        flawd keygen bench; flawd sign new.bundle --key bench.key; flawd keys add bench.pub
        flawd flash new.bundle & flash=$!
        until child=$(pgrep -n -P {daemon_pid}); do kill -0 $flash; sleep 0.2; done
        echo 1000 >/proc/$child/oom_score_adj
        echo f >/proc/sysrq-trigger
        wait $flash || true
    """)
    events = device.run("cat /sys/fs/cgroup/system.slice/flawd.service/memory.events")
    require_condition("oom_kill 1" in events, f"no child was killed: {events}")
    device.raise_alarm()
    require_condition(
        device.get_unit_property("MainPID") == daemon_pid,
        "the daemon was killed with its child process",
    )
    return {"flash_output": output.splitlines()[-1]}


def _wait_for_pending_alarm(device: GuestDevice) -> None:
    device.machine.disconnect_usb_serial()
    device.send_excerpt()
    wait_until(
        lambda: device.read_journal_alarm_ids() - device.get_received_alarm_ids(),
        "an alarm is pending",
    )


def _trigger_power_cut_before_ack(device: GuestDevice) -> None:
    device.cut_power_at_next_alarm = True
    device.send_excerpt()
    wait_until(lambda: not device.cut_power_at_next_alarm, "an alarm triggers the power cut")


def _send_with_random_delays(device: GuestDevice, rng: random.Random) -> None:
    for _ in range(rng.randint(2, 5)):
        device.send_excerpt()
        time.sleep(rng.uniform(0, 1.5))


def check_power_cuts(device: GuestDevice):
    rng, initial_alarm_count, recovery_s = random.Random(0), device.wait_for_delivery(), []
    for index in range(POWER_CUT_COUNT):
        if index % 3 == 0:
            _trigger_power_cut_before_ack(device)
        elif index % 3 == 1:
            _wait_for_pending_alarm(device)
        else:
            _send_with_random_delays(device, rng)
        start_s = time.monotonic()
        device.start_guest()  # cuts the power first
        device.machine.connect_usb_serial()
        device.wait_for_heartbeats()
        recovery_s.append(round(time.monotonic() - start_s))
        device.raise_alarm()
        device.wait_for_delivery()
    received_ids, journalled_ids = device.get_received_alarm_ids(), device.read_journal_alarm_ids()
    return {
        "power_cuts": len(recovery_s),
        "alarms": len(received_ids) - initial_alarm_count,
        "lost": len(received_ids ^ journalled_ids),
        "power_to_heartbeats_s": [min(recovery_s), max(recovery_s)],
    }


def _check_alarm_under_fault(device: GuestDevice, fault_command: str, repair_command: str):
    """Start the service after `fault_command`. The unit must start, and the daemon must alarm."""
    device.run("systemctl stop flawd")
    try:
        device.run(fault_command)
        device.try_command("systemctl start flawd")
        state, status = (
            device.get_unit_property("ActiveState"),
            device.get_unit_property("ExecMainStatus"),
        )
        is_running = device.try_command("sleep 3; pgrep -u flawd -f 'flawd [r]un'")[0] == 0
        require_condition(is_running, f"flawd is not running: ActiveState={state}, status {status}")
        require_condition(state == "active", f"flawd started but exited with status {status}")
        seconds = device.raise_alarm()
        return {
            "alarm_after_s": seconds,
            "unrecorded": "unrecorded" in device.receiver.get_alarms()[-1],
        }
    finally:
        device.run(f"systemctl stop flawd; {repair_command}; systemctl start flawd")


def check_full_disk(device: GuestDevice):
    """Fill the disk, including root's reserved blocks, so that even mkdir fails."""
    fill_command = """
        mkdir /filler
        fallocate -l $(( $(df --output=avail -B1 / | tail -1) - 1000000 )) /filler/bulk
        for round in 1 2 3; do
            cat /dev/zero >/filler/$round || sync
            while mkdir /filler/$round-$((++count)); do :; done
        done
        if mkdir /var/tmp/probe; then exit 1; fi
    """
    return _check_alarm_under_fault(device, fill_command, "rm -r /filler")


def check_read_only_state(device: GuestDevice):
    return _check_alarm_under_fault(
        device,
        f"mount --bind -o ro {STATE_DIRECTORY} {STATE_DIRECTORY}",
        f"umount {STATE_DIRECTORY}",
    )


def check_missing_group(device: GuestDevice):
    return _check_alarm_under_fault(device, "groupdel render", "systemd-sysusers")


def check_support_file(device: GuestDevice):
    device.run("""
        cp /etc/flawd/flawd.toml /root/secret.toml
        echo '# password = "open-sesame"' >>/root/secret.toml
        flawd support --config /root/secret.toml --out /root/support.zip
        python3 -m zipfile -e /root/support.zip /root/support
    """)
    contents = device.run("cat /root/support/*")
    for expected in ("Started flawd", "Linux version", "ActiveState=active", "disk:", "avicon31"):
        require_condition(expected in contents, f"support.zip lacks {expected!r}")
    require_condition("open-sesame" not in contents, "support.zip contains a password")
    return {"bytes": int(device.run("stat -c %s /root/support.zip"))}


STEPS = (
    check_offline_install,
    check_usb_hotplug,
    check_watchdog,
    check_flash_out_of_memory,
    check_power_cuts,
    check_support_file,
    check_missing_group,
    check_full_disk,
    check_read_only_state,
)
