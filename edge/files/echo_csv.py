"""Echo lists: CSV files with one row per echo, and one row per step that has no echo."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from edge.core.array_types import Floats, Ints
from edge.core.errors import InputError
from edge.core.messages import Echoes
from edge.link.profile import RailProfile

COLUMNS = ("position_mm", "channel", "time_us", "amplitude_db")
MAX_HEADER_SEARCH_LINES = 20
CHUNK_CHARACTERS = 1 << 19
MAX_LINE_LENGTH = 4096
NAME_BYTES = 16
_EMPTY_SENTINEL = "9e98"  # a sentinel for an empty cell, which np.loadtxt cannot parse
PLAUSIBILITY_MIN_STEPS = 10
MIN_STEP_FRACTION = 0.15  # of step_mm; also catches positions in centimetres or inches
_VALUE_RANGES = {"position_mm": (-1e10, 1e10), "time_us": (0, 655), "amplitude_db": (-127, 127)}


class _Rows(NamedTuple):
    """Parsed columns. An empty cell is NaN, or -1 in `channel`."""

    position_mm: Floats
    channel: Ints
    time_us: Floats
    amplitude_db: Floats


def _fill_empty_cells(content: bytes, separator: str) -> bytes:
    """Insert _EMPTY_SENTINEL into each empty cell that follows another cell."""
    codes = np.frombuffer(content, np.uint8)
    is_separator = codes == ord(separator)
    is_cell_end = is_separator | (codes == ord("\n")) | (codes == ord("\r"))
    empty_offsets = (np.flatnonzero(is_separator[:-1] & is_cell_end[1:]) + 1).tolist()
    return _EMPTY_SENTINEL.encode().join(
        [content[start:stop] for start, stop in pairwise([0, *empty_offsets, len(content)])]
    )


class _EchoCsvParser:
    """Parses the rows below the header in chunks, and tracks their line numbers for errors."""

    def __init__(self, path: Path, file: TextIO, profile: RailProfile) -> None:
        self.path, self._file, self._profile = path, file, profile
        self._channel_indices = {"": -1} | {
            channel.name.casefold(): index for index, channel in enumerate(profile.channels)
        }
        for line_number, line in enumerate(
            islice(iter(lambda: file.readline(MAX_LINE_LENGTH), ""), MAX_HEADER_SEARCH_LINES), 1
        ):
            for separator in ",;\t|":
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                names = [re.sub(r"[\W_]+", "_", cell.lower()).strip("_") for cell in cells]
                if not set(COLUMNS[:3]) <= set(names):
                    continue
                if any(names.count(column) != 1 for column in COLUMNS):
                    raise InputError(
                        f"{path}: line {line_number}: "
                        f"expected each of {', '.join(COLUMNS)} exactly once"
                    )
                self._separator, self._line_count, self._header = separator, line_number, cells
                self._column_indices = [names.index(column) for column in COLUMNS]
                return
        raise InputError(f"{path}: not an echo list: no header with {', '.join(COLUMNS)}")

    def iter_chunks(self) -> Iterator[str]:
        while text := self._file.read(CHUNK_CHARACTERS):
            if len(rest := self._file.readline(MAX_LINE_LENGTH)) == MAX_LINE_LENGTH:
                raise InputError(
                    f"{self.path}: after line {self._line_count}: "
                    f"a line exceeds {MAX_LINE_LENGTH} characters"
                )
            yield text + rest

    def _advance_line_numbers(self, line_count: int) -> None:
        self._line_numbers: Sequence[int] = range(
            self._line_count + 1, self._line_count + 1 + line_count
        )
        self._line_count += line_count

    def parse_rows_fast(self, text: str) -> _Rows | None:
        """Parse well-formed rows with NumPy, or return None if the general parser is needed."""
        separator, dtypes = self._separator, [f"S{NAME_BYTES}"] * len(self._header)
        if text.isspace() or any(token in text for token in ('"', "\0", _EMPTY_SENTINEL)):
            return None
        for column in _VALUE_RANGES:
            dtypes[self._column_indices[COLUMNS.index(column)]] = "f8"
        if separator != "," and not any("," in name for name in self._channel_indices):
            text = text.replace(",", ".")  # as a decimal mark
        lines = _fill_empty_cells(text.encode(), separator).splitlines()
        try:
            table = np.loadtxt(lines, ",".join(dtypes), None, separator, ndmin=1, encoding="latin1")
        except ValueError:
            return None
        position_mm, names, time_us, amplitude_db = (
            table[f"f{index}"].copy() for index in self._column_indices
        )
        for values, (low, high) in zip(
            (position_mm, time_us, amplitude_db), _VALUE_RANGES.values(), strict=True
        ):
            is_empty = values == float(_EMPTY_SENTINEL)
            if (
                len(values) < len(lines)
                or not (is_empty | (values >= low) & (values <= high)).all()
            ):
                return None
            values[is_empty] = np.nan
        channel = self._lookup_channels_fast(names)
        if channel is None or np.isnan(position_mm).any():
            return None
        self._advance_line_numbers(len(lines))
        return _Rows(position_mm, channel, time_us, amplitude_db)

    def _lookup_channels_fast(self, names: NDArray[np.bytes_]) -> Ints | None:
        """Map `names` to channel indices, or return None if one is unknown or may be truncated."""
        channel, remaining = np.empty(len(names), np.int64), np.arange(len(names))
        while len(remaining):
            name = bytes(names[remaining[0]])
            normalised = (
                name.decode(errors="replace").replace(_EMPTY_SENTINEL, "").strip().casefold()
            )
            if len(name) == NAME_BYTES or normalised not in self._channel_indices:
                return None
            matches = names[remaining] == name
            channel[remaining[matches]], remaining = (
                self._channel_indices[normalised],
                remaining[~matches],
            )
        return channel

    def parse_rows_general(self, text: str) -> _Rows | None:
        """Parse any rows, or return None if all are empty. Errors give the line number."""
        lines = io.StringIO(text, newline="").readlines()
        rows = list(csv.reader(lines, delimiter=self._separator, skipinitialspace=True))
        if len(rows) != len(lines):
            raise InputError(f"{self.path}: after line {self._line_count}: unterminated quote")
        self._advance_line_numbers(len(rows))
        if not (columns := list(zip(*self._clean_rows(rows), strict=True))):
            return None
        positions, names, times, amplitudes = (columns[index] for index in self._column_indices)
        channel = self._lookup_channels(names)
        return _Rows(
            self._parse_numbers("position_mm", positions),
            channel,
            self._parse_numbers("time_us", times),
            self._parse_numbers("amplitude_db", amplitudes),
        )

    def _lookup_channels(self, names: Sequence[str]) -> Ints:
        indices_by_name = {
            name: self._channel_indices.get(name.strip().casefold())
            for name in dict.fromkeys(names)
        }
        for name in (name for name, channel in indices_by_name.items() if channel is None):
            channel_names = ", ".join(channel.name for channel in self._profile.channels)
            cause = f"channel {name[:40]!r} is not one of instrument {self._profile.name}'s"
            raise self.create_error(names.index(name), f"{cause} ({channel_names})")
        return np.fromiter(map(indices_by_name.__getitem__, names), np.int64, len(names))

    def _clean_rows(self, rows: list[list[str]]) -> list[list[str]]:
        """Drop empty rows and repeated headers, and pad short rows."""
        width = len(self._header)
        kept_indices = [
            i for i, row in enumerate(rows) if "".join(row).strip() and row != self._header
        ]
        self._line_numbers = [self._line_numbers[i] for i in kept_indices]
        for index, i in enumerate(kept_indices):
            if "".join(rows[i][width:]).strip():
                raise self.create_error(
                    index, "more cells than the header has; is a comma a decimal mark?"
                )
        return [(rows[i] + [""] * width)[:width] for i in kept_indices]

    def create_error(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.path}: line {self._line_numbers[row]}: {cause}")

    def _parse_numbers(self, column: str, cells: Sequence[str]) -> Floats:
        """Parse `cells` as floats, with NaN for an empty cell. Repeated values are parsed once."""
        low, high = _VALUE_RANGES[column]
        with suppress(ValueError):
            values = np.array(cells, float)
            if low <= values.min() and values.max() <= high:
                return values
        parsed = {}
        for cell in dict.fromkeys(cells):
            text = cell.strip().replace("\N{MINUS SIGN}", "-")
            if "," in text and self._separator == "," and re.search(r",\d{3}$", text):
                raise self.create_error(
                    cells.index(cell), f"{column} {cell!r} may be thousands or decimals"
                )
            try:
                parsed[cell] = value = float(text.replace(",", ".")) if text else np.nan
                if text and not low <= value <= high:
                    raise ValueError
            except ValueError:
                cause = f"{column} {cell[:40]!r} is not a number from {low:g} to {high:g}"
                raise self.create_error(cells.index(cell), cause) from None
        return np.fromiter(map(parsed.__getitem__, cells), float, len(cells))


def _convert_to_echoes(parser: _EchoCsvParser, rows: _Rows) -> Echoes:
    position_mm, channel, time_us, amplitude_db = rows
    has_echo = channel >= 0
    if (is_invalid := np.isnan(position_mm) | (has_echo == np.isnan(time_us))).any():
        cause = "a row needs position_mm, and an echo both channel and time_us"
        raise parser.create_error(int(is_invalid.argmax()), cause)
    is_new_step = np.diff(position_mm, prepend=np.inf) != 0
    step = is_new_step.cumsum() - 1
    return Echoes(
        position_mm[is_new_step],
        step[has_echo],
        channel[has_echo],
        time_us[has_echo],
        amplitude_db[has_echo],
    )


def _iter_complete_steps(chunks: Iterable[Echoes]) -> Iterator[Echoes]:
    """Yield blocks of complete steps. A chunk may end within a step, so its last is deferred."""
    last_step: Echoes | None = None
    for chunk in chunks:
        joined = Echoes.concatenate([last_step, chunk]) if last_step else chunk
        if last_step and last_step.position_mm[0] == chunk.position_mm[0]:
            joined = replace(
                joined, position_mm=chunk.position_mm, step=np.maximum(joined.step - 1, 0)
            )
        step_count = len(joined.position_mm)
        if step_count > 1:
            yield joined.slice_steps(0, step_count - 1)
        last_step = joined.slice_steps(step_count - 1, step_count)
    if last_step:
        yield last_step


def _check_plausibility(
    blocks: Iterable[Echoes], path: Path, profile: RailProfile
) -> Iterator[Echoes]:
    """Yield `blocks`, and raise InputError for a wrong position unit or rows sorted by channel.

    Both would give alarms at wrong positions. A long file that is sorted by channel starts with
    only the 0° probe's rows, so it is detected where the next channel's rows start.
    """
    last_mm: Floats = np.empty(0)
    seen_channels: set[int] = set()  # the channels seen since the last backward jump
    for block in blocks:
        increments_mm = np.diff(block.position_mm, prepend=last_mm if len(last_mm) else np.nan)
        short_step_count = np.count_nonzero(
            abs(increments_mm) < MIN_STEP_FRACTION * profile.step_mm
        )
        if (
            len(increments_mm) > PLAUSIBILITY_MIN_STEPS
            and short_step_count > len(increments_mm) / 2
        ):
            raise InputError(
                f"{path}: the median step is {np.nanmedian(abs(increments_mm)):.2g}; expected "
                f"{profile.step_mm:g} mm for {profile.name}: is position_mm in metres?"
            )
        jump_indices = np.flatnonzero(increments_mm < -PLAUSIBILITY_MIN_STEPS * profile.step_mm)
        for segment_index, channels in enumerate(
            np.split(block.channel, block.step.searchsorted(jump_indices))
        ):
            segment_channels = set(np.flatnonzero(np.bincount(channels)).tolist())
            if (
                segment_index
                and seen_channels
                and segment_channels
                and seen_channels.isdisjoint(segment_channels)
            ):
                raise InputError(f"{path}: rows are sorted by channel; sort them by position_mm")
            seen_channels = segment_channels if segment_index else seen_channels | segment_channels
        last_mm = block.position_mm[-1:]
        yield block


def read_echo_list(path: Path, profile: RailProfile) -> Iterator[Echoes]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            parser = _EchoCsvParser(path, file, profile)
            chunks = (
                parser.parse_rows_fast(text) or parser.parse_rows_general(text)
                for text in parser.iter_chunks()
            )
            blocks = _iter_complete_steps(
                _convert_to_echoes(parser, rows) for rows in chunks if rows
            )
            yield from _check_plausibility(blocks, path, profile)
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path}: not an echo list in UTF-8: {error}") from error


def _format_cells(values: Floats, number_format: str) -> NDArray[np.object_]:
    """Format `values` as cells, with NaN as an empty cell. Repeated values are formatted once."""
    distinct, inverse = np.unique(values + 0.0, return_inverse=True)  # the sum turns -0 into 0
    cells = ["" if math.isnan(value) else number_format % value for value in distinct.tolist()]
    return np.array(cells, object)[inverse]


def write_echo_list(file: TextIO, blocks: Iterable[Echoes], profile: RailProfile) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(COLUMNS)
    names = np.array([channel.name for channel in profile.channels], object)
    for block in blocks:
        echo_counts = np.bincount(block.step, minlength=len(block.position_mm))
        step = np.repeat(np.arange(len(echo_counts)), np.maximum(echo_counts, 1))
        columns = np.full((len(COLUMNS), len(step)), "", object)
        columns[0] = _format_cells(block.position_mm, "%.3f")[step]
        columns[1:, echo_counts[step] > 0] = (
            names[block.channel],
            _format_cells(block.time_us, "%.2f"),
            _format_cells(block.amplitude_db, "%g"),
        )
        writer.writerows(zip(*columns.tolist(), strict=True))
