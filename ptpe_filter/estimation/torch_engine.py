"""Run a job in PyTorch: batched, differentiable, and on any device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..transforms.linearise import wrap
from . import algebra
from .algebra import Feed, TorchStage
from .belief import leading_cov
from .job import Job, Result

_CODES = 4  # failures per stage, counting none


def step(
    stages: Sequence[TorchStage], packed: Tensor, feeds: Sequence[Feed], active: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The new beliefs, the log-likelihoods, and each track's first failure as `stage * _CODES + failure`, or 0."""
    start, total = packed, packed.new_zeros(len(packed))
    fault = packed.new_zeros(len(packed), dtype=torch.int64)
    for index, (stage, feed) in enumerate(zip(stages, feeds, strict=True)):
        out = stage(packed, feed)
        fault = torch.where((fault == 0) & (out.failure > 0), out.failure + index * _CODES, fault)
        # A failed track keeps its belief, so that no NaN reaches a user's function before the error is raised.
        packed, total = torch.where(out.failure[:, None, None] > 0, packed, out.packed), total + out.log_likelihood
    if active is None:
        return packed, total, fault
    return torch.where(active[:, None, None], packed, start), torch.where(active, total, 0), fault * active


class _Series:
    """Results along time: written in place where no gradient is wanted, so that they are held only once."""

    def __init__(self, like: Tensor, steps: int, *shape: int) -> None:
        self._parts: dict[int, Tensor] = {}
        self._stacked = torch.is_grad_enabled() and steps > 0
        self._whole = like.new_empty(len(like), 0 if self._stacked else steps, *shape)

    def __setitem__(self, t: int, value: Tensor) -> None:
        if self._stacked:
            self._parts[t] = value
        else:
            self._whole[:, t] = value

    def finish(self, active: Tensor | None) -> Tensor:
        whole = torch.stack([self._parts[t] for t in sorted(self._parts)], 1) if self._stacked else self._whole
        if active is None:
            return whole
        return whole.masked_fill_(~active.reshape(*active.shape, *[1] * (whole.ndim - 2)), math.nan)


def run(job: Job) -> Result:
    packed, size, factored = job.start, job.stages[0].state_size, job.factored
    stages = [TorchStage(stage, job.method, packed, factored) for stage in job.stages]
    means, covs = _Series(packed, job.steps, size), _Series(packed, job.steps, size, size)
    active = None if job.lengths is None else (torch.arange(job.steps) < job.lengths[:, None]).to(packed.device)
    total, joints = packed.new_zeros(len(packed), dtype=_sum_type(packed)), []
    faults, fault_steps = (packed.new_zeros(len(packed), dtype=torch.int64) for _ in range(2))
    streams = [[_along_time(x) for x in feed] for feed in job.feeds]
    for t in range(job.steps):
        feeds = [Feed(*(None if x is None else x[t] for x in stream)) for stream in streams]  # type: ignore[arg-type]
        packed = algebra.with_passengers(packed, factored) if job.smooth else packed
        packed, log_likelihood, fault = step(stages, packed, feeds, None if active is None else active[:, t])
        if job.smooth:
            joints.append(packed)
            packed = algebra.without_passengers(packed)
        total, fault_steps, faults = total + log_likelihood, fault_steps + (faults == 0), faults + fault * (faults == 0)
        means[t], covs[t] = packed[:, 0, :size], leading_cov(packed[:, 1:], size, factored)
        if packed.device.type == "cpu" and fault.any():  # other devices are asked once, at the end
            break
    if faults.any():
        track = int(faults.nonzero()[0])
        stage, failure = divmod(int(faults[track]), _CODES)
        raise job.error(failure, stage, int(fault_steps[track]) - 1, track)
    error = None
    for t in range(len(joints) - 1, 0, -1):
        error = algebra.smooth_back(joints.pop(), error, factored)
        mean, covs[t - 1] = algebra.corrected(algebra.without_passengers(joints[-1]), error, size, factored)
        means[t - 1] = wrap(mean, job.stages[0].state_angles)
    return Result(means.finish(active), covs.finish(active), total.to(packed.dtype), packed.contiguous())


def _along_time(tensor: Tensor | None) -> Tensor | Sequence[Tensor] | None:
    """Indexing step by step would make the backward pass quadratic in the length."""
    if tensor is None:
        return None
    return tensor.unbind(1) if tensor.requires_grad else tensor.transpose(0, 1)


def _sum_type(like: Tensor) -> torch.dtype:
    """Long sums are kept in float64, on devices that have it."""
    return like.dtype if like.device.type == "mps" else torch.float64
