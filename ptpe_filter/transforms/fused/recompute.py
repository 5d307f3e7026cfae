"""Gradients that keep nothing but a function's arguments, and run it again in the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def wants_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_transformed(tensors: Sequence[Tensor | None]) -> bool:
    """Whether `torch.func` or forward-mode differentiation follows any of these. Both need to see each operation."""
    return any(
        x is not None and (torch.func.debug_unwrap(x) is not x or unpack_dual(x).tangent is not None) for x in tensors
    )


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, quick: Callable[..., Any], function: Callable[..., Any], *tensors: Tensor | None) -> Any:
        ctx.function = function
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return quick(*tensors)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor | None) -> Any:
        needed, again = ctx.needs_input_grad, torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep the arguments apart where one was computed from another, and allow second derivatives.
            tensors = [None if x is None else x.view_as(x) for x in ctx.saved_tensors]
            results = zip(as_tuple(ctx.function(*tensors)), slopes, strict=True)
        used = [(result, slope) for result, slope in results if slope is not None and result.requires_grad]
        if not used:
            return (None,) * len(needed)
        wanted: list[Any] = [x for x, need in zip(tensors, needed[2:], strict=True) if need]
        outputs, weights = zip(*used, strict=True)
        found = iter(torch.autograd.grad(outputs, wanted, weights, create_graph=again, allow_unused=True))
        return tuple(next(found) if need else None for need in needed)


def recomputed(quick: Callable[..., Any], function: Callable[..., Any], *tensors: Tensor | None) -> Any:
    """The results of `quick(*tensors)`, with the gradients of `function(*tensors)`, which must equal it."""
    if not wants_gradient(tensors):
        return quick(*tensors)
    return function(*tensors) if is_transformed(tensors) else _Recomputed.apply(quick, function, *tensors)
