"""What the online and the whole-sequence filters share: the starting belief, and handing a job to an engine."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..arrays import Kind, as_covariance, flatten_batch, require_finite
from ..errors import require_memory
from . import native_engine, torch_engine
from .algebra import Feed
from .belief import Belief, lower_factor, pack, with_known
from .job import Job, Result
from .model import StateSpaceModel
from .stages import Stager


def is_factored(kind: Kind, differentiable: bool) -> bool:
    return kind.device.type == "cpu" and not differentiable


def first_belief(
    model: StateSpaceModel, start: Belief | None, kind: Kind, factored: bool, name: str = "start"
) -> Tensor:
    """Packed (..., N + 1, N), from `start` or else from x0 and P0."""
    if start is None:
        cov = as_covariance(model._raw("P0"), model._size, "P0", kind)
        return pack(require_finite(kind.take(model.x0, "x0"), "x0"), lower_factor(cov) if factored else cov)
    if not isinstance(start, Belief):
        raise TypeError(f"{name} must be a Belief, such as track.final or kf.belief, got {type(start).__name__}")
    if start._packed.shape[-1] < model._size:
        raise ValueError(f"{name} has {start._packed.shape[-1]} values, and the model has {model._size} states")
    return start._as(kind.like, factored)


def with_hidden(packed: Tensor, stager: Stager, name: str) -> Tensor:
    """A belief over the model's own states gains the initial hidden states. A whole one stays as it is."""
    hidden, own, size = stager.initial_hidden(packed), stager.model._size, packed.shape[-1]
    if size not in (own, own + len(hidden)):
        raise ValueError(f"{name} has {size} values, and the model has {own} states and {len(hidden)} hidden ones")
    return with_known(packed, hidden) if size < own + len(hidden) else packed


def flat_feed(parts: Sequence[Tensor | None], batch: tuple[int, ...], steps: int) -> Feed:
    """From (known, z, noise, input noise), whose leading axes broadcast to (*batch, steps)."""

    def flat(tensor: Tensor, trailing: int) -> Tensor:
        timed = tensor if tensor.ndim > trailing else tensor[None]
        return flatten_batch(timed, batch, trailing + 1).expand(-1, steps, *[-1] * trailing)

    return Feed(*(None if x is None else flat(x, axes) for x, axes in zip(parts, (1, 1, 2, 2), strict=True)))  # type: ignore[arg-type]


def run(job: Job, engine: str) -> Result:
    count, whole, size = len(job.start), job.start.shape[-1], job.stages[0].state_size
    numbers = count * (job.steps * size * (size + 1) + 2 * whole * (whole + 1))
    if job.smooth and engine == "torch":
        numbers += count * job.steps * 4 * whole * (whole + 1)
    what = f"the results for {count:,} tracks of {job.steps:,} steps and {size} states"
    require_memory(numbers * job.start.element_size(), what, job.start.device)
    if not count:
        empty = job.start.new_empty
        return Result(empty(0, job.steps, size), empty(0, job.steps, size, size), empty(0), job.start)
    return native_engine.run(job) if engine == "native" else torch_engine.run(job)


def gradients(differentiable: bool) -> torch.set_grad_enabled:
    return torch.set_grad_enabled(differentiable and torch.is_grad_enabled())
