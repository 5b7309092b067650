"""Draws class names on images, in any script for which a font is installed."""

from __future__ import annotations

import re
import shutil
import subprocess
from functools import cache

from edge.core.array_types import Pixels
from edge.core.image_codec import MARKER_RGB, cv2

SIZE_PX = 13
_BUILT_IN_CHARSET = re.compile(r"[ -~\u00a1-\u017f\u0400-\u045f]*")  # Latin and Cyrillic


@cache
def _find_font_name(text: str) -> str | None:
    """Return a font that covers `text`: OpenCV's built-in one, or a file found by fontconfig."""
    if _BUILT_IN_CHARSET.fullmatch(text):
        return "sans"
    if not shutil.which("fc-list"):
        return None
    charset = " ".join(f"{ord(character):x}" for character in set(text))
    command = ["fc-list", "--format", "%{file}\n", f":scalable=true:charset={charset}"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    return min(process.stdout.splitlines(), default=None)


def can_draw_text(text: str) -> bool:
    return bool(_find_font_name(text))


@cache
def _load_font(name: str) -> cv2.FontFace:
    return cv2.FontFace(name)


def draw_text(canvas: Pixels, text: str, left: int, baseline: int) -> None:
    """Draw `text`, shifted left if needed to fit `canvas`. Skip it if no font covers it."""
    if name := _find_font_name(text):
        font = _load_font(name)
        _, _, width, _ = cv2.getTextSize((0, 0), text, (0, 0), font, SIZE_PX)
        origin = max(0, min(left, canvas.shape[1] - width)), baseline
        cv2.putText(canvas, text, origin, MARKER_RGB, font, SIZE_PX)
