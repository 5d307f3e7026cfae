"""What an engine is asked to run, and what it gives back."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..moments.methods import indefinite_cause
from .algebra import BAD_NOISE, BAD_OUTPUT, INDEFINITE, Feed
from .options import Options
from .stages import Stage
from .torch_step import State

_PATIENCE = 2.0  # seconds before a run shows its progress


@dataclass(frozen=True)
class Job:
    """At each of `steps` steps, run every stage in turn, for a flat batch of tracks."""

    stages: Sequence[Stage]
    feeds: Sequence[Feed]
    options: Options
    start: State
    factored: bool
    steps: int
    batch_shape: tuple[int, ...]
    lengths: Tensor | None = None  # (batch,), on the CPU: steps past these give NaN
    smooth: bool = False
    online: bool = False  # a single call of predict or update

    def error(self, failure: int, stage: int, step: int, track: int) -> ValueError:
        function, noise = self.stages[stage].function.name, self.stages[stage].noise_name
        what = {
            BAD_OUTPUT: f"{function} returned NaN or infinity, or its moments overflowed",
            BAD_NOISE: f"{noise} returned a covariance that is not finite, symmetric and positive semi-definite",
            INDEFINITE: f"{function} {indefinite_cause(self.options.method)}",
        }.get(failure, f"the belief overflowed after {function}")
        index = tuple(int(i) for i in np.unravel_index(track, self.batch_shape or (1,)))
        where = f" in track {index[0] if len(index) == 1 else index}" if self.batch_shape else ""
        return ValueError(what + ("" if self.online else f" at step {step}") + where)

    @contextmanager
    def progress(self, total: int) -> Iterator[Callable[[int], object]]:
        """A function to call with the steps done so far. A long run shows them, if it has a terminal."""
        if self.online or not (sys.stderr and sys.stderr.isatty()):
            yield lambda _: None
            return
        from tqdm import tqdm

        with tqdm(total=total, desc="Filtering", unit="step", unit_scale=True, delay=_PATIENCE, leave=False) as bar:
            yield lambda done: bar.update(done - bar.n)


class Report(NamedTuple):
    """What a stage says of its readings, where the options ask."""

    z_mean: Tensor | None = None  # (batch, T, m)
    z_cov: Tensor | None = None  # (batch, T, m, m)
    rejected: Tensor | None = None  # (batch, T)


class Result(NamedTuple):
    mean: Tensor  # (batch, T, n)
    cov: Tensor  # (batch, T, n, n)
    log_likelihood: Tensor  # (batch,)
    final: State
    reports: Sequence[Report]  # for each stage


def blank_reports(job: Job) -> list[Report]:
    """Room for what the options ask of each stage, holding NaN and False."""
    like, reports = job.start.packed, []
    for stage in job.stages:
        shape = (len(like), job.steps, stage.size, stage.size)
        predicts, gates = (stage.measures and wanted for wanted in (job.options.readings, job.options.gate))
        prediction = [like.new_full(shape[:axes], math.nan) if predicts else None for axes in (3, 4)]
        reports.append(
            Report(prediction[0], prediction[1], like.new_zeros(shape[:2], dtype=torch.bool) if gates else None)
        )
    return reports
