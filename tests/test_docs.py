"""Runs the manual's commands and examples, and checks its links and tables."""

import os
import re
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

import pytest

from calib.harness import find_free_port
from edge.link.profile import load_profile
from edge.link.vendor import VendorReader
from edge.wheel.plc.handshake import REASONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The guides' fixed sleeps are too short on a busy machine, so each becomes a polling loop.
SLEEP_REPLACEMENTS = {
    "& sleep 3": "& until flawd status 2>&1 | grep -q beat; do sleep 0.2; done",
    "& sleep 2": "& until flawd status >/dev/null; do sleep 0.2; done",
    "{ sleep 1;": '{ until flawd report | grep -q "job $((jobs + 1)), recipe"; do sleep 1; done;',
    "; wait $!": "; wait $!; jobs=$((jobs + 1))",
}


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.parametrize(
    ("guide", "expected_pattern"),
    [
        (
            "first-day.md",
            "wrote my-trolley.toml.*explained joint.*ALARM.*verdict ok.*verdict not_ok",
        ),
        ("trolley.md", "reference check passed.*marked at.*wrote run.csv"),
        (
            "cell.md",
            "forced.*REF\nverdict: ok.*A-1041\nverdict: ok.*reason: "
            "coupling.*A-1043\nverdict: not_ok",
        ),
        (
            "office.md",
            "unchanged; open; runs: 2.*new events.*clamped by Track.*NOT TESTED.*0 new, 0 gone",
        ),
        ("service.md", "is trusted.*picture_ms.*revoked.*test alarm: sent.*one_rail_kmh"),
        ("export.md", "agreement.*own.int8.engine.*ground_truth: float_model.*-> own-"),
        ("workshop.md", "images: 200.*cpu-fp32.*signed.*map50"),
    ],
)
def test_guide_commands(tmp_path, guide, expected_pattern):
    script = "".join(read_code_blocks(guide, "sh"))
    for old, new in (
        SLEEP_REPLACEMENTS | {port: str(find_free_port()) for port in ("7600", "8600", "5020")}
    ).items():
        script = script.replace(old, new)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with (tmp_path / "output.log").open("w") as output_file:
        shell = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=tmp_path,
            env=environment,
            stdout=output_file,
            stderr=output_file,
            start_new_session=True,
        )
    try:
        assert shell.wait(280) == 0, (tmp_path / "output.log").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    text = (tmp_path / "output.log").read_text()
    assert re.search(expected_pattern, text, re.S), text


@pytest.fixture(scope="module")
def installed_site(tmp_path_factory):
    """flawd's wheel, installed outside the checkout."""
    directory = tmp_path_factory.mktemp("site")
    options = "--quiet", "--no-deps", "--no-build-isolation", "--no-compile", "--target", directory
    subprocess.run([sys.executable, "-m", "pip", "install", *options, ROOT], check=True)
    return directory


@pytest.mark.parametrize("page", ["../README.md", "python.md"])
def test_python_examples_print_expected_output(tmp_path, installed_site, page):
    """-S ignores the editable install, so that only the wheel can provide flawd."""
    source = "\n".join(read_code_blocks(page, "python"))
    paths = os.pathsep.join([str(installed_site), sysconfig.get_path("purelib")])
    environment = os.environ | {"PYTHONPATH": paths}
    shell_script = "".join(read_code_blocks(page, "sh")).replace(
        "flawd ", f"{sys.executable} -S -m edge "
    )
    subprocess.run(["bash", "-ec", shell_script], cwd=tmp_path, env=environment, check=True)
    process = subprocess.run(
        [sys.executable, "-S", "-c", source],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines() == re.findall(r"print\(.*  # (.*)", source) != []


def test_example_profile_decodes_vendor_frames(tmp_path):
    (tmp_path / "own.toml").write_text("".join(read_code_blocks("instruments.md", "toml")))
    body = bytes.fromhex("0500 5402 0c 0000 00")
    (echoes,) = VendorReader(load_profile(tmp_path / "own.toml"))(
        b"\xaa\x55" + body + bytes.fromhex("f770")
    )
    assert (echoes.position_mm[0], round(echoes.time_us[0], 1), echoes.amplitude_db[0]) == (
        10,
        59.6,
        12,
    )


def test_reason_codes_match_handshake():
    documented_reasons = re.findall(
        r"\| (\d+) \| `(\w+)`", (ROOT / "docs/cell.md").read_text().partition("| Reason | Name")[2]
    )
    assert sorted((int(code), name) for code, name in documented_reasons) == list(
        enumerate(REASONS)
    )


def read_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_and_anchors_exist():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in read_heading_anchors(target), (page.name, path, anchor)


def test_each_command_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    commands = distribution("flawd").entry_points.select(group="flawd.commands").names
    assert [name for name in commands if f"flawd {name}" not in text] == []
