"""Browser tests of the console on a rail trolley."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from calib.harness import InstrumentClient, find_free_port, wait_until
from calib.simulators.rail.motion import select_steps, simulate_motion
from testkit.cli_runner import run_cli
from testkit.rail_builders import simulate_rail, slice_by_position
from tests.edge.console.test_api import HOSTILE_TEXT
from tests.support.browser import (
    assert_visible_in_all_viewports,
    click_button,
    click_link,
    draw_rectangle,
    expect,
    fill_form,
    submit_dialog,
    submit_review,
)

# A headless browser grants no wake lock.
WAKE_LOCK_STUB = """navigator.wakeLock.request = async () =>
    (window.lock = { released: false, release() { this.released = true } })"""
RAIL_ECHOES = simulate_rail(
    60_000, cracks=[9000, 40_000, 55_000], joints=[3000, 14_000, 21_000, 33_000]
)


@pytest.fixture
def trolley(start_daemon, register_cleanup, page):
    port = find_free_port()
    daemon = start_daemon(console={"port": port})
    instrument = register_cleanup(InstrumentClient(daemon.link_address))
    wait_until(lambda: not daemon.call_api("/api/status")["faults"])
    page.goto(f"http://127.0.0.1:{port}/")
    expect(page.locator("#state")).to_contain_text("Ready")

    def send_echoes(*messages):
        instrument.send(messages)
        wait_until(
            lambda: (
                abs(
                    (daemon.call_api("/api/status")["position_mm"] or 0)
                    - messages[-1].position_mm[-1]
                )
                < 1
            )
        )

    def record_run(*messages, end=True, **run_config):
        run_id = daemon.call_api(
            "/api/start", {"line": "Main", "side": "left", "start_km": 12.4} | run_config
        )["run"]
        send_echoes(*messages)
        if end:
            daemon.call_api("/api/end", {})
        return run_id

    return SimpleNamespace(
        daemon=daemon,
        send_echoes=send_echoes,
        record_run=record_run,
        url=f"http://127.0.0.1:{port}/",
    )


def open_report(page):
    with page.context.expect_page() as popup:
        click_link(page, "Report")
    return popup.value


def test_rail_workflow_from_run_start_to_reviewed_export(page, trolley, tmp_path):
    trolley.record_run(RAIL_ECHOES, start_km=12.43)
    page.add_init_script(WAKE_LOCK_STUB)
    page.reload()
    click_button(page, "Start run")
    submit_dialog(
        page, "Start", line="Main", start_km="12.4", side="left", operator=HOSTILE_TEXT[:30]
    )
    second_rail = simulate_rail(60_000, seed=3)
    trolley.send_echoes(
        *simulate_motion(
            [
                [
                    slice_by_position(RAIL_ECHOES, 0, 36_000),
                    slice_by_position(second_rail, 0, 36_000),
                ]
            ],
            [(24_000, 32_000)],
            [],
        )
    )
    expect(page.locator(".where")).to_contain_text(
        re.compile("km 12.4360.*Main.*towards higher km")
    )
    expect(page.locator(".rail h2")).to_have_text(["Left rail", "Right rail"])
    expect(page.locator(".rail .probe").first).to_have_attribute("title", re.compile("N0: proved"))
    expect(page.locator("#again li")).to_have_text(
        re.compile(r"km 12.4238 to 12.4322both rails.*12 m back")
    )
    expect(page.locator("#ahead li").first).to_have_text(
        re.compile(r"base crackkm 12.4[34]\d\d, left rail; open4.0 m")
    )
    expect(page.locator(".rail canvas").first).to_have_attribute(
        "data-shows", re.compile(r" \d{4}$")
    )
    assert page.evaluate("lock.released") is False
    assert_visible_in_all_viewports(page, ".now", "#again li", ".rail canvas", ".live > .buttons")

    step_count = len(slice_by_position(RAIL_ECHOES, 0, 36_000).position_mm)
    retest_steps = [*range(step_count - 1, 12_000, -1), *range(12_000, 26_000)]
    trolley.send_echoes(
        *simulate_motion(
            [[select_steps(RAIL_ECHOES, retest_steps), select_steps(second_rail, retest_steps)]],
            [],
            [],
        )
    )
    expect(page.locator("#again")).to_contain_text("Nothing")
    expect(page.locator("#latest li").first).to_contain_text(
        re.compile("12.4400.*known.*unchanged")
    )
    click_button(page, "End run")
    submit_dialog(page, "End")
    wait_until(lambda: page.evaluate("lock.released"))

    page.locator("#news").click()
    expect(page.locator(".finding h2")).to_contain_text("km 12.4400, left rail")
    expect(page.locator(".section")).to_contain_text("42° probe, about 15")
    click_button(page, "Previous run")
    expect(page.locator(".previous canvas")).to_have_attribute(
        "data-shows", re.compile(r"^39[12]\d\d ")
    )
    expect(page.locator(".previous .caption")).not_to_contain_text("km alone")
    assert_visible_in_all_viewports(page, ".viewer canvas", ".judging")
    draw_rectangle(page, ".viewer canvas", (0.3, 0.5), (0.8, 0.5))
    expect(page.locator(".viewer canvas").first).to_have_attribute(
        "data-shows", re.compile(r"^38[234]\d\d ")
    )
    reviewed_url = page.url
    submit_review(page, "confirmed", name="<b>Crew 4</b>", note=HOSTILE_TEXT.replace("\n", ""))
    expect(page).not_to_have_url(reviewed_url)
    expect(page.locator("#unreviewed")).to_have_text("4")
    page.go_back()
    page.reload()
    expect(page.locator(".word")).to_contain_text("confirmed: <b>Crew 4</b>")
    click_link(page, "a known defect")
    click_button(page, "Set its state")
    submit_dialog(page, "Save", state="clamped")
    expect(page.locator(".finding > header")).to_contain_text("clamped")
    click_link(page, "Coverage")
    expect(page.locator(".covered").first).to_contain_text("Left rail")
    run_cli("reviewed", tmp_path / "set", "--config", trolley.daemon.config_path)
    assert len(list((tmp_path / "set").rglob("*.png"))) == 1


def test_report_shows_link_loss_chainage_local_time_and_run_id(page, trolley):
    run_id = trolley.record_run(
        *simulate_motion([[RAIL_ECHOES]], [(20_000, 28_000)], []), line="Nörd / 1"
    )
    page.goto(f"{trolley.url}#/records/run/{run_id}")
    expect(page.locator(".aside")).to_contain_text("km 12.4198 to 12.4282left rail: data was lost")
    with page.expect_download() as download:
        click_link(page, "CSV")
    assert re.fullmatch(
        rf"Nörd_1_from_km_12.4_[\d-]+_{run_id}.csv", download.value.suggested_filename
    )
    assert all(run_id in row for row in download.value.path().read_text().splitlines()[1:])
    report_page = open_report(page)
    expect(report_page.locator("body")).to_contain_text(
        re.compile(r"CES?T \(UTC\+0[12]:00\).*Summary.*km 12.4198 to 12.4282, left rail", re.S)
    )
    expect(report_page.locator("#sheet > thead")).to_contain_text(run_id)


def test_rail_without_data_shows_message(page, trolley):
    echoes = slice_by_position(RAIL_ECHOES, 0, 3000)
    trolley.record_run(echoes, replace(echoes, rail=1))
    trolley.record_run(slice_by_position(RAIL_ECHOES, 3000, 6000), end=False)
    expect(page.locator("[data-rail='1'] .silent")).to_have_text(
        "This rail has sent nothing in this run."
    )
    expect(page.locator("[data-rail='1'] .silent")).to_be_visible()
    expect(page.locator("[data-rail='0'] .silent")).to_be_hidden()


def test_review_notes_are_per_finding_and_later_reviews_are_amendments(page, trolley):
    run_id = trolley.record_run(RAIL_ECHOES)
    click_link(page, "Review")
    fill_form(page, name="   ", note="for the first")
    page.locator(".judging [value=watch]").click()
    expect(page.locator(".judging output")).to_have_text("Enter your name.")
    page.locator(".list .row").nth(1).click()
    expect(page.locator(".judging [name=note]")).to_have_value("")
    fill_form(page, name="Crew 4")
    page.keyboard.press("Enter")
    expect(page.locator(".judging [value=false]")).to_be_enabled()
    page.keyboard.press("f")
    expect(page.locator(".list .row")).to_have_count(2)
    reviews = [
        review for alarm in trolley.daemon.call_api("/api/alarms") for review in alarm["reviews"]
    ]
    assert [(review["judgement"], review.get("note")) for review in reviews] == [("false", None)]

    page.goto(f"{trolley.url}#/records/run/{run_id}")
    click_button(page, "Sign")
    expect(page.locator(".warning")).to_have_text(
        "“Main, from km 12.4” has 2 alarms that nobody has reviewed."
    )
    submit_dialog(page, "Sign")
    page.locator(".record").get_by_role("link", name="Review").click()
    submit_review(page, "confirmed")
    expect(page.locator("#notice")).to_contain_text("amendment")
    page.goto(f"{trolley.url}#/records/run/{run_id}")
    expect(page.locator(".word").last).to_contain_text("amendment after the signature")
    expected_text = re.compile(
        r"signed by Crew 4.*Amendments after the signature.*confirmed by", re.S
    )
    expect(open_report(page).locator("body")).to_contain_text(expected_text)


def test_double_click_and_retry_after_lost_response_save_once(page, trolley):
    trolley.record_run(slice_by_position(RAIL_ECHOES, 0, 12_000), end=False)
    pending_routes = []
    page.route(re.compile("/api/start|/reviews"), lambda route: pending_routes.append(route))

    def submit_with_lost_response(button):
        button.click()
        button.click(force=True)
        expect(page.locator("output").last).to_have_text("Saving…")
        assert len(pending_routes) == 1
        pending_routes[0].fetch()  # the daemon executes the request, but the response is lost
        pending_routes.pop().abort()
        expect(page.locator("output").last).to_contain_text("No answer from the box")
        button.click()
        wait_until(lambda: page.wait_for_timeout(20) or pending_routes).pop().continue_()

    expect(page.locator(".where")).to_contain_text("km 12.4120")
    click_button(page, "Start run")
    expect(page.locator(".warning")).to_contain_text("“Main, from km 12.4” is still open")
    expect(page.locator("[name=start_km]")).to_have_value("")
    submit_with_lost_response(page.locator(".dialog .main"))
    expect(page.locator(".dialog")).to_be_hidden()
    click_link(page, "Review")
    fill_form(page, name="Crew 4")
    submit_with_lost_response(page.locator(".judging [value=confirmed]"))
    expect(page.locator("#notice")).to_contain_text("confirmed")
    assert len(trolley.daemon.call_api("/api/runs")) == 2
    assert len(trolley.daemon.call_api("/api/alarms")[0]["reviews"]) == 1


def test_mark_uses_position_at_button_press(page, trolley):
    trolley.record_run(slice_by_position(RAIL_ECHOES, 0, 5000), end=False)
    click_button(page, "Mark")
    expect(page.locator(".dialog h2")).to_have_text("Mark km 12.4050")
    trolley.send_echoes(slice_by_position(RAIL_ECHOES, 5000, 12_000))
    fill_form(page, text="Post", km="13")
    click_button(page, "Save")
    expect(page.locator(".dialog output")).to_contain_text("If the km is right, tick the box.")
    submit_dialog(page, "Save", km="12.41")
    expect(page.locator("#notice")).to_have_text("Marked “Post” at km 12.4100.")
    expect(page.locator(".now")).to_contain_text("km 12.4170")
    expect(page.locator("#latest")).to_contain_text("km 12.4140")


def test_new_alarm_and_fault_stay_visible_over_dialog(page, trolley):
    trolley.record_run(slice_by_position(RAIL_ECHOES, 0, 5000), end=False)
    page.goto(f"{trolley.url}#/review?page=3")
    trolley.send_echoes(slice_by_position(RAIL_ECHOES, 5000, 12_000))
    expect(page.locator("#news")).to_have_text("▲ New alarm: base crack, km 12.4090, left rail")
    click_link(page, "Live")
    click_button(page, "Mark")
    os.kill(trolley.daemon.process.pid, signal.SIGSTOP)
    try:
        expect(page.locator("#state")).to_contain_text("No data")
        assert_visible_in_all_viewports(page, "#state", "#news", ".dialog")
        page.locator("#state").click(trial=True)  # fails if another element covers it
    finally:
        os.kill(trolley.daemon.process.pid, signal.SIGCONT)


@pytest.mark.parametrize(
    ("position_mm", "expected_banner"), [(9000, "Reference passed"), (7000, "Reference failed")]
)
def test_reference_run_shows_result_and_adds_no_reviews(
    page, trolley, position_mm, expected_banner
):
    trolley.record_run(
        slice_by_position(RAIL_ECHOES, 0, 12_000),
        reflectors=[{"name": "notch", "position_mm": position_mm}],
    )
    expect(page.locator("#banner")).to_contain_text(expected_banner)
    expect(page.locator("#news")).to_be_hidden()
    click_link(page, "Review")
    expect(page.locator(".list")).to_contain_text("Nothing is left to review")


def test_manually_boxed_flaw_is_exported_for_training(page, trolley, tmp_path):
    run_id = trolley.record_run(simulate_rail(3000, fittings=[800]).slice_steps(0, 1600))
    for alarm in trolley.daemon.call_api("/api/alarms"):
        trolley.daemon.call_api(
            f"/api/alarms/{alarm['id']}/reviews", {"judgement": "false", "name": "n"}
        )
    page.goto(f"{trolley.url}#/records/run/{run_id}")
    expect(page.locator(".viewer canvas").first).to_have_attribute(
        "data-shows", re.compile(r" \d{3,}$")
    )
    click_button(page, "Box a missed flaw")
    draw_rectangle(page, ".viewer canvas", (0.47, 0.5), (0.6, 0.75))
    submit_dialog(page, "Save", **{"class": "web_crack", "name": "Crew 4"})
    (finding,) = trolley.daemon.call_api("/api/findings?state=confirmed")["findings"]
    assert (finding["by"], finding["chainage_m"]) == ("person", pytest.approx(12_400.8, abs=0.02))
    assert (
        "1 confirmed"
        in run_cli("reviewed", tmp_path / "set", "--config", trolley.daemon.config_path).stdout
    )


def test_demo_serves_console_and_page_goes_stale_on_exit(page):
    command = [sys.executable, "-m", "edge", "demo", "--hold", "--speed", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            page.goto(re.search(r"http://\S+", demo.stdout.readline())[0])
            next(line for line in demo.stdout if "stays up" in line)
            page.locator("#latest a").first.click()
            expect(page.locator(".viewer canvas").first).to_have_attribute(
                "data-shows", re.compile(r" \d{3,}$")
            )
        finally:
            demo.terminate()
            demo.wait(30)
    expect(page.locator("#state")).to_contain_text("No data")


def test_stale_page_does_not_override_concurrent_changes(page, trolley):
    trolley.record_run(slice_by_position(RAIL_ECHOES, 0, 12_000), end=False)
    expect(page.locator("#news")).to_contain_text("New alarm")
    page.reload()
    expect(page.locator("#news")).to_contain_text("New alarm")
    click_button(page, "End run")
    other_run_id = trolley.daemon.call_api("/api/start", {"line": "Main", "start_km": 12.4})["run"]
    page.locator(".dialog .main").click()
    expect(page.locator("output")).to_contain_text("has ended already")
    assert trolley.daemon.call_api("/api/status")["run"] == other_run_id
    page.keyboard.press("Escape")
    expect(page.locator("#ahead li").first).to_contain_text(
        "base crack"
    )  # listed before the trolley moves
    click_link(page, "Review")
    expect(page.locator(".judging")).to_be_visible()
    reviews_path = f"/api/alarms/{page.locator('.finding').get_attribute('data-id')}/reviews"
    trolley.daemon.call_api(reviews_path, {"judgement": "confirmed", "name": "Crew 5"})
    fill_form(page, name="Crew 4")
    page.locator(".judging [value=false]").click()
    expect(page.locator(".judging output")).to_contain_text("Crew 5 has just judged it confirmed")
    submit_review(page, "false")
    judgements = [
        review["judgement"] for review in trolley.daemon.call_api("/api/alarms")[0]["reviews"]
    ]
    assert judgements == ["confirmed", "false"]
    assert trolley.daemon.call_api("/api/records?q=main,+from+km+12.4")["total"] == 2


def test_request_edited_after_lost_response_is_saved(page, trolley):
    page.route("**/api/start", lambda route: (route.fetch(), route.abort()), times=1)
    click_button(page, "Start run")
    fill_form(page, start_km="21.4")
    page.locator(".dialog .main").click()
    expect(page.locator("output")).to_contain_text("No answer")
    submit_dialog(page, "Start", start_km="12.4")
    assert trolley.daemon.call_api("/api/runs")[0]["about"]["start_km"] == 12.4
