"""Lay a Program and its weights out for the C core."""

import ctypes
import functools
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..capture.function import Function
from ..moments import check
from ..moments.checked import CheckedLineariser
from ..moments.linearise import lineariser_for
from ..moments.methods import Method, native_obstacle
from ..moments.units import MIXTURES
from ..program.ir import Level, Op, Program, Span
from . import structs
from .kernels import Kernel, core

_MOST_SLOTS = 2**31 - 1


def angle_flags(angles: Sequence[int], size: int) -> np.ndarray | None:
    """For each of `size` values, whether it is among the positions `angles`. None if there are none."""
    return np.isin(np.arange(size), angles).astype(np.uint8) if angles else None


def address(array: np.ndarray | None) -> int | None:
    return None if array is None else int(array.ctypes.data)


@functools.lru_cache(maxsize=16)
def _multinomials(latent: int, top: int) -> np.ndarray:
    """For each monomial of degree 2 to `top`, in the order of core/monomials.h, the ways to order its factors."""
    ways = []
    for degree in range(2, top + 1):
        for factors in sorted(f[::-1] for f in itertools.combinations_with_replacement(range(latent), degree)):
            ways.append(math.factorial(degree) // math.prod(map(math.factorial, Counter(factors).values())))
    return np.array(ways, float)


def _monomials_are_cheaper(units: int, sources: int, latent: int, outputs: int, top: int, lanes: int) -> bool:
    """By a count of vector operations."""
    each = [(sources if k == 2 else units) / lanes * (1.5 + 1.25 * outputs) for k in range(top + 1)]
    cost = sum(math.comb(latent + k - 1, k) * (each[k] + outputs * (4 + outputs / lanes)) for k in range(2, top + 1))
    return top <= 12 and cost < (sources**2 * (latent + outputs + 4) + units**2 * 2 * (top - 2)) / (2 * lanes)


class Layout:
    """Slots for the values, places for the sources, and one array each of numbers and indices."""

    def __init__(
        self, program: Program, constants: Sequence[Tensor], kernel: Kernel, lowest: Level, latent: int, order: int
    ) -> None:
        """Dense maps keep their transposes where slopes go back to values of level `lowest` or above."""
        self.program, self.kernel, self.lowest = program, kernel, lowest
        self.given = [constant.numpy() for constant in constants]
        self.starts = [0, *itertools.accumulate(kernel.padded(op.size) for op in program.ops)]
        self.unit_sources = kernel.padded(program.unit_count, 2)
        self.sources = self.unit_sources + kernel.padded(2 * program.product_count, 2)
        self._next_source = {"unit": 0, "product": self.unit_sources}
        self._numbers: list[tuple[int, np.ndarray]] = []
        self._alike: dict[Any, list[tuple[int, np.ndarray]]] = {}
        self._count = 0
        self._indices = [np.empty(0, np.int32)]
        self.ops = (structs.Op * len(program.ops))(*map(self._op, program.ops, self.starts))
        top = order + 2 if self.unit_sources else 2
        sizes = self.unit_sources, self.sources, latent, program.output.size, top, kernel.lanes
        self.monomials = self._keep(_multinomials(latent, top)) if order and _monomials_are_cheaper(*sizes) else -1
        if max(self._count, self.starts[-1]) > _MOST_SLOTS:
            raise ValueError(f"the native engine holds at most {_MOST_SLOTS:,} weights, and this has {self._count:,}")
        self.indices = np.concatenate(self._indices)
        self.constants = kernel.empty(self._count, "this network's weights")
        self.constants[:] = 0
        for start, array in self._numbers:
            rows = self.constants[start:][: array.size // array.shape[-1] * kernel.padded(array.shape[-1])]
            rows.reshape(*array.shape[:-1], -1)[..., : array.shape[-1]] = array
        self.given, self._numbers, self._alike = [], [], {}

    def slot(self, span: Span) -> int:
        return self.starts[span.block] + span.start

    def _keep(self, array: np.ndarray) -> int:
        """Where the array will lie, with its last axis padded to whole vectors."""
        alike = self._alike.setdefault((array.shape, *array.flat[:: array.size // 8 + 1]), [])
        for start, other in alike:  # a network that runs several times keeps its weights once
            if np.array_equal(array, other):
                return start
        self._numbers.append((self._count, array))
        alike.append(self._numbers[-1])
        self._count += array.size // array.shape[-1] * self.kernel.padded(array.shape[-1])
        return self._numbers[-1][0]

    def _op(self, op: Op, start: int) -> structs.Op:
        levels = [self.program.ops[span.block].level for span in op.inputs]
        out = structs.Op(structs.KINDS.index(op.kind), structs.UNITS.index(op.unit or "sigmoid"), op.level, start)
        out.size, out.source, out.a_level, out.b_level = op.size, -1, max(levels, default=-1), -1
        out.params[: len(op.params)] = op.params
        own = [self.given[i] for i in op.constants]
        if op.inputs:
            out.a, out.a_size = self.slot(op.inputs[0]), op.inputs[0].size
        if op.is_source or self.program.is_product(op):
            group = "unit" if op.is_source else "product"
            out.source = self._next_source[group]
            self._next_source[group] += op.size * len(op.inputs)
        if op.kind == "known":
            out.a = int(op.params[0])
        elif op.kind == "gather":
            slots = np.concatenate([self.slot(span) + np.arange(span.size, dtype=np.int32) for span in op.inputs])
            out.data[0] = sum(map(len, self._indices))
            self._indices.append(slots[own[0]])
        elif op.kind == "dense":
            out.groups, out.rows = map(int, op.params)
            backward = self._keep(own[0]) if levels[0] >= self.lowest else 0
            out.data[:] = self._keep(own[0].transpose(0, 2, 1)), self._keep(own[1]), backward
        elif len(op.inputs) == 2:
            out.b, out.a_level, out.b_level = self.slot(op.inputs[1]), *levels
        else:
            own = [np.array(MIXTURES[op.unit])] if op.unit in MIXTURES else own
            out.rows = len(own[-1]) if own else 0
            out.data[: len(own)] = [self._keep(array.reshape(-1)) for array in own]
        return out


class PackedFunction:
    """A function with a copy of today's weights. It owns everything that `struct` points to.

    Its input has `latent` columns, and its outputs at `angles` may jump by 2π. With `jacobian`, it can give J too.
    """

    def __init__(
        self, function: Function, method: Method, kernel: Kernel, latent: int, angles: Sequence[int], jacobian: bool
    ) -> None:
        if obstacle := native_obstacle(method):
            raise ValueError(obstacle)
        like = torch.empty(0, dtype=kernel.dtype, device="cpu")
        program, lineariser = function.program, lineariser_for(function, method, like, angles)
        assert program
        self.snapshots = tuple(function.snapshots())
        with torch.no_grad():
            constants = function.constants(like)
        lowest, order = Level.KNOWN if jacobian else Level.NONLINEAR, lineariser.order
        self.layout = layout = Layout(program, [c.detach() for c in constants], kernel, lowest, latent, order)
        self.angles = angle_flags(angles, function.size)
        self.struct = structs.Function(
            ops=ctypes.addressof(layout.ops),
            indices=address(layout.indices),
            constants=address(layout.constants),
            angles=address(self.angles),
            op_count=len(program.ops),
            slots=layout.starts[-1] + kernel.lanes,  # vectors run on past the last value
            input_size=program.ops[0].size,
            known_size=program.known_size,
            output=layout.slot(program.output),
            output_size=program.output.size,
            own_size=function.own_size,
            unit_sources=layout.unit_sources,
            sources=layout.sources,
            order=order,
            has_branches=program.has_branches,
            may_jump=program.may_jump,
            monomials=layout.monomials,
            latent=latent,
        )
        points = lineariser.points(latent)
        with torch.no_grad():
            periods = lineariser.periods if points else None
        probes = None
        if isinstance(lineariser, CheckedLineariser):
            probes, self.struct.trusts_tables = check.probes(latent), lineariser.trusts_tables
        self.arrays = [
            None if array is None else np.ascontiguousarray(array, kernel.numpy_type)
            for array in (points and points.offsets, probes, None if periods is None else periods.numpy())
        ]
        self.struct.points, self.struct.probes, self.struct.periods = map(address, self.arrays)
        if points:
            self.struct.point_count = len(points.offsets)
            self.struct.point_weight, self.struct.point_centre = points.weight, points.centre


_packed: weakref.WeakKeyDictionary[Function, dict[Any, PackedFunction]] = weakref.WeakKeyDictionary()
_MOST_PACKINGS = 8


def pack_function(
    function: Function, method: Method, kernel: Kernel, latent: int, angles: Sequence[int] = (), jacobian: bool = False
) -> PackedFunction:
    """Packed with today's weights. A packing is reused for as long as those keep their values."""
    kept, key = _packed.setdefault(function, {}), (method, kernel, latent, tuple(angles), jacobian)
    packed = kept.get(key)
    if packed is None or not core.unchanged((), packed.snapshots):
        if len(kept) >= _MOST_PACKINGS:
            kept.clear()
        packed = kept[key] = PackedFunction(function, *key)
    return packed
