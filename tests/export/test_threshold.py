from contextlib import closing

from edge.bundle.archive import load_built_in_bundle
from edge.engine.onnx_engine import CpuEngine
from export.evaluation.threshold import (
    TrackSegment,
    create_parallel_track_runner,
    create_track_runner,
    raise_threshold_for_false_alarms,
)


def test_threshold_limits_false_alarms_per_instrument():
    requested = []

    def run_segments(_, segments):
        requested.extend(segments)
        scores = {"avicon31": [0.9, 0.6], "egt60": [0.95, 0.8, 0.7]}
        return [scores[segment.instrument] for segment in segments]

    # 5 km allow 6 false alarms, and three segments give egt60 9.
    assert raise_threshold_for_false_alarms(0.5, run_segments, 500, 0) == 0.7
    assert round(sum(segment.km for segment in requested), 6) == 10
    assert len(set(requested)) == 6


def test_parallel_track_runner_matches_serial_runner():
    bundle = load_built_in_bundle("rail")
    segments = [TrackSegment("avicon31", 0.15, 1), TrackSegment("egt60", 0.15, 2)]
    graph, spec = bundle.read("cpu-int8.onnx"), bundle.manifest.spec
    with closing(CpuEngine(graph)) as engine:
        expected = create_track_runner(engine, spec)(0.05, segments)
    assert any(expected)
    assert create_parallel_track_runner(graph, spec)(0.05, segments) == expected
