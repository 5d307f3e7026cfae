"""The online filter."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array, ArrayLike, as_covariance, broadcast_batches, require_finite
from ..errors import require_integer
from ..moments.methods import Method, resolve_method
from . import arguments, engines, lag
from .belief import Belief, leading_cov, pack, unpack, with_leading_cov
from .lag import Moment
from .mixtures import Mixture
from .model import StateSpaceModel
from .options import Options
from .stages import Inputs, Stager
from .steps import Call, Step, Steps, plain
from .torch_step import State
from .track import Track


class KalmanFilter:
    """Filters a model one step at a time. Calls may come in any order, and one that fails changes nothing.

    Results follow the type of the model's `x0`, and leading axes of the model's arrays are independent tracks.

    Args:
        model: The model. Edits to its weights and noises take effect at the next step.
        method: "ptpe", "ekf", "ukf", "ckf", "monte-carlo", or a `PTPE`, `UKF` or `MonteCarlo` object.
            On the torch engine also "ptpe-full", "ptpe-layerwise", "pl-dnn", or a `Layerwise` or `PLDNN` object.
        engine: "native", "torch", or "auto" for native wherever it can run.
        gate: Reject a reading outside the region that holds this probability, such as 0.999. See `rejected`.
        iterations: Linearise up to this many times in each update, each time about the last posterior.
        components: Carry this many Gaussians, split where `f` or `h` is too nonlinear for one.
        lag: Remember this many past steps, for `smoothed` and for readings with a `delay`.
        differentiable: Keep the graph from step to step, and return tensors.
    """

    _packed: Any
    _mixture: Mixture | None
    _moments: tuple[Moment, ...]

    def __init__(
        self,
        model: StateSpaceModel,
        method: str | Method = "ptpe",
        engine: str = "auto",
        *,
        gate: float | None = None,
        iterations: int = 1,
        components: int = 1,
        lag: int = 0,
        differentiable: bool = False,
    ) -> None:
        arguments.require_model(model)
        require_integer("lag", lag, 0, 1_000_000)
        self._options = Options(resolve_method(method), gate, iterations, components, False, differentiable, engine)
        self._kind = model._kind._replace(numpy=model._kind.numpy and not differentiable)
        self._steps = Steps(model, self._options, engine, self._kind)
        self._model, self._size, self._lag, self._factored = model, model._size, lag, self._options.factored(self._kind)
        self._simple = not lag and not model._sensors  # an update is then one call, and leaves no record
        self._u: Any = None
        self._dt: Any = None
        self._log_likelihood: Any = 0.0
        self._rejected: Any = False
        with engines.gradients(differentiable):
            state = engines.first_state(model, None, self._kind, self._options, "x0")
            batches = {name: part.shape[:-2] for name, part in model._noise_tensors().items()}
            self._restart(state.packed.expand(*broadcast_batches(batches | {"x0": state.packed.shape[:-2]}), -1, -1))
        self.recapture()

    def recapture(self) -> None:
        """Capture `f` and `h` again. Needed only after changing a plain Python attribute or a closure's variable."""
        self._steps.forget()
        stager = Stager(self._model, self._state.packed[..., 0, :], Inputs())
        with self._atomically():
            for call in [Call("f"), *(Call("h", name) for name in self._model._sensors or [None])]:
                if not stager.takes_inputs(call.role, call.sensor):  # the others have to wait for u or dt
                    self._prepare(call, Inputs())

    def predict(self, u: ArrayLike = None, *, dt: ArrayLike = None, Q: ArrayLike = None) -> None:
        """Advance the belief by one step.

        Args:
            u: The known input (..., k).
            dt: The time step, for an `f` or `Q` that takes one.
            Q: In place of the model's, for this step.
        """
        if u is not None:
            u = _own(u)
        if self._lag or not self._try_quickly(("f", None, None, u is None, dt is None, Q is None), u, dt, None, Q):
            with self._atomically():
                self._take(Call("f", u=u, dt=dt, noise=Q))
        self._u, self._dt = u, dt if dt is None else _own(dt)

    def update(self, z: ArrayLike, *, u: ArrayLike = None, R: ArrayLike = None, h: Any = None, delay: int = 0) -> None:
        """Condition the belief on a reading.

        Args:
            z: The reading (..., m), NaN where missing, or None. With named sensors, a dict of those that reported.
            u: The input that `h` sees. By default, that of the last `predict`.
            R: In place of the model's, for this reading.
            h: In place of the model's, for this reading: a matrix, a module or a function.
            delay: How many predicts ago the reading was taken, at most `lag`. The steps since then are run again.
        """
        seen, dt = self._u if u is None else u, self._dt
        if self._simple and not delay:
            key = ("h", None, h if h is None else self._steps.stand_in(h), seen is None, dt is None, R is None)
            if self._try_quickly(key, seen, dt, z, R):
                return
        require_integer("delay", delay, 0, 1_000_000)
        if delay and delay >= len(self._moments):
            raise ValueError(
                f"delay is {delay}, and the filter remembers {max(0, len(self._moments) - 1)} of lag={self._lag} steps"
            )
        if h is not None and self._model._sensors:
            raise ValueError("h cannot stand in for named sensors: add it to the model's")
        sensors = arguments.by_sensor(self._model, {} if z is None and self._model._sensors else z, R)
        calls = [Call("h", sensor, h, u if delay else seen, dt, own, noise) for sensor, own, noise in sensors]
        with self._atomically():
            outcomes = self._take_late(calls, delay) if delay else [self._take(call) for call in calls]
        self._log_likelihood = sum((outcome[0] for outcome in outcomes), 0.0)
        rejected = {call.sensor: outcome[1] for call, outcome in zip(calls, outcomes, strict=True)}
        self._rejected = rejected.get(None, rejected)

    def smoothed(self) -> Track:
        """The last `lag + 1` steps, or as many as there have been, each given every reading so far.

        The first is the fixed-lag estimate. Assigning `x`, `P` or `belief` starts the record afresh.
        """
        if not (moments := self._moments):
            raise ValueError("smoothed needs KalmanFilter(..., lag=) and at least one step")
        with engines.gradients(self._options.differentiable):
            mean, cov = engines.unflatten(lag.smoothed(moments, self._model, self._factored), self._batch)
            total = self._per_track(sum(moment.log_likelihood for moment in moments))
        return Track(self._kind.give(mean), self._kind.give(cov), total, self.belief, self._model.state_names)

    # Steps

    def _try_quickly(self, key: Any, u: Any, dt: Any, z: Any, noise: Any) -> bool:
        stepper = self._steps.quick.get(key)
        if stepper is None:
            return False
        packed = np.empty_like(self._packed)
        if type(z) is Tensor or type(u) is Tensor:
            z, u = plain(z), plain(u)
        log_likelihood = stepper.step(self._packed, packed, u, dt, z, noise)
        if log_likelihood is None:
            return False
        self._packed = packed
        if key[0] == "h":
            self._log_likelihood, self._rejected = log_likelihood, stepper.plan.rejected
        return True

    @contextmanager
    def _atomically(self) -> Iterator[None]:
        before = dict(vars(self))
        try:
            with engines.gradients(self._options.differentiable):
                yield
        except BaseException:
            vars(self).update(before)
            raise

    def _prepare(self, call: Call, inputs: Inputs) -> Step:
        """Hidden states join the belief once their sizes are known."""
        step = self._steps.prepare(call, inputs, self._state.packed[..., 0, :])
        if step.stager and step.size != self._packed.shape[-1]:
            self._restart(*engines.with_hidden(self._state, step.stager, "the belief"))
        return step

    def _take(self, call: Call) -> tuple[Any, Any]:
        """Run a call. Gives its log-likelihood, and whether it was rejected."""
        if not self._lag:
            key = (call.role, call.sensor, call.h, call.u is None, call.dt is None, call.noise is None)
            if call.sensor is not None and self._try_quickly(key, call.u, call.dt, call.z, call.noise):
                return self._log_likelihood, self._rejected
        inputs = self._steps.inputs(call.u, call.dt, self._batch)
        step = self._prepare(call, inputs)
        if not self._lag:
            self._state, log_likelihood, rejected = self._steps.run(step, call, inputs, self._state)
            return log_likelihood, rejected
        moments = self._moments
        if call.role == "f" or not moments:
            moments = (*moments[-self._lag :], Moment(self._state))
            flat = engines.flat_state(self._state, self._batch).with_passengers(self._factored, step.stage.state_angles)
            self._riding = engines.unflatten(flat, self._batch)
        self._riding, log_likelihood, rejected = self._steps.run(step, call, inputs, self._riding)
        last, kept = moments[-1], Call(*(part if callable(part) else _own(part) for part in call))
        last = Moment(last.before, (*last.calls, kept), self._riding.packed, last.log_likelihood + log_likelihood)
        self._state, self._moments = self._riding.without_passengers(), (*moments[:-1], last)
        return log_likelihood, rejected

    def _take_late(self, late: Sequence[Call], delay: int) -> list[tuple[Any, Any]]:
        then, *since = self._moments[-delay - 1 :]
        self._state, self._moments = then.before, self._moments[: -delay - 1]
        outcomes = [self._take(call) for call in lag.with_late(then, late)]
        for call in (call for moment in since for call in moment.calls):
            self._take(call)
        return outcomes[len(outcomes) - len(late) :]

    # The belief. It is replaced at each step and never written to, and is a NumPy array where it is factored.

    @property
    def _state(self) -> State:
        return State(torch.from_numpy(self._packed) if self._factored else self._packed, self._mixture)

    @_state.setter
    def _state(self, state: State) -> None:
        self._packed = state.packed.detach().contiguous().numpy() if self._factored else state.packed
        self._mixture = state.mixture

    def _restart(self, packed: Tensor, mixture: Mixture | None = None) -> None:
        """Take a belief that no step led to."""
        count = self._options.components
        self._state = self._riding = State(packed, mixture or (Mixture.of(packed, count) if count > 1 else None))
        self._moments = ()

    @property
    def _batch(self) -> tuple[int, ...]:
        return tuple(self._packed.shape[:-2])

    def _per_track(self, value: Any) -> Array:
        if self._kind.numpy and not isinstance(value, Tensor) and self._packed.ndim == 2:
            return value
        dtype = torch.bool if type(value) is bool else getattr(value, "dtype", self._kind.dtype)
        return self._kind.give(
            torch.as_tensor(value, dtype=dtype, device=self._kind.device).expand(self._batch).clone()
        )

    @property
    def model(self) -> StateSpaceModel:
        return self._model

    @property
    def engine(self) -> str:
        """Either "native", or "torch" if any step needs it. A function of `u` or `dt` counts once it has first run."""
        return self._steps.engine

    @property
    def log_likelihood(self) -> Array:
        """log p(z) of the last update, (...). A missing or rejected reading gives 0."""
        return self._per_track(self._log_likelihood)

    @property
    def rejected(self) -> Any:
        """Whether the gate turned the last update's reading away, (...). With named sensors, a dict."""
        if isinstance(self._rejected, dict):
            return {sensor: self._per_track(flag) for sensor, flag in self._rejected.items()}
        return self._per_track(self._rejected)

    @property
    def x(self) -> Array:
        """A copy of the mean (..., n). Assign to change it."""
        if self._kind.numpy and self._factored:
            return self._packed[..., 0, : self._size].copy()
        return self._kind.give(self._state.packed[..., 0, : self._size].clone())

    @x.setter
    def x(self, value: ArrayLike) -> None:
        with self._atomically():
            x = require_finite(arguments.step_vector(value, "x", self._kind, self._batch, self._size), "x")
            mean, spread = unpack(self._state.packed)
            self._restart(pack(torch.cat([x.expand(*self._batch, -1), mean[..., self._size :]], -1), spread))

    @property
    def P(self) -> Array:
        """A copy of the covariance (..., n, n). Assigning it keeps the hidden state's distribution given `x`."""
        if self._kind.numpy and self._factored:
            root = self._packed[..., 1 : 1 + self._size, : self._size]
            return root @ root.swapaxes(-1, -2)
        return self._kind.give(leading_cov(self._state.packed[..., 1:, :], self._size, self._factored))

    @P.setter
    def P(self, value: ArrayLike) -> None:
        with self._atomically():
            cov = as_covariance(value, self._size, "P", self._kind)
            arguments.require_within(cov.shape[:-2], self._batch, "P")
            self._restart(with_leading_cov(self._state.packed, cov, self._factored))

    @property
    def belief(self) -> Belief:
        """The whole Gaussian, hidden state included. Assigning one over `x` alone restarts the hidden state."""
        return Belief._of(self._state.packed, self._factored, self._kind.numpy, self._mixture)

    @belief.setter
    def belief(self, value: Belief) -> None:
        if value is None:
            raise TypeError("belief must be a Belief, got None")
        with self._atomically():
            state = engines.first_state(self._model, value, self._kind, self._options, "belief")
            if state.packed.shape != self._packed.shape:
                inputs = self._steps.inputs(self._u, self._dt, self._batch)
                stager = Stager(self._model, state.packed[..., 0, :], inputs)
                state = engines.with_hidden(state, stager, "belief") if stager.can_size_hidden() else state
                self._steps.forget()
            self._restart(*state)


def _own(value: Any) -> Any:
    """A copy, for later steps to see even if the caller edits theirs."""
    if type(value) is np.ndarray:
        return value.copy()
    if type(value) is float:
        return value
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
