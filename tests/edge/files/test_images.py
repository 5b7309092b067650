import json

import numpy as np
import pytest

from edge.core.errors import InputError
from edge.core.image_codec import cv2, encode_png
from edge.files.images import read_image, read_images
from testkit.cli_runner import run_cli


def test_png_round_trip_preserves_rgb_order(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    (path := tmp_path / "a.png").write_bytes(encode_png(image))
    assert (read_image(path) == image).all()
    assert (cv2.imread(str(path))[..., 2] == image[..., 0]).all()


def test_prefetched_images_are_yielded_in_order_until_invalid_file(tmp_path):
    paths, pixel_values = [tmp_path / f"{index}.png" for index in range(9)], []
    for index, path in enumerate(paths):
        path.write_bytes(b"junk" if index == 6 else encode_png(np.full((4, 4, 1), index, np.uint8)))
    with pytest.raises(InputError, match=r"6\.png"):
        pixel_values.extend(pixels.max() for pixels in read_images(paths))
    assert pixel_values == list(range(6))


@pytest.mark.slow
def test_wheel_scan_is_independent_of_grey_image_encoding(tmp_path):
    def scan_wheel():
        result = run_cli("scan", tmp_path / "wheel", "--json", check=False)
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr

    run_cli("simulate", "wheel", "--flaws", 2, "--out", tmp_path / "wheel")
    baseline = scan_wheel()
    assert [event["event"] for event in baseline[0]] == ["alarm", "alarm", "verdict", "summary"]
    encodings = (
        lambda grey: np.dstack([grey] * 3),
        lambda grey: np.dstack([grey] * 3 + [np.full_like(grey, 255)]),
        lambda grey: grey.astype(np.uint16) * 257,
    )
    channels = [channel for alarm in baseline[0][:2] for channel in alarm["channels"]]
    for index, channel in enumerate([0, *channels]):
        path = tmp_path / f"wheel/channel_{channel:03}.png"
        cv2.imwrite(str(path), encodings[index % 3](read_image(path, 1)[..., 0]))
    assert scan_wheel() == baseline
    cv2.imwrite(str(path), cv2.applyColorMap(read_image(path, 1), cv2.COLORMAP_JET))
    assert f"{path.name}: in colour" in scan_wheel()[1]
