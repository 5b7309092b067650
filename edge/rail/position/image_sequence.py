"""Position a run's images from the counters in their file names, and detect missing ones."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pydantic import Field

from edge.core.persistent_state import PersistentState

MAX_MISSING_COUNT = 10_000
MAX_RESERVED_SLOT_COUNT = 200
MAX_SERIES_COUNT = 16
COUNTER_INCREMENTS = (1000, 100, 10, 1)  # a counter may advance in powers of ten
_COUNTER_PATTERN = re.compile(r"(.*?)(\d+)(\D*)")
# A date and time with optional fractional seconds, or a Unix timestamp.
_TIMESTAMP_PATTERN = re.compile(
    r"(20\d\d\D?[01]\d\D?[0-3]\d\D?[0-2]\d\D?[0-5]\d\D?[0-5]\d(\D?\d{3}|\.?\d{6})?|[1-9]\d{9,})\D*$"
)


@dataclass(frozen=True)
class ImageName:
    series: str  # the name without its digits, or the full name if it has no counter
    number: int | None

    @staticmethod
    def from_file_name(file_name: str) -> ImageName:
        """Parse `file_name`. Its last number is the counter, unless that is a timestamp."""
        stem = file_name.rpartition(".")[0].lower()
        match = _COUNTER_PATTERN.fullmatch(stem)
        if match is None or _TIMESTAMP_PATTERN.search(stem):
            return ImageName(stem, None)
        suffix = match[3].partition(".")[0]  # a .tmp file is the same image
        return ImageName(re.sub(r"\d", "", f"{match[1]}/{suffix}"), int(match[2]))

    def __str__(self) -> str:
        return f"{self.series}/{self.number}"


class ImageSeries(PersistentState):
    number: int  # the counter of the latest image
    left_mm: float  # the position of that image
    step: int | None = None  # the counter's increment, once it is known


@dataclass(frozen=True)
class ImageSlot:
    """The position of an image along the rail."""

    left_mm: float
    is_revisit: bool = False  # the run has already passed this position
    is_uncertain: bool = False


class ImageSequence(PersistentState):
    series: dict[str, ImageSeries] = Field(default_factory=dict)
    last: str | None = None
    unread_mm: dict[str, float] = Field(default_factory=dict)  # slots reserved for late images

    def assign_slot(
        self, file_name: str, is_readable: bool, head_mm: float, length_mm: float
    ) -> ImageSlot:
        name, is_reused = ImageName.from_file_name(file_name), file_name == self.last
        self.last = file_name
        if (reserved_mm := self.unread_mm.pop(str(name), None)) is not None:
            slot = ImageSlot(reserved_mm, is_revisit=True)
        elif name.number is None:
            slot = ImageSlot(head_mm)
        else:
            slot = self._assign_by_number(name.series, name.number, head_mm, length_mm)
        # If one file name is reused, the next file with that name is the next image.
        if not is_readable and (slot.is_revisit or not is_reused):
            self._reserve_slot(name, slot.left_mm)
        return slot

    def _assign_by_number(
        self, key: str, number: int, head_mm: float, length_mm: float
    ) -> ImageSlot:
        previous = self.series.pop(key, None)
        self.series[key] = current = ImageSeries(number=number, left_mm=head_mm)
        if len(self.series) > MAX_SERIES_COUNT:
            del self.series[next(iter(self.series))]
        if previous is None or (number == previous.number and previous.step is None):
            return ImageSlot(head_mm)
        if number == previous.number:  # the latest image was saved again
            self.series[key] = previous
            return ImageSlot(previous.left_mm, is_revisit=True)
        steps = (step for step in COUNTER_INCREMENTS if step <= (previous.step or step))
        current.step = next(step for step in steps if number % step == previous.number % step == 0)
        missing_count = (number - previous.number) // current.step - 1
        if not 0 <= missing_count <= MAX_MISSING_COUNT:
            self.unread_mm.clear()
            return ImageSlot(head_mm, is_uncertain=True)
        for index in range(min(missing_count, MAX_RESERVED_SLOT_COUNT)):
            self._reserve_slot(
                ImageName(key, previous.number + (index + 1) * current.step),
                head_mm + index * length_mm,
            )
        current.left_mm = head_mm + missing_count * length_mm
        return ImageSlot(current.left_mm, is_uncertain=previous.step not in (None, current.step))

    def _reserve_slot(self, name: ImageName, left_mm: float) -> None:
        self.unread_mm[str(name)] = left_mm
        if len(self.unread_mm) > MAX_RESERVED_SLOT_COUNT:
            del self.unread_mm[next(iter(self.unread_mm))]
