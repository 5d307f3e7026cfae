"""What the two drop-in filters share: filterpy's attributes, and square-root steps that keep them up to date."""

import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from ..dynamics import Recurrent
from ..errors import require_integer, require_memory
from ..estimation.algebra import _exactness
from ..moments.methods import Method, resolve_method
from .callback import Call, Route, Routes
from .factors import (
    ROUNDING,
    Covariance,
    as_vector,
    covariance,
    factor,
    finite,
    inverse_lower,
    is_finite,
    lower_factor,
    triangularise,
)
from .points import Hook, Hooks, Linearisation, Rule

_EXACTNESS = _exactness(torch.empty(0, dtype=torch.float64))
_SMALLEST_LOG = -700.0
_NO_STATE = slice(0, 0)


class Belief(NamedTuple):
    """Over x and then the hidden states. It is replaced at each step, never written to."""

    mean: np.ndarray
    root: np.ndarray  # lower triangular
    places: tuple[tuple[Recurrent, slice], ...] = ()  # where each recurrent network's state lies


class Step(NamedTuple):
    """A function that is ready to be linearised about a belief."""

    name: str
    belief: Belief
    linearise: Callable[[np.ndarray, np.ndarray], Linearisation]  # given a mean and a factor of its inputs
    hidden: slice = _NO_STATE


class Conditional(NamedTuple):
    """The joint Gaussian of a function's noisy output and the state, as factors."""

    out: Linearisation
    outputs: np.ndarray  # a factor of the covariance of all the outputs
    mean: np.ndarray  # of the state
    scale: np.ndarray  # the lower factor of the covariance of the outputs that were seen
    slope: np.ndarray  # of the state against those, whitened
    root: np.ndarray  # of the state, given those


@functools.cache
def _probe_offsets(size: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(0.3, 0.7, size) / math.sqrt(size)


class Filter:
    """The state lives in plain attributes, as in filterpy. Each step first takes up whatever the user did to them.

    filterpy's `Saver` deep-copies `__dict__` at each step, so networks and captures are kept in slots.
    """

    __slots__ = ("__dict__", "__weakref__", "_belief", "_networks", "_published", "_routes")
    _belief: Belief | None
    _networks: dict[str, Any]
    _published: bytes | None  # P, as it was when `_belief` held its factor
    _routes: Routes

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        self._networks, self._routes, self._belief, self._published = {}, Routes(), None, None
        return self

    def __init__(self, dim_x: int, dim_z: int, method: str | Method, shape: tuple[int, ...]) -> None:
        """`shape` holds the axes of a vector after its first."""
        require_integer("dim_x", dim_x, 1, sys.maxsize)
        require_integer("dim_z", dim_z, 1, sys.maxsize)
        require_memory(96 * (int(dim_x) + int(dim_z)) ** 2, f"a filter with {dim_x:,} states and {dim_z:,} readings")
        resolve_method(method)
        self.method, self._dim_x, self._dim_z = method, dim_x, dim_z
        self.x: Any = np.zeros((dim_x, *shape))
        self.P: Any = np.eye(dim_x)
        self.Q: Any = np.eye(dim_x)
        self.R: Any = np.eye(dim_z)
        self.x_prior, self.x_post, self.P_prior, self.P_post = (
            self.x.copy(),
            self.x.copy(),
            np.eye(dim_x),
            np.eye(dim_x),
        )
        self.z: Any = np.full((dim_z, 1), None)
        self.y, self.K = np.zeros((dim_z, *shape)), np.zeros((dim_x, dim_z))
        self.S, self.SI = np.zeros((dim_z, dim_z)), np.zeros((dim_z, dim_z))
        self._log_likelihood: float | None = 0.0
        self._mahalanobis: float | None = 0.0

    # Attributes

    def __setattr__(self, name: str, value: Any) -> None:
        heavy = callable(value) and not isinstance(value, FunctionType | BuiltinFunctionType | np.ufunc)
        if heavy and not hasattr(type(self), name):
            vars(self).pop(name, None)
            object.__setattr__(self, "_networks", self._networks | {name: value})
            return
        object.__setattr__(self, name, value)
        if name in self._networks:
            self._forget(name)

    def _forget(self, name: str) -> None:
        self._networks = {key: item for key, item in self._networks.items() if key != name}

    def __getattr__(self, name: str) -> Any:
        if name == "_networks" or name not in self._networks:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._networks[name]

    def __delattr__(self, name: str) -> None:
        self._forget(name) if name in self._networks else object.__delattr__(self, name)

    def __getstate__(self) -> tuple[Any, ...]:
        return dict(vars(self)), self._networks, self._belief, self._published

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        vars(self).update(state[0])
        self._networks, self._belief, self._published = state[1:]

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = Filter.__getstate__(self)
        try:
            yield
        except BaseException:
            Filter.__setstate__(self, before)
            raise

    @property
    def log_likelihood(self) -> float:
        """log p(z) of the last update. A missing reading gives 0."""
        return self._scores()[0] if self._log_likelihood is None else self._log_likelihood

    @property
    def mahalanobis(self) -> float:
        """The last innovation's length in standard deviations, √(yᵀ S⁻¹ y)."""
        return self._scores()[1] if self._mahalanobis is None else self._mahalanobis

    @property
    def likelihood(self) -> float:
        """exp(log_likelihood). Where that would underflow it stays positive and ordered, as an IMM needs."""
        log = self.log_likelihood
        if log >= _SMALLEST_LOG:
            return math.exp(min(log, -_SMALLEST_LOG))
        return max(math.exp(_SMALLEST_LOG) * (_SMALLEST_LOG / log) ** 2, 1e-320)

    def _scores(self) -> tuple[float, float]:
        """For subclasses that set `y` and `S` themselves and then clear the cached values, as filterpy's do."""
        y = as_vector(self.y, "y")
        scale = lower_factor(self.S, "S", len(y))
        return _scores(scale, inverse_lower(scale) @ y)

    def __repr__(self) -> str:
        names = ("method", "x", "P", "x_prior", "P_prior", "Q", "R", "K", "y", "S", "log_likelihood", "mahalanobis")
        lines = [f"{name} = {getattr(self, name)}".replace("\n", "\n" + " " * (len(name) + 3)) for name in names]
        return "\n".join([f"{type(self).__name__} object", *lines])

    # The belief

    def _current(self) -> Belief:
        """From `x` and `P`. The last step's factor is more precise than P, and serves until P is changed."""
        size, P, belief = self._dim_x, self.P, self._belief
        x = finite(as_vector(self.x, "x", size), "x")
        same = type(P) is np.ndarray and P.tobytes() == self._published
        root = belief.root if belief and same else lower_factor(P, "P", size)
        if belief is None or not belief.places:
            return Belief(x, root)
        if not same:  # keep the hidden state's distribution given x
            own, root = root, belief.root.copy()
            root[size:, :size] = root[size:, :size] @ inverse_lower(root[:size, :size]) @ own
            root[:size, :size] = own
        return Belief(np.concatenate([x, belief.mean[size:]]), root, belief.places)

    def _publish(self, belief: Belief, stage: str) -> None:
        """Make `belief` the state, and the "prior" or the "post"."""
        own = belief.root[: self._dim_x]
        x, P = belief.mean[: self._dim_x], own @ own.T
        if not (is_finite(belief.mean) and is_finite(P)):
            raise ValueError("the step gave NaN or infinity: a hook returned one, or the state overflowed")
        x = x.reshape(np.shape(self.x) or -1)
        vars(self).update({"x": x.copy(), "P": P, f"x_{stage}": x.copy(), f"P_{stage}": P.copy()})
        object.__setattr__(self, "_belief", belief)
        object.__setattr__(self, "_published", P.tobytes())

    def _route(self, call: Call, belief: Belief, *, unless_numpy: bool = False) -> Route:
        size = self._dim_x
        x = belief.mean[:size]
        probe = x + belief.root[:size, :size] @ _probe_offsets(size)
        return self._routes.find(call, x, probe, unless_numpy=unless_numpy)

    def _step(self, route: Route, belief: Belief, hooks: Hooks, rule: Rule | None = None) -> Step:
        """A recurrent network's state joins the belief when it first runs."""
        linearise = functools.partial(route.linearise, resolve_method(self.method), rule, hooks)
        fn, place = route.call.fn, _NO_STATE
        if isinstance(fn, Recurrent):
            assert route.spare
            start, count = route.spare.start, len(belief.mean)
            place = next((at for net, at in belief.places if net is fn), slice(count, count + len(start)))
            if place.start == count:
                root = np.pad(belief.root, (0, len(start)))
                belief = Belief(np.r_[belief.mean, start], root, (*belief.places, (fn, place)))
        return Step(route.call.name, belief, linearise, place)

    # Steps

    def _linearised(self, step: Step, root: np.ndarray) -> Linearisation:
        size, hidden, mean = self._dim_x, step.hidden, step.belief.mean
        if hidden is _NO_STATE:
            out = step.linearise(mean[:size], root[:size, :size])
        else:
            inputs = np.r_[:size, hidden]
            out = step.linearise(mean[inputs], root[inputs, : hidden.stop])
        if not (is_finite(out.mean) and is_finite(out.gain) and (out.residual is None or is_finite(out.residual))):
            raise ValueError(f"{step.name} returned NaN or infinity, or its moments overflowed")
        return out

    def _joint(self, step: Step, noise: Covariance, readings: int) -> tuple[Linearisation, np.ndarray, np.ndarray]:
        """The means of the readings, if any, and of the new state, and their slopes against white noise."""
        (mean, root, _), hidden, size = step.belief, step.hidden, len(noise.matrix)
        out, count, added = self._linearised(step, root), len(mean), noise.root
        if hidden is not _NO_STATE:
            total = np.pad(noise.matrix, (0, hidden.stop - hidden.start))
            added = factor(total if out.residual is None else total + out.residual)
        elif out.residual is not None:
            added = factor(noise.matrix + out.residual)
        width = out.gain.shape[1]
        rows, centres = np.zeros((readings + count, count + added.shape[1])), np.empty(readings + count)
        rows[readings:, :count], centres[readings:] = root, mean
        rows[:size, :width], rows[:size, count:], centres[:size] = out.gain[:size], added[:size], out.mean[:size]
        if hidden is not _NO_STATE:
            at = slice(readings + hidden.start, readings + hidden.stop)
            rows[at, :width], rows[at, count:], centres[at] = out.gain[size:], added[size:], out.mean[size:]
        return out, centres, rows

    def _predicted(self, step: Step) -> Belief:
        _, mean, rows = self._joint(step, covariance(self.Q, "Q", self._dim_x), 0)
        return Belief(mean, triangularise(rows), step.belief.places)

    def _conditional(self, step: Step, noise: Covariance, seen: np.ndarray | None = None) -> Conditional:
        """`seen` marks the outputs to condition on, if not all."""
        size = count = len(noise.matrix)
        out, centres, rows = self._joint(step, noise, size)
        outputs, floor = rows[:size], None
        if noise.root.shape[1] < size:  # an exact reading of what is already known must change nothing
            apart = self._linearised(step, np.diag(np.linalg.norm(step.belief.root, axis=1))).gain[:size]
            floor = _EXACTNESS * np.linalg.norm(rows, axis=1)
            floor[:size] += _EXACTNESS * np.linalg.norm(apart, axis=1)
            floor[:size] += 0 if out.outputs is None else ROUNDING * np.abs(centres[:size])
        if seen is not None:
            keep, count = np.r_[seen, np.ones(len(rows) - size, bool)], int(seen.sum())
            rows, floor = rows[keep], None if floor is None else floor[keep]
        root = triangularise(rows, count, floor)
        return Conditional(
            out, outputs, centres[size:], root[:count, :count], root[count:, :count], root[count:, count:]
        )

    def _correct(
        self, step: Step, z: Any, reading: np.ndarray, R: Any, hooks: Hooks, state_add: Hook = None
    ) -> Linearisation:
        """The update. `reading` is `z` as a vector, with NaN where it is missing."""
        size, states = len(reading), self._dim_x
        seen = None if is_finite(reading) else ~np.isnan(finite(reading, "z", missing=True))
        joint = self._conditional(step, covariance(self.R if R is None else R, "R", size), seen)
        expected = joint.out.mean[:size]
        if seen is None:
            whiten, y = inverse_lower(joint.scale), hooks.subtract(reading, expected)
        else:
            whiten, y = np.zeros((len(joint.scale), size)), hooks.subtract(np.where(seen, reading, expected), expected)
            if len(whiten):
                whiten[:, seen] = inverse_lower(joint.scale)
        white = whiten @ y
        change = joint.slope @ white
        mean = joint.mean + change
        if state_add is not None and state_add is not np.add:
            moved = state_add(joint.mean[:states].copy(), change[:states])
            mean[:states] = as_vector(moved, "the result of state_add", states)
        log_likelihood, mahalanobis = _scores(joint.scale, white)
        self._publish(Belief(mean, joint.root, step.belief.places), "post")
        vars(self).update(
            z=z.copy() if type(z) is np.ndarray else z.detach().clone() if torch.is_tensor(z) else copy.deepcopy(z),
            y=y if self.x.ndim == 1 else y[:, None],
            K=joint.slope[:states] @ whiten,
            S=joint.outputs @ joint.outputs.T,
            SI=whiten.T @ whiten,
            _log_likelihood=log_likelihood,
            _mahalanobis=mahalanobis,
        )
        return joint.out

    def _skip(self) -> None:
        """An update without a reading."""
        self._publish(self._current(), "post")
        self.z, self.y, self.K = np.full((self._dim_z, 1), None), np.zeros_like(self.y), np.zeros_like(self.K)
        self._log_likelihood = self._mahalanobis = 0.0


def _scores(scale: np.ndarray, white: np.ndarray) -> tuple[float, float]:
    """The log-likelihood and the Mahalanobis distance. A reading that was certain counts for nothing."""
    square, pivots = float(white @ white), [pivot for pivot in scale.diagonal().tolist() if pivot > 0]
    return -0.5 * (square + len(pivots) * math.log(2 * math.pi)) - sum(map(math.log, pivots)), math.sqrt(square)


def linear_step(name: str, belief: Belief, mean: np.ndarray, slope: np.ndarray) -> Step:
    """Of a function whose value and Jacobian are already known."""
    return Step(name, belief, lambda _, root: Linearisation(mean, slope @ root))
