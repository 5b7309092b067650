"""The real daemon, driven over Modbus TCP."""

import json
import re
import socket
import subprocess
from contextlib import nullcontext, suppress
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from pymodbus.client import ModbusTcpClient

from calib.demo import RECIPE
from calib.harness import InstrumentClient, find_free_port, wait_until
from calib.plc import PlcSimulator
from calib.simulators.wheel.wheel import create_random_wheel, create_reference_wheel
from edge.wheel.plc import handshake
from testkit.cli_runner import run_cli


@pytest.fixture
def start_cell(start_daemon):
    def start_cell_daemon(modbus=(), **settings):
        port, recipes = find_free_port(), [RECIPE.model_dump(exclude_defaults=True)]
        return start_daemon(
            instrument="paut120", modbus={"port": port, **dict(modbus)}, recipes=recipes, **settings
        ), port

    return start_cell_daemon


def test_mbpoll_drives_complete_jobs(
    find_program, buzzer, start_cell, register_cleanup, paut_profile, tmp_path
):
    device, port = start_cell({"plc_timeout_s": 300}, outputs=[buzzer.settings])
    instrument = register_cleanup(InstrumentClient(device.link_address))

    def run_mbpoll(*arguments):
        command = [find_program("mbpoll"), "-1", "-0", "-p", port, *arguments]
        output = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, check=True
        ).stdout
        return [int(value) for value in re.findall(r"^\[\d+\]:\s+(\d+)", output, re.M)]

    def wait_for_status(expected):
        return wait_until(
            lambda: (
                registers
                if (registers := run_mbpoll("-r", 100, "-c", 16, "127.0.0.1"))[1] == expected
                else None
            )
        )

    jobs = [
        (1, create_reference_wheel(paut_profile, RECIPE, [1]), [1, 0, 2]),
        (0, create_random_wheel(paut_profile, RECIPE, [2], 0), [1, 0, 0]),
        (0, create_random_wheel(paut_profile, RECIPE, [3], 1), [2, 1, 1]),
    ]
    for number, (kind, wheel, expected_result) in enumerate(jobs, 41):
        run_mbpoll("-r", 1, "127.0.0.1", 0, number, 1, kind, 0, 0, 0, 0x5731, 0x3200)
        wait_for_status(handshake.READY)
        run_mbpoll("-r", 1, "127.0.0.1", handshake.START)
        assert wait_for_status(handshake.STARTED | handshake.BUSY)[2:4] == [number, 0]
        instrument.send(wheel.generate_a_scans())
        registers = wait_for_status(handshake.STARTED | handshake.RESULT_VALID)
        assert (registers[2], registers[3:6], registers[8:10]) == (
            number,
            expected_result,
            [0x5731, 0x3200],
        )
        run_mbpoll("-r", 1, "127.0.0.1", handshake.ACKNOWLEDGE)
        assert wait_for_status(handshake.READY)[2:] == [0] * 14
    wait_until(lambda: buzzer.events[-1].get("verdict") == "not_ok")
    assert [
        (event["job"], event["wheel"], event["verdict"])
        for event in buzzer.events
        if event["event"] == "verdict"
    ] == [
        ("42", "W12", "ok"),
        ("43", "W12", "not_ok"),
    ]
    run_cli("report", "--config", device.config_path, "--out", tmp_path / "wheel.html")
    assert re.search(
        r"W12.*not ok.*Passed.*data:image/png", (tmp_path / "wheel.html").read_text(), re.S
    )


@pytest.mark.parametrize("commissioning", [True, False])
def test_forced_verdict_requires_commissioning_mode(start_cell, commissioning):
    _, port = start_cell({"commissioning": commissioning})
    for verdict in handshake.VERDICTS:
        result = json.loads(
            run_cli("plc", f"127.0.0.1:{port}", "--force", verdict, "--json").stdout
        )
        expected = (verdict, "forced") if commissioning else ("not_decidable", "bad_job")
        assert (result["verdict"], result["reason"]) == expected


def test_only_configured_plc_address_is_served(start_cell):
    _, port = start_cell({"plc": "127.0.0.2"})

    def send_request(source, request):
        with (
            socket.create_connection(("127.0.0.1", port), 5, (source, 0)) as connection,
            suppress(ConnectionError),
        ):
            connection.sendall(bytes.fromhex(f"0001 0000 0006 01 {request}"))
            return connection.recv(100)[7:9].hex()
        return ""

    assert send_request("127.0.0.2", "04 0064 0001") == "0402"
    assert send_request("127.0.0.2", "06 0067 0001") == "8602"  # a verdict cannot be written
    assert send_request("127.0.0.1", "04 0064 0001") == ""


def test_function_23_starts_job_and_returns_job_number(start_cell):
    _, port = start_cell()
    with ModbusTcpClient("127.0.0.1", port=port) as plc:

        def exchange_registers(bits):
            response = plc.readwrite_registers(
                read_address=100, read_count=19, write_address=0, values=[1, bits, 77, 1]
            )
            return response.registers

        exchange_registers(0)
        assert exchange_registers(handshake.START)[2] == 77
        assert plc.readwrite_registers(read_count=1, write_address=103, values=[1]).isError()


def test_cell_reports_faults_and_annotates_job_reports(
    start_cell, register_cleanup, paut_profile, tmp_path
):
    console_port = find_free_port()
    device, port = start_cell(
        {"commissioning": True, "plc_timeout_s": 1}, console={"port": console_port}
    )
    instrument = register_cleanup(InstrumentClient(device.link_address))

    def assert_fault_codes(*codes):
        wait_until(lambda: set(device.call_api("/api/status")["fault_codes"]) == set(codes))
        metrics = urlopen(f"http://127.0.0.1:{console_port}/metrics").read().decode()
        assert {code for code in codes if f'flawd_fault{{code="{code}"}} 1' in metrics} == set(
            codes
        )
        with pytest.raises(HTTPError) if codes else nullcontext():
            urlopen(f"http://127.0.0.1:{console_port}/healthz").close()

    def render_job_report(number):
        (run,) = [
            entry for entry in device.call_api("/api/runs") if entry["about"]["job"] == number
        ]
        run_cli(
            "report",
            run["run"],
            "--config",
            device.config_path,
            "--out",
            tmp_path / f"{number}.html",
        )
        return run, (tmp_path / f"{number}.html").read_text()

    assert_fault_codes("reference_due", "plc_silent")
    plc, flaw_free_wheel = (
        register_cleanup(PlcSimulator("127.0.0.1", port)),
        create_random_wheel(paut_profile, RECIPE, [2], 0),
    )
    for number, (kind, wheel) in enumerate(
        [
            (handshake.REFERENCE, create_reference_wheel(paut_profile, RECIPE, [1])),
            (0, flaw_free_wheel),
            (handshake.REFERENCE, flaw_free_wheel),
        ]
    ):
        plc.start_job(number, "W1", kind=kind, wheelset="S-9", side="right", datum_deg=0)
        instrument.send(wheel.generate_a_scans())
        plc.wait_for_result()
        assert_fault_codes(*["reference_failed"] * (number == 2))
    run, page = render_job_report(1)
    assert run["about"].items() >= {"wheelset": "S-9", "side": "right", "datum_deg": 0}.items()
    assert run["in_doubt"]
    assert "This wheel is in doubt" in page
    plc.start_job(3, "T", kind=handshake.FORCE + 1)
    plc.wait_for_result()
    assert "forced as a test" in render_job_report(3)[1]


def test_kill_during_job_yields_not_decidable(buzzer, start_cell, register_cleanup, paut_profile):
    device, port = start_cell(outputs=[buzzer.settings])
    register_cleanup(PlcSimulator("127.0.0.1", port)).start_job(7, "W7")
    register_cleanup(InstrumentClient(device.link_address)).send(
        create_random_wheel(paut_profile, RECIPE, [2], 0).generate_a_scans(0.1)
    )
    wait_until(lambda: device.call_api("/api/runs"))
    device.process.kill()
    device.process.wait()
    device.start()
    (verdict,) = wait_until(
        lambda: [event for event in buzzer.events if event["event"] == "verdict"]
    )
    assert (verdict["wheel"], verdict["verdict"]) == ("W7", "not_decidable")
    assert register_cleanup(PlcSimulator("127.0.0.1", port)).read_status()[2:] == [0] * 17


def test_micropulse_receives_setup_script_and_job_yields_verdict(
    start_cell, register_cleanup, tmp_path
):
    (tmp_path / "setup.mps").write_text("DOF 1\n")
    address = f"127.0.0.1:{find_free_port()}"
    _, port = start_cell(
        link={
            "address": f"tcp://{address}",
            "protocol": "micropulse",
            "micropulse": {"script": "setup.mps"},
        }
    )
    plc = register_cleanup(PlcSimulator("127.0.0.1", port))
    plc.start_job(1, "W1")
    process = run_cli(
        "simulate",
        "wheel",
        "--seed",
        3,
        "--micropulse",
        "--to",
        f"tcp-listen://{address}",
        "--speed",
        0,
    )
    assert "6 bytes" in process.stderr
    assert (result := plc.wait_for_result()) | {"job": 0} == {
        "job": 0,
        "wheel": "W1",
        "verdict": "not_ok",
        "reason": "flaw",
        "findings": 1,
        "action": result["action"],
        "cut_mm": pytest.approx(json.loads(process.stdout)["depth_mm"] + 3, abs=2),
    }
