"""What the online and the whole-sequence filters share: the starting belief, and handing a job to an engine."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ..arrays import Kind, as_covariance, flatten_batch, require_finite
from ..errors import require_memory
from ..linalg import lower_factor
from ..nests import substitute
from . import native_engine, torch_engine
from .algebra import Feed
from .belief import Belief, pack, with_known
from .job import Job, Result, blank_reports
from .mixtures import Mixture
from .model import StateSpaceModel
from .options import Options
from .stages import Stager
from .torch_step import State


def first_state(model: StateSpaceModel, start: Belief | None, kind: Kind, options: Options, name: str) -> State:
    """From `start`, or else from x0 and P0."""
    factored, mixture = options.factored(kind), None
    if start is None:
        cov = as_covariance(model._raw("P0"), model._size, "P0", kind)
        packed = pack(require_finite(kind.take(model.x0, "x0"), "x0"), lower_factor(cov) if factored else cov)
    elif not isinstance(start, Belief):
        raise TypeError(f"{name} must be a Belief, such as track.final or kf.belief, got {type(start).__name__}")
    elif start._packed.shape[-1] < model._size:
        raise ValueError(f"{name} has {start._packed.shape[-1]} values, and the model has {model._size} states")
    else:
        packed, mixture = start._as(kind.like, factored), start._mixture
    if options.components == 1:
        return State(packed)
    if mixture is None or mixture[0].shape[-1] not in (options.components, 3 * options.components):
        return State(packed, Mixture.of(packed, options.components))
    return State(packed, Mixture(*(part.to(packed) for part in mixture)))


def with_hidden(state: State, stager: Stager, name: str) -> State:
    """A belief over the model's own states gains the initial hidden states. A whole one stays as it is."""
    hidden, own, size = stager.initial_hidden(state.packed), stager.model._size, state.packed.shape[-1]
    if size == own + len(hidden):
        return state
    if size != own:
        raise ValueError(f"{name} has {size} values, and the model has {own} states and {len(hidden)} hidden ones")
    mixture = state.mixture and state.mixture._replace(packed=with_known(state.mixture.packed, hidden))
    return State(with_known(state.packed, hidden), mixture)


def flat_state(state: State, batch: tuple[int, ...]) -> State:
    mixture = state.mixture and Mixture(*map(flatten_batch, state.mixture, (batch, batch), (1, 3)))
    return State(flatten_batch(state.packed, batch, 2), mixture)


def unflatten(tree: Any, batch: tuple[int, ...]) -> Any:
    """Give every tensor in `tree` the leading axes `batch`, in place of its first."""
    return substitute(tree, Tensor, lambda tensor: tensor.reshape((*batch, *tensor.shape[1:])))


def flat_feed(parts: Sequence[Tensor | None], batch: tuple[int, ...], steps: int) -> Feed:
    """From (known, z, noise, input noise), whose leading axes broadcast to (*batch, steps)."""

    def flat(tensor: Tensor, trailing: int) -> Tensor:
        timed = tensor if tensor.ndim > trailing else tensor[None]
        return flatten_batch(timed, batch, trailing + 1).expand(-1, steps, *[-1] * trailing)

    return Feed(*(None if x is None else flat(x, axes) for x, axes in zip(parts, (1, 1, 2, 2), strict=True)))  # type: ignore[arg-type]


def run(job: Job, engine: str) -> Result:
    like, size = job.start.packed, job.stages[0].state_size
    count, whole, stages = len(like), like.shape[-1] * (like.shape[-1] + 1), len(job.stages)
    each_step = size * (size + 1) + job.options.readings * sum(s.size * (s.size + 1) for s in job.stages if s.measures)
    if job.smooth and engine == "torch":
        each_step += stages * whole * (4 if job.options.iterations == 1 else 12)
    what = f"the results for {count:,} tracks of {job.steps:,} steps and {size} states"
    require_memory(count * (job.steps * each_step + 2 * whole) * like.element_size(), what, like.device)
    if not count * job.steps:
        mean, cov = like.new_empty(count, job.steps, size), like.new_empty(count, job.steps, size, size)
        return Result(mean, cov, like.new_zeros(count), job.start, blank_reports(job))
    return native_engine.run(job) if engine == "native" else torch_engine.run(job)


@contextmanager
def gradients(differentiable: bool) -> Iterator[None]:
    """Keep a graph only if asked, and never let autocast lower the precision of a covariance."""
    with ExitStack() as modes:
        modes.enter_context(torch.set_grad_enabled(differentiable and torch.is_grad_enabled()))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(device, enabled=False))
        yield
