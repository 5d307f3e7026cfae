"""A running filter's own state to and from its description."""

import dataclasses
import typing

import numpy as np
import torch

from ..arrays import Kind, as_tensor, require_finite
from ..estimation import readings
from ..estimation.belief import Belief, unpack
from ..estimation.model import StateSpaceModel
from ..estimation.online import KalmanFilter
from ..estimation.stages import Inputs
from ..transforms.methods import Method
from . import schema
from .container import Tensors
from .programs import require

_METHODS = {kind.__name__: kind for kind in typing.get_args(Method)}


def last_inputs(kf: KalmanFilter) -> Inputs:
    """u (..., k) and dt (...) of the last predict."""
    u = None if kf._u is None else readings.step_vector(kf._u, "u", Kind(True), kf._batch)
    return Inputs(u, None if kf._dt is None else as_tensor(kf._dt, "dt"))


def describe(kf: KalmanFilter, tensors: Tensors) -> schema.Filter:
    if type(kf._method) not in _METHODS.values():
        raise TypeError(f"a filter with a method of its own, {type(kf._method).__name__}, cannot be saved")
    settings = {k: v.item() if isinstance(v, np.generic) else v for k, v in dataclasses.asdict(kf._method).items()}
    u, dt = (None if x is None else tensors.put(f"filter.{role}", x) for role, x in last_inputs(kf)._asdict().items())
    return schema.Filter(
        method=schema.Method(type(kf._method).__name__, settings),
        engine=kf._wanted_engine,  # type: ignore[arg-type]
        belief=tensors.put("filter.belief", kf._tensor()),
        factored=kf._factored,
        log_likelihood=tensors.put("filter.log_likelihood", as_tensor(kf.log_likelihood, "log_likelihood")),
        differentiable=bool(kf._differentiable),
        u=u,
        dt=dt,
    )


def restore(saved: schema.Filter, model: StateSpaceModel, whole_size: int, tensors: Tensors) -> KalmanFilter:
    """`whole_size` counts the model's states and its hidden ones."""
    require(saved.method.name in _METHODS, f"this release has no method {saved.method.name!r}")
    packed = require_finite(tensors.real(saved.belief), "the belief")
    size, batch = packed.shape[-1] if packed.ndim else 0, tuple(packed.shape[:-2])
    require(
        size in (model._size, whole_size) and packed.shape[-2:] == (size + 1, size),
        f"the belief must have shape (..., {whole_size + 1}, {whole_size}), got {tuple(packed.shape)}",
    )
    require(not (saved.factored and unpack(packed)[1].triu(1).any()), "the belief's factor must be lower triangular")
    method = _METHODS[saved.method.name](**saved.method.settings)
    kf = KalmanFilter(model, method, saved.engine, differentiable=saved.differentiable)
    if saved.u is not None:
        u = require_finite(readings.step_vector(tensors.real(saved.u), "u", Kind(True), batch), "u")
        kf._u = u.numpy().copy()  # type: ignore[assignment]
    if saved.dt is not None:
        dt = readings.time_steps(tensors.real(saved.dt), Kind(True))[..., 0]
        readings.require_within(dt.shape, batch, "dt")
        kf._dt = dt.numpy().copy() if dt.ndim else float(dt)  # type: ignore[assignment]
    kf.belief = Belief._of(packed, saved.factored, False)
    log_likelihood = tensors.real(saved.log_likelihood).to(torch.float64)
    readings.require_within(log_likelihood.shape, batch, "log_likelihood")
    kf._log_likelihood = log_likelihood if batch else float(log_likelihood)
    return kf
