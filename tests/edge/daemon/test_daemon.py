"""End-to-end tests of the daemon process, from the link to the outputs."""

import json
import os
import random
import select
import signal
import socket
import struct
import time
import tty
import zlib

import pytest

from calib.harness import DaemonProcess, InstrumentClient, find_free_port, wait_until
from edge.link.protocol import Encoder
from edge.link.replay import open_connection
from edge.link.transports import Address
from testkit.cli_runner import run_cli, run_cli_process
from testkit.fault_injection import run_campaign
from testkit.rail_builders import run_scan, simulate_rail
from testkit.services import WebhookServer, read_coverage_entries

CRACKED_RAIL = simulate_rail(6000, cracks=[3000])


def get_untested_intervals(device):
    return [
        (entry.reason, entry.from_mm, entry.to_mm)
        for entry in read_coverage_entries(device.journal_path)
        if entry.reason not in (None, "edge")
    ]


def test_real_flaw_over_tcp_reaches_serial_mqtt_and_webhook(
    shared_data, buzzer, start_broker, start_daemon, register_cleanup
):
    broker, webhook = start_broker(), register_cleanup(WebhookServer())
    device = start_daemon(outputs=[buzzer.settings, broker.settings, webhook.settings])
    run_cli(
        "replay",
        shared_data / "rail/avicon31/661.csv",
        "--instrument",
        "avicon31",
        "--to",
        device.link_address,
    )
    (line,), (message,), (posted,) = (
        wait_until(buzzer.get_alarms),
        wait_until(lambda: broker.get_payloads("alarm")),
        wait_until(lambda: [body for body in webhook.bodies if body["event"] == "alarm"]),
    )
    assert line["id"] == message["id"] == posted["id"] == device.call_api("/api/alarms")[0]["id"]
    assert line["class"] == message["class"] == "base_crack"
    assert 160 <= message["position_mm"] == float(line["position_mm"]) <= 200
    assert "flawd/bench/alarm" in dict(broker.messages)
    device.call_api(
        f"/api/alarms/{line['id']}/reviews", {"judgement": "confirmed", "name": "Crew 4"}
    )
    record_kinds = {"began", "coverage", "ended", "review"}
    wait_until(lambda: record_kinds <= {body["event"] for body in webhook.bodies})
    wait_until(lambda: all(map(broker.get_payloads, record_kinds)))
    assert broker.get_payloads("coverage")[0]["untested"][0]["reason"] == "edge"
    assert not record_kinds & {event["event"] for event in buzzer.events}
    (recording,) = wait_until(
        lambda: list(device.state_directory.glob("recordings/*.findings.flawd"))
    )
    assert run_scan(recording)[0]["position_mm"] == message["position_mm"]
    device.process.kill()
    wait_until(lambda: broker.get_payloads("status")[-1] == {"state": "offline"})


@pytest.mark.parametrize(
    ("daemon_scheme", "sender_scheme"), [("udp", "udp"), ("tcp", "tcp-listen")]
)
def test_udp_and_tcp_client_links_deliver_alarms(
    tmp_path, start_daemon, daemon_scheme, sender_scheme
):
    address_suffix = f"://127.0.0.1:{find_free_port()}"
    device = start_daemon(link={"address": daemon_scheme + address_suffix})
    (tmp_path / "run.flawd").write_bytes(
        b"".join(map(Encoder(), CRACKED_RAIL.split_into_blocks(900)))
    )
    run_cli(
        "replay",
        tmp_path / "run.flawd",
        "--instrument",
        "avicon31",
        "--to",
        sender_scheme + address_suffix,
        "--speed",
        0,
    )
    wait_until(lambda: device.call_api("/api/status")["counts"].get("ended"))
    assert (len(device.call_api("/api/alarms")), get_untested_intervals(device)) == (1, [])


def test_serial_link_alarms_with_gnss_fix_after_trolley_stops(start_daemon):
    (link, link_end), (gnss, gnss_end) = os.openpty(), os.openpty()
    tty.setraw(link_end)
    device = start_daemon(
        link={"address": f"serial://{os.ttyname(link_end)}"},
        gnss=f"serial://{os.ttyname(gnss_end)}?baud=9600",
    )
    encode = Encoder()
    for block in CRACKED_RAIL.slice_steps(0, 1680).split_into_blocks(
        60
    ):  # The trolley stops 100 mm after the flaw.
        os.write(link, encode(block))
        os.write(gnss, b"$GPGGA,123519,4807.038,N,01131.000,E,1,08,0.9,545.4,M,46.9,M,,*47\r\n")
        time.sleep(0.03)
    (alarm,) = wait_until(lambda: device.call_api("/api/alarms"))
    assert (alarm["class"], alarm["latitude"]) == ("base_crack", 48.1173)


def test_corrupt_frames_mark_rail_untested_and_do_not_stop_daemon(start_daemon, register_cleanup):
    device, encode = start_daemon(), Encoder()
    frames = [
        encode(block) for block in simulate_rail(12_000, cracks=[11_000]).split_into_blocks(100)
    ]
    oversized_header = struct.pack("<4sBBBBIII", b"FLWD", 1, 3, 0, 0, 1, 0, 2**31)
    frames[5] = random.Random(0).randbytes(50_000) + frames[5] * 3 + frames[2]
    frames[10] = frames[10][:60]
    frames[20] = frames[20][:-9] + b"\xff" + frames[20][-8:]
    frames[30] = oversized_header + struct.pack("<I", zlib.crc32(oversized_header))
    with open_connection(Address.from_url(device.link_address)) as link:
        link.write(b"".join(frames))
    assert len(wait_until(lambda: device.call_api("/api/alarms"))) == 1
    device.call_api("/api/end", {})
    untested_intervals = get_untested_intervals(device)
    assert [reason for reason, _, _ in untested_intervals] == ["lost_frames"] * 3
    assert all(
        low_mm < 185 * frame_index and 185 * (frame_index + 1) < high_mm
        for frame_index, (_, low_mm, high_mm) in zip((10, 20, 30), untested_intervals, strict=True)
    )


def test_heartbeat_distinguishes_ready_alarm_and_fault(buzzer, start_daemon, register_cleanup):
    device = start_daemon(outputs=[buzzer.settings])
    wait_until(lambda: buzzer.state == "FAULT")
    instrument = register_cleanup(InstrumentClient(device.link_address))
    wait_until(lambda: buzzer.state == "READY")
    assert run_cli("status", "--config", device.config_path).returncode == 0
    instrument.send([CRACKED_RAIL])
    wait_until(lambda: buzzer.state == "ALARM")
    instrument.close()
    wait_until(lambda: buzzer.state == "FAULT")
    result = run_cli("status", "--json", "--config", device.config_path, check=False)
    assert (result.returncode, "no_frames" in json.loads(result.stdout)["fault_codes"]) == (1, True)


def test_sigterm_drains_spool_and_run_resumes(buzzer, start_daemon, register_cleanup):
    device, encode = start_daemon(outputs=[buzzer.settings]), Encoder()
    run_cli("start", "--line", "L1", "--km", 5, "--config", device.config_path)
    register_cleanup(InstrumentClient(device.link_address, encode)).send(
        [CRACKED_RAIL.slice_steps(0, 1650)]
    )
    wait_until(lambda: device.call_api("/api/status")["position_mm"])
    device.process.send_signal(signal.SIGTERM)
    assert device.process.wait(30) == 0
    assert float(buzzer.get_alarms()[0]["chainage_m"]) == pytest.approx(5003, abs=0.02)
    device.start()
    register_cleanup(InstrumentClient(device.link_address, encode)).send(
        [CRACKED_RAIL.slice_steps(1400, 4000)]
    )
    wait_until(lambda: (device.call_api("/api/status")["position_mm"] or 0) > 5900)
    run_cli("mark", "bridge", "--config", device.config_path)
    run_cli("end", "--config", device.config_path)
    assert (
        [run["about"]["line"] for run in device.call_api("/api/runs")],
        len(device.call_api("/api/alarms")),
    ) == (["L1"], 1)


HANGING_ENGINE_SOURCE = """
import pathlib, time
from edge.engine.onnx_engine import CpuEngine
infer = CpuEngine.infer_batch
def block_on_large_batch(self, images):
    if len(images) > 11:
        pathlib.Path(__file__).with_name("engine_blocked").touch()
        time.sleep(999)
    return infer(self, images)
CpuEngine.infer_batch = block_on_large_batch
"""


def test_hung_engine_stops_watchdog_and_heartbeat(tmp_path, buzzer, register_cleanup):
    (tmp_path / "sitecustomize.py").write_text(HANGING_ENGINE_SOURCE)
    systemd = register_cleanup(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(socket_name := f"\0flawd-test-{os.getpid()}")
    device = DaemonProcess(
        tmp_path, instrument="avicon31", backend="cpu", outputs=[buzzer.settings]
    )
    device.start({"NOTIFY_SOCKET": "@" + socket_name[1:], "PYTHONPATH": str(tmp_path)})
    try:
        wait_until(lambda: systemd.recv(999) == b"READY=1")
        assert systemd.recv(999).startswith(b"WATCHDOG=1")
        register_cleanup(InstrumentClient(device.link_address)).send([simulate_rail(20_000)])
        # On a loaded machine, a slow batch can raise `hung` before the engine blocks.
        wait_until((tmp_path / "engine_blocked").exists)
        wait_until(lambda: "hung" in device.call_api("/api/status")["fault_codes"])
        while select.select([systemd], [], [], 0)[0]:
            systemd.recv(999)
        heartbeat_count = buzzer.heartbeat_count
        assert (select.select([systemd], [], [], 1.2)[0], buzzer.heartbeat_count) == (
            [],
            heartbeat_count,
        )
    finally:
        device.process.kill()


def test_short_fault_campaign_has_no_failures(tmp_path, start_broker):
    results = run_campaign(tmp_path, kill_count=6)
    assert not any(results["failures"].values()), results
    assert (results["runs"], results["alarms"] > 5, results["frames_lost"] > 0) == (1, True, True)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"instrument": "egt61"}, "neither a file nor a built-in"),
        ({"colour": "red"}, "colour: Extra inputs"),
        ({"link": {"address": "ftp://x"}}, "an address is"),
        ({"link": {"address": "tcp://127.0.0.1:9", "protocol": "vendor"}}, "no [frame]"),
        ({"link": {"folder": "."}}, "trained on vendor images"),
        ({"console": {"host": "0.0.0.0"}}, "needs a token"),
        ({"console": {"token": "s3cret"}}, "console.token"),
        ({"outputs": [{"type": "http", "url": "ftp://s3cret"}]}, "outputs.0.http.url"),
        ({"outputs": [{"type": "http", "url": "http://a b/s3cret"}]}, "port or space"),
        ({"outputs": [{"type": "http", "url": "http://a..b/s3cret"}]}, "port or space"),
        ({"outputs": [{"type": "http", "url": "http://a:s3cret/"}]}, "port is not valid"),
        ({"outputs": [{"type": "http", "url": "http://a/s3cret x"}]}, "percent-encoded"),
        ({"outputs": [{"type": "http", "url": "http://a/", "token": "s3cret\n"}]}, "one line"),
        ({"link": {"address": "tcp://a..b:7600"}}, "port or space"),
        ({"instrument": "paut120"}, "needs [modbus]"),
        ({"box": "a/#"}, "box"),
    ],
)
def test_invalid_configuration_gives_one_line_error(tmp_path, settings, expected_message):
    result = run_cli_process(
        "run",
        "--config",
        DaemonProcess(tmp_path, **{"instrument": "egt60"} | settings).config_path,
        check=False,
        timeout=60,
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert expected_message in result.stderr
    assert "s3cret" not in result.stderr


def test_second_daemon_is_rejected(start_daemon):
    assert (
        "another flawd"
        in run_cli_process(
            "run", "--config", start_daemon().config_path, check=False, timeout=60
        ).stderr
    )


def test_doctor_reports_cause_and_fix_without_secrets(
    tmp_path, buzzer, start_daemon, register_cleanup
):
    webhook = register_cleanup(WebhookServer(lambda body: 401))
    outputs = [
        buzzer.settings,
        {"type": "serial", "name": "lamp", "device": tmp_path / "absent"},
        {"type": "http", "url": webhook.settings["url"] + "/s3cret", "token": "s3cret"},
    ]
    device = start_daemon(outputs=outputs)
    result = run_cli_process(
        "doctor", "--config", device.config_path, "--test-alarm", "--json", check=False
    )
    faults = {
        check["part"]: check
        for check in json.loads(result.stdout)["checks"]
        if check["level"] == "fault"
    }
    assert (result.returncode, set(faults)) == (
        1,
        {f"port {tmp_path}/absent", "daemon", "output lamp", "output http"},
    )
    assert all(check["fix"] for check in faults.values())
    assert "HTTP 401" in faults["output http"]["found"]
    assert [(alarm["class"], alarm["test"]) for alarm in buzzer.get_alarms()] == [("test", "1")]
    status = run_cli("status", "--config", device.config_path, check=False).stdout
    assert "s3cret" not in result.stdout + status + device.log_path.read_text()
