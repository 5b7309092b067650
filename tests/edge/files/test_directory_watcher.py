"""Tests of vendor images, from the watched directory to their positions on the rail."""

import os
import time

import numpy as np
import pytest

from edge.core.events import FileProcessed
from edge.core.image_codec import cv2, encode_png
from edge.core.messages import ImageFrame, Mark
from edge.files import directory_watcher
from edge.files.directory_watcher import DirectoryWatcher
from edge.link.protocol import Decoder
from edge.rail.bscan.projection import HEIGHT, WIDTH, WINDOW_MM
from edge.rail.inspection import RailInspection
from testkit.rail_builders import (
    AVICON_PROFILE,
    EmptyDetector,
    compute_run_coverage,
    restart_inspection,
)


def create_image(seed):
    return np.random.default_rng(seed).integers(0, 255, (HEIGHT, WIDTH, 3), np.uint8)


@pytest.fixture(autouse=True)
def _shorten_poll_interval(monkeypatch):
    monkeypatch.setattr(directory_watcher, "POLL_INTERVAL_S", 0.001)


def read_image_frames(watcher, read_count=30):
    """Read often enough for a new file to be detected, become stable and be loaded."""
    return [frame for _ in range(read_count) if isinstance(frame := watcher.read(), ImageFrame)]


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp"])
def test_partially_written_file_is_read_once_and_in_order(tmp_path, suffix):
    watcher = DirectoryWatcher(tmp_path, (), lambda: True)
    content = cv2.imencode(f".{suffix}", create_image(0))[1]
    (tmp_path / f"e1.{suffix}").write_bytes(content[: len(content) // 2])
    (tmp_path / "e2.png").write_bytes(encode_png(create_image(1)))
    assert not read_image_frames(watcher)
    (tmp_path / f"e1.{suffix}").write_bytes(content)
    assert [(frame.name[:2], frame.pixels.shape[0]) for frame in read_image_frames(watcher)] == [
        ("e1", HEIGHT),
        ("e2", HEIGHT),
    ]


def test_touched_file_is_ignored_but_new_content_is_read(tmp_path):
    (path := tmp_path / "e1.png").write_bytes(encode_png(create_image(0)))
    (first,) = read_image_frames(watcher := DirectoryWatcher(tmp_path, (), lambda: True))
    os.utime(path, (1, 1))
    assert not read_image_frames(watcher)
    restarted = DirectoryWatcher(
        tmp_path, [FileProcessed(stamp=first.stamp, digest=first.digest)], lambda: True
    )
    assert not read_image_frames(restarted)
    path.write_bytes(encode_png(create_image(1)))
    assert len(read_image_frames(restarted)) == 1


def test_renamed_file_is_not_read_again(tmp_path):
    (tmp_path / "e1.tmp.png").write_bytes(encode_png(create_image(0)))
    assert len(read_image_frames(watcher := DirectoryWatcher(tmp_path, (), lambda: True))) == 1
    (tmp_path / "e1.tmp.png").rename(tmp_path / "e1.png")
    assert not read_image_frames(watcher)


def test_post_marked_while_images_are_blocked_makes_position_uncertain(tmp_path, rail_detector):
    watcher, decode = DirectoryWatcher(tmp_path, (), lambda: True), Decoder()
    inspection = RailInspection(AVICON_PROFILE, EmptyDetector(rail_detector), image_files=True)
    inspection.process_messages([ImageFrame("e1.png", create_image(0))])
    (tmp_path / "e2.png").write_bytes(encode_png(create_image(1))[:99])
    inspection.process_messages(
        [message for _ in range(30) for frame in watcher.read() for message in decode(frame)]
    )
    inspection.execute_command(Mark("post", 1000))
    inspection.process_messages([ImageFrame("e2.png", create_image(1))])
    assert inspection.get_progress().unsure


def test_unreadable_file_is_skipped_after_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(directory_watcher, "UNREADABLE_TIMEOUT_S", 0.01)
    watcher = DirectoryWatcher(tmp_path, (), lambda: True)
    (tmp_path / "e1.png").write_bytes(b"junk")
    early_frames = read_image_frames(watcher, 2)
    time.sleep(0.02)
    assert [frame.pixels for frame in early_frames + read_image_frames(watcher)] == [None]


def test_poll_limits_stat_calls_for_known_files(tmp_path, monkeypatch):
    processed = []
    for number in range(3000):
        (path := tmp_path / f"e{number}.png").touch()
        processed.append(FileProcessed(stamp=f"{path.name}/0/{path.stat().st_mtime_ns}"))
    watcher, stat_calls, stat = DirectoryWatcher(tmp_path, processed, lambda: True), [], os.stat
    monkeypatch.setattr(
        os, "stat", lambda path, **options: stat_calls.append(path) or stat(path, **options)
    )
    watcher.read()
    assert 0 < len(stat_calls) <= directory_watcher.RECHECKS_PER_POLL


def compute_image_coverage(detector, names):
    """Return the coverage intervals in image lengths, with a restart after each image."""
    inspection = RailInspection(AVICON_PROFILE, EmptyDetector(detector), image_files=True)
    events = []
    for name in names.split():
        events += inspection.process_messages(
            [
                ImageFrame(
                    f"{name.strip('?')}.png", None if "?" in name else create_image(len(events))
                )
            ]
        )
        inspection = restart_inspection(
            inspection, events, EmptyDetector(detector), image_files=True
        )
    return [
        (entry.stretch, entry.from_mm / WINDOW_MM, entry.to_mm / WINDOW_MM, entry.reason)
        for entry in compute_run_coverage(events).entries
    ]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("e1 e2 e5", [(1, 0, 2, None), (1, 2, 4, "lost_frames"), (1, 4, 5, None)]),
        ("e1 e3", [(1, 0, 1, None), (1, 1, 2, "lost_frames"), (1, 2, 3, None)]),
        ("0010_L 0020_L 0040_L", [(1, 0, 2, None), (1, 2, 3, "lost_frames"), (1, 3, 4, None)]),
        ("e1 e2 e4 e3", [(1, 0, 4, None)]),
        ("e1 e2? e3 e2", [(1, 0, 3, None)]),
        ("e8 e9 e1", [(1, 0, 2, None), (2, 2, 3, None)]),
        ("a1 a2 b7 b8", [(1, 0, 4, None)]),
        ("f2 f4 f5", [(1, 0, 1, None), (1, 1, 2, "lost_frames"), (1, 2, 4, None)]),
        ("k1 k202", [(1, 0, 1, None), (1, 1, 201, "lost_frames"), (1, 201, 202, None)]),
        ("g10 g20 g21", [(1, 0, 2, None), (2, 2, 3, None)]),
        ("s1 s2 s2_thumb s4", [(1, 0, 3, None), (1, 3, 4, "lost_frames"), (1, 4, 5, None)]),
        ("km12_999 km13_004", [(1, 0, 1, None), (2, 1, 2, None)]),
        ("cur cur? cur", [(1, 0, 1, None), (1, 1, 2, "lost_frames"), (1, 2, 3, None)]),
        ("u1 u2.tmp u3", [(1, 0, 3, None)]),
        ("ch1 ch1 ch1", [(1, 0, 3, None)]),
        ("e1 e2 e2 e3", [(1, 0, 3, None)]),
        (
            "20270102_101500_0003 20270102_101502_0005",
            [(1, 0, 1, None), (1, 1, 2, "lost_frames"), (1, 2, 3, None)],
        ),
        ("20270102_115958 20270102_115959 20270102_120001", [(1, 0, 3, None)]),
        ("at1798880010234 at1798880011229 at1798880012240", [(1, 0, 3, None)]),
    ],
)
def test_file_name_numbers_reveal_missing_images(rail_detector, names, expected):
    assert compute_image_coverage(rail_detector, names) == expected
