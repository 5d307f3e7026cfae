"""Read the readings, inputs and times of a log, in chunks of bounded size."""

import contextlib
import gzip
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .numbers import Numbers
from .options import CellError, Format, LogError, quoted
from .text import Block, TextTable
from .times import Times

STDIN = "-"


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a log.

    Attributes:
        lines: (T,), where each row is in the file.
        z: (T, m), NaN where missing.
        u: (T, k)
        time: (T,), numbers in the log's own unit or datetime64, if a time column was named.
        dt: (T,), the seconds since the row before. The log's first is 0.
    """

    lines: np.ndarray
    z: np.ndarray
    u: np.ndarray
    time: np.ndarray | None
    dt: np.ndarray | None

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice) -> "Chunk":
        parts: list[Any] = [part if part is None else part[rows] for part in vars(self).values()]
        return Chunk(*parts)

    @staticmethod
    def join(chunks: Sequence["Chunk"]) -> "Chunk":
        fields = zip(*(vars(chunk).values() for chunk in chunks), strict=True)
        return Chunk(*(None if parts[0] is None else np.concatenate(parts) for parts in fields))  # type: ignore[arg-type]


class Log(contextlib.AbstractContextManager["Log"]):
    """An open log: CSV and its kin, perhaps gzipped, or Parquet. Iterating gives its chunks, once.

    Args:
        path: The file, or "-" for standard input.
        z: The columns of readings, by name or by position ("@3").
        u: The columns of inputs, which have no gaps.
        time: The time column, or a date column and a clock column.
        format: How the log is written, where that cannot be seen.
        timed: Whether the time steps will be used, so that their unit matters.

    Attributes:
        header: Every column's name.
        notes: What was skipped or assumed so far.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        z: Sequence[str] = (),
        u: Sequence[str] = (),
        time: Sequence[str] = (),
        format: Format | None = None,
        *,
        timed: bool = True,
    ) -> None:
        if len(time) > 2:
            raise ValueError(f"time must be one column, or a date column and a clock column, got {list(time)}")
        self.name = "standard input" if path == STDIN else os.fspath(path)
        self.notes: list[str] = []
        self._format, self._sizes, self._rows = format or Format(), (len(z), len(u)), 0
        with contextlib.ExitStack() as stack, self._named_errors():
            self._file: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(open(path, "rb"))
            self._size = _size_of(self._file)
            self._table = table = self._open([*z, *u, *time], indexed=bool(u or time))
            self._close = stack.pop_all().close
        self.header: list[str] = table.header
        self.place: str = table.place
        self.names = [table.header[i] or f"@{i + 1}" for i in table.indices]
        self._numbers = [Numbers(self._format, table.decimal) for _ in (*z, *u)]
        self._held, self._times = np.full(len(u), np.nan), None
        if time:
            unit = table.units[table.indices[-1]]
            self._times = Times(self._format, self.names[-1], unit, table.decimal, timed, self.note)

    def _open(self, wanted: list[str], indexed: bool) -> Any:
        stream = self._file
        magic = stream.peek(4)[:4] if hasattr(stream, "peek") else b""
        if magic == b"PAR1":
            from .parquet import ParquetTable

            if self.live:
                raise LogError("Parquet cannot be read from a pipe: give the file's name")
            return ParquetTable(stream, wanted)
        if magic.startswith(b"\x1f\x8b"):
            stream = _Unzipped(stream)
        return TextTable(stream, wanted, self._format, self.live, indexed, self.note)

    def __exit__(self, *error: object) -> None:
        self._close()

    @property
    def live(self) -> bool:
        """Whether rows may have to be waited for."""
        return self._size is None

    @property
    def zoned(self) -> bool:
        """Whether the times are dates in UTC, not dates in no stated zone."""
        return self._times is not None and (self._times.zoned or self._table.zoned[-1])

    @property
    def fraction(self) -> float | None:
        """How much has been read, where the whole is known."""
        if self.place == "row":
            return float(self._rows / max(self._table.rows, 1))
        return min(1.0, float(self._file.tell() / self._size)) if self._size else None

    def describe(self) -> str:
        """The layout, and a line for each column."""
        title, samples = self._table.describe()
        rows: list[tuple[str, ...]] = [
            (f"@{i + 1}", *parts) for i, parts in enumerate(zip(self.header, self._table.units, samples, strict=True))
        ]
        rows = [tuple(repr(cell)[1:-1] for cell in row) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([f"{self.name}: {title}", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])

    def note(self, text: str) -> None:
        if len(self.notes) < 10:
            self.notes.append(f"{self.name}: {text}")

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except LogError as error:
            raise LogError(f"{self.name}: {error}") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise LogError(f"{self.name}: the compressed file is damaged or cut short ({error})") from None
        except UnicodeError as error:
            raise LogError(f"{self.name}: the text does not fit --encoding ({error})") from None

    def __iter__(self) -> Iterator[Chunk]:
        with self._named_errors():
            for block in self._table.blocks():
                if len(block[0]):
                    self._rows += len(block[0])
                    yield self._chunk(block)
            if not self._rows:
                raise LogError("the log has no rows")

    def _chunk(self, block: Block) -> Chunk:
        (lines, cells), (m, k) = block, self._sizes
        values, time, dt = np.empty((len(lines), m + k)), None, None

        def read(column: int, how: Callable[..., Any], *given: Any) -> Any:
            try:
                return how(*given)
            except CellError as error:
                where = f"{self.place} {lines[error.index]}, column {quoted(self.names[column])}"
                raise LogError(f"{where}: {error}") from None

        for column, numbers in enumerate(self._numbers):
            values[:, column] = read(column, numbers.read, cells[column])
        for column in range(k):
            read(m + column, self._fill, values[:, m + column], column)
        if self._times:
            time, dt = read(-1, self._times.read, _joined(cells[m + k :]))
        return Chunk(np.asarray(lines), values[:, :m], values[:, m:], time, dt)

    def _fill(self, inputs: np.ndarray, column: int) -> None:
        if (gaps := np.isnan(inputs)).any():
            if not self._format.hold_inputs:
                raise CellError(
                    gaps.argmax(), "an input is missing: fill it in, or give --hold-inputs to repeat the last"
                )
            latest = np.maximum.accumulate(np.where(gaps, -1, np.arange(len(inputs))))
            inputs[:] = np.append(inputs, self._held[column])[latest]
            if np.isnan(inputs[0]):
                raise CellError(0, "the first input is missing, so there is none to repeat: fill it in")
        self._held[column] = inputs[-1]


class _Unzipped(gzip.GzipFile):
    """Gives whole blocks, as a file does."""

    def __init__(self, stream: Any) -> None:
        super().__init__(fileobj=stream, mode="rb")

    def read1(self, size: int = -1) -> bytes:
        return self.read(size)


def _size_of(file: Any) -> int | None:
    try:
        status = os.fstat(file.fileno())
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _joined(columns: list[Any]) -> Any:
    if len(columns) == 1:
        return columns[0]
    days, clocks = (
        np.datetime_as_string(part, unit="D") if getattr(part, "dtype", None) == "M8[ns]" else part for part in columns
    )
    return [f"{day} {clock}".strip() for day, clock in zip(days, clocks, strict=True)]
