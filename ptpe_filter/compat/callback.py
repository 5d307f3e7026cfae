"""Decide how each call of a user's callback runs: from a capture, or by calling it as filterpy does."""

import functools
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import warn_fallback
from ..moments.methods import UKF, ClosedForm, Method
from .arguments import Arguments, fingerprint
from .captured import Captured, Manner
from .factors import as_array
from .points import Hooks, Linearisation, Rule, core_rule, regress

# Captures take milliseconds, so each callback has an allowance of them, which steady use slowly restores.
_ALLOWANCE, _COST_OF_STALE, _EARNED_BY_CALL = 32.0, 4.0, 0.02
_MOST_KEPT = 64
_FEW_INTEGERS = 3  # an integer that has had more values than this is data, unless it only works as an index
_RESTLESS = (
    "what it depends on changes too often to capture it each time: pass changing values to it as numbers or arrays, "
    "through the arguments of predict or update"
)


class Call(NamedTuple):
    """One use of a callback."""

    name: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    size: int  # of its output
    column: bool = False  # whether filterpy would give it x as (n, 1)

    def plainly(self, x: np.ndarray) -> Any:
        """As filterpy calls it, on a copy of x."""
        return self.fn((x[:, None] if self.column else x).copy(), *self.args, **self.kwargs)

    def require_size(self, found: int) -> None:
        if found != self.size:
            raise ValueError(f"{self.name} must return {self.size} values, as many as in x or z, got {found}")

    def vector(self, result: Any) -> np.ndarray:
        try:
            array = as_array(result, f"the result of {self.name}")
        except ValueError:  # formulas on a column mix numbers with arrays of one number
            array = np.concatenate([as_array(item, f"the result of {self.name}").ravel() for item in result])
        self.require_size(array.size)
        return array.flatten()


class Route:
    """How a callback runs for one layout of its arguments."""

    def __init__(self, call: Call, arguments: Arguments, x: np.ndarray) -> None:
        self.call = call
        self.captured: Captured | None = None  # for the call in progress, if it has a Program
        self.spare: Captured | None = None  # any that can call it on tensors
        self.obstacle = ""
        self._manner, self._refused = Manner(()), set[Manner]()
        self._kept: dict[Hashable, Captured] = {}
        self._seen: list[set[Hashable]] = [set() for _ in arguments.leaves]
        self._allowance, self._warned, self._closed = _ALLOWANCE, False, False
        self.numpy = self._coarse = False  # whether it works on NumPy arrays, and whether it then gives float32
        self._numpy_failure: Exception | None = None
        if not isinstance(call.fn, nn.Module):
            self._try_numpy(x)

    def _try_numpy(self, x: np.ndarray) -> None:
        try:
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = self.call.plainly(x)
            if not isinstance(result, Tensor):
                self.call.vector(result)
                self.numpy, self._coarse = True, getattr(result, "dtype", None) == np.float32
        except Exception as error:
            self._numpy_failure = error

    def prepare(self, arguments: Arguments, surroundings: Hashable, probe: np.ndarray) -> None:
        """Find or make the capture for this call, and check it against the callback at `probe`."""
        fn, self.captured = self.call.fn, None
        if self._allowance > 0:
            self._allowance = min(_ALLOWANCE, self._allowance + _EARNED_BY_CALL)
        if self._kept and (kept := self._kept.get(key := self._key(arguments, surroundings))):
            kept.load(fn, arguments)
            if kept.is_current() and (kept.sealed or self._reproduces(kept, probe)):
                self.captured = kept
                return
            del self._kept[key]
            self._allowance -= _COST_OF_STALE
        if self._allowance <= 0:
            self.obstacle = _RESTLESS
        elif not self._closed:
            self._capture(arguments, surroundings, probe)
        if self.spare and not self.captured:
            self.spare.load(fn, arguments)
            if not self.spare.is_current() and not self.spare.function.program:  # it may be in training mode now
                self.spare = Captured(fn, self.call.name, arguments, self.spare.manner, probe)

    def _key(self, arguments: Arguments, surroundings: Hashable) -> Hashable:
        inputs = self._manner.inputs
        return surroundings, *[fingerprint(leaf) for i, leaf in enumerate(arguments.leaves) if i not in inputs]

    def _reproduces(self, captured: Captured, probe: np.ndarray) -> bool:
        row = np.r_[probe, captured.start + 0.125] if captured.hidden_size else probe
        try:
            truth = self.call.vector(self.call.plainly(row)) if self.numpy else captured.call(row[None])[0]
        except Exception:  # the probe may lie outside its domain, so let the recorded operations decide
            truth = np.full(captured.function.size, np.nan)
        return len(truth) == captured.function.size and captured.reproduces(row, truth)

    def _manners(self, arguments: Arguments) -> list[Manner]:
        """From most to fewest inputs. A callback may need a number as a constant, to branch on it or to index by it."""
        for seen, leaf in zip(self._seen, arguments.leaves, strict=True):
            if len(seen) <= _FEW_INTEGERS:
                seen.add(fingerprint(leaf))
        limits = {"f": 1, "i": _FEW_INTEGERS, "o": np.inf}
        floats, integers = ({i for i, kind in enumerate(arguments.kinds) if kind == wanted} for wanted in "fi")
        changing = {i for i, kind in enumerate(arguments.kinds) if len(self._seen[i]) > limits[kind]}
        choices = [floats | changing, floats, changing, changing & floats, floats | integers, set()]
        columns = (False, True) if self.call.column else (False,)
        manners = [Manner(tuple(sorted(inputs)), column) for column in columns for inputs in choices]
        if not {type(leaf) for leaf in arguments.leaves}.isdisjoint([np.ndarray]):
            manners += [Manner((), column, True) for column in columns]
        return [manner for manner in dict.fromkeys(manners) if manner not in self._refused]

    def _capture(self, arguments: Arguments, surroundings: Hashable, probe: np.ndarray) -> None:
        call, refused, obstacles, failures = self.call, list[Manner](), list[str](), list[ValueError]()
        for manner in self._manners(arguments):
            try:
                captured = Captured(call.fn, call.name, arguments, manner, probe)
            except ValueError as error:
                if error.__cause__ is None:  # not a function at all, so no manner of calling will do
                    raise
                failures.append(error)
            else:
                if captured.size != call.size:
                    failures.append(ValueError(f"{call.name} must return {call.size} values, got {captured.size}"))
                elif captured.function.program and self._means_the_same(captured, probe):
                    self._keep(captured, arguments, surroundings)
                    self._refused.update(refused)
                    return
                else:
                    obstacles.append(captured.function.obstacle or "it gives another result on tensors")
                    self.spare = self.spare or captured
            refused.append(manner)
        if not (self.numpy or obstacles or self._closed):
            if self._numpy_failure is None:
                raise failures[0]
            on_numpy = f"{type(self._numpy_failure).__name__}: {self._numpy_failure}"
            raise ValueError(f"{failures[0]}. On NumPy arrays: {on_numpy}") from self._numpy_failure
        self.obstacle, self._closed = next(iter(obstacles), "it needs NumPy arrays"), True

    def _means_the_same(self, captured: Captured, probe: np.ndarray) -> bool:
        """Code that runs on both arrays and tensors can differ between them, as `x.std()` does."""
        if not self.numpy:
            return True
        truth = self.call.vector(self.call.plainly(probe))
        return np.allclose(
            captured.value(probe), truth, 1e-5, 1e-9 * np.abs(np.nan_to_num(truth)).max(), equal_nan=True
        )

    def _keep(self, captured: Captured, arguments: Arguments, surroundings: Hashable) -> None:
        if captured.manner != self._manner or len(self._kept) >= _MOST_KEPT:
            self._kept.clear()
        held = [i for i, kind in enumerate(arguments.kinds) if kind == "f" and i not in captured.manner.inputs]
        drifting = any(len(self._seen[i]) > 1 for i in held)  # unlike an index, such a value may never come again
        self._manner, self._allowance = captured.manner, self._allowance - (_COST_OF_STALE if drifting else 1)
        self._kept[self._key(arguments, surroundings)] = self.captured = self.spare = captured

    def values(self, rows: np.ndarray) -> np.ndarray:
        """The outputs at `rows` (count, n + hidden size)."""
        if self.captured:
            return np.array([self.captured.value(row) for row in rows])
        if self.numpy:
            with torch.no_grad():
                return np.array([self.call.vector(self.call.plainly(row)) for row in rows])
        assert self.spare
        outputs = self.spare.call(rows)
        self.call.require_size(outputs.shape[1] - self.spare.hidden_size)
        return outputs

    def linearise(
        self, method: Method, rule: Rule | None, hooks: Hooks, mean: np.ndarray, root: np.ndarray
    ) -> Linearisation:
        """`rule` holds the user's own sigma points, if they apply."""
        captured, closed_form, size = self.captured, isinstance(method, ClosedForm), self.call.size
        if captured and not hooks.transform and (closed_form or captured.linear or not (rule or any(hooks[:2]))):
            out = captured.linearise(method, mean, root)
            if hooks.mean:  # it also brings angles into the user's range
                count = len(rule.Wm) if rule else 1
                out.mean[:size] = hooks.average(np.tile(out.mean[:size], (count, 1)), np.eye(1, count)[0])
            return out
        if closed_form and not hooks.transform:
            self._warn(f"runs by sigma points, because {self.obstacle}")
        if rule is None or rule.offsets.shape[1] != root.shape[1]:
            rule = core_rule(UKF() if isinstance(method, ClosedForm) else method, root.shape[1])
        coarse = not captured and (self._coarse if self.numpy else self.spare and self.spare.eps > 1e-10)
        if coarse and np.abs(rule.Wm).max() > 1e3:
            self._warn("runs by sigma points with alpha = 1, because closer ones would magnify its float32 rounding")
            rule = core_rule(UKF(), root.shape[1])
        return regress(rule, self.values(mean + rule.offsets @ root.T), size, hooks)

    def _warn(self, what: str) -> None:
        if not self._warned:
            warn_fallback(f"{self.call.name} {what}")
            self._warned = True


class Routes:
    """The routes of one filter's callbacks. A lambda or method that is made anew at each step is still one callback."""

    def __init__(self) -> None:
        self._routes: dict[Hashable, Route] = {}

    def find(self, call: Call, x: np.ndarray, probe: np.ndarray, *, unless_numpy: bool = False) -> Route:
        """With `unless_numpy`, a callback that works on NumPy arrays is not captured."""
        while type(call.fn) is functools.partial and not call.fn.args:
            call = call._replace(fn=call.fn.func, kwargs=call.fn.keywords | call.kwargs)
        if not callable(call.fn):
            raise TypeError(f"{call.name} must be a module or a function, got {type(call.fn).__name__}")
        arguments, (identity, surroundings) = Arguments.of(call.args, call.kwargs), _identify(call.fn)
        key = identity, call.name, call.size, call.column, arguments.layout
        route = self._routes.get(key) or Route(call, arguments, x)
        route.call = call
        if not (unless_numpy and route.numpy):
            route.prepare(arguments, surroundings, probe)
        if key not in self._routes and len(self._routes) >= _MOST_KEPT:
            del self._routes[next(iter(self._routes))]
        self._routes[key] = route
        return route


def _identify(fn: Any) -> tuple[Any, Any]:
    """Its code, and the objects that the code is bound to."""
    if type(fn) is FunctionType:
        bound = list(fn.__defaults__ or ())
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                bound.append(cell.cell_contents)
        # A decorator's wrapper is told apart by what it wraps.
        inner = [getattr(item, "__code__", id(item)) for item in bound if isinstance(item, nn.Module | FunctionType)]
        return (fn.__code__, *inner), tuple(map(fingerprint, bound))
    if type(fn) is MethodType:
        return (fn.__func__, id(fn.__self__)), None
    if type(fn) is functools.partial:
        identity, surroundings = _identify(fn.func)
        return (identity,), (surroundings, *map(fingerprint, (*fn.args, *fn.keywords.values())))
    return (id(fn), None) if isinstance(fn, nn.Module) or not hasattr(fn, "__dict__") else (type(fn), id(fn))
