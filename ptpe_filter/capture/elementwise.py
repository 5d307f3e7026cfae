"""Let users declare a function elementwise, so that it propagates as one unit."""

import functools
from typing import Any, TypeVar

from torch import Tensor, nn

from .tape import call_as_one

Registered = TypeVar("Registered")


def elementwise(function: Registered) -> Registered:
    """Declare a smooth function of one tensor, the same for every element, to be a single unit.

    Its moments then come from quadrature on a table of its values, however it is written. Give a function and use the
    result in its place, or give a module or a module class, which is marked where it stands:

        pf.elementwise(MyActivation)

    The function must be finite from -8 to 8 and accept float64 tensors of any shape. A module's parameters stay live.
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

    @functools.wraps(target)
    def unit(z: Tensor) -> Tensor:
        return call_as_one("elementwise", target, z)

    return unit  # type: ignore[return-value]
