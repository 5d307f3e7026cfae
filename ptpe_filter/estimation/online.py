"""The online filter."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array, ArrayLike, as_covariance, broadcast_batches, flatten_batch, require_finite
from ..native.kernels import choose_engine
from ..transforms.linearise import warn_if_fallback
from ..transforms.methods import Method, resolve_method
from . import engines, readings
from .belief import Belief, leading_cov, pack, unpack, with_leading_cov
from .job import Job
from .model import Sensors, StateSpaceModel, as_map
from .stages import Inputs, Stage, Stager, label, noises
from .stepper import Stepper

_MOST_STEPS = 64

# The role "f" or "h", the sensor, a stand-in for h, and whether each of u, dt and a stand-in for the noise is absent.
Key = tuple[str, str | None, Any, bool, bool, bool]


@dataclass
class _Step:
    stage: Stage
    engine: str
    u_size: int
    entries: list[Any]  # the model's parts when the stage was made
    stepper: Stepper | None = None

    def is_current(self) -> bool:
        return all(key in table and table[key] is item for table, key, item in self.entries) and self.stage.is_current()


class KalmanFilter:
    """Filters a model one step at a time. Calls may come in any order, and one that fails changes nothing.

    Results follow the type of the model's `x0`, and leading axes of the model's arrays are independent tracks.

    Args:
        model: The model. Edits to its weights and noises take effect at the next step.
        method: "ptpe", "ekf", "ukf", "ckf", "monte-carlo", or a `PTPE`, `UKF` or `MonteCarlo` object.
        engine: "native", "torch", or "auto" for native wherever it can run.
        differentiable: Keep the graph from step to step, and return tensors.
    """

    def __init__(
        self,
        model: StateSpaceModel,
        method: str | Method = "ptpe",
        engine: str = "auto",
        *,
        differentiable: bool = False,
    ) -> None:
        readings.require_model(model)
        self._model, self._method, self._differentiable = model, resolve_method(method), differentiable
        self._kind = model._kind._replace(numpy=model._kind.numpy and not differentiable)
        self._wanted_engine, self._engine = engine, choose_engine(engine, self._kind, differentiable)
        self._size, self._factored = model._size, engines.is_factored(self._kind, differentiable)
        self._named, self._warned = bool(model._sensors), set[str]()
        self._u = self._dt = None
        self._log_likelihood: Any = 0.0
        with engines.gradients(differentiable):
            packed = engines.first_belief(model, None, self._kind, self._factored)
            batches = {name: part.shape[:-2] for name, part in self._noise_tensors()} | {"x0": packed.shape[:-2]}
            self._keep(packed.expand(*broadcast_batches(batches), -1, -1))
        self.recapture()

    def recapture(self) -> None:
        """Capture `f` and `h` again. Needed only after changing a plain Python attribute or a closure's variable."""
        self._forget()
        stager = Stager(self._model, self._tensor()[..., 0, :], Inputs())
        for role, sensor in [("f", None), *(("h", name) for name in self._model._sensors or [None])]:
            if not stager.takes_inputs(role, sensor):  # the others have to wait for u or dt
                with engines.gradients(self._differentiable):
                    self._step_for((role, sensor, None, True, True, True), Inputs(), stager)

    def _forget(self) -> None:
        self._steps: dict[Key, _Step] = {}
        self._quick: dict[Key, Stepper] = {}
        self._stand_ins: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_steps": {}, "_quick": {}, "_stand_ins": {}}

    # Steps

    def predict(self, u: ArrayLike = None, *, dt: ArrayLike = None, Q: ArrayLike = None) -> None:
        """Advance the belief by one step.

        Args:
            u: The known input (..., k).
            dt: The time step, for an `f` or `Q` that takes one.
            Q: In place of the model's, for this step.
        """
        if u is not None:
            u = _own(u)
        self._advance(("f", None, None, u is None, dt is None, Q is None), u, dt, None, Q)
        self._u, self._dt = u, dt if dt is None else _own(dt)

    def update(self, z: ArrayLike, *, u: ArrayLike = None, R: ArrayLike = None, h: Any = None) -> None:
        """Condition the belief on a reading.

        Args:
            z: The reading (..., m), NaN where missing, or None. With named sensors, a dict of those that reported.
            u: The input that `h` sees. By default, that of the last `predict`.
            R: In place of the model's, for this reading.
            h: In place of the model's, for this reading: a matrix, a module or a function.
        """
        if u is None:
            u = self._u
        if h is not None:
            if self._named:
                raise ValueError("h cannot stand in for named sensors: add it to the model's")
            h = self._stand_in(h)
        if not self._named and type(z) is not dict:
            self._log_likelihood = self._advance(
                ("h", None, h, u is None, self._dt is None, R is None), u, self._dt, z, R
            )
            return
        before, total = self._packed, 0.0
        try:
            for sensor, own, noise in readings.by_sensor(self._model, {} if z is None else z, R):
                key = ("h", sensor, None, u is None, self._dt is None, noise is None)
                total = total + self._advance(key, u, self._dt, own, noise)
        except BaseException:
            self._packed = before
            raise
        self._log_likelihood = total

    def _advance(self, key: Key, u: Any, dt: Any, z: Any, noise: Any) -> Any:
        if quick := self._quick.get(key):
            packed = np.empty_like(self._packed)
            if type(z) is Tensor or type(u) is Tensor:
                z, u = _plain(z), _plain(u)
            if (log_likelihood := quick.step(self._packed, packed, u, dt, z, noise)) is not None:
                self._packed = packed
                return log_likelihood
        before = self._packed
        try:
            with engines.gradients(self._differentiable):
                return self._advance_in_general(key, u, dt, z, noise)
        except BaseException:
            self._packed = before
            raise

    def _advance_in_general(self, key: Key, u: Any, dt: Any, z: Any, noise: Any) -> Any:
        kind, batch = self._kind, self._batch
        inputs = Inputs(
            None if u is None else require_finite(readings.step_vector(u, "u", kind, batch), "u"),
            None if dt is None else readings.time_steps(dt, kind),
        )
        if inputs.dt is not None:
            readings.require_within(inputs.dt.shape[:-1], batch, "dt")
        step = self._step_for(key, inputs)
        stage, packed = step.stage, self._tensor()
        if stage.measures:
            name = label("z", stage.sensor)
            z = readings.step_vector(np.full(stage.size, np.nan) if z is None else z, name, kind, batch, stage.size)
            require_finite(z, name, missing=True)
        known, covs = stage.known(inputs, packed), noises(self._model, stage, kind, noise)
        for name, cov in zip((stage.noise_name, "input_noise"), covs, strict=True):
            readings.require_within(() if cov is None else cov.shape[:-2], batch, name)
        if step.engine == "native" and not batch:
            stepper, result = self._stepper_for(key, step, covs), np.empty_like(self._packed)
            given = (known, None) if stepper.hosted else (inputs.u, None if inputs.dt is None else float(inputs.dt))
            own = None if noise is None else covs[0]
            if (log_likelihood := stepper.step(self._packed, result, *map(_plain, (*given, z, own)))) is not None:
                self._packed = result
                return log_likelihood
        timed = [
            None if x is None else x.unsqueeze(-1 - axes)
            for x, axes in zip((known, z, *covs), (1, 1, 2, 2), strict=True)
        ]
        feed, start = engines.flat_feed(timed, batch, 1), flatten_batch(packed, batch, 2)
        out = engines.run(Job([stage], [feed], self._method, start, self._factored, 1, batch, online=True), step.engine)
        self._keep(out.final.reshape(packed.shape))
        return out.log_likelihood.reshape(batch)

    def _step_for(self, key: Key, inputs: Inputs, stager: Stager | None = None) -> _Step:
        """The stage, made anew if the model has changed. Hidden states join the belief once their sizes are known."""
        step, u_size = self._steps.get(key), 0 if inputs.u is None else inputs.u.shape[-1]
        if step and step.u_size != u_size and any("u" in part.roles for part in step.stage.parts):
            raise ValueError(f"u must have {step.u_size} values as before, got {u_size}")
        fits = step and step.stage.hidden_start + step.stage.hidden_size <= self._packed.shape[-1]
        if step and fits and step.u_size == u_size and step.is_current():
            return step
        role, sensor, h, _, _, own_noise = key
        stager = stager or Stager(self._model, self._tensor()[..., 0, :], inputs)
        stage = stager.stage(role, sensor, h=h, own_noise=own_noise)
        engine = choose_engine(
            self._wanted_engine if self._engine == "native" else "torch", self._kind, False, stage.functions
        )
        if stage.function.obstacle not in self._warned:
            warn_if_fallback(stage.function, self._method)
            self._warned.add(stage.function.obstacle)
        if stage.hidden_size or stager.can_size_hidden():
            self._keep(engines.with_hidden(self._tensor(), stager, "the belief"))
        if len(self._steps) >= _MOST_STEPS:
            self._steps.clear()
            self._quick.clear()
        self._quick.pop(key, None)
        self._steps[key] = _Step(stage, engine, u_size, self._model._entries())
        return self._steps[key]

    def _stepper_for(self, key: Key, step: _Step, covs: tuple[Tensor | None, Tensor | None]) -> Stepper:
        if step.stepper is None or step.stepper.size != self._packed.shape[-1] or not step.stepper.is_current():
            watched = [part for _, part in self._noise_tensors()]
            step.stepper = Stepper(step.stage, self._method, self._tensor(), step.u_size, covs, step.entries, watched)
        if not step.stepper.hosted:
            self._quick[key] = step.stepper
        return step.stepper

    def _stand_in(self, h: Any) -> Any:
        """One object for all equal callables and for all matrices of one shape, so that it is captured only once."""
        if len(self._stand_ins) >= _MOST_STEPS:
            self._stand_ins.clear()
        if callable(h):
            return self._stand_ins.setdefault(h, h) if isinstance(h, Hashable) else _Identified(h)
        matrix = as_map(h, "h")
        if self._differentiable:
            return matrix
        with torch.inference_mode(False), torch.no_grad():
            return self._stand_ins.setdefault(matrix.shape, torch.empty(matrix.shape, dtype=torch.float64)).copy_(
                matrix
            )

    def _noise_tensors(self) -> list[tuple[str, Tensor]]:
        parts = {name: self._model._raw(name) for name in ("Q", "R", "input_noise")}
        parts |= {label("R", key): part for key, part in parts["R"].items()} if isinstance(parts["R"], Sensors) else {}
        return [(name, part) for name, part in parts.items() if isinstance(part, Tensor)]

    # The belief. It is replaced at each step and never written to, and is a NumPy array where it is factored.

    def _tensor(self) -> Tensor:
        return torch.from_numpy(self._packed) if self._factored else self._packed

    def _keep(self, packed: Tensor) -> None:
        self._packed: Any = packed.detach().contiguous().numpy() if self._factored else packed

    @property
    def _batch(self) -> tuple[int, ...]:
        return tuple(self._packed.shape[:-2])

    @property
    def model(self) -> StateSpaceModel:
        return self._model

    @property
    def engine(self) -> str:
        """ "native", or "torch" if any step needs it. A function of `u` or `dt` counts once it has first run."""
        return "torch" if any(step.engine == "torch" for step in self._steps.values()) else self._engine

    @property
    def log_likelihood(self) -> Array:
        """log p(z) of the last update, (...). A missing reading gives 0."""
        if self._kind.numpy and type(self._log_likelihood) is float and self._packed.ndim == 2:
            return self._log_likelihood
        return self._kind.give(self._kind.take(self._log_likelihood, "").expand(self._batch).clone())

    @property
    def x(self) -> Array:
        """A copy of the mean (..., n). Assign to change it."""
        if self._kind.numpy:
            return self._packed[..., 0, : self._size].copy()
        return self._tensor()[..., 0, : self._size].clone()

    @x.setter
    def x(self, value: ArrayLike) -> None:
        with engines.gradients(self._differentiable):
            x = require_finite(readings.step_vector(value, "x", self._kind, self._batch, self._size), "x")
            mean, spread = unpack(self._tensor())
            self._keep(pack(torch.cat([x.expand(*self._batch, -1), mean[..., self._size :]], -1), spread))

    @property
    def P(self) -> Array:
        """A copy of the covariance (..., n, n). Assigning it keeps the hidden state's distribution given `x`."""
        if self._kind.numpy:
            root = self._packed[..., 1 : 1 + self._size, : self._size]
            return root @ root.swapaxes(-1, -2)
        return leading_cov(self._tensor()[..., 1:, :], self._size, self._factored)

    @P.setter
    def P(self, value: ArrayLike) -> None:
        with engines.gradients(self._differentiable):
            cov = as_covariance(value, self._size, "P", self._kind)
            readings.require_within(cov.shape[:-2], self._batch, "P")
            self._keep(with_leading_cov(self._tensor(), cov, self._factored))

    @property
    def belief(self) -> Belief:
        """The whole Gaussian, hidden state included. Assigning one over `x` alone restarts the hidden state."""
        return Belief._of(self._tensor(), self._factored, self._kind.numpy)

    @belief.setter
    def belief(self, value: Belief) -> None:
        if value is None:
            raise TypeError("belief must be a Belief, got None")
        with engines.gradients(self._differentiable):
            packed = engines.first_belief(self._model, value, self._kind, self._factored, "belief")
            if packed.shape[-1] != self._packed.shape[-1]:
                u = None if self._u is None else readings.step_vector(self._u, "u", self._kind, self._batch)
                dt = None if self._dt is None else readings.time_steps(self._dt, self._kind)
                stager = Stager(self._model, packed[..., 0, :], Inputs(u, dt))
                packed = engines.with_hidden(packed, stager, "belief") if stager.can_size_hidden() else packed
                self._steps.clear()
                self._quick.clear()
            self._keep(packed)


class _Identified:
    """Makes a callable that cannot be hashed usable in a key."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def _own(value: Any) -> Any:
    """A copy, for the next update to see even if the caller edits theirs."""
    if type(value) is np.ndarray:
        return value.copy()
    if type(value) is float:
        return value
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def _plain(value: Any) -> Any:
    return (
        value.detach().numpy()
        if isinstance(value, Tensor) and value.is_cpu and value.dtype != torch.bfloat16
        else value
    )
