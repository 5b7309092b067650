import numpy as np
import pytest

from edge.core.image_codec import encode_png


@pytest.fixture(scope="session")
def vendor_dataset(tmp_path_factory):
    """Return small images in a third-party style, with a red flaw, a blue flaw or no flaw."""
    root, rng = tmp_path_factory.mktemp("vendor"), np.random.default_rng(0)
    (root / "classes.txt").write_text("red\nblue\n")
    for index in range(150):
        image, label = rng.integers(0, 30, (64, 160, 3), np.uint8), index % 3
        left, top, width, height = rng.integers((4, 4, 14, 12), (130, 38, 24, 22))
        line = (
            f"{label} {(left + width / 2) / 160} {(top + height / 2) / 64} {width / 160} "
            f"{height / 64}"
        )
        image[58:60, :, 1] = 200  # the back wall
        if label < 2:
            image[top : top + height, left : left + width, 2 * label] = 230
        (root / f"run{index // 15}_{index}.png").write_bytes(encode_png(image))
        (root / f"run{index // 15}_{index}.txt").write_text(line if label < 2 else "")
    return root
