"""Filter or smooth one log into one table, a piece at a time."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import memory_limit
from ..estimation import sequences
from ..estimation.belief import Belief
from ..model.state_space import StateSpaceModel
from ..filters.online import KalmanFilter
from ..filters.track import Track
from ..io.logs.reading import Chunk, Log
from ..io.logs.writing import to_table
from .binding import Binding

_NUMBERS = 1 << 22  # in the covariances of one piece
_LEAST_WINDOW = 4096
_FEW = 8  # rows of a stream that are quicker one by one


@dataclass(frozen=True)
class LogResult:
    """What became of one log.

    Attributes:
        log: Its path.
        out: Its table of estimates.
        status: "done", "skipped" (an earlier run's table still holds) or "failed".
        rows: How many were filtered.
        log_likelihood: Of the whole log.
        notes: What was skipped or assumed in reading it.
        error: Why it failed.
    """

    log: Path
    out: Path
    status: str
    rows: int = 0
    log_likelihood: float | None = None
    notes: tuple[str, ...] = ()
    error: str | None = None


def plain(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else values


class Run:
    """Iterates once over a log, giving each piece's rows with their track, which may go on past them."""

    def __init__(self, binding: Binding, log: Log) -> None:
        self._binding, self._log, self._start = binding, log, binding.start
        self.rows, self.log_likelihood = 0, 0.0
        self._online: KalmanFilter | None = None
        self._online_belief: Belief | None = None

    def __iter__(self) -> Iterator[tuple[Chunk, Track]]:
        settings = self._binding.settings
        if settings.lag:
            return self._in_windows(settings.lag)
        return self._smoothed() if settings.smooth else self._filtered()

    def _filtered(self) -> Iterator[tuple[Chunk, Track]]:
        size = max(1, _NUMBERS // self._binding.sizes.states**2)
        for chunk in self._chunks():
            if self._log.live and len(chunk) <= _FEW and self._binding.settings.device == "cpu":
                for row in range(len(chunk)):
                    yield (piece := chunk[row : row + 1]), self._advance(piece, self._one_step)
                continue
            for first in range(0, len(chunk), size):
                yield (piece := chunk[first : first + size]), self._advance(piece, sequences.filter)

    def _one_step(self, model: StateSpaceModel, z: Any, u: Any, dt: Any, start: Belief | None, **options: Any) -> Track:
        """`filter` for one row, by an online filter, which does not check its capture anew at each call."""
        kf = self._online = self._online or KalmanFilter(model, **options)
        if start is not None and start is not self._online_belief:
            kf.belief = start
        try:
            kf.predict(None if u is None else u[0], dt=None if dt is None else float(dt[0]))
            kf.update({sensor: own[0] for sensor, own in z.items()} if isinstance(z, dict) else z[0])
        except ValueError as error:
            raise ValueError(f"{error} at step 0") from None
        belief = self._online_belief = kf.belief
        rejected = kf.rejected if "gate" in options else None
        return Track(kf.x[None], kf.P[None], kf.log_likelihood, belief, model.state_names, rejected=rejected)

    def _smoothed(self) -> Iterator[tuple[Chunk, Track]]:
        held, rows = [], 0
        for chunk in self._chunks():
            held.append(chunk)
            rows += len(chunk)
            self._require_room(rows)
        whole, held = Chunk.join(held), []
        yield whole, self._advance(whole, sequences.smooth)

    def _require_room(self, rows: int) -> None:
        """Refuse as soon as the rows read so far show that the whole log would not fit."""
        sizes, limit = self._binding.sizes, memory_limit(torch.device(self._binding.settings.device))
        whole, columns = sizes.states + sizes.hidden, sum(sizes.readings.values()) + sizes.u + 3
        per_row = 8 * (2 * whole * (whole + 1) + sizes.states * (sizes.states + 3) + 2 * columns)
        total = rows / (self._log.fraction or 1)
        if total * per_row > limit:
            rough = float(f"{total:.2g}")
            raise MemoryError(
                f"{self._log.name}: smoothing {'at least' if self._log.live else 'about'} {rough:,.0f} rows at once "
                f"would need {total * per_row / 1e9:.3g} GB of memory, and the limit is {limit / 1e9:.3g} GB: "
                "give --lag ROWS to smooth in windows, or set PTPE_FILTER_MEMORY_GB"
            )

    def _in_windows(self, lag: int) -> Iterator[tuple[Chunk, Track]]:
        size, held = max(lag, _LEAST_WINDOW), []
        for chunk in self._chunks():
            held.append(chunk)
            while sum(map(len, held)) > size + lag:
                rows = held[0] if len(held) == 1 else Chunk.join(held)
                smoothed = self._estimate(rows[: size + lag], sequences.smooth)
                self._advance(rows[:size], sequences.filter)
                yield rows[:size], smoothed
                held = [rows[size:]]
        rows = Chunk.join(held)
        yield rows, self._advance(rows, sequences.smooth)

    def _advance(self, chunk: Chunk, how: Any) -> Track:
        track = self._estimate(chunk, how)
        self._start, self.rows = track.final, self.rows + len(chunk)
        self.log_likelihood += float(np.sum(plain(track.log_likelihood)))
        return track

    def _estimate(self, chunk: Chunk, how: Any) -> Track:
        binding = self._binding
        with lines_for_steps(self._log, chunk):
            given = binding.arguments(chunk, first=not self.rows)
            track: Track = how(binding.model, **given, start=self._start, **binding.settings.estimator)
        if track.mean.ndim != 2:
            raise ValueError(
                f"the model holds a batch of {tuple(track.mean.shape[:-2])} tracks, and a log is one track"
            )
        return track

    def _chunks(self) -> Iterator[Chunk]:
        """The log's, with a note of what the results would hide."""
        log, usual, noted = self._log, None, self._binding.sizes.takes_dt
        seen: Any = False
        for chunk in log:
            seen = seen | ~np.isnan(chunk.z).all(0)
            if not noted and chunk.dt is not None and len(moves := np.flatnonzero(chunk.dt)):
                usual = usual or float(np.median(chunk.dt[moves[:100]]))
                if noted := bool(len(odd := moves[np.abs(chunk.dt[moves] / usual - 1) > 0.5])):
                    log.note(
                        f"{log.place} {chunk.lines[odd[0]]}: a step of {chunk.dt[odd[0]]:g} s among steps of "
                        f"{usual:g} s, but the model takes no dt, so every row counts as one step"
                    )
            yield chunk
        for column in np.flatnonzero(~seen):
            log.note(f"the column {log.names[column]!r} has no readings")

    def table(self, chunk: Chunk, track: Track) -> Any:
        """A `pyarrow.Table`: the time, each state, each state's standard deviation, and what a gate rejected."""
        rows, names = len(chunk), self._binding.model.state_names
        columns = dict(zip(names, plain(track.mean)[:rows].T, strict=True))
        for name, values in zip(names, plain(track.std)[:rows].T, strict=True):
            columns[unused(f"{name}_std", columns)] = values
        if track.rejected is not None:
            for sensor in self._binding.z:
                name, flags = (
                    ("rejected", track.rejected) if sensor is None else (f"{sensor}_rejected", track.rejected[sensor])
                )
                columns[unused(name, columns)] = np.atleast_1d(plain(flags))[:rows].astype(np.int8)
        if chunk.time is not None:
            columns = {unused("time", columns): chunk.time} | columns
        return to_table(columns, zoned=self._log.zoned)


def unused(name: str, taken: Any) -> str:
    return unused(name + "_", taken) if name in taken else name


@contextlib.contextmanager
def lines_for_steps(log: Log, chunk: Chunk) -> Iterator[None]:
    """Make a filter's error name the log's line."""
    try:
        yield
    except ValueError as error:
        if not (step := re.search(r" at step (\d+)", str(error))):
            raise
        cause = str(error).replace(step[0], "")
        raise ValueError(f"{log.name}: {log.place} {chunk.lines[int(step[1])]}: {cause}") from None
