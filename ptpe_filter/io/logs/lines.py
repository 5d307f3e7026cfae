"""Turn a stream of bytes into lines, without waiting for more bytes than the next line needs."""

import codecs
import io
from collections.abc import Iterator
from typing import Any

import chardet

from .options import LogError

BLOCK = 1 << 20
_LONGEST_LINE = 1 << 22
# A few accents among thousands of digits cannot tell one code page from another, so others have to be named.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_DROPPED = ("\0", "\ufeff", "\x1a")  # padding, byte-order marks, the DOS end of file


class Lines:
    """Iterates once over the lines of `stream`, each with its "\\n".

    Attributes:
        drained: The last line given was the last one read, so asking for another may have to wait.
        unfinished: The number of the last line, once it has been given, if it had no line end.
    """

    def __init__(self, stream: Any, encoding: str | None) -> None:
        self._stream, self._encoding = stream, encoding
        self.drained = False
        self.unfinished: int | None = None
        self._lines = self._read()

    def __iter__(self) -> Iterator[str]:
        return self._lines

    def _read(self) -> Iterator[str]:
        block, rest, count = self._stream.read1(BLOCK), "", 0
        while len(block) < 4 and b"\n" not in block and (more := self._stream.read1(BLOCK)):
            block += more
        if block.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise LogError("this is a spreadsheet or an archive: save the table as CSV or Parquet")
        found = self._encoding or chardet.detect(block, include_encodings=_ENCODINGS)["encoding"]
        codec = codecs.getincrementaldecoder("utf-8" if found in (None, "ascii") else str(found))("replace")
        decoder = io.IncrementalNewlineDecoder(codec, translate=True)
        while True:
            text = rest + decoder.decode(block, final=not block)
            for character in _DROPPED:
                text = text.replace(character, "")
            *lines, rest = text.split("\n")
            if len(rest) > _LONGEST_LINE:
                raise LogError(f"a line is longer than {_LONGEST_LINE:,} characters: this is not a table")
            self.drained, count = False, count + len(lines)
            for line in lines[:-1]:
                yield line + "\n"
            self.drained = True
            if lines:
                yield lines[-1] + "\n"
            if not block:
                break
            block = self._stream.read1(BLOCK)
        if rest:
            self.unfinished = count + 1
            yield rest
