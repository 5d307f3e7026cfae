"""filterpy's `ExtendedKalmanFilter`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import ArrayLike
from ..capture.signature import is_required
from ..dynamics import Recurrent
from ..moments.methods import ClosedForm, Method, resolve_method
from .arguments import parameters_of
from .base import Belief, Filter, Step, linear_step
from .callback import Call
from .factors import as_array, as_matrix, as_vector, finite
from .points import Hook, Hooks


class _Absent(int):
    """filterpy's default input of 0, told apart from a 0 that the user gave."""


_NO_INPUT = _Absent(0)


class ExtendedKalmanFilter(Filter):
    """filterpy's class of the same name, which also takes networks and needs no Jacobians.

    Args:
        dim_x: The size of the state. `x` starts as zeros (dim_x, 1), and keeps any shape that it is given.
        dim_z: The size of a reading.
        dim_u: The size of the input. A network that needs one gets this many zeros when none is given.
        fx: The dynamics, a module or function of `(x)` or `(x, u)`, in place of `F`. Assigning it to `F` does the same.
        hx: The measurement function or matrix for updates that are given no `Hx`.
        method: "ptpe", "ekf", "ukf", "ckf", "monte-carlo", or a `PTPE`, `UKF` or `MonteCarlo` object.
    """

    def __init__(
        self, dim_x: int, dim_z: int, dim_u: int = 0, *, fx: Any = None, hx: Any = None, method: str | Method = "ptpe"
    ) -> None:
        super().__init__(dim_x, dim_z, method, (1,))
        self.dim_x, self.dim_z, self.dim_u, self.fx, self.hx = dim_x, dim_z, dim_u, fx, hx
        self.F: Any = np.eye(dim_x)
        self.B: Any = 0
        self._I = np.eye(dim_x)

    def predict_x(self, u: ArrayLike = _NO_INPUT) -> None:
        """Advance `x` alone. If a subclass overrides this, `predict` takes the new mean from it."""
        step = self._dynamics(self._current(), u)
        mean = self._linearised(step, step.belief.root).mean[: self._dim_x]
        self.x = (mean + self._forcing(u)).reshape(np.shape(self.x) or -1)

    def predict(self, u: ArrayLike = _NO_INPUT) -> None:
        """x = F x + B u and P = F P Fᵀ + Q, or their like through `fx`."""
        if getattr(self.predict_x, "__func__", None) is ExtendedKalmanFilter.predict_x:
            belief = self._predicted(self._dynamics(self._current(), u))
            belief.mean[: self._dim_x] += self._forcing(u)
            self._publish(belief, "prior")
            return
        with self._all_or_nothing():
            before = self._current()
            self.x = before.mean[: self._dim_x].reshape(np.shape(self.x) or -1).copy()  # it may be edited in place
            self.predict_x(u)
            belief = self._predicted(self._dynamics(before, u))  # with the F that predict_x may have just set
            belief.mean[: self._dim_x] = finite(as_vector(self.x, "x", self._dim_x), "x, after predict_x,")
            self._publish(belief, "prior")

    def _dynamics(self, belief: Belief, u: Any) -> Step:
        name, size = "F" if self.fx is None else "fx", self._dim_x
        fn = getattr(self, name)
        if not callable(fn):
            matrix = as_array(fn, name)
            matrix = as_matrix(matrix if matrix.ndim else matrix * np.eye(size), name, size, size)
            return linear_step(name, belief, matrix @ belief.mean[:size], matrix)
        column = np.ndim(self.x) == 2
        call = Call(name, fn, *self._input_for(fn, name, u, column), size, column)
        return self._step(self._route(call, belief), belief, Hooks())

    def _input_for(self, fn: Any, name: str, u: Any, column: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`u` goes to a parameter of that name, or else to the second one if that is required."""
        if isinstance(fn, Recurrent):
            parameter, found = fn.signature.u, None
        else:
            found = parameters_of(fn)
            parameter = next((p for p in found if p.name == "u"), found[0] if found and is_required(found[0]) else None)
        absent = u is None or u is _NO_INPUT
        if parameter is None and not absent and not np.any(self.B) and np.any(as_array(u, "u")):
            raise ValueError(f"u was given, but {name} takes none and B is 0")
        if parameter is None or (absent and not is_required(parameter)):
            return (), {}
        if absent and not self.dim_u:
            raise ValueError(f"{name} takes u, and none was given: pass it to predict, or set dim_u to get zeros")
        u = finite(as_vector(0.0 if absent else u, "u"), "u")
        u = np.zeros(self.dim_u) if self.dim_u > 1 == len(u) and not u[0] else u
        u = u[:, None] if column else u
        by_position = found and parameter is found[0] and parameter.kind != parameter.KEYWORD_ONLY
        return ((u,), {}) if by_position else ((), {parameter.name: u})

    def _forcing(self, u: Any) -> Any:
        """B u."""
        if u is None or u is _NO_INPUT or self.B is None or (type(self.B) is int and not self.B):
            return 0.0
        B, u = as_array(self.B, "B"), finite(as_vector(u, "u"), "u")
        if not B.any() or (len(u) == 1 and not u[0]):
            return 0.0
        return as_matrix(B if B.ndim else B * np.eye(self._dim_x), "B", self._dim_x, len(u)) @ u

    def update(
        self,
        z: ArrayLike,
        HJacobian: Hook = None,
        Hx: Any = None,
        R: ArrayLike = None,
        args: Any = (),
        hx_args: Any = (),
        residual: Callable[..., Any] = np.subtract,
    ) -> None:
        """Condition the state on a reading.

        Args:
            z: The reading, NaN where missing, or None.
            HJacobian: `HJacobian(x, *args)` gives (m, n). It is used when `Hx` is NumPy code or cannot be captured.
            Hx: `Hx(x, *hx_args)` gives the expected reading. By default, the attribute `hx`.
            R: In place of the attribute, for this reading.
            args: Further arguments for `HJacobian`.
            hx_args: Further arguments for `Hx`.
            residual: `residual(a, b)` subtracts two readings.
        """
        name, fn = ("hx", self.hx) if Hx is None else ("Hx", Hx)
        if z is None and not isinstance(fn, Recurrent):
            self._skip()
            return
        if fn is None:
            raise TypeError("update needs a measurement function: pass Hx, or set the attribute hx")
        reading = np.full(self._dim_z, np.nan) if z is None else as_vector(z, "z")
        belief, column, size = self._current(), np.ndim(self.x) == 2, len(reading)
        x, hooks = belief.mean[: self._dim_x], Hooks(None, residual, None, column)
        if not callable(fn):
            matrix = as_matrix(fn, name, size, len(x))
            self._correct(linear_step(name, belief, matrix @ x, matrix), z, reading, R, hooks)
            return
        jacobian = HJacobian is not None and isinstance(resolve_method(self.method), ClosedForm)
        call = Call(name, fn, _as_tuple(hx_args), {}, size, column)
        route = self._route(call, belief, unless_numpy=jacobian)
        if jacobian and HJacobian and not isinstance(fn, Recurrent) and (route.numpy or not route.captured):
            slope = Call("HJacobian", HJacobian, _as_tuple(args), {}, size, column).plainly(x)
            expected = call.vector(call.plainly(x)) if route.numpy else route.values(x[None])[0]
            step = linear_step(name, belief, expected, as_matrix(slope, "the result of HJacobian", size, len(x)))
        else:
            step = self._step(route, belief, hooks)
        self._correct(step, z, reading, R, hooks)

    def predict_update(
        self,
        z: ArrayLike,
        HJacobian: Hook = None,
        Hx: Any = None,
        args: Any = (),
        hx_args: Any = (),
        u: ArrayLike = _NO_INPUT,
    ) -> None:
        """`predict`, then `update`. If either fails, neither has happened."""
        with self._all_or_nothing():
            ExtendedKalmanFilter.predict(self, u)
            ExtendedKalmanFilter.update(self, z, HJacobian, Hx, None, args, hx_args)


def _as_tuple(args: Any) -> tuple[Any, ...]:
    return args if isinstance(args, tuple) else (args,)
