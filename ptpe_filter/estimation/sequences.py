"""Filter and smooth whole sequences."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..arrays import Array, ArrayLike, Kind, broadcast_batches, flatten_batch, require_finite
from ..native.kernels import check_engine, choose_engine
from ..transforms.linearise import warn_if_fallback
from ..transforms.methods import Method, resolve_method
from . import engines, readings
from .belief import Belief
from .job import Job
from .model import StateSpaceModel
from .stages import Inputs, Stage, Stager, label, noises


@dataclass(frozen=True, eq=False)
class Track:
    """The estimates along a sequence. Where tracks differ in length, steps past a track's end hold NaN.

    Attributes:
        mean: (..., T, n)
        cov: (..., T, n, n)
        log_likelihood: (...), the sum over steps of log p(z[t] | z[:t]).
        final: The belief after the last step, hidden state included. Pass it as `start` to go on from there.
    """

    mean: Array
    cov: Array
    log_likelihood: Array
    final: Belief


def filter(
    model: StateSpaceModel,
    z: ArrayLike,
    u: ArrayLike = None,
    *,
    dt: ArrayLike = None,
    method: str | Method = "ptpe",
    engine: str = "auto",
    start: Belief | None = None,
    Q: ArrayLike = None,
    R: ArrayLike = None,
    differentiable: bool = False,
) -> Track:
    """Estimate each `x[t]` from `z[:t + 1]`. Each step predicts with `u[t]` and `dt[t]`, then updates with `z[t]`.

    Leading axes are independent tracks, and broadcast. Results follow the type of `z`.

    Args:
        model: The model.
        z: Readings (..., T, m), NaN where missing; or a list of tracks (T_i, m); or a dict of these by sensor name.
        u: Known inputs (..., T, k).
        dt: The time step, or one for each step, (..., T).
        method: "ptpe", "ekf", "ukf", "ckf", "monte-carlo", or a `PTPE`, `UKF` or `MonteCarlo` object.
        engine: "native", "torch", or "auto" for native wherever it can run.
        start: The belief before the first step, in place of `x0` and `P0`.
        Q: In place of the model's: one covariance, or one for each step, (..., T, n, n).
        R: Likewise, (..., T, m, m), or a dict by sensor name.
        differentiable: Keep the graph, and return tensors.
    """
    with engines.gradients(differentiable):
        return _estimate(model, z, u, dt, resolve_method(method), engine, start, Q, R, differentiable, smooth=False)


def smooth(
    model: StateSpaceModel,
    z: ArrayLike,
    u: ArrayLike = None,
    *,
    dt: ArrayLike = None,
    method: str | Method = "ptpe",
    engine: str = "auto",
    start: Belief | None = None,
    Q: ArrayLike = None,
    R: ArrayLike = None,
    differentiable: bool = False,
) -> Track:
    """Estimate each `x[t]` from all of `z`, by a Rauch-Tung-Striebel pass over the filter's linearisations.

    The arguments are those of `filter`, and so are the result's `log_likelihood` and `final`.
    """
    with engines.gradients(differentiable):
        return _estimate(model, z, u, dt, resolve_method(method), engine, start, Q, R, differentiable, smooth=True)


def _inputs(u: Any, dt: Any, kind: Kind, steps: int, lengths: list[int] | None) -> Inputs:
    if u is not None:
        given = require_finite(kind.take(readings.pad_tracks(u, "u", kind, lengths), "u"), "u")
        u = given if given.ndim > 1 else given.reshape(-1, 1)
        readings.require_steps(u, "u", steps, -2, given.shape)
    if dt is not None:
        dt = readings.time_steps(readings.pad_tracks(dt, "dt", kind, lengths), kind)
        readings.require_steps(dt, "dt", steps, -2, dt.shape[:-1])
    if u is not None and dt is not None:
        broadcast_batches({"u": u.shape[:-2], "dt": dt.shape[:-2]})
    return Inputs(u, dt)


def _log(z: Any, name: str, kind: Kind, lengths: list[int] | None) -> Tensor:
    log = require_finite(kind.take(readings.pad_tracks(z, name, kind, lengths), name), name, missing=True)
    if not log.ndim:
        raise ValueError(f"{name} must have shape (..., T, m), got ()")
    return log


def _shaped(log: Tensor, name: str, stage: Stage, steps: int) -> Tensor:
    shaped = log if log.ndim > 1 else log.reshape(len(log), 1 if len(log) else stage.size)
    if shaped.shape[-2:] != (steps, stage.size):
        raise ValueError(
            f"{name} must have shape (..., T, {stage.size}) to match {stage.function.name}"
            + (f", with T = {steps} as for the other sensors (see `align`)" if shaped.shape[-2] != steps else "")
            + f", got {tuple(log.shape)}"
        )
    return shaped


def _estimate(
    model: StateSpaceModel,
    z: Any,
    u: Any,
    dt: Any,
    method: Method,
    engine: str,
    start: Belief | None,
    Q: Any,
    R: Any,
    differentiable: bool,
    *,
    smooth: bool,
) -> Track:
    readings.require_model(model)
    check_engine(engine)
    if not (sensors := readings.by_sensor(model, z, R)):
        raise ValueError("z must name at least one sensor")
    kind, lengths = Kind.of(sensors[0][1], "z"), readings.ragged_lengths(sensors[0][1])
    kind = kind._replace(numpy=kind.numpy and not differentiable)
    logs = {sensor: _log(own, label("z", sensor), kind, lengths) for sensor, own, _ in sensors}
    first = next(iter(logs.values()))
    steps, factored = first.shape[-2 if first.ndim > 1 else 0], engines.is_factored(kind, differentiable)
    inputs, packed = _inputs(u, dt, kind, steps, lengths), engines.first_belief(model, start, kind, factored)
    stager = Stager(model, packed[..., 0, :], inputs)

    stages, parts = [], []
    batches = {"the starting belief": packed.shape[:-2]}
    batches |= {name: x.shape[:-2] for name, x in inputs._asdict().items() if x is not None}
    for role, sensor, given in [("f", None, Q), *(("h", sensor, noise) for sensor, _, noise in sensors)]:
        stage, log = stager.stage(role, sensor, own_noise=given is None), None
        added, on_input = noises(
            model, stage, kind, readings.pad_tracks(given, stage.noise_name, kind, lengths, axes=3)
        )
        if added is not None and given is not None:
            readings.require_steps(added, stage.noise_name, steps, -3, added.shape)
        elif added is not None:
            added = added[..., None, :, :]  # the model's own leading axes are tracks
        if stage.measures:
            log = _shaped(logs[sensor], label("z", sensor), stage, steps)
            batches[label("z", sensor)] = log.shape[:-2]
        batches |= {} if added is None else {stage.noise_name: added.shape[:-3]}
        batches |= {} if on_input is None else {"input_noise": on_input.shape[:-2]}
        stages.append(stage)
        parts.append((stage.known(inputs, packed), log, added, None if on_input is None else on_input[..., None, :, :]))

    engine = choose_engine(engine, kind, differentiable, [function for stage in stages for function in stage.functions])
    for stage in stages:
        warn_if_fallback(stage.function, method)
    batch, packed = broadcast_batches(batches), engines.with_hidden(packed, stager, "start")
    feeds = [engines.flat_feed(own, batch, steps) for own in parts]
    counts = None if lengths is None else flatten_batch(torch.tensor(lengths, device="cpu"), batch, 0).contiguous()
    job = Job(stages, feeds, method, flatten_batch(packed, batch, 2), factored, steps, batch, counts, smooth)
    mean, cov, log_likelihood, final = (x.reshape((*batch, *x.shape[1:])) for x in engines.run(job, engine))
    return Track(kind.give(mean), kind.give(cov), kind.give(log_likelihood), Belief._of(final, factored, kind.numpy))
