"""Run a job in PyTorch: batched, differentiable, and on any device."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import smoothing
from .algebra import Feed, TorchStage
from .belief import leading_cov, unfactored
from .graphs import replayed
from .iteration import Pass, choose, settle
from .job import Job, Report, Result
from .torch_step import State, advance

_CODES = 5  # failures for each stage, counting none


class _Step(NamedTuple):
    state: State
    mean: Tensor
    cov: Tensor
    log_likelihood: Tensor
    fault: Tensor  # each track's first failure, as `stage * _CODES + failure`, or 0
    reports: list[Report]
    joints: list[Tensor]  # for the smoother: the belief after each stage, with its passengers


def _step(
    stages: Sequence[TorchStage], smooth: bool, state: State, feeds: Sequence[Feed], ended: Tensor | None
) -> _Step:
    start, total = state, state.packed.new_zeros(len(state.packed))
    fault, reports, joints = torch.zeros_like(total, dtype=torch.int64), [], []
    for index, (stage, feed) in enumerate(zip(stages, feeds, strict=True)):
        before = state.with_passengers(stage.factored, stage.stage.state_angles) if smooth else state
        state, out = advance(stage, before, feed)
        fault = torch.where((fault == 0) & (out.failure > 0), out.failure + index * _CODES, fault)
        # A failed track keeps its belief, so that no NaN reaches a user's function before the error is raised.
        state = state.unless(out.failure > 0 if ended is None else ended | (out.failure > 0), before)
        total = total + out.log_likelihood
        reports.append(Report(out.z_mean, out.z_cov, out.outside))
        if smooth:
            joints.append(state.packed)
            state = state.without_passengers()
    if ended is not None:
        state, total, fault = state.unless(ended, start), total.masked_fill(ended, 0), fault.masked_fill(ended, 0)
    size, factored = stages[0].stage.state_size, stages[0].factored
    cov = leading_cov(state.packed[:, 1:], size, factored)
    return _Step(state, state.packed[:, 0, :size], cov, total, fault, reports, joints)


class _Series:
    """Results along time: written in place where no gradient is wanted, so that they are held only once."""

    def __init__(self, steps: int) -> None:
        self._steps, self._parts = steps, dict[int, Tensor]()
        self._whole: Tensor | None = None

    def __setitem__(self, t: int, value: Tensor | None) -> None:
        if value is not None and torch.is_grad_enabled():
            self._parts[t] = value
        elif value is not None:
            if self._whole is None:
                self._whole = value.new_empty(len(value), self._steps, *value.shape[1:])
            self._whole[:, t] = value

    def finish(self, ended: Tensor | None) -> Tensor | None:
        whole = torch.stack([self._parts[t] for t in sorted(self._parts)], 1) if self._parts else self._whole
        if ended is None or whole is None:
            return whole
        blank = math.nan if whole.is_floating_point() else False
        return whole.masked_fill_(ended.reshape(*ended.shape, *[1] * (whole.ndim - 2)), blank)


def _along_time(tensor: Tensor | None) -> Tensor | Sequence[Tensor] | None:
    """Indexing step by step would make the backward pass quadratic in the length."""
    if tensor is None:
        return None
    return tensor.unbind(1) if tensor.requires_grad else tensor.transpose(0, 1)


class _Run:
    def __init__(self, job: Job) -> None:
        self.job, like = job, job.start.packed
        self.stages = [TorchStage(stage, job.options, like, job.factored) for stage in job.stages]
        self.ended = None if job.lengths is None else (torch.arange(job.steps) >= job.lengths[:, None]).to(like.device)
        self.streams = [[_along_time(x) for x in feed] for feed in job.feeds]
        self.means, self.covs = _Series(job.steps), _Series(job.steps)
        self.joints: list[Tensor] = []

    def feeds(self, t: int) -> list[Feed]:
        return [Feed(*(None if x is None else x[t] for x in stream)) for stream in self.streams]  # type: ignore[arg-type]

    def forward(self) -> tuple[State, Tensor, list[Report]]:
        job, state, like = self.job, self.job.start, self.job.start.packed
        total = like.new_zeros(len(like), dtype=like.dtype if like.device.type == "mps" else torch.float64)
        faults, fault_steps = (torch.zeros_like(total, dtype=torch.int64) for _ in range(2))
        reports = [[_Series(job.steps) for _ in Report._fields] for _ in job.stages]
        # A user's own Python code cannot be replayed.
        captured = all(function.program for stage in job.stages for function in stage.functions)
        step = replayed(functools.partial(_step, self.stages, job.smooth), job.steps * captured, like.device)
        with job.progress(job.steps) as done:
            for t in range(job.steps):
                out = step(state, self.feeds(t), None if self.ended is None else self.ended[:, t])
                state, self.means[t], self.covs[t], total = out.state, out.mean, out.cov, total + out.log_likelihood
                fault_steps, faults = fault_steps + (faults == 0), faults + out.fault * (faults == 0)
                self.joints += out.joints
                for series, report in zip(reports, out.reports, strict=True):
                    for each, value in zip(series, report, strict=True):
                        each[t] = value
                if like.device.type == "cpu" and out.fault.any():  # other devices are asked once, at the end
                    break
                done(t + 1)
        if faults.any():
            track = int(faults.nonzero()[0])
            stage, failure = divmod(int(faults[track]), _CODES)
            raise job.error(failure, stage, int(fault_steps[track]) - 1, track)
        return state, total.to(like.dtype), [Report(*(each.finish(self.ended) for each in own)) for own in reports]

    def smooth(self, reports: Sequence[Report], final: Tensor) -> None:
        """Replace the filtered results. Iterating linearises every stage about the smoothed state before it."""
        job, count, angles = self.job, len(self.stages), self.job.stages[0].state_angles
        before = smoothing.backwards(job.start.packed, self.joints, job.factored)
        if job.options.iterations > 1 and not all(stage.linearise.is_exact for stage in self.stages):
            for stream, feed, report in zip(self.streams, job.feeds, reports, strict=True):
                if feed.z is not None and report.rejected is not None:
                    stream[1] = _along_time(feed.z.masked_fill(report.rejected[..., None], math.nan))
            about = torch.stack(list(before)[::-1], 1)
            first = Pass(about, [final], about.new_zeros(len(about), dtype=torch.bool))
            best = settle(about, first, self._pass, job.options.iterations - 1, angles)
            before, last = iter(best.posterior.unbind(1)[::-1]), unfactored(best.results[0], job.factored)
            self.means[job.steps - 1], self.covs[job.steps - 1] = smoothing.reported(last, angles, job.stages[0].bounds)
        for position, smoothed in zip(range(job.steps * count - 1, 0, -1), before, strict=False):
            if position % count == 0:
                t = position // count - 1
                self.means[t], self.covs[t] = smoothing.reported(smoothed, angles, job.stages[0].bounds)

    def _pass(self, about: Tensor) -> Pass:
        start, factored, points = self.job.start.packed, self.job.factored, iter(about.unbind(1))
        packed, joints, failed = start, [], start.new_zeros(len(start), dtype=torch.bool)
        for t in range(self.job.steps):
            for stage, feed in zip(self.stages, self.feeds(t), strict=True):
                before = smoothing.with_passengers(packed, factored)
                out = stage(before, feed, next(points))
                ended = torch.zeros_like(failed) if self.ended is None else self.ended[:, t]
                failed = failed | ((out.failure > 0) & ~ended)
                joints.append(choose(ended | failed, before, out.packed))
                packed = smoothing.without_passengers(joints[-1])
        return Pass(torch.stack(list(smoothing.backwards(start, joints, factored))[::-1], 1), [packed], failed)


def run(job: Job) -> Result:
    work = _Run(job)
    final, log_likelihood, reports = work.forward()
    if job.smooth:
        work.smooth(reports, final.packed)
    means, covs = work.means.finish(work.ended), work.covs.finish(work.ended)
    assert means is not None and covs is not None
    return Result(means, covs, log_likelihood, final._replace(packed=final.packed.contiguous()), reports)
