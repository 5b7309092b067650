import difflib
from pathlib import Path

import pytest

SNAPSHOT_DIRECTORY = Path(__file__).parent / "snapshots"


def pytest_addoption(parser):
    parser.addoption("--update-snapshots", action="store_true", help="Rewrite contract snapshots.")


@pytest.fixture
def assert_snapshot(request):
    """Compare `sections`, pairs of a heading and its lines, with snapshots/NAME.txt."""

    def compare_sections(name, sections):
        path = SNAPSHOT_DIRECTORY / f"{name}.txt"
        actual = [
            line for heading, lines in sections for line in (heading, *(f"  {x}" for x in lines))
        ]
        if request.config.getoption("update_snapshots"):
            path.write_text("\n".join([*actual, ""]), encoding="utf-8")
        expected = path.read_text(encoding="utf-8").splitlines()
        if actual != expected:
            diff = difflib.unified_diff(expected, actual, path.name, "actual", lineterm="")
            message = "A public or stored format changed; see tests/contracts/README.md."
            pytest.fail("\n".join([message, *diff]), pytrace=False)

    return compare_sections
