import pytest

from edge.core.messages import KeepAlive
from edge.daemon.health import HealthMonitor


@pytest.mark.parametrize(("lag_s", "expected"), [(4.6, False), (0.0, True), (0.1, True)])
def test_link_timeout_ignores_queued_frames(monkeypatch, lag_s, expected):
    health = HealthMonitor(lambda: lag_s)
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    health.record_messages([KeepAlive()])
    monkeypatch.setattr("time.monotonic", lambda: 105.0)
    assert health.is_link_silent == expected
