"""Every method gives the same thing: f(m + B ξ) ≈ mean + G ξ + e, with e ~ N(0, Ω).

A `Lineariser` is a method applied to one function. It owns the method's mathematics, its cost, and what the C core
needs to know of it.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import linalg
from ..capture.function import Function
from ..errors import require_memory, warn_fallback
from ..linalg.tolerances import rounding
from ..nests import zip_tensors
from ..program.ir import Level, Program
from .methods import EKF, PTPE, UKF, ClosedForm, Method, PaperMethod, PointMethod, Points, indefinite_cause, points_of
from .papers import sweep_class
from .ptpe import Sweep

_CHUNK_BYTES = {"cpu": 1.5e8}
_DEVICE_CHUNK_BYTES = 8e9

Subtract = Callable[[Tensor, Tensor], Tensor]


class Linearisation(NamedTuple):
    mean: Tensor  # (batch, m)
    gain: Tensor  # (batch, m, r): G = J B
    residual: Tensor | None  # (batch, m, m): Ω, or None for zero

    def leading(self, size: int) -> "Linearisation":
        """Of the first `size` outputs."""
        residual = None if self.residual is None else self.residual[:, :size, :size]
        return Linearisation(self.mean[:, :size], self.gain[:, :size], residual)

    def cov(self, latent_cov: Tensor | None) -> Tensor:
        """The outputs' covariance G C Gᵀ + Ω, where ξ has the covariance C, or is white."""
        explained = linalg.gram(self.gain) if latent_cov is None else linalg.sandwich(self.gain, latent_cov)
        return explained if self.residual is None else explained + self.residual

    def is_finite(self) -> Tensor:
        """For each track."""
        return linalg.all_finite(*(part for part in self if part is not None))

    @torch.no_grad()
    def is_indefinite(self, latent_cov: Tensor | None) -> Tensor:
        """For each track, whether Ω has no factor, beyond the rounding of the outputs' covariance."""
        assert self.residual is not None
        explained = linalg.diagonal(self._replace(residual=None).cov(latent_cov))
        scale = linalg.safe_sqrt(explained + linalg.diagonal(self.residual).abs())
        slack = rounding(scale) ** 0.5 * scale[:, None] * scale[..., None]
        return ((linalg.gram(linalg.factor(self.residual)) - self.residual).abs() > slack).flatten(1).any(1)


class Lineariser(ABC):
    """A function and a method, with the weights as they are at its first use."""

    by_points = False  # whether it regresses on the function's values
    needs_white_latent = False
    order = 0  # of the expansion, where the C core makes one
    indefinite_cause = ""  # what to say if Ω may be indefinite, and is

    def __init__(self, function: Function, like: Tensor) -> None:
        self.function, self._like = function, like.new_empty(0)

    @functools.cached_property
    def constants(self) -> Sequence[Tensor]:
        return self.function.constants(self._like)

    def __call__(self, mean: Tensor, basis: Tensor, latent_cov: Tensor | None, known: Tensor) -> Linearisation:
        """About `mean` (batch, n) + `basis` (batch, n, r) ξ, given the whole known input (batch, k).

        ξ has the covariance `latent_cov` (batch, r, r), or is white.
        """
        return self._in_chunks(self._linearise, mean, basis, latent_cov, known)

    @abstractmethod
    def with_jacobian(self, mean: Tensor, cov: Tensor, known: Tensor, latent: int = 0) -> Linearisation:
        """About N(mean, cov), with J (batch, m, n) itself as the gain. Points are laid out for `latent` variables."""

    @abstractmethod
    def known_jacobian(self, mean: Tensor, cov: Tensor, known: Tensor) -> Linearisation:
        """As `with_jacobian`, with a gain (batch, m, n + k) that goes on with the slopes against the known input."""

    @abstractmethod
    def multiplications(self) -> int:
        """For one linearisation of a captured function, roughly."""

    def points(self, latent: int) -> Points | None:
        """Where the C core evaluates the function, if the method does that."""
        return None

    @abstractmethod
    def _linearise(self, mean: Tensor, basis: Tensor, latent_cov: Tensor | None, known: Tensor) -> Linearisation: ...

    @abstractmethod
    def _numbers_held(self, latent: int) -> int:
        """Roughly how many numbers one track holds at once."""

    def _in_chunks(
        self, work: Callable[..., Linearisation], mean: Tensor, basis: Tensor, *rest: Tensor | None
    ) -> Linearisation:
        """`work` on as many tracks at a time as memory allows."""
        each = self._numbers_held(basis.shape[-1]) * mean.element_size()
        if each > 1e8:
            require_memory(each, f"one track of {self.function.name}", mean.device)
        count = max(1, int(_CHUNK_BYTES.get(mean.device.type, _DEVICE_CHUNK_BYTES) // each))
        if count >= len(mean):
            return work(mean, basis, *rest)
        given, starts = (mean, basis, *rest), range(0, len(mean), count)
        return zip_tensors([work(*(None if x is None else x[i : i + count] for x in given)) for i in starts], torch.cat)


class SweepLineariser(Lineariser):
    """PTPE of the given order. Order 0 is the EKF."""

    def __init__(self, function: Function, like: Tensor, order: int) -> None:
        super().__init__(function, like)
        assert function.program
        self.program, self.order = function.program, order

    def with_jacobian(self, mean: Tensor, cov: Tensor, known: Tensor, latent: int = 0) -> Linearisation:
        return self(mean, linalg.identity(mean.shape[-1], mean), cov, known)

    def known_jacobian(self, mean: Tensor, cov: Tensor, known: Tensor) -> Linearisation:
        def work(*belief: Tensor) -> Linearisation:
            sweep = self._sweep(*belief)
            adjoints = sweep.adjoints(Level.KNOWN)
            return Linearisation(sweep.mean, sweep.jacobian(adjoints), sweep.residual(adjoints))

        return self._in_chunks(work, mean, linalg.identity(mean.shape[-1], mean), cov, known)

    def multiplications(self) -> int:
        program, latent, outputs = self.program, self.function.target.uncertain_size, self.function.size
        if not self.order:
            return (1 + latent) * _forward_cost(program) + 20 * program.unit_count
        sweeps = (1 + latent + outputs) * _forward_cost(program) + 500 * program.unit_count
        return sweeps + _source_count(program) ** 2 * (latent + outputs + 2 * self.order) // 2

    def _sweep(self, *belief: Tensor | None) -> Sweep:
        return Sweep(self.program, self.constants, self.order, *belief)  # type: ignore[arg-type]

    def _linearise(self, mean: Tensor, basis: Tensor, latent_cov: Tensor | None, known: Tensor) -> Linearisation:
        sweep = self._sweep(mean, basis, latent_cov, known)
        adjoints = sweep.adjoints(Level.NONLINEAR) if sweep.sources else {}
        return Linearisation(sweep.mean, sweep.gain, sweep.residual(adjoints))

    def _numbers_held(self, latent: int) -> int:
        size = self.function.size
        return self.program.value_count * (2 + latent + size) + _source_count(self.program) * (
            4 * latent + 3 * size + 96
        )


class PaperLineariser(SweepLineariser):
    """One of the sweeps in `papers`."""

    def __init__(self, function: Function, like: Tensor, method: PaperMethod) -> None:
        super().__init__(function, like, 0)
        self._method, self._sweep_class, self.indefinite_cause = method, sweep_class(method), indefinite_cause(method)

    def multiplications(self) -> int:
        forward, latent = _forward_cost(self.program), self.function.target.uncertain_size
        own = self._sweep_class.multiplications(self.program, forward, latent)
        return (1 + latent) * forward + 500 * self.program.unit_count + own

    def _sweep(self, *belief: Tensor | None) -> Sweep:
        return self._sweep_class(self.program, self.constants, self._method, *belief)

    def _numbers_held(self, latent: int) -> int:
        return super()._numbers_held(latent) + self._sweep_class.held(self.program)


class PointLineariser(Lineariser):
    """Regression on the function's values at sigma points or quasi-random ones. It needs no Program."""

    by_points = needs_white_latent = True

    def __init__(self, function: Function, like: Tensor, method: PointMethod, subtract: Subtract) -> None:
        super().__init__(function, like)
        self._method, self._subtract = method, subtract
        self._offsets: dict[int, Tensor] = {}  # on the device, by the number of latent variables

    def points(self, latent: int) -> Points:
        return points_of(self._method, latent)

    def with_jacobian(self, mean: Tensor, cov: Tensor, known: Tensor, latent: int = 0) -> Linearisation:
        """Points give G = J L, and say nothing of directions without variance. There J is the slope D at the mean:
        J = D + (G − D L) L⁺.
        """
        size, root = mean.shape[-1], self._factor(cov)
        out = self(mean, pad(root, (0, max(0, latent - size))), None, known)
        gain, inverse = out.gain[..., :size], linalg.inverse_lower(root)
        if not self.function.program:
            return out._replace(gain=gain @ inverse)
        local = self._local(mean, linalg.identity(size, mean), None, known).gain
        return out._replace(gain=local + (gain - local @ root) @ inverse)

    def known_jacobian(self, mean: Tensor, cov: Tensor, known: Tensor) -> Linearisation:
        out, root = self.with_jacobian(mean, cov, known), self._factor(cov)
        coarsest = known.dtype if self.function.program else self.function.caller.dtype
        slopes = central_differences(lambda known: self(mean, root, None, known).mean, known, coarsest)
        return out._replace(gain=torch.cat([out.gain, *slopes], -1))

    def multiplications(self) -> int:
        program, latent, outputs = self.function.program, self.function.target.uncertain_size, self.function.size
        assert program
        each = _forward_cost(program) + 20 * program.unit_count + outputs * (outputs + 2 * latent)
        return (len(self.points(latent).offsets) + 1) * each

    @functools.cached_property
    def _local(self) -> Lineariser:
        return SweepLineariser(self.function, self._like, 0)

    @staticmethod
    def _factor(cov: Tensor) -> Tensor:
        """The most accurate factor needs a CPU, and keeps no gradients."""
        keeps_graph = torch.is_grad_enabled() and cov.requires_grad
        return linalg.cholesky(cov) if keeps_graph or not cov.is_cpu else linalg.lower_factor(cov)

    def _linearise(self, mean: Tensor, basis: Tensor, latent_cov: Tensor | None, known: Tensor) -> Linearisation:
        """See `Points` for the sums."""
        assert latent_cov is None
        points = self.points(latent := basis.shape[-1])
        if latent not in self._offsets:
            self._offsets[latent] = torch.as_tensor(points.offsets, dtype=mean.dtype, device=mean.device)
        offsets = self._offsets[latent]
        states = torch.cat([mean[:, None], mean[:, None] + offsets @ basis.mT], 1)
        outputs = self.function.evaluate(self.constants, states, known[:, None].expand(-1, states.shape[1], -1))
        change = self._subtract(outputs[:, 1:], outputs[:, :1])
        shift, gain = points.weight * change.sum(1), points.weight * change.mT @ offsets
        left = change - offsets @ gain.mT
        residual = points.weight * left.mT @ left + points.centre * shift[:, :, None] * shift[:, None]
        return Linearisation(outputs[:, 0] + shift, gain, residual)

    def _numbers_held(self, latent: int) -> int:
        program, size = self.function.program, self.function.size
        return (1 + len(self.points(latent).offsets)) * ((program.value_count if program else 64 * size) + 4 * size)


def lineariser_for(function: Function, method: Method, like: Tensor, subtract: Subtract = torch.sub) -> Lineariser:
    """What will really run, in the type and on the device of `like`.

    A linear Program needs no method, and a function without a Program needs points. `subtract` compares two of the
    function's outputs, which may hold angles.
    """
    match EKF() if function.program and function.program.linear else method:
        case found if isinstance(found, PointMethod):
            return PointLineariser(function, like, found, subtract)
        case _ if not function.program:
            return PointLineariser(function, like, UKF(), subtract)
        case EKF():
            return SweepLineariser(function, like, 0)
        case PTPE(order=order):
            return SweepLineariser(function, like, order)
        case found:
            assert isinstance(found, PaperMethod)
            return PaperLineariser(function, like, found)


def warn_if_fallback(function: Function, method: Method) -> None:
    if not function.program and isinstance(method, ClosedForm):
        warn_fallback(f"{function.name} runs by sigma points, because {function.obstacle}")


def central_differences(function: Callable[[Tensor], Tensor], at: Tensor, coarsest: torch.dtype) -> list[Tensor]:
    """The slopes (batch, m, 1) against each entry of `at` (batch, k), for a function that computes in `coarsest`.

    A step of the cube root of the rounding error balances that against the truncation.
    """
    eps = max(torch.finfo(dtype).eps for dtype in (at.dtype, coarsest))
    steps = eps ** (1 / 3) * torch.where(at == 0, 1, at.detach().abs())
    shifts = zip(steps.unbind(-1), torch.diag_embed(steps).unbind(-1), strict=True)
    return [((function(at + shift) - function(at - shift)) / (2 * step[:, None]))[..., None] for step, shift in shifts]


def _forward_cost(program: Program) -> int:
    """The multiplications of one pass through the Program."""
    maps = [op for op in program.ops if op.kind == "dense"]
    return sum(op.size * op.inputs[0].size // int(op.params[0] * op.params[1]) for op in maps) + program.value_count


def _source_count(program: Program) -> int:
    return program.unit_count + 2 * program.product_count
