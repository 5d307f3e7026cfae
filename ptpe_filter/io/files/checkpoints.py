"""A running filter's own state to and from its description."""

import dataclasses
import typing
from typing import Any

import numpy as np
from torch import Tensor

from ...arrays import Kind, as_tensor, require_finite
from ...estimation import arguments
from ...estimation.belief import Belief, unpack
from ...estimation.lag import Moment
from ...estimation.mixtures import Mixture
from ...model.state_space import StateSpaceModel
from ...filters.online import KalmanFilter
from ...estimation.stages import Inputs
from ...estimation.steps import Call
from ...estimation.torch_step import State
from ...moments.methods import Method
from . import schema
from .container import Tensors
from .programs import require

_METHODS = {kind.__name__: kind for kind in typing.get_args(Method)}
_ARRAYS = ("h", "u", "dt", "z", "noise")  # of a call


def last_inputs(kf: KalmanFilter) -> Inputs:
    """u (..., k) and dt (...) of the last predict."""
    u = None if kf._u is None else arguments.step_vector(kf._u, "u", Kind(True), kf._batch)
    return Inputs(u, None if kf._dt is None else as_tensor(kf._dt, "dt"))


class FilterWriter:
    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    def describe(self, kf: KalmanFilter) -> schema.Filter:
        options, rejected = kf._options, kf._rejected
        if type(options.method) not in _METHODS.values():
            raise ValueError(f"its method is of a class of its own, {type(options.method).__name__}")
        settings = dataclasses.asdict(options.method)
        moments = tuple(self._moment(moment, f"past.{i}") for i, moment in enumerate(kf._moments))
        return schema.Filter(
            method=schema.Method(type(options.method).__name__, {k: np.array(v).item() for k, v in settings.items()}),
            engine=kf._steps._wanted,  # type: ignore[arg-type]
            belief=self._belief(kf._state, "belief"),
            factored=kf._factored,
            log_likelihood=self._put("log_likelihood", kf._log_likelihood),
            rejected={sensor: self._put(f"rejected.{i}", flag) for i, (sensor, flag) in enumerate(rejected.items())}
            if isinstance(rejected, dict)
            else self._put("rejected", rejected),
            gate=options.gate and float(options.gate),
            iterations=int(options.iterations),
            components=int(options.components),
            lag=int(kf._lag),
            differentiable=bool(options.differentiable),
            u=self._put("u", last_inputs(kf).u),
            dt=self._put("dt", kf._dt),
            past=schema.Past(moments, self._belief(kf._riding, "riding")) if moments else None,
        )

    def _put(self, name: str, value: Any) -> Any:
        return None if value is None else self.tensors.put(f"filter.{name}", as_tensor(value, name))

    def _belief(self, state: State, name: str) -> schema.Belief:
        parts = state.mixture and tuple(self._put(f"{name}.{key}", x) for key, x in state.mixture._asdict().items())
        return schema.Belief(self._put(name, state.packed), parts)

    def _moment(self, moment: Moment, name: str) -> schema.Moment:
        if any(callable(call.h) or isinstance(call.h, str) for call in moment.calls):
            raise ValueError("its lag remembers an update with a function as h=: give that to the model, as a sensor")
        calls = tuple(
            schema.Call(call.role, call.sensor, *(self._put(f"{name}.{i}.{k}", getattr(call, k)) for k in _ARRAYS))  # type: ignore[arg-type]
            for i, call in enumerate(moment.calls)
        )
        joint, total = self._put(f"{name}.joint", moment.joint), self._put(f"{name}.total", moment.log_likelihood)
        return schema.Moment(self._belief(moment.before, f"{name}.before"), calls, joint, total)


class FilterReader:
    def __init__(self, saved: schema.Filter, model: StateSpaceModel, tensors: Tensors) -> None:
        require(saved.method.name in _METHODS, f"this release has no method {saved.method.name!r}")
        options = {key: getattr(saved, key) for key in ("gate", "iterations", "components", "lag", "differentiable")}
        self.kf = KalmanFilter(model, _METHODS[saved.method.name](**saved.method.settings), saved.engine, **options)
        self.saved, self.tensors = saved, tensors
        self.shape = tuple(tensors.real(saved.belief.packed).shape)
        self.batch = self.shape[:-2]

    def restore(self, whole_size: int) -> KalmanFilter:
        """`whole_size` counts the model's states and its hidden ones."""
        saved, kf = self.saved, self.kf
        size = kf._size if self.shape[-1:] == (kf._size,) else whole_size
        state = self._belief(saved.belief, size)
        if saved.u is not None:
            kf._u = require_finite(
                arguments.step_vector(self._array(saved.u), "u", Kind(True), self.batch), "u"
            ).numpy()
        if saved.dt is not None:
            kf._dt = self._per_track(saved.dt, "dt")
            arguments.time_steps(kf._dt, Kind(True))
        kf.belief = Belief._of(state.packed, saved.factored, False, state.mixture)
        if saved.past:
            require(len(saved.past.moments) <= saved.lag + 1 > 1, f"it remembers more steps than lag={saved.lag} holds")
            require(size == kf._packed.shape[-1], "its past steps lack the hidden state")
            kf._riding = self._belief(saved.past.riding, 2 * size)
            kf._moments = tuple(self._moment(moment, size) for moment in saved.past.moments)
            if saved.factored != kf._factored:  # from a GPU, whose records have another form: make them again
                moments = kf._moments
                kf.belief = Belief._of(moments[0].before.packed, saved.factored, False, moments[0].before.mixture)
                for call in (call for moment in moments for call in moment.calls):
                    kf._take(call)
        kf._log_likelihood = self._per_track(saved.log_likelihood, "log_likelihood")
        if isinstance(saved.rejected, dict):
            kf.model._require_sensors(saved.rejected, "rejected")
            kf._rejected = {sensor: self._per_track(key, "rejected") != 0 for sensor, key in saved.rejected.items()}
        else:
            kf._rejected = self._per_track(saved.rejected, "rejected") != 0
        return kf

    def _array(self, name: schema.Name | None) -> np.ndarray | None:
        return None if name is None else self.tensors.real(name).numpy().copy()

    def _per_track(self, name: schema.Name, what: str) -> Any:
        value = self.tensors.real(name)
        arguments.require_within(value.shape, self.batch, what)
        return value.clone() if value.ndim else float(value)

    def _packed(self, name: schema.Name, leading: tuple[int, ...], size: int) -> Tensor:
        packed, shape = require_finite(self.tensors.real(name), "a belief"), (*leading, size + 1, size)
        require(packed.shape == shape, f"the belief {name!r} must have shape {shape}, got {tuple(packed.shape)}")
        require(not (self.saved.factored and unpack(packed)[1].triu(1).any()), "a factor must be lower triangular")
        return packed.to(self.kf._kind.dtype)

    def _belief(self, saved: schema.Belief, size: int) -> State:
        packed, count = self._packed(saved.packed, self.batch, size), self.saved.components
        require((saved.mixture is None) == (count == 1), "a belief must be a mixture exactly if there are components")
        if saved.mixture is None:
            return State(packed)
        weights = self.tensors.real(saved.mixture[0]).to(packed)
        require(
            weights.shape in ((*self.batch, count), (*self.batch, 3 * count))
            and (weights >= 0).all()
            and ((weights.sum(-1) - 1).abs() < 1e-3).all(),
            f"a mixture must have {count} or {3 * count} weights for each track, which add up to 1",
        )
        return State(packed, Mixture(weights, self._packed(saved.mixture[1], tuple(weights.shape), size)))

    def _moment(self, saved: schema.Moment, size: int) -> Moment:
        """The calls are checked as any others are, if they are ever run again."""
        for call in saved.calls:
            sensors = call.role == "h" and self.kf.model._sensors
            require(call.sensor in (sensors or [None]), f"a past call is for the unknown sensor {call.sensor!r}")
            require(call.h is None or (call.role == "h" and not sensors), "a past call cannot have an h of its own")
        calls = (Call(c.role, c.sensor, *(self._array(getattr(c, key)) for key in _ARRAYS)) for c in saved.calls)
        joint, total = self._packed(saved.joint, self.batch, 2 * size), self._per_track(saved.log_likelihood, "total")
        return Moment(self._belief(saved.before, size), tuple(calls), joint, total)
