"""Filter and smooth whole sequences."""

from typing import Any

import torch
from torch import Tensor

from ..arrays import ArrayLike, Kind, broadcast_batches, flatten_batch, require_finite
from ..moments.linearise import warn_if_fallback
from ..moments.methods import Method, resolve_method
from ..native.kernels import check_engine, choose_engine
from . import arguments, engines
from .belief import Belief
from .job import Job
from .model import StateSpaceModel
from .options import Options
from .stages import Inputs, Stage, Stager, label, noises
from .track import Track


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
    gate: float | None = None,
    iterations: int = 1,
    components: int = 1,
    readings: bool = False,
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
            On the torch engine also "ptpe-full", "ptpe-layerwise", "pl-dnn", or a `Layerwise` or `PLDNN` object.
        engine: "native", "torch", or "auto" for native wherever it can run.
        start: The belief before the first step, in place of `x0` and `P0`.
        Q: In place of the model's: one covariance, or one for each step, (..., T, n, n).
        R: Likewise, (..., T, m, m), or a dict by sensor name.
        gate: Reject a reading outside the region that holds this probability, such as 0.999. See `Track.rejected`.
        iterations: Linearise up to this many times in each update, each time about the last posterior.
        components: Carry this many Gaussians, split where `f` or `h` is too nonlinear for one.
        readings: Also give the prediction of each reading, as `Track.z_mean` and `Track.z_cov`.
        differentiable: Keep the graph, and return tensors.
    """
    options = Options(resolve_method(method), gate, iterations, components, readings, differentiable, engine)
    with engines.gradients(differentiable):
        return _estimate(model, z, u, dt, options, engine, start, Q, R, smooth=False)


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
    gate: float | None = None,
    iterations: int = 1,
    components: int = 1,
    readings: bool = False,
    differentiable: bool = False,
) -> Track:
    """Estimate each `x[t]` from all of `z`, by a Rauch-Tung-Striebel pass over the filter's linearisations.

    The arguments are those of `filter`, and so are the result's `log_likelihood` and `final`. With `iterations`, the
    whole sequence is also linearised again that often, about the smoothed states.
    """
    options = Options(resolve_method(method), gate, iterations, components, readings, differentiable, engine)
    with engines.gradients(differentiable):
        return _estimate(model, z, u, dt, options, engine, start, Q, R, smooth=True)


def _inputs(u: Any, dt: Any, kind: Kind, steps: int, lengths: list[int] | None) -> Inputs:
    if u is not None:
        given = require_finite(kind.take(arguments.pad_tracks(u, "u", kind, lengths), "u"), "u")
        u = given if given.ndim > 1 else given.reshape(-1, 1)
        arguments.require_steps(u, "u", steps, -2, given.shape)
    if dt is not None:
        dt = arguments.time_steps(arguments.pad_tracks(dt, "dt", kind, lengths), kind)
        arguments.require_steps(dt, "dt", steps, -2, dt.shape[:-1])
    if u is not None and dt is not None:
        broadcast_batches({"u": u.shape[:-2], "dt": dt.shape[:-2]})
    return Inputs(u, dt)


def _log(z: Any, name: str, kind: Kind, lengths: list[int] | None) -> Tensor:
    log = require_finite(kind.take(arguments.pad_tracks(z, name, kind, lengths), name), name, missing=True)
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
    options: Options,
    engine: str,
    start: Belief | None,
    Q: Any,
    R: Any,
    *,
    smooth: bool,
) -> Track:
    arguments.require_model(model)
    check_engine(engine)
    if not (sensors := arguments.by_sensor(model, z, R)):
        raise ValueError("z must name at least one sensor")
    kind, lengths = Kind.of(sensors[0][1], "z"), arguments.ragged_lengths(sensors[0][1])
    kind = kind._replace(numpy=kind.numpy and not options.differentiable)
    logs = {sensor: _log(own, label("z", sensor), kind, lengths) for sensor, own, _ in sensors}
    first = next(iter(logs.values()))
    steps, factored = first.shape[-2 if first.ndim > 1 else 0], options.factored(kind)
    if first.ndim < 3 and getattr(dt, "shape", None) == (steps, 1):  # a column beside one track's rows
        dt = kind.take(dt, "dt")[:, 0]
    inputs, state = _inputs(u, dt, kind, steps, lengths), engines.first_state(model, start, kind, options, "start")
    packed = state.packed
    stager = Stager(model, packed[..., 0, :], inputs)
    if inputs.u is not None or inputs.dt is not None:
        stager.warn_of_unused_inputs()

    stages, parts = [], []
    batches = {"the starting belief": packed.shape[:-2]}
    batches |= {name: x.shape[:-2] for name, x in inputs._asdict().items() if x is not None}
    for role, sensor, given in [("f", None, Q), *(("h", sensor, noise) for sensor, _, noise in sensors)]:
        stage, log = stager.stage(role, sensor, own_noise=given is None), None
        added, on_input = noises(
            model, stage, kind, arguments.pad_tracks(given, stage.noise_name, kind, lengths, axes=3)
        )
        if added is not None and given is not None:
            arguments.require_steps(added, stage.noise_name, steps, -3, added.shape)
        elif added is not None:
            added = added[..., None, :, :]  # the model's own leading axes are tracks
        if stage.measures:
            log = _shaped(logs[sensor], label("z", sensor), stage, steps)
            batches[label("z", sensor)] = log.shape[:-2]
        batches |= {} if added is None else {stage.noise_name: added.shape[:-3]}
        batches |= {} if on_input is None else {"input_noise": on_input.shape[:-2]}
        stages.append(stage)
        parts.append((stage.known(inputs, packed), log, added, None if on_input is None else on_input[..., None, :, :]))

    engine = choose_engine(
        engine, kind, options.needs_torch, [function for stage in stages for function in stage.functions]
    )
    for stage in stages:
        warn_if_fallback(stage.function, options.method)
    batch, state = broadcast_batches(batches), engines.with_hidden(state, stager, "start")
    feeds = [engines.flat_feed(own, batch, steps) for own in parts]
    counts = None if lengths is None else flatten_batch(torch.tensor(lengths, device="cpu"), batch, 0).contiguous()
    job = Job(stages, feeds, options, engines.flat_state(state, batch), factored, steps, batch, counts, smooth)
    out = engines.unflatten(engines.run(job, engine), batch)
    reports: list[Any] = []
    for field in zip(*out.reports[1:], strict=True):
        named = {stage.sensor: kind.give(x) for stage, x in zip(stages[1:], field, strict=True) if x is not None}
        reports.append(named.get(None, named or None))
    final = Belief._of(out.final.packed, factored, kind.numpy, out.final.mixture)
    return Track(*map(kind.give, out[:3]), final, model.state_names, *reports)  # type: ignore[call-arg]
