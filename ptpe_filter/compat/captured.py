"""A callback captured for one layout of its arguments, and run on NumPy arrays with little overhead."""

import itertools
import math
import warnings
from collections.abc import Callable
from ctypes import addressof
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..capture.calling import Target
from ..capture.function import Function
from ..capture.signature import HIDDEN_NAMES
from ..dynamics import Recurrent
from ..moments.linearise import Lineariser, is_indefinite
from ..moments.methods import UKF, Method, indefinite_cause, native_obstacle
from ..native.kernels import core, kernel_for
from ..native.packing import address, pack_function
from ..nests import leaves_of
from .arguments import Arguments, parameters_of
from .factors import every
from .points import Linearisation

_AT_POINTS = UKF()  # with no spread, this gives the value at the mean


class Manner(NamedTuple):
    """How the arguments reach the callback."""

    inputs: tuple[int, ...]  # the leaves that are known inputs of the capture; it holds the others as constants
    column: bool = False  # x is (n, 1)
    untouched: bool = False  # arrays stay in NumPy


class _Native:
    """The C core's transform, with its buffers made once."""

    def __init__(self, function: Function, method: Method, latent: int) -> None:
        kernel, size = kernel_for(torch.float64), function.target.uncertain_size
        self._packed = pack_function(function, method, kernel, latent, jacobian=True)
        self._inputs, self._known = np.zeros((1 + latent, size)), np.zeros(function.known_size)
        self._results = np.zeros((function.size, 1 + latent + function.size + size + function.known_size))
        head = kernel.address, addressof(self._packed.struct)
        self._work = kernel.workspace(core.transform_work(*head))
        self._call = (*head, 1, *map(address, (self._inputs, self._known, self._results, self._work)))

    def __call__(self, mean: np.ndarray, root: np.ndarray | None, known: np.ndarray) -> np.ndarray:
        """Side by side: the mean, the gain, the residual covariance and the Jacobian."""
        self._inputs[0], self._known[:] = mean, known
        if root is not None:
            self._inputs[1:] = root.T
        core.transform(*self._call)
        return self._results.copy()


class Captured:
    """`load` a call's arguments, then evaluate or linearise."""

    def __init__(self, fn: Callable[..., Any], name: str, arguments: Arguments, manner: Manner, x: np.ndarray) -> None:
        self.manner, self._origin = manner, (fn, arguments)  # kept alive, since captures are found by their ids
        self._shapes = [np.shape(arguments.leaves[i]) for i in manner.inputs]
        self._ends = np.cumsum([0, *map(math.prod, self._shapes)]).tolist()
        self._given = np.zeros(self._ends[-1])
        self._name, self._recurrent = name, isinstance(fn, Recurrent)
        self.load(fn, arguments)
        known = tuple(shape and (math.prod(shape),) for shape in self._shapes)
        hidden = fn.hidden if isinstance(fn, Recurrent) else None
        target = Target(name, fn, self._call, len(x), known, hidden, self._recurrent, 0, _returns_hidden(fn))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy code complains of being tried on tensors
            self.function = function = Function(target, torch.tensor(np.r_[x, self._given], device="cpu"))
        self.hidden_size = function.target.hidden_size
        self.size = function.size - self.hidden_size
        self.start = np.zeros(self.hidden_size)
        if hidden is not None:
            self.start = torch.cat(
                [part.detach().cpu().double().flatten() for part in leaves_of(hidden, Tensor)]
            ).numpy()
        self.eps = torch.finfo(function.caller.dtype).eps
        self.linear = bool(function.program and function.program.linear)
        self.sealed = _is_sealed(fn)
        settings = [(vars(m), key, item) for m in fn.modules() for key, item in vars(m).items()] if self.sealed else []  # type: ignore[attr-defined]
        self._entries = (*function.entries, *(entry for entry in settings if not entry[1].startswith("_")))
        self._slack = np.zeros(function.size)
        self._forms = self._input_forms()
        self._repack()

    def _input_forms(self) -> list[tuple[tuple[int, ...], Any]]:
        """The shape and NumPy type of each input of a call on one row, where those are all it takes to make them."""
        caller = self.function.caller
        if self._recurrent or caller.numpy or caller.device.type != "cpu" or caller.dtype == torch.bfloat16:
            return []
        parts = caller.split(torch.zeros(1, caller.target.size + len(self._given)))
        return [(tuple(part.shape), part.numpy().dtype) for part in parts]

    def _repack(self) -> None:
        self._snapshots = tuple(self.function.snapshots())
        self._natives: dict[tuple[Method, int], _Native] = {}

    def load(self, fn: Callable[..., Any], arguments: Arguments) -> None:
        self._fn, self._arguments = fn, arguments
        self._whole: np.ndarray | None = None  # the known input, with the part that PyTorch computes
        for i, start, end in zip(self.manner.inputs, self._ends, self._ends[1:], strict=False):
            leaf = arguments.leaves[i]
            self._given[start:end] = leaf.ravel() if type(leaf) is np.ndarray else leaf
        if self._shapes and math.isnan(np.vdot(self._given, self._given)):
            raise ValueError(f"the arguments of {self._name} must not hold NaN")

    def _call(self, x: Any, hidden: Any, *known: Any) -> Any:
        arguments, manner, leaves = self._arguments, self.manner, list(self._arguments.leaves)
        if manner.column and x.ndim > 1:
            raise ValueError("a column cannot hold a batch")
        for i, leaf in enumerate(leaves):
            if i in manner.inputs:
                leaves[i] = self._shaped(known[manner.inputs.index(i)], getattr(leaf, "shape", ()))
            elif type(leaf) is np.ndarray and isinstance(x, Tensor) and not manner.untouched:
                leaves[i] = torch.tensor(leaf.copy(), device=x.device)
                if arguments.kinds[i] == "f":
                    leaves[i] = self._shaped(leaves[i].to(x).flatten().expand(*x.shape[:-1], -1), leaf.shape)
        args, kwargs = (arguments.args, arguments.kwargs) if manner.untouched else arguments.with_leaves(leaves)
        x = x[:, None] if manner.column else x
        if isinstance(self._fn, Recurrent):
            signature = self._fn.signature
            given = {"u" if signature.u and key == signature.u.name else key: item for key, item in kwargs.items()}
            return signature.call(self._fn, x, dict(zip(("u",), args, strict=False)) | given | {"hidden": hidden})
        return self._fn(x, *args, **kwargs)

    def _shaped(self, flat: Any, shape: tuple[int, ...]) -> Any:
        """Vectors are laid out as x is, and anything else keeps its shape."""
        vector = len(shape) == 1 or (shape[1:] == (1,) and not self.manner.column)
        return flat if vector or flat.shape == shape else flat.reshape(shape)

    def is_current(self) -> bool:
        """Whether the capture still stands. Edited weights are taken up."""
        if core is None:
            return self.function.is_current() and all(table.get(key) is item for table, key, item in self._entries)
        if core.unchanged(self._entries, self._snapshots):
            return True
        if not (core.unchanged(self._entries, ()) and self.function.is_current()):
            return False
        self._repack()
        return True

    def reproduces(self, row: np.ndarray, truth: np.ndarray) -> bool:
        """Whether the callback, which has just given `truth` at `row`, still runs the captured operations.

        A difference larger than the rounding seen so far is settled by recording the operations again.
        """
        size = np.abs(truth)
        error, scale = np.abs(self.value(row) - truth), max(size.tolist() + np.abs(row).tolist())
        if every(error <= 8 * self.eps * size + self._slack * scale):
            return True
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not self.function.is_unchanged():
                return False
        if 0 < scale < math.inf:
            self._slack = np.fmax(self._slack, np.clip(8 * error / scale, self.eps / 8, 1e-5))
        return True

    def call(self, rows: np.ndarray) -> np.ndarray:
        """The callback itself, at rows (count, n + hidden size)."""
        if len(rows) == 1 and self._forms:  # at every step, so without the core's general splitting and joining
            parts = [rows, *(self._given[start:end] for start, end in itertools.pairwise(self._ends))]
            x, *known = [
                torch.from_numpy(part.astype(dtype).reshape(shape))
                for part, (shape, dtype) in zip(parts, self._forms, strict=True)
            ]
            with torch.no_grad():
                out = self._call(x, None, *known)
            if type(out) is Tensor:
                return out.numpy(force=True).astype(np.float64).reshape(1, -1)
            self._forms = []
        joined = np.empty((len(rows), rows.shape[1] + len(self._given)))
        joined[:, : rows.shape[1]], joined[:, rows.shape[1] :] = rows, self._given
        with torch.no_grad():
            return self.function.caller(torch.from_numpy(joined)).numpy()

    def _known(self) -> np.ndarray:
        if not self.function.hosted:
            return self._given
        if self._whole is None:
            with torch.no_grad():
                self._whole = self.function.complete(torch.from_numpy(self._given)).numpy()
        return self._whole

    def _native(self, method: Method, latent: int) -> _Native:
        if (native := self._natives.get((method, latent))) is None:
            native = self._natives[method, latent] = _Native(self.function, method, latent)
        return native

    def value(self, row: np.ndarray) -> np.ndarray:
        """The captured operations in float64."""
        if core is None:
            return self.linearise(_AT_POINTS, row, np.zeros((len(row), 1))).mean
        return self._native(_AT_POINTS, 1)(row, None, self._known())[:, 0]

    def linearise(self, method: Method, mean: np.ndarray, root: np.ndarray) -> Linearisation:
        latent = root.shape[1]
        if core is None or native_obstacle(method):
            centre, basis, known = (torch.tensor(part, device="cpu")[None] for part in (mean, root, self._known()))
            with torch.no_grad():
                found = Lineariser(self.function, method, centre)(centre, basis, None, known)
            if (cause := indefinite_cause(method)) and not self.linear and is_indefinite(found, None):
                raise ValueError(f"{self.function.name} {cause}")
            return Linearisation(*(part if part is None else part[0].numpy() for part in found[:3]))  # type: ignore[arg-type]
        out = self._native(method, latent)(mean, root, self._known())
        residual = None if self.linear else out[:, 1 + latent : 1 + latent + len(out)]
        return Linearisation(out[:, 0], out[:, 1 : 1 + latent], residual)


def _is_sealed(fn: Any) -> bool:
    """Whether it runs no code of the user's, and so cannot depend on Python state out of sight."""
    return isinstance(fn, nn.Module) and all(
        type(part).__module__.startswith(("torch.nn.", "ptpe_filter.onnx."))
        and not (part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part))
        for part in fn.modules()
    )


def _returns_hidden(fn: Any) -> bool:
    return not isinstance(fn, Recurrent) and any(p.name in HIDDEN_NAMES for p in parameters_of(fn))
