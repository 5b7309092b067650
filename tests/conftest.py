import os
import shutil
from contextlib import ExitStack, closing
from tempfile import TemporaryDirectory

import pytest
from hypothesis import HealthCheck, settings

from calib.harness import DaemonProcess, FakeSerialReceiver
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import open_detector
from edge.link.profile import load_profile
from testkit.artifact_cache import CACHE_DIRECTORY_VARIABLE
from testkit.rail_builders import load_excerpt, simulate_rail, splice_excerpt
from testkit.services import MOSQUITTO_PATH, SHARED_DATA_DIRECTORY, Broker, Signer

os.environ.setdefault("OMP_NUM_THREADS", "1")  # The tests run in parallel.
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist workers inherit the controller's environment
        directory = TemporaryDirectory(prefix="flawd-artifacts-")
        config.add_cleanup(directory.cleanup)
        os.environ[CACHE_DIRECTORY_VARIABLE] = directory.name


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip("the shared data directory is missing")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session")
def find_program():
    return lambda name: shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture(scope="session")
def rail_detector():
    with closing(open_detector(load_built_in_bundle("rail"), "cpu")) as detector:
        yield detector


@pytest.fixture(scope="session")
def wheel_detector():
    with closing(open_detector(load_built_in_bundle("wheel"), "cpu")) as detector:
        yield detector


@pytest.fixture(scope="session")
def avicon_profile():
    return load_profile("avicon31")


@pytest.fixture(scope="session")
def paut_profile():
    return load_profile("paut120")


@pytest.fixture
def register_cleanup():
    """Return a function that registers a resource to close after the test, in reverse order."""
    with ExitStack() as stack:
        yield lambda resource: stack.enter_context(closing(resource))


@pytest.fixture
def start_daemon(tmp_path, register_cleanup):
    return lambda **settings: register_cleanup(
        DaemonProcess(tmp_path, **{"instrument": "avicon31", "backend": "cpu"} | settings).start()
    )


@pytest.fixture
def buzzer(tmp_path, register_cleanup):
    return register_cleanup(FakeSerialReceiver(tmp_path / "serial"))


@pytest.fixture
def start_broker(tmp_path, register_cleanup):
    if not MOSQUITTO_PATH:
        pytest.skip("mosquitto is not installed")
    return lambda *lines: register_cleanup(Broker(tmp_path, *lines))


@pytest.fixture
def signer(tmp_path):
    return Signer(tmp_path).add_to_trust_store()


@pytest.fixture(scope="session")
def build_cracked_rail(shared_data):
    """Return a builder of low-noise rail with the base crack of excerpt 661 at `positions_mm`."""
    excerpt = load_excerpt(shared_data, 661)

    def build_rail(length_mm, *positions_mm, **options):
        echoes = simulate_rail(length_mm, **options)
        for position_mm in positions_mm:
            echoes = splice_excerpt(echoes, excerpt, position_mm - 180)
        return echoes

    return build_rail
