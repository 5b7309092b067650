"""Listing and reading of image files."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from edge.core.array_types import Pixels
from edge.core.image_codec import decode_image

IMAGE_SUFFIXES = (".png", ".bmp", ".jpg", ".jpeg", ".tif", ".tiff")
PREFETCH_COUNT = 2


def is_image(path: Path) -> bool:
    return is_image_name(path.name)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")


def get_natural_sort_key(name: str) -> str:
    """Return a key that sorts the numbers in `name` by value: 2 before 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name.lower())


def list_image_files(directory: Path) -> list[Path]:
    return [
        directory / name
        for name in sorted(filter(is_image_name, os.listdir(directory)), key=get_natural_sort_key)
    ]


def read_image(path: Path, planes: int | None = 3) -> Pixels:
    return decode_image(path.read_bytes(), path, planes)


def read_images(paths: Iterable[Path], planes: int | None = 3) -> Iterator[Pixels]:
    """Yield the images in order, while worker threads prefetch the next PREFETCH_COUNT."""
    with ThreadPoolExecutor(PREFETCH_COUNT, "decoder") as pool:
        futures: deque[Future[Pixels]] = deque()
        for path in paths:
            futures.append(pool.submit(read_image, path, planes))
            if len(futures) > PREFETCH_COUNT:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
