"""filterpy's `UnscentedKalmanFilter`."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg
from torch import nn

from ..arrays import ArrayLike
from ..capture.signature import is_required
from ..dynamics import Recurrent
from ..moments.methods import ClosedForm, Method, resolve_method
from .arguments import parameters_of
from .base import Belief, Filter, Step
from .callback import Call
from .factors import as_array, as_vector, covariance, finite, inverse_lower, lower_factor, triangularise
from .points import Hook, Hooks, Rule, regress, rule_of


class UnscentedKalmanFilter(Filter):
    """filterpy's class of the same name, which runs PyTorch callbacks in closed form and others by sigma points.

    Args:
        dim_x: The size of the state. `x` starts as zeros (dim_x,), and keeps any shape that it is given.
        dim_z: The size of a reading.
        dt: The default time step.
        hx: `hx(x, **hx_args)` gives the expected reading.
        fx: `fx(x, dt, **fx_args)` gives the next state. One without a parameter for `dt` is not given it.
        points: One of filterpy's sigma-point objects, a `UKF`, or None for `UKF()`.
        sqrt_fn: Kept as `msqrt` and, as in filterpy, not used.
        x_mean_fn: `x_mean_fn(sigmas, Wm)` averages states.
        z_mean_fn: The same for readings.
        residual_x: `residual_x(a, b)` subtracts two states.
        residual_z: The same for readings.
        state_add: `state_add(x, change)` applies a correction.
        method: "ptpe", "ekf", "ukf" (with `points`), "ckf", "monte-carlo", or a `PTPE`, `UKF` or `MonteCarlo` object.
    """

    __slots__ = ("_rule",)
    _rule: tuple[Any, Rule]

    def __init__(
        self,
        dim_x: int,
        dim_z: int,
        dt: Any,
        hx: Any,
        fx: Any,
        points: Any = None,
        sqrt_fn: Hook = None,
        x_mean_fn: Hook = None,
        z_mean_fn: Hook = None,
        residual_x: Hook = None,
        residual_z: Hook = None,
        state_add: Hook = None,
        *,
        method: str | Method = "ptpe",
    ) -> None:
        super().__init__(dim_x, dim_z, method, ())
        self._dt, self.hx, self.fx, self.points_fn = dt, hx, fx, points
        self.x_mean, self.z_mean, self.state_add = x_mean_fn, z_mean_fn, state_add or np.add
        self.residual_x, self.residual_z = residual_x or np.subtract, residual_z or np.subtract
        self.msqrt, self.inv = sqrt_fn or scipy.linalg.cholesky, np.linalg.inv
        count = len(self._points().Wm)
        self.sigmas_f, self.sigmas_h = np.zeros((count, dim_x)), np.zeros((count, dim_z))

    def _points(self) -> Rule:
        points, rule = getattr(self, "_rule", (self, None))
        if rule is None or points is not self.points_fn:
            rule = rule_of(self.points_fn, self._dim_x)
            self._rule = self.points_fn, rule
            self.Wm, self.Wc, self._num_sigmas = rule.Wm.copy(), rule.Wc.copy(), len(rule.Wm)
        return rule

    def _sigmas(self, belief: Belief) -> np.ndarray:
        size = self._dim_x
        return belief.mean[:size] + self._points().offsets @ belief.root[:size, :size].T

    def _through(self, call: Call, belief: Belief, hooks: Hooks) -> Step:
        """The user's points serve for "ukf", and wherever a closed form is wanted and not to be had."""
        named = isinstance(self.method, str) and self.method.lower() == "ukf"
        rule = self._points() if named or isinstance(resolve_method(self.method), ClosedForm) else None
        return self._step(self._route(call, belief), belief, hooks, rule)

    def _dynamics(self, dt: Any, fx: Any, fx_args: dict[str, Any]) -> Call:
        fx, dt = self.fx if fx is None else fx, self._dt if dt is None else dt
        dt = float(dt) if type(dt) is int and isinstance(fx, nn.Module) else dt
        fx_args = _for_network(fx, fx_args)
        if isinstance(fx, Recurrent):
            return Call("fx", fx, (), fx_args | {"dt": dt} if fx.signature.dt else fx_args, self._dim_x)
        found = parameters_of(fx) if callable(fx) else []
        if found and found[0].name not in fx_args and found[0].kind != inspect.Parameter.KEYWORD_ONLY:
            second = found[0]
            if second.name == "dt" or not isinstance(fx, nn.Module) or (is_required(second) and second.name != "u"):
                return Call("fx", fx, (dt,), fx_args, self._dim_x)
        if any(parameter.name == "dt" for parameter in found):
            return Call("fx", fx, (), fx_args | {"dt": dt}, self._dim_x)
        takes_anything = hasattr(fx, "__code__") and fx.__code__.co_flags & inspect.CO_VARARGS and not found
        return Call("fx", fx, (dt,) if takes_anything else (), fx_args, self._dim_x)

    def predict(self, dt: Any = None, UT: Hook = None, fx: Any = None, **fx_args: Any) -> None:
        """Advance the state by one step.

        Args:
            dt: In place of the constructor's, for this step.
            UT: In place of filterpy's `unscented_transform`. The step then runs by sigma points.
            fx: In place of the constructor's, for this step.
            fx_args: Passed to `fx`. They may change at every call.
        """
        hooks = Hooks(self.x_mean, self.residual_x, UT)
        if type(self).compute_process_sigmas is UnscentedKalmanFilter.compute_process_sigmas:
            step = self._through(self._dynamics(dt, fx, fx_args), self._current(), hooks)
        else:
            before = self._current()
            self.compute_process_sigmas(self._dt if dt is None else dt, fx, **fx_args)
            out = regress(self._points(), as_array(self.sigmas_f, "sigmas_f"), self._dim_x, hooks)
            step = Step("compute_process_sigmas", before, lambda *_: out)
        belief = self._predicted(step)
        self._publish(belief, "prior")
        vars(self)["sigmas_f"] = self._sigmas(belief)

    def update(self, z: ArrayLike, R: ArrayLike = None, UT: Hook = None, hx: Any = None, **hx_args: Any) -> None:
        """Condition the state on a reading.

        Args:
            z: The reading, NaN where missing, or None.
            R: In place of the attribute, for this reading.
            UT: In place of filterpy's `unscented_transform`. The step then runs by sigma points.
            hx: In place of the constructor's, for this reading.
            hx_args: Passed to `hx`. They may change at every call.
        """
        hx = self.hx if hx is None else hx
        if z is None and not isinstance(hx, Recurrent):
            self._skip()
            return
        reading = np.full(self._dim_z, np.nan) if z is None else as_vector(z, "z")
        hooks, size = Hooks(self.z_mean, self.residual_z, UT), len(reading)
        step = self._through(Call("hx", hx, (), _for_network(hx, hx_args), size), self._current(), hooks)
        offsets = self._points().offsets
        out = self._correct(step, z, reading, R, hooks, self.state_add)
        by_own_points = out.outputs is not None and len(out.outputs) == len(offsets)
        vars(self)["sigmas_h"] = (
            out.outputs if by_own_points else out.mean[:size] + offsets @ out.gain[:size, : self._dim_x].T
        )

    def compute_process_sigmas(self, dt: Any, fx: Any = None, **fx_args: Any) -> None:
        """Set `sigmas_f` to the current sigma points, passed through `fx`. `predict` uses an override of this."""
        call, belief = self._dynamics(dt, fx, fx_args), self._current()
        _refuse_recurrent(call.fn, "compute_process_sigmas")
        self.sigmas_f = self._route(call, belief).values(self._sigmas(belief))

    def cross_variance(self, x: ArrayLike, z: ArrayLike, sigmas_f: ArrayLike, sigmas_h: ArrayLike) -> np.ndarray:
        """The covariance (n, m) of the points `sigmas_f` about `x` with the points `sigmas_h` about `z`."""
        states = Hooks(None, self.residual_x).subtract(as_array(sigmas_f, "sigmas_f"), as_vector(x, "x"))
        readings = Hooks(None, self.residual_z).subtract(as_array(sigmas_h, "sigmas_h"), as_vector(z, "z"))
        return states.T * self.Wc @ readings

    def batch_filter(
        self, zs: Any, Rs: Any = None, dts: Any = None, UT: Hook = None, saver: Any = None, *, us: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict and update for each reading in turn. If a step fails, the filter is left as it was before the first.

        Args:
            zs: T readings. Any may be None.
            Rs: A measurement noise for each, or one number.
            dts: The time step that leads to each, or one number.
            UT: As in `predict`.
            saver: Its `save()` is called after each update.
            us: The input that leads to each, passed to `fx` as `u`.

        Returns:
            The means (T, *x.shape) and the covariances (T, n, n).
        """
        if not hasattr(zs, "__len__"):
            raise TypeError(f"zs must be a sequence of readings, got {type(zs).__name__}")
        count, size = len(zs), self._dim_x
        steps = zip(*(_each(*pair, count) for pair in ((zs, "zs"), (Rs, "Rs"), (dts, "dts"), (us, "us"))), strict=True)
        means, covariances = np.zeros((count, *(np.shape(self.x) or (1,)))), np.zeros((count, size, size))
        with self._all_or_nothing():
            for t, (z, R, dt, u) in enumerate(steps):
                self.predict(dt=dt, UT=UT, **({} if us is None else {"u": u}))
                self.update(z, R, UT=UT)
                means[t], covariances[t] = self.x, self.P
                if saver is not None:
                    saver.save()
        return means, covariances

    def rts_smoother(
        self, Xs: ArrayLike, Ps: ArrayLike, Qs: Any = None, dts: Any = None, UT: Hook = None, *, us: Any = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Smooth the results of `batch_filter`. As there, `Qs[t]`, `dts[t]` and `us[t]` lead to `Xs[t]`.

        Returns:
            The means, shaped as `Xs`, the covariances (T, n, n) and the smoother's gains (T, n, n).
        """
        _refuse_recurrent(self.fx, "rts_smoother")
        given, covariances = finite(as_array(Xs, "Xs"), "Xs"), as_array(Ps, "Ps").copy()
        count, size = len(given), self._dim_x
        if given.size != count * size or covariances.shape != (count, size, size):
            raise ValueError(
                f"Xs and Ps must have shapes (T, {size}) and (T, {size}, {size}), "
                f"got {given.shape} and {covariances.shape}"
            )
        Qs, dts, us = _each(Qs, "Qs", count), _each(dts, "dts", count), _each(us, "us", count)
        means, gains = given.reshape(count, size).copy(), np.zeros_like(covariances)
        roots = [lower_factor(cov, f"Ps[{t}]", size) for t, cov in enumerate(covariances)]
        hooks = Hooks(self.x_mean, self.residual_x, UT)
        for t in reversed(range(1, count)):
            call = self._dynamics(dts[t], None, {} if us[t] is None else {"u": us[t]})
            step = self._through(call, Belief(means[t - 1], roots[t - 1]), hooks)
            joint = self._conditional(step, covariance(self.Q if Qs[t] is None else Qs[t], "Q", size))
            gain = gains[t - 1] = joint.slope @ inverse_lower(joint.scale)
            moved = self.state_add(joint.mean, gain @ hooks.subtract(means[t], joint.out.mean))
            means[t - 1] = as_vector(moved, "the result of state_add", size)
            root = roots[t - 1] = triangularise(np.hstack([joint.root, gain @ roots[t]]))
            covariances[t - 1] = root @ root.T
        return means.reshape(given.shape), covariances, gains


def _for_network(fn: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """A module gets `u` as a vector of floats, as it does everywhere else in this package."""
    if isinstance(fn, nn.Module) and isinstance(keywords.get("u"), int | float | np.number | list):
        return keywords | {"u": np.atleast_1d(as_array(keywords["u"], "u"))}
    return keywords


def _each(values: Any, name: str, count: int) -> Sequence[Any]:
    if values is None or np.isscalar(values):
        return [values] * count
    if len(values) != count:
        raise ValueError(f"{name} must have one entry for each of the {count} steps, got {len(values)}")
    return list(values.to_numpy() if hasattr(values, "to_numpy") else values)


def _refuse_recurrent(fx: Any, name: str) -> None:
    if isinstance(fx, Recurrent):
        raise ValueError(f"{name} has no place for the hidden state of a Recurrent fx: use ptpe_filter.smooth")
