"""A pytest plugin for the two test tiers: `pytest --fast` omits the tests marked `slow`."""

import sys

import pytest

from edge.commands.cli import EXPORT_MODULES

# These import the export extra or a browser, or mostly run processes. The longest are first.
SLOW_PATHS = (
    "tests/export/test_workshop.py",
    "tests/test_docs.py",
    "tests/export/",
    "tests/edge/console/test_rail_page.py",
    "tests/edge/console/test_cell_page.py",
    "tests/edge/console/test_office_page.py",
    "tests/edge/engine/test_batch_sizes.py",
    "tests/edge/bundle/test_self_test.py",
    "tests/edge/daemon/test_daemon.py",
    "tests/edge/rail/test_prefilter.py",
    "tests/edge/daemon/test_engines.py",
    "tests/edge/wheel/test_calibration.py",
    "tests/edge/wheel/test_job.py",
    "tests/edge/wheel/test_slow_simulator.py",
    "tests/edge/reanalysis/",
    "tests/systemd/",
    "tests/bench/",
    "tests/contracts/test_training_formats.py",
)
SLOW_FIXTURES = {"start_daemon", "start_broker", "cuda_device", "fake_cuda_device"}
MODULES_BLOCKED_IN_FAST_TIER = (*EXPORT_MODULES, "tensorrt_rtx", "playwright", "distributed")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="Omit the tests marked slow.")


def pytest_configure(config):
    if config.getoption("fast"):
        imported_names = sys.modules.keys() & set(MODULES_BLOCKED_IN_FAST_TIER)
        assert not imported_names, f"a conftest.py imports {imported_names}"
        sys.modules.update(dict.fromkeys(MODULES_BLOCKED_IN_FAST_TIER))  # import now raises


def pytest_ignore_collect(collection_path, config):
    is_slow = any(collection_path.is_relative_to(config.rootpath / path) for path in SLOW_PATHS)
    return True if is_slow and config.getoption("fast") else None


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.nodeid.startswith(SLOW_PATHS) or SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker("slow")
    slow_items = [item for item in items if item.get_closest_marker("slow")]
    if config.getoption("fast"):
        config.hook.pytest_deselected(items=slow_items)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
        return
    # Long files start first, so that no worker is left alone with one at the end.
    slow_files = {item.path for item in slow_items}
    items.sort(key=lambda item: (get_slow_path_index(item), item.path not in slow_files))


def get_slow_path_index(item):
    indices = (index for index, path in enumerate(SLOW_PATHS) if item.nodeid.startswith(path))
    return next(indices, len(SLOW_PATHS))
