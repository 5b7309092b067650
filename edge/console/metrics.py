"""Exposes the daemon's status as Prometheus metrics."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from edge.core.faults import FaultCode
from edge.core.status import Status

_COUNTERS = {
    "frames": ("frames", "Good frames received"),
    "losses": ("link_losses", "Occurrences of missing or malformed frames"),
    "windows": ("windows", "Images analysed by the engine"),
    "alarm": ("alarms", "Alarms raised"),
    "untested": ("untested", "Warnings of untested rail or wheel"),
    "verdict": ("verdicts", "Wheel verdicts"),
}


class _StatusCollector(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield InfoMetricFamily(
            "flawd",
            "Device, task, bundle and engine",
            {key: getattr(status, key) for key in ("box", "task", "bundle", "engine")},
        )
        yield GaugeMetricFamily("flawd_ready", "1 while there is no fault", int(not status.faults))
        yield GaugeMetricFamily(
            "flawd_gpu_fallback", "1 while running on the CPU fallback", status.gpu_fallback
        )
        yield GaugeMetricFamily(
            "flawd_lag_seconds", "Age of the oldest frame not yet analysed", status.lag_s
        )
        yield GaugeMetricFamily(
            "flawd_speed_meters_per_second", "Speed along the rail", status.speed_kmh / 3.6
        )
        faults = GaugeMetricFamily("flawd_fault", "1 while this fault is active", labels=["code"])
        for code in FaultCode:
            faults.add_metric(
                [code.name.lower()], any(fault.code is code for fault in status.faults)
            )
        yield faults
        yield CounterMetricFamily("flawd_beats", "Heartbeats of the pipeline", status.beat)
        for key, (name, description) in _COUNTERS.items():
            yield CounterMetricFamily(f"flawd_{name}", description, status.counts.get(key, 0))
        backlog = GaugeMetricFamily(
            "flawd_output_backlog", "Events not yet delivered", labels=["output"]
        )
        backlog_age = GaugeMetricFamily(
            "flawd_output_backlog_seconds", "Age of the oldest undelivered event", labels=["output"]
        )
        for name, output in status.outputs.items():
            backlog.add_metric([name], output.waiting)
            backlog_age.add_metric([name], output.oldest_s)
        yield from (backlog, backlog_age)


def format_metrics(status: Status) -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_StatusCollector(status))
    return generate_latest(registry)
