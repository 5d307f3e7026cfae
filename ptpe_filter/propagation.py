"""Push a Gaussian through a function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import linalg
from .arrays import Array, ArrayLike, Kind, as_covariance, broadcast_batches, flatten_batch, require_finite
from .capture.calling import Target
from .capture.function import Function
from .estimation.engines import gradients
from .moments.linearise import Linearisation, Lineariser, jacobian_from, method_for, warn_if_fallback
from .moments.methods import EKF, UKF, Method, MonteCarlo, native_obstacle, resolve_method
from .native.kernels import check_engine, choose_engine
from .native.linearise import NativeLineariser


@dataclass(frozen=True, eq=False)
class Moments:
    """A statistical linearisation: f(x) ≈ mean + jacobian (x − m) + e, with e ~ N(0, residual_cov).

    Attributes:
        mean: (..., m)
        cov: (..., m, m), equal to J P Jᵀ + Ω.
        cross_cov: (..., n, m), the covariance of x with f(x), equal to P Jᵀ.
        jacobian: (..., m, n), the statistical gain J.
        residual_cov: (..., m, m), the covariance Ω that J does not explain.
        input_jacobian: (..., m, k), the gain against the known inputs, joined in order. None without any.
    """

    mean: Array
    cov: Array
    cross_cov: Array
    jacobian: Array
    residual_cov: Array
    input_jacobian: Array | None


class Transform:
    """`propagate` for one function, captured once. Edits to its weights take effect at the next call.

    Args:
        fn: A module or function of `(x, *known_inputs)`, written for one vector or for a batch.
        method: "ptpe", "ekf", "ukf", "ckf", "monte-carlo", or a `PTPE`, `UKF` or `MonteCarlo` object.
            On the torch engine also "ptpe-full", "ptpe-layerwise", "pl-dnn", or a `Layerwise` or `PLDNN` object.
        engine: "native", "torch", or "auto" for native wherever it can run and no gradient is needed.
    """

    def __init__(self, fn: Callable[..., Any], method: str | Method = "ptpe", engine: str = "auto") -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a module or a function, got {type(fn).__name__}")
        self._fn, self._method, self._engine = fn, resolve_method(method), check_engine(engine)
        self.recapture()

    def recapture(self) -> None:
        """Capture `fn` again. Needed only after changing a plain Python attribute or a closure's variable."""
        self._captures: dict[Any, Function] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_captures": {}}

    def _capture(self, mean: Tensor, known: list[Tensor]) -> Function:
        key = mean.shape[-1], tuple(tuple(part.shape[-1:]) for part in known)
        function = self._captures.get(key)
        if function is None or not function.is_current():
            fn = self._fn
            example = torch.cat(
                [part.detach().reshape(-1)[: max(part.shape[-1:], default=1)] for part in (mean, *known)]
            )
            function = Function(Target("fn", fn, lambda x, _, *rest: fn(x, *rest), *key), example)
            warn_if_fallback(function, self._method)
            self._captures[key] = function
        return function

    def __call__(self, mean: ArrayLike, cov: ArrayLike, *known_inputs: ArrayLike) -> Moments:
        """The arguments are those of `propagate`."""
        kind = Kind.of(mean, "mean")
        with gradients(not kind.numpy):
            centre = require_finite(torch.atleast_1d(kind.take(mean, "mean")), "mean")
            if not centre.numel():
                raise ValueError(f"mean must not be empty, got shape {tuple(centre.shape)}")
            spread = as_covariance(cov, centre.shape[-1], "cov", kind)
            named = {f"known input {i + 1}": value for i, value in enumerate(known_inputs)}
            known = [require_finite(kind.take(value, name), name) for name, value in named.items()]
            shapes = {name: part.shape[:-1] for name, part in zip(named, known, strict=True)}
            batch = broadcast_batches({"mean": centre.shape[:-1], "cov": spread.shape[:-2], **shapes})
            function = self._capture(centre, known)
            joined = torch.cat([flatten_batch(torch.atleast_1d(x), batch, 1) for x in (centre[..., :0], *known)], -1)
            parts = self._moments(
                function, kind, flatten_batch(centre, batch, 1), flatten_batch(spread, batch, 2), joined
            )
        parts = [kind.give(part.reshape((*batch, *part.shape[1:])).contiguous()) for part in parts]
        return Moments(*parts[:5], parts[5] if known else None)  # type: ignore[call-arg]

    def _moments(self, function: Function, kind: Kind, mean: Tensor, cov: Tensor, known: Tensor) -> list[Tensor]:
        graph = torch.is_grad_enabled() and any(x.requires_grad for x in (mean, cov, known, *function.weights))
        obstacle = native_obstacle(self._method) or "it keeps no gradients" * graph
        native = choose_engine(self._engine, kind, obstacle, [function]) == "native"
        size, method = mean.shape[-1], method_for(function, self._method)

        def linearise(method: Method, basis: Tensor, metric: Tensor | None, known: Tensor) -> Linearisation:
            lineariser = (NativeLineariser if native else Lineariser)(function, method, mean)
            return lineariser(mean, basis, metric, function.complete(known), jacobian=True)

        eye = linalg.identity(size, mean)
        if isinstance(method, UKF | MonteCarlo):
            root = linalg.cholesky(cov) if graph or kind.device.type != "cpu" else linalg.lower_factor(cov)
            out = linearise(method, root, None, known)
            local = linearise(EKF(), eye, None, known).gain if function.program else None
            jacobian = jacobian_from(out.gain, root, local)
            inputs = _slopes(lambda known: linearise(method, root, None, known).mean, known, function.size, function)
            cross, explained = root @ out.gain.mT, linalg.gram(out.gain)
        else:
            out = linearise(method, eye, cov, known)
            assert out.jacobian is not None
            jacobian, inputs, hosted = out.jacobian.tensor_split([size, size + known.shape[-1]], -1)
            if function.hosted:
                inputs = (
                    inputs
                    + hosted @ _slopes(function.complete, known, function.known_size, function)[:, known.shape[-1] :]
                )
            cross = cov @ jacobian.mT
            explained = linalg.symmetric(jacobian @ cross) if graph else linalg.gram(jacobian @ linalg.factor(cov))
        residual = torch.zeros_like(explained) if out.residual is None else linalg.symmetric(out.residual)
        total = explained + residual
        if not (finite := (out.mean.isfinite() & total.isfinite().all(-1)).all(-1)).all():
            where = f" for entry {int((~finite).nonzero()[0])} of the batch" if len(mean) > 1 else ""
            raise ValueError(f"fn returned NaN or infinity, or its moments overflowed{where}")
        return [out.mean, total, cross, jacobian, residual, inputs]


def _slopes(function: Callable[[Tensor], Tensor], known: Tensor, size: int, source: Function) -> Tensor:
    """Central differences (batch, size, k), where there is no Program to give the slope against a known input."""
    eps = max(torch.finfo(dtype).eps for dtype in (known.dtype, source.caller.dtype))
    steps = eps ** (1 / 3) * torch.where(known == 0, 1, known.detach().abs())
    columns = [known.new_empty(len(known), size, 0)]
    for step, shift in zip(steps.unbind(-1), torch.diag_embed(steps).unbind(-1), strict=True):
        columns.append(((function(known + shift) - function(known - shift)) / (2 * step[:, None]))[..., None])
    return torch.cat(columns, -1)


def propagate(
    fn: Callable[..., Any],
    mean: ArrayLike,
    cov: ArrayLike,
    *known_inputs: ArrayLike,
    method: str | Method = "ptpe",
    engine: str = "auto",
) -> Moments:
    """The moments of `fn(x, *known_inputs)` for x ~ N(mean, cov). Leading axes broadcast.

    NumPy arrays and lists give float64 NumPy results. Tensors give tensors, and follow autograd.

    Args:
        fn: A module or function, written for one vector or for a batch.
        mean: (..., n)
        cov: A scalar (times the identity), the diagonal (n,), or matrices (..., n, n).
        known_inputs: Each a scalar or (..., k).
        method: "ptpe", "ekf", "ukf", "ckf", "monte-carlo", or a `PTPE`, `UKF` or `MonteCarlo` object.
            On the torch engine also "ptpe-full", "ptpe-layerwise", "pl-dnn", or a `Layerwise` or `PLDNN` object.
        engine: "native", "torch", or "auto" for native wherever it can run and no gradient is needed.
    """
    return Transform(fn, method, engine)(mean, cov, *known_inputs)
