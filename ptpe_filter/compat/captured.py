"""A callback captured for one layout of its arguments, and run on NumPy arrays with little overhead."""

import itertools
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array
from ..capture.calling import Target
from ..capture.function import Function
from ..capture.signature import HIDDEN_NAMES
from ..dynamics import Recurrent
from ..filters.supplied import ArrayLinearisation, ArrayLineariser, Variances
from ..moments.methods import UKF, Method
from ..native.kernels import core
from ..nests import leaves_of
from .arguments import Arguments, LeafKind, UserFunction, parameters_of
from .conversion import all_true
from .dependencies import dependencies_of

_AT_POINTS = UKF()  # with no spread, this gives the value at the mean
_MOST_FALSE_ALARMS = 3  # changes that made no difference, after which calling is cheaper than watching


class Convention(NamedTuple):
    """How the arguments reach a callback that is being captured."""

    inputs: tuple[int, ...]  # the leaves that are known inputs of the capture; it holds the others as constants
    column: bool = False  # x is (n, 1)
    keeps_arrays: bool = False  # NumPy arrays among the arguments do not become tensors


class CapturedCallback:
    """`load` a call's arguments, then evaluate or linearise. Without a Program, it can still `call` on tensors."""

    def __init__(
        self, fn: UserFunction, name: str, arguments: Arguments, convention: Convention, x: np.ndarray
    ) -> None:
        """The callback is tried near `x`."""
        self.convention, self._name = convention, name
        self._origin = fn, arguments  # kept alive, since captures are found by their ids
        shapes = [np.shape(arguments.leaves[i]) for i in convention.inputs]
        ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
        self._places = list(itertools.starmap(slice, itertools.pairwise(ends)))  # of each input in `_given`
        self._given = np.zeros(ends[-1])
        self.load(fn, arguments)

        known = tuple(shape and (math.prod(shape),) for shape in shapes)
        hidden, recurrent = (fn.hidden, True) if isinstance(fn, Recurrent) else (None, False)
        if callable(hidden):
            raise ValueError(f"{name} has a function as hidden=, which only a StateSpaceModel takes: give its result")
        takes_hidden = not recurrent and any(p.name in HIDDEN_NAMES for p in parameters_of(fn))
        target = Target(name, fn, self._call_on_tensors, len(x), known, hidden, recurrent, warn_of_hidden=takes_hidden)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy code complains of being tried on tensors
            self.function = function = Function(target, torch.from_numpy(np.r_[x, self._given]))
        function.warn_if_forgetful()
        self.hidden_size = function.target.hidden_size
        self.size = function.size - self.hidden_size
        parts = [part.detach().cpu().double().flatten() for part in leaves_of(hidden, Tensor)]
        self.initial_hidden = torch.cat(parts).numpy() if parts else np.zeros(self.hidden_size)
        self.eps = torch.finfo(function.caller.dtype).eps
        self.is_linear = bool(function.program and function.program.linear)
        self.may_jump = bool(function.program and function.program.may_jump)

        self._false_alarms = 0
        self._watch()
        self._entries, self._is_hosted = tuple(function.entries), function.hosted
        self._rounding = np.zeros(function.size)  # the largest seen in each output, as a share of the inputs' scale
        self._input_forms = self._find_input_forms()
        self._take_up_weights()

    def load(self, fn: UserFunction, arguments: Arguments) -> None:
        """Take this call's function object, which may be a new lambda of the same code, and its arguments."""
        self._fn, self._arguments = fn, arguments
        self._completed: np.ndarray | None = None  # the known input, with the part that PyTorch computes
        if self._places:
            for i, place in zip(self.convention.inputs, self._places, strict=True):
                leaf = arguments.leaves[i]
                self._given[place] = leaf.ravel() if type(leaf) is np.ndarray else leaf
            if math.isnan(self._given.dot(self._given)):
                raise ValueError(f"the arguments of {self._name} must not hold NaN")

    # Whether it still stands

    def _watch(self) -> None:
        """A callback that changes its own state does so when it is called, so one more call must come before trust."""
        constants = [leaf for i, leaf in enumerate(self._arguments.leaves) if i not in self.convention.inputs]
        is_worthwhile = self.function.program and self._false_alarms <= _MOST_FALSE_ALARMS
        self._dependencies = dependencies_of([self._fn, *constants], self.function.weights) if is_worthwhile else None
        self.needs_call = True  # whether Python's own state could change unseen, unless `reproduces` is asked too

    def is_current(self) -> bool:
        """Whether the capture still stands, as far as can be told without calling. Edited weights are taken up."""
        if core is None or not core.unchanged(self._entries, self._snapshots):
            if not self.function.is_current():
                return False
            self._take_up_weights()
        if self._dependencies is None or self._dependencies.are_unchanged():
            return True
        if not self._runs_the_same_operations():
            return False
        self._false_alarms += 1
        self._watch()
        return True

    def reproduces(self, row: np.ndarray, truth: np.ndarray) -> bool:
        """Whether the callback, which has just given `truth` at `row`, still runs the captured operations.

        A difference larger than the rounding seen so far is settled by following the operations again.
        """
        self.needs_call, size = self._dependencies is None, np.abs(truth)
        error, scale = np.abs(self.value(row) - truth), max(size.tolist() + np.abs(row).tolist())
        if all_true(error <= 8 * self.eps * size + self._rounding * scale):
            return True
        if not self._runs_the_same_operations():
            return False
        if 0 < scale < math.inf:
            self._rounding = np.fmax(self._rounding, np.clip(8 * error / scale, self.eps / 8, 1e-5))
        return True

    def _runs_the_same_operations(self) -> bool:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self.function.is_unchanged()

    def _take_up_weights(self) -> None:
        self._snapshots = tuple(self.function.snapshots())
        self._linearisers: dict[tuple[Method, int], ArrayLineariser] = {}

    # The captured operations

    def linearise(
        self, method: Method, mean: np.ndarray, basis: np.ndarray, noise: Variances = 0
    ) -> ArrayLinearisation:
        key = method, basis.shape[1]
        if (lineariser := self._linearisers.get(key)) is None:
            lineariser = self._linearisers[key] = ArrayLineariser(self.function, *key)
        return lineariser(mean, basis, self._completed_input() if self._is_hosted else self._given, noise)

    def value(self, row: np.ndarray) -> np.ndarray:
        """In float64, at `row` (n + hidden size,)."""
        return self.linearise(_AT_POINTS, row, np.zeros((len(row), 1))).mean

    def _completed_input(self) -> np.ndarray:
        if self._completed is None:
            with torch.no_grad():
                self._completed = self.function.complete(torch.from_numpy(self._given)).numpy()
        return self._completed

    # The callback itself

    def call(self, rows: np.ndarray) -> np.ndarray:
        """Its outputs at `rows` (count, n + hidden size)."""
        if len(rows) == 1 and self._input_forms:  # at every step, so without the general splitting and joining
            parts = [rows, *(self._given[place] for place in self._places)]
            x, *known = [
                torch.from_numpy(part.astype(dtype).reshape(shape))
                for part, (shape, dtype) in zip(parts, self._input_forms, strict=True)
            ]
            with torch.no_grad():
                out = self._call_on_tensors(x, None, *known)
            if type(out) is Tensor:
                return out.numpy(force=True).astype(np.float64).reshape(1, -1)
            self._input_forms = []
        joined = np.empty((len(rows), rows.shape[1] + len(self._given)))
        joined[:, : rows.shape[1]], joined[:, rows.shape[1] :] = rows, self._given
        with torch.no_grad():
            return self.function.caller(torch.from_numpy(joined)).numpy()

    def _find_input_forms(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The shape and NumPy type of each input of a call on one row, where those are all it takes to make them."""
        caller = self.function.caller
        if caller.autograd or caller.array_operands:
            return []
        if caller.target.recurrent or caller.numpy or caller.device.type != "cpu" or caller.dtype == torch.bfloat16:
            return []
        parts = caller.split(torch.zeros(1, caller.target.size + len(self._given), device="cpu"))
        return [(tuple(part.shape), part.numpy().dtype) for part in parts]

    def _call_on_tensors(self, x: Array, hidden: object, *known: Array) -> Any:
        """The `Target`'s call: put the known inputs back among the other arguments."""
        arguments, convention, leaves = self._arguments, self.convention, list(self._arguments.leaves)
        if convention.column and x.ndim > 1:
            raise ValueError("a column cannot hold a batch")
        for i, leaf in enumerate(leaves):
            if i in convention.inputs:
                leaves[i] = self._shaped(known[convention.inputs.index(i)], getattr(leaf, "shape", ()))
            elif type(leaf) is np.ndarray and isinstance(x, Tensor) and not convention.keeps_arrays:
                leaves[i] = torch.tensor(leaf.copy(), device=x.device)
                if arguments.kinds[i] is LeafKind.FLOAT:
                    leaves[i] = self._shaped(leaves[i].to(x).flatten().expand(*x.shape[:-1], -1), leaf.shape)
        args, kwargs = (arguments.args, arguments.kwargs) if convention.keeps_arrays else arguments.with_leaves(leaves)
        x = x[:, None] if convention.column else x
        if isinstance(self._fn, Recurrent):
            signature = self._fn.signature
            given = {"u" if signature.u and key == signature.u.name else key: item for key, item in kwargs.items()}
            return signature.call(self._fn, x, dict(zip(("u",), args, strict=False)) | given | {"hidden": hidden})
        return self._fn(x, *args, **kwargs)

    def _shaped(self, flat: Array, shape: tuple[int, ...]) -> Array:
        """Vectors are laid out as x is, and anything else keeps its shape."""
        is_vector = len(shape) == 1 or (shape[1:] == (1,) and not self.convention.column)
        return flat if is_vector or flat.shape == shape else flat.reshape(shape)
