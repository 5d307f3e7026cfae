"""Let users declare a function elementwise, so that it propagates as one unit."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .tape import call_as_one

Registered = TypeVar("Registered")

_STEP = 2.0**-20  # relative, of the differences that give an array function's slope


def elementwise(function: Registered) -> Registered:
    """Declare a function of one tensor, the same for every element, to be a single unit.

    Its moments then come from quadrature on a table of its values, however it is written. Give a function and use the
    result in its place, or give a module or a module class, which is marked where it stands:

        pf.elementwise(MyActivation)

    The function takes float64 tensors or NumPy arrays of any shape, and returns either. It may have kinks and jumps,
    and be NaN or raise a ValueError outside one interval, as an interpolator does. A module's parameters stay live.
    """
    target: Any = function
    if isinstance(target, type) and issubclass(target, nn.Module):
        forward = target.forward

        @functools.wraps(forward)
        def method(self: nn.Module, z: Tensor) -> Tensor:
            return call_as_one("elementwise", functools.partial(forward, self), z, self)

        setattr(target, "forward", method)  # noqa: B010
        return function
    if isinstance(target, nn.Module):
        target.forward = functools.partial(call_as_one, "elementwise", target.forward, owner=target)
        return function
    if not callable(target):
        raise TypeError(f"function must be callable, got {type(target).__name__}")

    @functools.wraps(target, updated=())
    def unit(z: object) -> object:
        if not isinstance(z, Tensor):
            return target(z)
        # A capture passes copies, and tries places that the user never asked for. Only a plain call gets `z` itself.
        return call_as_one("elementwise", lambda x: (_on_tensor if x is z else _or_nan)(target, x), z)

    return unit  # type: ignore[return-value]


def _or_nan(function: Callable[..., object], z: Tensor) -> Tensor:
    """As `_on_tensor`, with NaN for each element that `function` refuses, as an interpolator does past its knots."""
    try:
        return _on_tensor(function, z.clone())
    except ValueError:
        if z.numel() <= 1:
            return z * math.nan
    return torch.cat([_or_nan(function, half) for half in z.reshape(-1, 1).chunk(2)]).reshape(z.shape)


def _on_tensor(function: Callable[..., object], z: Tensor) -> Tensor:
    """`function(z)` as a tensor, whether it is written for tensors or for arrays."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "__array", DeprecationWarning)  # NumPy's, on being given a tensor
            result = function(z)
    except (TypeError, AttributeError, RuntimeError) as refusal:
        try:
            return _through_arrays(function, z)
        except (TypeError, AttributeError):
            raise refusal from None
    return result if isinstance(result, Tensor) else _through_arrays(function, z)


def _through_arrays(function: Callable[..., object], z: Tensor) -> Tensor:
    """Autograd cannot follow NumPy, so the slope comes from a central difference."""

    def at(points: np.ndarray) -> Tensor:
        return torch.tensor(np.array(function(points.copy()), float)).to(z.device)

    points, dtype = z.double().numpy(force=True), torch.result_type(z, 1.0)
    if not (z.requires_grad and torch.is_grad_enabled()):
        return at(points).to(dtype)
    step = _STEP * np.maximum(np.abs(points), _STEP)
    slope = (at(points + step) - at(points - step)) / torch.tensor(2 * step, device=z.device)
    return (at(points) + slope * (z - z.detach())).to(dtype)
