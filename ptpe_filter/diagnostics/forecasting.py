"""Run a model forward without readings: as a belief, or as random draws."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import linalg
from ..arrays import Array, ArrayLike, Kind, as_tensor, broadcast_batches, flatten_batch
from ..errors import require_integer, require_memory
from ..estimation import arguments, engines, sequences
from ..estimation.algebra import BAD_NOISE, BAD_OUTPUT, Feed, TorchStage
from ..estimation.belief import Belief, unpack
from ..estimation.job import Job
from ..model.state_space import StateSpaceModel
from ..filters.options import Options
from ..estimation.stages import Stager, noises
from ..estimation.torch_step import State
from ..filters.track import Track
from ..moments.linearise import wrap
from ..moments.methods import EKF

_POINTS = Options(EKF())  # nothing is linearised here


class Simulation(NamedTuple):
    """True states `x` (..., T, n) and readings `z` (..., T, m), the latter in a dict for named sensors."""

    x: Array
    z: Any


class _Horizon:
    """The checked arguments, and the model's stages: the predict, then each sensor."""

    def __init__(self, model: StateSpaceModel, start: Belief | None, steps: int | None, u: Any, dt: Any) -> None:
        arguments.require_model(model)
        self.kind = kind = Kind.of(start.mean, "start") if isinstance(start, Belief) else model._kind
        state = engines.first_state(model, start, kind, _POINTS, "start")
        if arguments.ragged_lengths(u):
            raise ValueError("u must have the same number of steps in every track")
        self.steps = _count_steps(u, dt) if steps is None else steps
        require_integer("steps", self.steps, 0, 2**40)
        self.inputs = sequences._inputs(u, dt, kind, self.steps, None)
        stager = Stager(model, state.packed[..., 0, :], self.inputs)
        self.stages = [stager.stage("f"), *(stager.stage("h", sensor) for sensor in model._sensors or [None])]
        self.packed = engines.with_hidden(state, stager, "start").packed

    def require_room(self, count: int, power: int) -> None:
        size = 8 * count * self.steps * sum(stage.size**power for stage in self.stages)
        require_memory(size, f"{count:,} tracks of {self.steps:,} steps", self.kind.device)

    def by_sensor(self, values: list[Tensor]) -> Any:
        named = {stage.sensor: self.kind.give(value) for stage, value in zip(self.stages[1:], values, strict=True)}
        return named.get(None, named)


def _count_steps(u: Any, dt: Any) -> int:
    counts = [] if u is None else list(as_tensor(u, "u").shape[-2:][:1])
    counts += [] if dt is None else as_tensor(dt, "dt").shape[-1:]
    if not counts:
        raise ValueError("give steps, or else u or dt with an entry for each step")
    return max(counts)


def forecast(
    model: StateSpaceModel,
    start: Belief | None = None,
    steps: int | None = None,
    u: ArrayLike = None,
    *,
    dt: ArrayLike = None,
    **options: Any,
) -> Track:
    """Predict the states and readings that follow a belief. Results follow its type.

    Args:
        model: The model.
        start: Such as `track.final` or `kf.belief`. By default, `x0` and `P0`.
        steps: How many. By default, as many as `u` or `dt` has.
        u: Future inputs (..., T, k). A single step serves for all.
        dt: The time step, or one for each step, (..., T).
        options: For `filter`, such as `method` or `components`.

    Returns:
        A track of the states, whose `z_mean` (..., T, m) and `z_cov` (..., T, m, m) are the readings, noise included.
    """
    with torch.no_grad():
        horizon = _Horizon(model, start, steps, u, dt)
    horizon.require_room(1, 2)
    unread = [horizon.kind.like.new_full((horizon.steps, stage.size), math.nan) for stage in horizon.stages[1:]]
    options["readings"] = True
    return sequences.filter(model, horizon.by_sensor(unread), u, dt=dt, start=start, **options)


@torch.no_grad()
def simulate(
    model: StateSpaceModel,
    steps: int | None = None,
    u: ArrayLike = None,
    *,
    dt: ArrayLike = None,
    runs: int | None = None,
    start: Belief | None = None,
    seed: int | None = None,
) -> Simulation:
    """Draw states and readings from the model itself: `x, z = simulate(model, 100)`.

    The functions run on the drawn points, with no approximation, and states are clipped to the model's bounds.
    Results follow the type of `start`, or else of `x0`.

    Args:
        model: The model.
        steps: How many. By default, as many as `u` or `dt` has.
        u: Known inputs (..., T, k). A single step serves for all.
        dt: The time step, or one for each step, (..., T).
        runs: Add a leading axis of this many independent draws.
        start: A belief whose mean and covariance stand in for `x0` and `P0`.
        seed: The same seed gives the same draws. No global generator is used or changed.
    """
    horizon = _Horizon(model, start, steps, u, dt)
    kind, steps = horizon.kind, horizon.steps
    draw = _Gaussian(seed, kind.like)
    batches: dict[str, Sequence[int]] = {"the starting belief": horizon.packed.shape[:-2]}
    batches |= {name: x.shape[:-2] for name, x in horizon.inputs._asdict().items() if x is not None}
    parts = []
    for stage in horizon.stages:
        covs = dict(zip((stage.noise_name, "input_noise"), noises(model, stage, kind), strict=True))
        batches |= {name: cov.shape[:-2] for name, cov in covs.items() if cov is not None}
        timed = [None if cov is None else cov[..., None, :, :] for cov in covs.values()]
        parts.append((stage.known(horizon.inputs, horizon.packed), None, *timed))
    batch = broadcast_batches(batches)
    if runs is not None:
        require_integer("runs", runs, 1, 2**40)
        batch = (int(runs), *batch)
    horizon.require_room(math.prod(batch), 1)

    feeds = [engines.flat_feed(own, batch, steps) for own in parts]
    job = Job(horizon.stages, feeds, _POINTS, State(flatten_batch(horizon.packed, batch, 2)), True, steps, batch)
    mean, spread = unpack(job.start.packed)
    state = mean + draw(spread if _POINTS.factored(kind) else linalg.factor(spread))
    state[:, : model._size] = _within(state[:, : model._size], model.bounds)
    samplers = [_Sampler(job, index, state, draw) for index in range(len(job.stages))]
    results = [state.new_empty(len(state), steps, stage.size) for stage in job.stages]
    for t in range(steps):
        for sampler, result in zip(samplers, results, strict=True):
            result[:, t] = sampler.step(state, t)
    x, *z = (result.reshape(*batch, *result.shape[1:]) for result in results)
    return Simulation(kind.give(x), horizon.by_sensor(z))


def _within(states: Tensor, bounds: Any) -> Tensor:
    return states if bounds is None else states.clamp(*(states.new_tensor(side) for side in bounds))


class _Gaussian:
    """Draws (batch, n) of zero mean, from factors (batch, n, n) of their covariances."""

    def __init__(self, seed: int | None, like: Tensor) -> None:
        self._generator = torch.Generator(like.device)
        if seed is None:
            self._generator.seed()
        else:
            require_integer("seed", seed, 0, 2**63 - 1)
            self._generator.manual_seed(int(seed))

    def __call__(self, root: Tensor) -> Tensor:
        return (root @ root.new_empty(*root.shape[:-1], 1).normal_(generator=self._generator))[..., 0]


class _Sampler:
    """One stage of a job, run on points."""

    def __init__(self, job: Job, index: int, like: Tensor, draw: _Gaussian) -> None:
        self._job, self._index, self._draw = job, index, draw
        self._runner = TorchStage(job.stages[index], job.options, like, factored=True)
        self._root: Tensor | None = None  # the noise's factor

    def step(self, state: Tensor, t: int) -> Tensor:
        """Draw the stage's output, and advance `state` (batch, N) in place."""
        runner, stage = self._runner, self._runner.stage
        feed = Feed._make(None if x is None else x[:, t] for x in self._job.feeds[self._index])
        if self._root is None or stage.noise or stage.dt_index >= 0:
            noise, good = runner.noise(state, feed)
            self._require(good, BAD_NOISE, t)
            self._root = linalg.factor(noise)
        point = state[:, runner.inputs]
        if feed.input_noise is not None:
            u = feed.known[:, : stage.noisy_size] + self._draw(linalg.factor(feed.input_noise))
            point = torch.cat([point, u], -1)
        known = feed.known[:, stage.noisy_size : stage.known_size]
        out = stage.function.evaluate(runner.linearise.constants, point, known)
        self._require(out.isfinite().all(-1), BAD_OUTPUT, t)
        drawn = wrap(out[:, : stage.size] + self._draw(self._root), stage.angles)
        state[:, runner.inputs[stage.state_size :]] = out[:, stage.size :]
        if not stage.measures:
            state[:, : stage.size] = drawn = _within(drawn, stage.bounds)
        return drawn

    def _require(self, good: Tensor, failure: int, t: int) -> None:
        if not good.all():
            raise self._job.error(failure, self._index, t, int((~good).nonzero()[0]))
