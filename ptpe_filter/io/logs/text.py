"""The cells of a delimited text file, in blocks."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import Any

from . import names
from .layout import Layout, find_layout, is_comment, is_missing, is_value, split
from .lines import Lines
from .options import Format, LogError, quoted

_HEAD = 1000  # lines in which the table has to begin
_ENOUGH = 40  # rows that show a table to be the log itself, and not a list of settings above it
_INDEX = re.compile(r"time|date|zeit|temps|index|step|sample|^t(\W|$)")
_NUMERIC = frozenset("0123456789-+.")

Block = tuple[Sequence[int], list[Any]]  # each row's line, and the cells of each wanted column


class Kind(Enum):
    ROW = auto()
    GAP = auto()  # a step with no readings, if a row follows
    FOOTER = auto()  # a fault, if a row follows
    NOTHING = auto()


class TextTable:
    """Finds the table at once, and then gives its rows as they arrive.

    Args:
        stream: Bytes, with `read1`.
        wanted: Column names, or positions like "@3".
        format: The user's options.
        live: Look no further ahead than the first row, since the next may be long in coming.
        indexed: Whether every step has a value in some wanted column, so that an empty row is no step.
        note: Is told what was skipped.
    """

    place = "line"

    def __init__(
        self, stream: Any, wanted: Sequence[str], format: Format, live: bool, indexed: bool, note: Callable[[str], None]
    ) -> None:
        self._lines, self._format, self._note = Lines(stream, format.encoding), format, note
        self._head: list[str] = []
        self._layout = layout = self._find(wanted, live)
        self.header, self.units, self.decimal = layout.header, layout.units, layout.decimal
        where = f"line {layout.header_line or layout.sample[0].line}"
        self.indices = [names.locate(name, self.header, where) for name in wanted]
        self.zoned = [False] * len(wanted)
        self._indexed = indexed or any(
            _INDEX.search(names.key(name)) or (i == 0 and not name and layout.header_line)
            for i, name in enumerate(self.header)
            if i not in self.indices
        )
        leading = [is_value(cells[0]) for _, cells in layout.sample if cells and not is_missing(cells[0], format)]
        self._numbered = 2 * sum(leading) >= len(leading)  # whether rows begin with a number or a time

    def _find(self, wanted: Sequence[str], live: bool) -> Layout:
        head, format, most = self._head, self._format, _HEAD + (self._format.header_line or 0)
        for line in self._lines:
            head.append(line)
            if len(head) >= most:
                break
            if live and self._lines.drained:
                if layout := find_layout(head, wanted, format):
                    return layout
                if _is_settled(find_layout(head, (), format)):
                    break
            elif len(head) in (100, 300) and (layout := find_layout(head, wanted, format)) and _is_settled(layout):
                return layout
        if layout := find_layout(head, wanted, format) or find_layout(head, (), format):
            return layout
        if not any(line.strip() for line in head):
            raise LogError("the log is empty")
        searched = f" in the first {most:,} lines" * (len(head) >= most)
        raise LogError(f"there are no rows of numbers{searched}: if there are, give --header-line and --separator")

    def describe(self) -> tuple[str, list[str]]:
        """The layout in words, and the first row."""
        layout, width = self._layout, len(self.header)
        header = f"names on line {layout.header_line}" if layout.header_line else "no names"
        title = f"separator {layout.separator!r}, {header}, rows from line {layout.sample[0].line}"
        return title, (layout.sample[0].cells + [""] * width)[:width]

    def blocks(self) -> Iterator[Block]:
        layout, source = self._layout, self._lines
        offset, width, known = layout.sample[0].line - 1, len(layout.header), len(self._head)
        reader = split(itertools.chain(self._head[offset:], source), layout.separator, strict=True)
        lines: list[int] = []
        rows: list[list[str]] = []
        gaps: list[int] = []
        footer, line = "", offset + 1
        try:
            for cells in reader:
                kind = Kind.ROW if len(cells) == width and cells[0][:1] in _NUMERIC else self._kind(cells, line)
                if kind is Kind.ROW:
                    if footer:
                        raise LogError(f"{footer} is not a row of numbers: correct it, or put # before it")
                    if gaps:
                        lines, rows, gaps = lines + gaps, rows + [[""] * width] * len(gaps), []
                    lines.append(line)
                    rows.append(cells if len(cells) >= width else cells + [""] * (width - len(cells)))
                elif kind is Kind.GAP:
                    gaps.append(line)
                elif kind is Kind.FOOTER:
                    footer = footer or f"line {line}: {quoted(layout.separator.join(cells))}"
                line = offset + reader.line_num + 1
                if source.drained and rows and line > known:
                    yield lines, [[row[i] for row in rows] for i in self.indices]
                    lines, rows = [], []
        except csv.Error as error:
            raise LogError(f"line {line}: a quotation mark is left open or out of place ({error})") from None
        if rows:
            yield lines, [[row[i] for row in rows] for i in self.indices]
        if footer:
            self._note(f"{footer} is below the table, and was skipped")

    def _kind(self, cells: list[str], line: int) -> Kind:
        width, texts = len(self.header), [cell.strip() for cell in cells]
        if not any(texts):
            if self._indexed or (len(cells) < 2 <= width):
                return Kind.NOTHING
            return Kind.ROW if cells and len(set(self.indices)) == width else Kind.GAP
        if not is_value(texts[0]) and not is_missing(texts[0], self._format):
            if is_comment(texts[0]) and (self._numbered or len(cells) != width):
                return Kind.NOTHING
            if texts in (self.header, self.units):
                self._note(f"line {line}: a repeat of the header was skipped")
                return Kind.NOTHING
            if width > 1 and (len(cells) == 1 or self._numbered) and texts[0][0] not in {*_NUMERIC, "#"}:
                return Kind.FOOTER
        short = len(cells) < width - (not self.header[-1] and bool(self._layout.header_line))
        if short and line == self._lines.unfinished:
            self._note(f"line {line}: the last line is cut short, and was skipped")
            return Kind.NOTHING
        if any(texts[width:]) or (short and (self._layout.separator == " " or len(cells) == 1)):
            advice = "quote numbers that have commas" if self._layout.separator == "," else "give --separator"
            raise LogError(f"line {line}: {len(cells)} cells for {width} columns: correct it, or {advice}")
        return Kind.ROW


def _is_settled(layout: Layout | None) -> bool:
    if layout is None or len(layout.sample) < _ENOUGH:
        return False
    last = layout.sample[-1].cells
    return len(last) == len(layout.header) and (len(last) > 2 or is_value(last[0]))
