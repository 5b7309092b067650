"""Browser tests of the console in a wheel cell."""

import json
import re
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from calib.demo import RECIPE
from calib.harness import InstrumentClient, find_free_port, wait_until
from calib.plc import PlcSimulator
from calib.simulators.wheel.reflectors import Reflector
from calib.simulators.wheel.wheel import SimulatedWheel, create_random_wheel, create_reference_wheel
from edge.link.profile import load_profile
from edge.wheel.plc.handshake import FORCE, REFERENCE, VERDICTS
from testkit.cli_runner import run_cli
from tests.support.browser import (
    assert_visible_in_all_viewports,
    click_button,
    click_link,
    draw_rectangle,
    expect,
    submit_dialog,
    submit_review,
)

PROFILE = load_profile("paut120").model_copy(update={"name": "small", "channels": 16})


def create_flawed_wheel(amplitude_db, position_mm):
    return SimulatedWheel(
        PROFILE,
        RECIPE,
        np.random.default_rng(4),
        [Reflector("internal", position_mm, 30, 8, amplitude_db, 6)],
    )


@pytest.fixture
def cell(start_daemon, register_cleanup, page, tmp_path):
    (tmp_path / "small.toml").write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in PROFILE.model_dump().items())
    )
    port, modbus_settings = (
        find_free_port(),
        {"port": find_free_port(), "commissioning": True, "plc_timeout_s": 2},
    )
    recipes = [RECIPE.model_dump(exclude_defaults=True)]
    daemon = start_daemon(
        instrument="small.toml", console={"port": port}, modbus=modbus_settings, recipes=recipes
    )
    cell = SimpleNamespace(daemon=daemon, job_count=0)

    def connect_clients():
        cell.instrument, cell.plc = (
            register_cleanup(InstrumentClient(daemon.link_address)),
            register_cleanup(PlcSimulator("127.0.0.1", modbus_settings["port"])),
        )

    def run_job(name, wheel=None, **options):
        cell.job_count += 1
        cell.plc.start_job(cell.job_count, name, **options)
        cell.instrument.send(wheel.generate_a_scans() if wheel else ())
        return cell.plc.wait_for_result()["verdict"]

    cell.connect_clients, cell.run_job = connect_clients, run_job
    connect_clients()
    page.goto(f"http://127.0.0.1:{port}/")
    return cell


def test_wheel_workflow_from_reference_check_to_report(page, cell, tmp_path):
    banner, verdict = page.locator("#banner"), page.locator(".verdict")
    expect(page.locator("#cell")).to_contain_text("due; never run")
    cell.run_job("REF", create_random_wheel(PROFILE, RECIPE, [1], 0), kind=REFERENCE)
    expect(banner).to_contain_text(re.compile("Reference failed.*REF: Missed", re.S))
    cell.run_job("REF", create_reference_wheel(PROFILE, RECIPE, [1]), kind=REFERENCE)
    expect(banner).to_have_text(re.compile(r"Ready\s*Reference passed"))
    expect(page.locator("#cell")).to_contain_text(re.compile(r"PLC✓ idle.*✓ passed.* CES?T"))
    assert not any(cell.daemon.call_api("/api/unreviewed").values())
    expect(page.locator("#news")).to_be_hidden()

    cell.run_job(
        "A-1", create_random_wheel(PROFILE, RECIPE, [2], 0, dry_channels=[5]), datum_deg=10
    )
    expect(banner).to_contain_text(re.compile("Not decidable.*A-1: no coupling", re.S))
    cell.run_job("A-1", create_flawed_wheel(16, 800), wheelset="S-9", datum_deg=20)
    expect(verdict).to_contain_text(re.compile(r"A-1▲ Not OKCut 3\d.*internal at 120"))
    expect(page.locator(".maps .finding")).to_have_count(2)
    expect(page.locator(".polar")).to_contain_text(re.compile("330°.*50 mm"))
    assert_visible_in_all_viewports(page, ".verdict", "#cell", ".polar", ".unrolled")
    cell.run_job("A-1", create_flawed_wheel(26, 160), wheelset="S-9", datum_deg=100)
    cell.run_job("T", kind=FORCE + VERDICTS["ok"])
    expect(verdict).to_contain_text("Test: forced ok")
    expect(page.locator(".maps")).to_have_text("A test has no map.")

    click_link(page, "Review")
    expect(page.locator(".a-scan")).to_have_attribute(
        "aria-label", re.compile(r"channel 8 at 120.\d°: \d\d+% at 30")
    )
    assert_visible_in_all_viewports(page, ".sector", ".a-scan", ".judging")
    page.locator(".sector").hover(position={"x": 60, "y": 100})
    expect(page.locator(".a-scan")).to_have_attribute("aria-label", re.compile("channel 6 "))
    for _ in range(3):
        click_button(page, "On round the wheel")
    expect(page.locator(".a-scan")).to_have_attribute("aria-label", re.compile("at 165"))
    click_button(page, "Box a missed flaw")
    draw_rectangle(page, ".sector", (0.42, 0.5), (0.47, 0.6))
    submit_dialog(page, "Save", **{"class": "internal", "name": "Operator"})
    submit_review(page, "false", name="Operator")
    expect(page.locator("#notice")).to_contain_text("The verdict “not ok” stands")
    assert (
        "1 confirmed"
        in run_cli("reviewed", tmp_path / "set", "--config", cell.daemon.config_path).stdout
    )

    stdout = run_cli("report", "a-1", "--config", cell.daemon.config_path, cwd=tmp_path).stdout
    assert re.search(r"not_decidable.*\n.*not_ok, findings: 1, cut 3.*\n.*not_ok", stdout)
    assert "internal, high: grown" in (tmp_path / "a-1.html").read_text()
    defect, manual_defect = cell.daemon.call_api("/api/wheel?name=S-9")["defects"]
    assert (manual_defect["class"], manual_defect["trend"], manual_defect["state"]) == (
        "internal",
        "new",
        "open",
    )
    assert (defect["trend"], defect["state"], len(defect["runs"])) == ("grown", "false", 2)
    run_cli(
        "report",
        stdout.split()[0],
        "--out",
        "dry.html",
        "--config",
        cell.daemon.config_path,
        cwd=tmp_path,
    )
    assert re.search(r">10.0° to [\d.]+°, channel 5", (tmp_path / "dry.html").read_text())


def test_offline_page_recovers_after_restart_and_shows_plc_timeout(page, cell):
    cell.run_job("REF", create_reference_wheel(PROFILE, RECIPE, [1]), kind=REFERENCE)
    assert cell.run_job("A-1", create_random_wheel(PROFILE, RECIPE, [2], 0)) == "ok"
    expect(page.locator(".verdict")).to_contain_text("A-1✓ OK")
    page.context.set_offline(True)
    expect(page.locator("#state")).to_contain_text("No data")
    for component in (cell.plc, cell.instrument, cell.daemon):
        component.close()
    cell.daemon.start()
    cell.connect_clients()
    with closing(cell.plc):
        cell.plc.start_job(7, "A-2")
        wait_until(lambda: cell.daemon.call_api("/api/runs")[0]["name"] == "A-2")
    page.context.set_offline(False)
    expect(page.locator(".verdict")).to_contain_text("A-2✕ Not decidable")
    expect(page.locator("#banner")).to_contain_text("A-2: the PLC is silent")
    expect(page.locator("#cell")).to_contain_text("✕ silent")
