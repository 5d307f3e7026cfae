"""One stage on the torch engine, with everything that the options add: gate, iterations and mixtures."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import mixtures, smoothing
from .algebra import Feed, Outcome, TorchStage
from .belief import pack, unpack
from .iteration import choose, iterated_update
from .mixtures import Mixture


class State(NamedTuple):
    """A belief. Where it is a mixture, `packed` is the one Gaussian with the same moments."""

    packed: Tensor
    mixture: Mixture | None = None

    def with_passengers(self, factored: bool, angles: tuple[bool, ...]) -> "State":
        mixture = self.mixture and mixtures.with_passengers(self.mixture, angles)
        return State(smoothing.with_passengers(self.packed, factored), mixture)

    def without_passengers(self) -> "State":
        mixture = self.mixture and self.mixture._replace(packed=smoothing.without_passengers(self.mixture.packed))
        return State(smoothing.without_passengers(self.packed), mixture)

    def unless(self, condition: Tensor, other: "State") -> "State":
        """For each track, `other` where the condition holds."""
        mixture, spare = self.mixture, other.mixture
        if mixture and spare:
            count = mixture.weights.shape[1]
            spare = spare if spare.weights.shape[1] == count else Mixture.of(other.packed, count)
            mixture = Mixture(*(choose(condition, *pair) for pair in zip(spare, mixture, strict=True)))
        return State(choose(condition, other.packed, self.packed), mixture)


def _without(feed: Feed, rejected: Tensor) -> Feed:
    assert feed.z is not None
    return feed._replace(z=feed.z.masked_fill(rejected[:, None], math.nan))


def _iterated(stage: TorchStage, packed: Tensor, feed: Feed, out: Outcome) -> Outcome:
    if stage.stage.measures and stage.options.iterations > 1 and not stage.linearise.is_exact:
        return iterated_update(stage, packed, feed, out)
    return out


def advance(stage: TorchStage, state: State, feed: Feed) -> tuple[State, Outcome]:
    """The new belief, and the outcome, whose `outside` says where the reading was rejected."""
    if state.mixture:
        return _advance_mixture(stage, state.mixture, feed)
    out = stage(state.packed, feed)
    rejected = out.outside
    if rejected is not None and (rejected.device.type != "cpu" or rejected.any()):
        feed = _without(feed, rejected)
        out = stage(state.packed, feed)
    out = _iterated(stage, state.packed, feed, out)._replace(outside=rejected)
    return State(out.packed), out


def _advance_mixture(stage: TorchStage, start: Mixture, given: Feed, gated: bool = True) -> tuple[State, Outcome]:
    """A predict leaves its parts apart, so that the reading can choose among them."""
    info, options = stage.stage, stage.options

    def merged(mixture: Mixture) -> Mixture:
        return mixtures.merge(mixture, options.components, info.state_size, info.state_angles)

    mixture = start if stage.linearise.is_exact else mixtures.split(stage, merged(start), given)
    weights, shape = mixture.weights, mixture.weights.shape
    packed, feed, rejected = mixture.packed.flatten(0, 1), mixtures.each_component(given, shape[1]), None
    out = stage(packed, feed)
    if gated and out.outside is not None and options.gate is not None:  # it passes if enough of the weight lets it
        rejected = (weights * ~out.outside.view(shape)).sum(1) < min(0.5, 1 - options.gate)
        if rejected.device.type != "cpu" or rejected.any():
            state, out = _advance_mixture(stage, start, _without(given, rejected), gated=False)
            return state, out._replace(outside=rejected)
    out = _iterated(stage, packed, feed, out)
    z_mean = z_cov = None
    if out.z_mean is not None and out.z_cov is not None:
        predicted = Mixture(weights, pack(out.z_mean, out.z_cov).unflatten(0, shape))
        z_mean, z_cov = unpack(mixtures.collapse(predicted, info.angles))
    scores = weights.clamp(min=torch.finfo(weights.dtype).tiny).log() + out.log_likelihood.view(shape)
    mixture = Mixture(scores.softmax(1), out.packed.unflatten(0, shape))
    mixture = merged(mixture) if info.measures else mixture
    log_likelihood = scores.logsumexp(1) * (out.log_likelihood.view(shape) != 0).any(1)
    whole, failure = mixtures.collapse(mixture, info.state_angles), out.failure.view(shape).amax(1)
    return State(whole, mixture), Outcome(whole, log_likelihood, failure, rejected, z_mean, z_cov)
