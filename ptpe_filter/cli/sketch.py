"""Plot a run of any length, from an evenly thinned sample of its rows."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..filters.track import Track, as_array
from ..io.atomic import atomic_write
from ..io.logs.reading import Chunk

_MOST_POINTS = 10_000


class Sketch:
    """Keeps every so many rows, and doubles that stride whenever it holds too many."""

    def __init__(self) -> None:
        self._stride, self._rows = 1, 0
        self.kept: list[np.ndarray] = []  # times, means, covariances
        self.last: Track | None = None
        self.timed = False

    def add(self, chunk: Chunk, track: Track) -> None:
        self.last, self.timed = track, chunk.time is not None
        rows = slice(-self._rows % self._stride, len(chunk), self._stride)
        times = self._rows + np.arange(len(chunk)) if chunk.time is None else chunk.time
        new = [as_array(part)[rows] for part in (times, track.mean, track.cov)]
        self.kept = [np.concatenate(pair) for pair in zip(self.kept, new, strict=True)] if self.kept else new
        self._rows += len(chunk)
        while len(self.kept[0]) > _MOST_POINTS:
            self.kept, self._stride = [part[::2] for part in self.kept], 2 * self._stride


@contextlib.contextmanager
def sketching(path: str) -> Iterator[Sketch]:
    """What is added to the sketch is drawn to `path` when the block ends."""
    import matplotlib.pyplot as plt

    from .. import plot

    if (kind := Path(path).suffix[1:].lower()) not in ("png", "svg", "pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, got {path!r}")
    with atomic_write(path) as draft:
        yield (sketch := Sketch())
        assert sketch.last is not None
        times, mean, cov = sketch.kept
        plt.switch_backend("agg")
        with plt.rc_context({"text.parse_math": False}):
            figure = plot.states(dataclasses.replace(sketch.last, mean=mean, cov=cov), t=times)
            figure.axes[-1].set_xlabel("time" if sketch.timed else "row")
            figure.savefig(draft, format=kind)
        plt.close(figure)
