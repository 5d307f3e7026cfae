"""Run a job in the C core: whole tracks in one call, with threads across tracks."""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from ctypes import addressof
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..arrays import distinct
from ..errors import require_memory
from ..gaussian.distributions import certain_rows
from ..model.stage import Stage
from ..moments.methods import Method
from ..native import structs
from ..native.kernels import core, kernel_for, thread_count
from ..native.packing import address
from .job import Failure, Job, Report, Result, StageFailed, progress
from .native_stage import REPORT_SCALARS, NativeFilter, NativeStage, report_field, report_size
from .options import Options

WORTH_THREADS = 3e6  # multiplications, below which threads cost more than they save


def run(job: Job[NativeStage]) -> Result:
    """The state is shown once in each step, after the last stage."""
    assert sum(job.shows_state) == 1
    filter = NativeFilter(
        job.start.space, job.start.size, job.options, kernel_for(job.kind.dtype), certain_rows(job.start)
    )
    beliefs, size = filter.rows_of(job.start), filter.space.size
    means, covs = _results(job, size), _results(job, size, size)
    sampled = job.kind.like.new_zeros(job.tracks, job.steps, dtype=torch.bool)
    reports = [_report_rows(job, each.stage) for each in job.stages]
    # Each of these lists holds a feed's tensors, which must live until the run ends.
    streams = [[*map(_dense_rows, feed), rows] for feed, rows in zip(job.feeds, reports, strict=True)]
    streams[-1] += [means, covs, sampled]
    feeds = [
        structs.Feed(
            addressof(each.struct), *map(_stream, own), reports_prediction=job.options.readings and each.stage.measures
        )
        for each, own in zip(job.stages, streams, strict=True)
    ]
    totals = Run(filter, job.stages, feeds, job.options.method, job.steps, job.lengths, job.smooth).on(beliefs.numpy())
    fields = [_report(rows, each.stage, job.options) for rows, each in zip(reports, job.stages, strict=True)]
    return Result(means, covs, torch.from_numpy(totals).to(beliefs.dtype), filter.belief_in(beliefs), sampled, fields)


def _results(job: Job[NativeStage], *shape: int) -> Tensor:
    """Room for a result at each step. The core leaves the steps past a track's end as they are."""
    room = job.kind.like.new_empty(job.tracks, job.steps, *shape)
    return room if job.lengths is None else room.fill_(math.nan)


def _wanted_fields(stage: Stage, options: Options) -> list[str]:
    """Of the stage's `Report`."""
    is_wanted = dict.fromkeys(Report._fields, stage.measures and options.readings) | {
        "rejected": stage.measures and options.gate is not None,
        "too_long": stage.substeps > 0,
        "drops_much": stage.may_drop and options.rank is not None,
    }
    return [field for field in Report._fields if is_wanted[field]]


def _report_rows(job: Job[NativeStage], stage: Stage) -> Tensor | None:
    if not (wanted := _wanted_fields(stage, job.options)):
        return None
    return _results(job, report_size(stage.size) if "z_mean" in wanted else REPORT_SCALARS)


def _report(rows: Tensor | None, stage: Stage, options: Options) -> Report:
    if rows is None:
        return Report()
    wanted = _wanted_fields(stage, options)
    return Report(**{name: torch.from_numpy(report_field(rows.numpy(), stage.size, name).copy()) for name in wanted})


def _dense_rows(tensor: Tensor | None) -> Tensor | None:
    """The same data (tracks, T, ...), with each step's entries contiguous. Broadcast axes stay broadcast."""
    if tensor is None or not tensor.numel():
        return None
    dense_strides = (1,) if tensor.ndim == 3 else (tensor.shape[-1], 1)
    return tensor if tensor.stride()[2:] == dense_strides else distinct(tensor).contiguous().expand(tensor.shape)


def _stream(tensor: Tensor | None) -> structs.Stream:
    if tensor is None:
        return structs.Stream()
    (track, step, *_), size = tensor.stride(), tensor.itemsize
    return structs.Stream(tensor.data_ptr(), track * size, step * size)


@dataclass(frozen=True)
class Run:
    """A job in the core's own terms. The caller keeps whatever the feeds point to alive."""

    filter: NativeFilter
    stages: Sequence[NativeStage]
    feeds: Sequence[structs.Feed]
    method: Method
    steps: int = 1
    lengths: Sequence[int] | None = None
    smooth: bool = False

    def on(self, beliefs: np.ndarray) -> np.ndarray:
        """Advance `beliefs` (tracks, ·) in place, and give each track's log-likelihood. Raises `StageFailed`."""
        kernel, tracks = self.filter.kernel, len(beliefs)
        lengths = None if self.lengths is None else np.array(self.lengths, np.int64)
        feeds, totals = (structs.Feed * len(self.feeds))(*self.feeds), np.zeros(tracks)
        cost = tracks * self.steps * sum(stage.cost(self.filter.size) for stage in self.stages) if tracks > 1 else 0
        threads = min(tracks, thread_count()) if cost > WORTH_THREADS else 1
        pointers = addressof(self.filter.struct), addressof(feeds), address(lengths), address(beliefs), address(totals)
        pieces = [
            structs.Job(
                *pointers, first_track=first, end_track=end, steps=self.steps, feed_count=len(feeds), smooth=self.smooth
            )
            for first, end in _shares(tracks, lengths, threads)
        ]
        work = core.job_work(kernel.address, addressof(pieces[0]))
        require_memory(
            threads * work, f"{'smoothing' if self.smooth else 'filtering'} {self.steps:,} steps of this model"
        )

        def run_piece(piece: structs.Job, tick: Callable[[], object]) -> int:
            space = kernel.workspace(work)
            return int(core.run(kernel.address, addressof(piece), address(space), tick))

        with progress(tracks * self.steps) as done:

            def show_progress() -> None:
                done(sum(max(0, piece.track - piece.first_track) * self.steps + piece.step for piece in pieces))

            if threads == 1:
                failures = [run_piece(pieces[0], show_progress)]
            else:
                failures = _in_threads(run_piece, pieces, threads, show_progress)
        for failure, piece in zip(failures, pieces, strict=True):
            if failure:
                raise StageFailed(
                    Failure(failure).cause(self.stages[piece.feed].stage, self.method), piece.step, piece.track
                )
        return totals


def _shares(tracks: int, lengths: np.ndarray | None, threads: int) -> list[tuple[int, int]]:
    """Runs of tracks of about equal total length. Each thread gets several, so that a slow core holds up little."""
    if threads == 1:
        return [(0, tracks)]
    runs, ends = min(tracks, 8 * threads), np.cumsum(np.ones(tracks) if lengths is None else lengths + 1)
    bounds = [0, *np.searchsorted(ends, ends[-1] * np.arange(1, runs) / runs, side="right").tolist(), tracks]
    return list(itertools.pairwise(bounds))


def _in_threads(
    run_piece: Callable[[structs.Job, Callable[[], object]], int],
    pieces: Sequence[structs.Job],
    threads: int,
    show_progress: Callable[[], None],
) -> list[int]:
    """Each piece's failure. If the calling thread is interrupted, the others stop at their next tick."""
    abandoned = threading.Event()

    def tick() -> None:
        if abandoned.is_set():
            raise CancelledError

    pool = ThreadPoolExecutor(threads)
    try:
        futures = [pool.submit(run_piece, piece, tick) for piece in pieces]
        while wait(futures, timeout=0.1).not_done:
            show_progress()
        return [future.result() for future in futures]
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
