"""Posterior linearisation: linearise about the posterior, and apply that to the prior, until the two agree.

Every pass starts from the same prior, so each reading counts once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import linalg
from ..moments.linearise import wrap
from .algebra import Feed, Outcome, TorchStage
from .belief import pack, unfactored, unpack
from .smoothing import backwards, with_passengers, without_passengers

_SETTLED = 1e-7  # a move, in standard deviations, too small to go on for


class Pass(NamedTuple):
    posterior: Tensor  # (batch, stages, N + 1, N): the mean and covariance of the state before each stage
    results: Sequence[Tensor]  # each (batch, ...)
    failed: Tensor  # (batch,)


def choose(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """For each track."""
    return torch.where(condition.reshape(-1, *[1] * (yes.ndim - 1)), yes, no)


def settle(about: Tensor, best: Pass, run: Callable[[Tensor], Pass], count: int, angles: Sequence[bool]) -> Pass:
    """Run `count` more passes, after the pass `best` that was linearised about `about`.

    Each moves the point of linearisation a share of the way to the last posterior. A pass that fails, or points back
    about as far as the one before pointed forward, has overshot: it is dropped, and that track's share is halved.
    """
    scale = linalg.safe_inverse_sqrt(linalg.diagonal(about[..., 1:, :]).detach())

    def offset(start: Tensor, result: Pass) -> Tensor:
        return wrap(result.posterior[..., 0, :] - start[..., 0, :], angles)

    share = about.new_ones(len(about))
    for _ in range(count):
        (mean, cov), move = unpack(about), offset(about, best)
        step = share[:, None, None]
        trial = pack(mean + step * move, torch.lerp(cov, best.posterior[..., 1:, :], step[..., None]))
        result = run(trial)
        before, after = ((x.detach() * scale).flatten(1) for x in (move, offset(trial, result)))
        onward, length = (before * after).sum(1), after.norm(dim=1)
        overshot = (onward < 0) & (length > 0.8 * before.norm(dim=1)) & (length > _SETTLED)
        accept = ~(overshot | result.failed) & length.isfinite()
        share = torch.where(accept, torch.where(onward > 0, (1.5 * share).clamp(max=1), share), share / 2)
        spreads = (linalg.diagonal((result.posterior - trial)[..., 1:, :]).detach() * scale**2).abs()
        about = choose(accept, trial, about)
        results = [choose(accept, *pair) for pair in zip(result.results, best.results, strict=True)]
        best = Pass(choose(accept, result.posterior, best.posterior), results, best.failed)
        if about.device.type == "cpu" and (length < _SETTLED).all() and (spreads < _SETTLED**2).all():
            break
    return best


def iterated_update(stage: TorchStage, packed: Tensor, feed: Feed, first: Outcome) -> Outcome:
    """Refine the update `first` of the belief `packed`."""
    factored = stage.factored

    def run(about: Tensor | None) -> Pass:
        where = None if about is None else about[:, 0]
        if stage.stage.hidden_size:  # the update replaces the hidden state, so the old one rides along
            out = stage(with_passengers(packed, factored), feed, where)
            posterior, result = next(backwards(packed, [out.packed], factored)), without_passengers(out.packed)
        else:
            out = first if where is None else stage(packed, feed, where)
            posterior, result = unfactored(out.packed, factored), out.packed
        return Pass(posterior[:, None], (result, out.log_likelihood), out.failure > 0)

    prior = unfactored(packed, factored)[:, None]
    best = settle(prior, run(None), run, stage.options.iterations - 1, stage.stage.state_angles)
    return first._replace(packed=best.results[0], log_likelihood=best.results[1])
