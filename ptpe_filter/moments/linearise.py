"""Every method gives the same thing: f(m + B ξ) ≈ mean + G ξ + e, with e ~ N(0, Ω)."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import linalg
from ..arrays import device_constant
from ..capture.function import Function
from ..errors import require_memory, warn_fallback
from ..program.ir import Level, Program
from .methods import EKF, PTPE, UKF, ClosedForm, Method, MonteCarlo, PaperMethod, points_of
from .papers import sweep_class
from .ptpe import Sweep

_CHUNK_BYTES = {"cpu": 1.5e8}
_DEVICE_CHUNK_BYTES = 8e9


class Linearisation(NamedTuple):
    mean: Tensor  # (batch, m)
    gain: Tensor  # (batch, m, r): G = J B
    residual: Tensor | None  # (batch, m, m): Ω, or None for zero
    jacobian: Tensor | None = None  # (batch, m, n + k'): J, and the gain against the known input


def method_for(function: Function, method: Method) -> Method:
    """What will really run. A linear Program needs no method, and a function without a Program needs points."""
    if function.program:
        return EKF() if function.program.linear else method
    return method if isinstance(method, UKF | MonteCarlo) else UKF()


def warn_if_fallback(function: Function, method: Method) -> None:
    if not function.program and isinstance(method, ClosedForm):
        warn_fallback(f"{function.name} runs by sigma points, because {function.obstacle}")


def wrap(values: Tensor, angles: Sequence[bool]) -> Tensor:
    """Wrap the marked entries of the last axis to [−π, π)."""
    if not any(angles):
        return values
    mask = device_constant((*angles, *[False] * (values.shape[-1] - len(angles))), torch.bool, values.device)
    return values - 2 * math.pi * torch.floor(values / (2 * math.pi) + 0.5) * mask


def is_indefinite(out: Linearisation, metric: Tensor | None) -> Tensor:
    """For each track, whether Ω has no factor, beyond the rounding of the output's covariance."""
    assert out.residual is not None
    gain, residual = out.gain.detach(), out.residual.detach()
    explained = (gain * (gain if metric is None else gain @ metric.detach())).sum(-1)
    scale = linalg.safe_sqrt(explained + linalg.diagonal(residual).abs())
    slack = linalg.rounding(gain) ** 0.5 * scale[:, None] * scale[..., None]
    return ((linalg.gram(linalg.factor(residual)) - residual).abs() > slack).flatten(1).any(1)


def jacobian_from(gain: Tensor, root: Tensor, local: Tensor | None) -> Tensor:
    """J from G = J L. Points say nothing of directions without variance: there it is `local`, the slope at the mean."""
    inverse = linalg.inverse_lower(root)
    return gain @ inverse if local is None else local + (gain - local @ root) @ inverse


class Lineariser:
    """A function and a method, with the weights as they are now."""

    def __init__(self, function: Function, method: Method, like: Tensor, angles: Sequence[bool] = ()) -> None:
        """Outputs marked in `angles` may jump by 2π between sigma points."""
        self.function, self.method, self.angles = function, method_for(function, method), angles
        self._like = like.new_empty(0)
        self.by_points = isinstance(self.method, UKF | MonteCarlo)
        self.is_exact = bool(function.program and function.program.linear)
        self._offsets: dict[int, Tensor] = {}

    @functools.cached_property
    def constants(self) -> Sequence[Tensor]:
        return self.function.constants(self._like)

    def __call__(
        self, mean: Tensor, basis: Tensor, metric: Tensor | None, known: Tensor, *, jacobian: bool = False
    ) -> Linearisation:
        """`mean` (batch, n), `basis` (batch, n, r), `known` (batch, k'). ξ has the covariance `metric`, or I.

        `jacobian` needs the identity as the basis. Methods by points take no metric, and give no `jacobian`.
        """
        each = self._track_bytes(basis.shape[-1]) * mean.element_size()
        if each > 1e8:
            require_memory(each, f"one track of {self.function.name}", mean.device)
        count = max(1, int(_CHUNK_BYTES.get(mean.device.type, _DEVICE_CHUNK_BYTES) // each))
        parts = []
        for start in range(0, len(mean), count):
            m, b, k = (x[start : start + count] for x in (mean, basis, known))
            if isinstance(self.method, UKF | MonteCarlo):
                parts.append(self._by_points(self.method, m, b, k))
            else:
                parts.append(
                    self._by_sweep(m, b, None if metric is None else metric[start : start + count], k, jacobian)
                )
        if len(parts) == 1:
            return parts[0]
        return Linearisation(*(None if x[0] is None else torch.cat(x) for x in zip(*parts, strict=True)))  # type: ignore[arg-type]

    def with_jacobian(self, mean: Tensor, cov: Tensor, known: Tensor) -> Linearisation:
        """About N(mean, cov), with J itself as the gain."""
        eye = linalg.identity(mean.shape[-1], mean)
        if not self.by_points:
            return self(mean, eye, cov, known)
        root = linalg.cholesky(cov)
        out = self(mean, root, None, known)
        local = self._by_sweep(mean, eye, None, known, False).gain if self.function.program else None
        return out._replace(gain=jacobian_from(out.gain, root, local))

    def _track_bytes(self, latent: int) -> int:
        """Roughly how many numbers one track holds at once."""
        program, size = self.function.program, self.function.size
        values = program.value_count if program else 64 * size
        if isinstance(self.method, UKF | MonteCarlo):
            return (1 + len(points_of(self.method, latent).offsets)) * (values + 4 * size)
        assert program
        sources = program.unit_count + 2 * program.product_count
        held = sweep_class(self.method).held(program) if isinstance(self.method, PaperMethod) else 0
        return values * (2 + latent + size) + sources * (4 * latent + 3 * size + 96) + held

    def _by_sweep(self, mean: Tensor, basis: Tensor, metric: Tensor | None, known: Tensor, full: bool) -> Linearisation:
        program: Program | None = self.function.program
        assert program
        order = self.method.order if isinstance(self.method, PTPE) else 0
        if isinstance(self.method, PaperMethod):
            sweep: Sweep = sweep_class(self.method)(program, self.constants, self.method, mean, basis, metric, known)
        else:
            sweep = Sweep(program, self.constants, order, mean, basis, metric, known)
        adjoints = sweep.adjoints(Level.KNOWN if full else Level.NONLINEAR) if full or sweep.sources else {}
        return Linearisation(
            sweep.mean, sweep.gain, sweep.residual(adjoints), sweep.jacobian(adjoints) if full else None
        )

    def _by_points(self, method: UKF | MonteCarlo, mean: Tensor, basis: Tensor, known: Tensor) -> Linearisation:
        size = basis.shape[-1]
        points = points_of(method, size)
        if size not in self._offsets:
            self._offsets[size] = torch.as_tensor(points.offsets, dtype=mean.dtype, device=mean.device)
        offsets = self._offsets[size]
        states = torch.cat([mean[:, None], mean[:, None] + offsets @ basis.mT], 1)
        outputs = self.function.evaluate(self.constants, states, known[:, None].expand(-1, states.shape[1], -1))
        change = wrap(outputs[:, 1:] - outputs[:, :1], self.angles)
        shift, gain = points.weight * change.sum(1), points.weight * change.mT @ offsets
        left = change - offsets @ gain.mT
        residual = points.weight * left.mT @ left + points.centre * shift[:, :, None] * shift[:, None]
        return Linearisation(outputs[:, 0] + shift, gain, residual)
