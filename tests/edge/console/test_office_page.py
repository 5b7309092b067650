"""Browser tests of the office console on a collected journal."""

import re
import subprocess
import sys

import pytest

from calib.harness import find_free_port
from testkit.cli_runner import run_cli
from testkit.register_builders import TrackFeature, build_run_events, create_joints, write_runs
from tests.support.browser import (
    PHONE_VIEWPORT,
    assert_visible_in_all_viewports,
    click_button,
    click_link,
    expect,
    submit_dialog,
    submit_review,
)

TOKEN = "ein Schlüssel für das Büro ✓"
JOINTS = create_joints(0, 300, seed=1)


@pytest.fixture
def start_office(tmp_path):
    runs = [
        build_run_events(
            [*JOINTS, TrackFeature(100 + day)], 0, 300, day, line=f"Line {day}", operator="Åse"
        )
        for day in range(60)
    ]
    run_cli("collect", write_runs(tmp_path / "box", *runs), "--into", tmp_path / "office")
    processes = []

    def start_console(settings=""):
        (tmp_path / "console.toml").write_text(settings)
        options = [
            "--journal",
            "office",
            "--port",
            str(find_free_port()),
            "--settings",
            "console.toml",
        ]
        command = [sys.executable, "-m", "edge", "console", *options]
        processes.append(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True))
        return processes[0].stdout.readline().split()[-1], [events[0].run for events in runs]

    yield start_console
    processes[0].terminate()
    processes[0].communicate(timeout=30)


def test_collected_run_can_be_searched_printed_and_signed(page, start_office):
    page.goto(start_office()[0])
    expect(page.locator("summary")).to_contain_text("60 alarms")
    expect(page.get_by_role("link", name="Live")).to_be_hidden()
    page.locator("summary").click()
    page.locator("[name=until]").fill("2026-01-02")
    expect(page.locator(".list .row")).to_have_count(2)
    page.locator("[name=line]").select_option("Line 1")
    expect(page.locator(".finding h2")).to_contain_text("Line 1, km 0.1010")
    submit_review(page, "watch", name="Office")
    click_link(page, "Records")
    click_link(page, "More")
    expect(page.locator(".list .row").last).to_contain_text("Line 0, ")
    page.go_back()
    page.locator("[name=q]").fill("ÅSE line 59")
    page.keyboard.press("Enter")
    expect(page.locator(".list .row").last).to_contain_text("Line 59")
    click_link(page, "Line 59")
    assert_visible_in_all_viewports(page, ".record > .buttons")
    click_button(page, "Sign")
    submit_dialog(page, "Sign")
    expect(page.locator(".record > header")).to_contain_text("signed")
    with page.context.expect_page() as popup:
        click_link(page, "Report")
    expect(popup.value.locator("body")).to_contain_text("signed by Office")
    assert popup.value.pdf().startswith(b"%PDF")
    page.set_viewport_size(PHONE_VIEWPORT)
    page.evaluate("location.hash = '#/records/defects?line=line 1'")
    expect(page.locator(".list .row")).to_have_text(re.compile("base crack.*newwatched"))


def test_report_link_over_https_accepts_unicode_token(page, start_office, find_program, tmp_path):
    subject = ["-subj", "/CN=localhost", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    files = ["-keyout", tmp_path / "key.pem", "-out", tmp_path / "own.pem"]
    subprocess.run(
        [find_program("openssl"), "req", "-x509", "-nodes", *subject, *files],
        check=True,
        capture_output=True,
    )
    url, run_ids = start_office(f'token = "{TOKEN}"\ncertificate = "own.pem"\nkey = "key.pem"\n')
    assert url.startswith("https://")
    page.set_content(f'<a href="{url}api/runs/{run_ids[0]}/report.html">From a message</a>')
    click_link(page, "From a message")
    for token in ("wrong", TOKEN):
        page.locator("input").fill(token)
        click_button(page, "Open")
        if token != TOKEN:
            expect(page.locator("output")).to_have_text("That is not the token.")
    expect(page.locator("h1")).to_contain_text("Line 0")
    assert page.context.cookies()[0]["secure"]
