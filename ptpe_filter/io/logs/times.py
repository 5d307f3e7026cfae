"""Turn a column of numbers, clock times or dates into times and time steps."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import names
from .numbers import MISSING, Numbers, marks
from .options import SECONDS, CellError, Format, quoted

_CLOCK = re.compile(r"(-)?(?:(\d+) days?,? )?(\d+):([0-5]?\d)(?::([0-5]?\d))?(?:[.,](\d+))?\s*([ap]m)?", re.I)
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?![\d./]),?(.*)", re.S)
_DATE = re.compile(
    r"(?:\d{1,4}([./-])\d{1,2}\1\d{1,4}|\d{8}(?=T)|(?:[a-z]{3,9},? )?\d{1,2}[ -][a-z]{3,9}[ -]\d{2,4}"
    r"|(?:[a-z]{3,9},? )?[a-z]{3,9} \d{1,2},? \d{4})(?:(?:T|,? +)\d[\d:]*(?:[.,]\d+)? ?[a-z]{0,4} ?(?:[+-][\d:]+)?)?",
    re.I,
)
_ZONE = re.compile(r"(?:[T ]\d[\d:.,]* ?(?:[AP]M ?)?)(?:Z|UTC|GMT|[+-]\d\d)", re.I)
_NO_TIME = "the time is missing: fill it in, remove the row, or leave out --time"
_EPOCH_MILLISECONDS = 1e11  # as seconds, over three thousand years
_SPREADSHEET_DAYS = (36526, 54789)  # the years 2000 to 2049


def is_time(cell: str) -> bool:
    return bool(_CLOCK.fullmatch(cell.strip()) or _DATE.fullmatch(cell.strip()))


class Times:
    """Reads one time column, block by block.

    Args:
        format: The user's options.
        name: The column's name, which may declare its unit.
        unit: Its cell in the units row.
        hint: As for `Numbers`.
        timed: Whether the steps will be used, so that their unit matters.
        note: Is told of assumptions.

    Attributes:
        zoned: Whether the dates came with offsets, and so are in UTC.
    """

    def __init__(
        self, format: Format, name: str, unit: str, hint: str | None, timed: bool, note: Callable[[str], None]
    ) -> None:
        self._format, self._name, self._timed, self._note = format, name, timed, note
        self._unit, self._numbers = format.time_unit or names.time_unit(name, unit), Numbers(format, hint)
        self._day_first, self._scale, self.zoned = format.day_first, 1.0, False
        self._parse: Callable[[Sequence[str]], np.ndarray] | None = None
        self._last: np.ndarray | None = None

    def read(self, cells: Sequence[str] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The times (rows,), as numbers or as datetime64, and the seconds since the row before: 0 for the first."""
        if isinstance(cells, np.ndarray):
            times = cells
            if cells.dtype.kind == "m":
                times, self._unit = cells / np.timedelta64(1, "s"), "s"
        else:
            cells = [cell.strip() for cell in cells]
            if any(gaps := [cell.lower() in MISSING for cell in cells]):
                raise CellError(gaps.index(True), _NO_TIME)
            self._parse = self._parse or self._parser_for(cells[0])
            times = self._parse(cells)
        if len(bad := np.flatnonzero(~np.isfinite(times))):
            raise CellError(bad[0], _NO_TIME)
        if self._last is None:
            self._last = times[:1]
            if times.dtype.kind != "M" and self._parse != self._clock:
                self._scale = self._scale_for(float(times[0]))
        steps = np.diff(times, prepend=self._last)
        steps = steps / np.timedelta64(1, "s") if times.dtype.kind == "M" else steps * self._scale
        if len(back := np.flatnonzero(steps < 0)):
            raise CellError(
                back[0],
                f"time runs backwards, by {-steps[back[0]]:g} s to {quoted(str(cells[back[0]]))}: sort the log, "
                "split it where the clock restarts, or leave out --time to take the rows as they come",
            )
        self._last = times[-1:]
        return times, steps

    def _parser_for(self, first: str) -> Callable[[Sequence[str]], np.ndarray]:
        if self._format.time_format:
            self.zoned = "%z" in self._format.time_format.lower()
            return self._formatted
        if first.isdecimal() and 2**53 < int(first[:20]) < 2**63:
            return self._nanoseconds
        if marks(first):
            return self._numbers.read
        if _CLOCK.fullmatch(first):
            return self._clock
        self.zoned = bool(_ZONE.search(first))
        return self._dates

    def _scale_for(self, first: float) -> float:
        if self._timed and self._unit is None:
            if first > _EPOCH_MILLISECONDS:
                raise CellError(0, f"{first:.0f} is too large for seconds: give --time-unit ms, us or ns")
            if _SPREADSHEET_DAYS[0] <= first < _SPREADSHEET_DAYS[1]:
                raise CellError(0, f"{first:g} can be seconds or a spreadsheet's date: give --time-unit s or d")
        if self._timed and self._unit not in (None, "s") and not self._format.time_unit:
            self._note(
                f"{quoted(self._name)} is in {self._unit}, and dt is in seconds (--time-unit s converts nothing)"
            )
        return SECONDS[self._unit or "s"]

    def _nanoseconds(self, cells: Sequence[str]) -> np.ndarray:
        """Whole numbers with more digits than a float holds."""
        for index, cell in enumerate(cells):
            if not cell.isdecimal() or int(cell[:20]) >= 2**63:
                raise CellError(index, f"{quoted(cell)} is not a whole number like the times above it")
        return np.array([int(cell) for cell in cells], np.int64)

    def _clock(self, cells: Sequence[str]) -> np.ndarray:
        seconds = np.empty(len(cells))
        for index, cell in enumerate(cells):
            if not (found := _CLOCK.fullmatch(cell)):
                raise CellError(index, f"{quoted(cell)} is not a clock time like those above it")
            minus, days, first, second, third, fraction, half = found.groups()
            if third is None and not fraction and not half and self._timed:
                raise CellError(
                    index,
                    f"{quoted(cell)} can be hours and minutes or minutes and seconds: "
                    "give --time-format %H:%M or --time-format %M:%S",
                )
            parts = (0, first, second) if third is None and fraction else (first, second, third or 0)
            hours, minutes, whole = map(int, parts)
            hours = (hours % 12 + 12 * (half.lower() == "pm") if half else hours) + 24 * int(days or 0)
            seconds[index] = float(f"{minus or ''}{3600 * hours + 60 * minutes + whole}.{fraction or 0}")
        return seconds

    def _formatted(self, cells: Sequence[str]) -> np.ndarray:
        times = _to_datetime(cells, str(self._format.time_format))
        if len(bad := np.flatnonzero(np.isnat(times))):
            raise CellError(bad[0], f"{quoted(cells[bad[0]])} does not fit --time-format {self._format.time_format}")
        return times

    def _dates(self, cells: Sequence[str]) -> np.ndarray:
        for index, cell in enumerate(cells):
            if not _DATE.fullmatch(cell):
                raise CellError(index, f"{quoted(cell)} is not a time in a known form: give --time-format")
            if bool(_ZONE.search(cell)) != self.zoned:
                raise CellError(index, f"{quoted(cell)}: some times have a UTC offset and some have none")
        parts = [_DAY_AND_MONTH.fullmatch(cell) for cell in cells]
        if self._day_first is None:
            self._day_first = self._find_order(parts)
        day, month = (1, 3) if self._day_first else (3, 1)
        texts = [
            f"{_year(part[4])}-{part[month]:0>2}-{part[day]:0>2}{part[5]}" if part else cell
            for cell, part in zip(cells, parts, strict=True)
        ]
        texts = [re.sub(r"(:\d\d),(\d)", r"\1.\2", text) if "," in text else text for text in texts]
        times = _to_datetime(texts, "ISO8601")
        if len(rest := np.flatnonzero(np.isnat(times))):  # month names, AM and PM
            times[rest] = _to_datetime([texts[i] for i in rest], "mixed")
        for index in rest.tolist():
            if np.isnat(times[index]) or ((part := parts[index]) and int(part[month]) > 12):
                order = f" with the {'day' if self._day_first else 'month'} first" if parts[index] else ""
                raise CellError(index, f"{quoted(cells[index])} is not a time{order}: correct it or give --time-format")
        return times

    def _find_order(self, parts: Sequence[re.Match[str] | None]) -> bool | None:
        """Whether the day comes first, or None while it makes no difference."""
        dates = [(index, part) for index, part in enumerate(parts) if part and int(part[1]) != int(part[3])]
        if not dates:
            return None
        index, first = dates[0]
        if len(first[4]) == 2 and first[2] != ".":
            raise CellError(
                index,
                f"{quoted(first[0])} can begin with the day, the month or the year: "
                "give --day-first, --month-first or --time-format",
            )
        for _, part in dates:
            if max(int(part[1]), int(part[3])) > 12:
                return int(part[1]) > 12
        if first[2] == ".":
            self._note(f"{quoted(first[0])} is read with the day first, as is usual with dots (or give --month-first)")
            return True
        raise CellError(
            index, f"{quoted(first[0])} can have the day or the month first: give --day-first or --month-first"
        )


def _year(digits: str) -> str:
    return digits if len(digits) == 4 else ("20" if digits < "69" else "19") + digits


def _to_datetime(texts: Sequence[str], form: str) -> np.ndarray:
    import pandas as pd

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        times: Any = pd.to_datetime(list(texts), format=form, errors="coerce", utc=True).tz_localize(None)
    return times.where((times.year > 1677) & (times.year < 2262)).as_unit("ns").to_numpy(copy=True)
