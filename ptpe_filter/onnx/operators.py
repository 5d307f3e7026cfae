"""ONNX operators as PyTorch operations. Each takes its inputs by position and its attributes by name.

Several attributes became inputs in later operator sets, and one parameter serves for both.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..errors import require_memory

Operator = Callable[..., Any]


def _ints(values: Any) -> list[int]:
    return [int(value) for value in (values.flatten().tolist() if hasattr(values, "flatten") else values)]


def _number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for bound, side in ((min, torch.clamp_min), (max, torch.clamp_max)):
        if bound is not None and abs(limit := _number(bound)) < 3e38:
            x = side(x, limit)
    return x


def _power(x: Tensor, exponent: Any) -> Tensor:
    if isinstance(exponent, np.ndarray):
        exponent = exponent.item() if exponent.size == 1 else torch.tensor(exponent, dtype=x.dtype, device=x.device)
    return x**exponent


def _folded(pair: Operator) -> Operator:
    return lambda *parts: functools.reduce(pair, parts)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


ACTIVATIONS: dict[str, Operator] = {
    "Relu": torch.relu,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
}

ELEMENTWISE: dict[str, Operator] = {
    **ACTIVATIONS,
    **{
        name: getattr(torch, name.lower())
        for name in (
            *("Abs", "Neg", "Exp", "Log", "Sqrt", "Reciprocal", "Erf", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
            *("Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Sign", "Floor", "Ceil", "Round", "IsNaN"),
            *("Add", "Sub", "Mul", "Where", "Greater", "Less"),
        )
    },
    "Erfc": torch.erfc,  # not ONNX's, but tf2onnx leaves it in Keras's GELU
    "Div": _divide,
    "Pow": _power,
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Max": _folded(torch.maximum),
    "Min": _folded(torch.minimum),
    "Sum": _folded(operator.add),
    "Mean": lambda *parts: functools.reduce(operator.add, parts) / len(parts),
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Not": torch.logical_not,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Identity": lambda x: x,
    "Clip": _clip,
    "Selu": lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * functional.elu(x, alpha),
    "Celu": lambda x, alpha=1.0: functional.celu(x, alpha),
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "Mish": functional.mish,
    "Swish": lambda x, alpha=1.0: functional.silu(x) if alpha == 1 else functional.silu(alpha * x) / alpha,
    "HardSwish": functional.hardswish,
    "PRelu": lambda x, slope: slope * x + (1 - slope) * x.relu(),
}


# Layers


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    weight = b if transB else b.T
    bias = None if c is None else beta * c
    folded = bias is not None and bias.shape == weight.shape[:1]
    out = functional.linear(a.T if transA else a, weight if alpha == 1 else alpha * weight, bias if folded else None)
    return out if bias is None or folded else out + bias


def _margins(
    x: Tensor, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int], auto: str
) -> list[int]:
    """The padding before each spatial axis, and then after each."""
    if not auto.startswith("SAME"):
        return list(pads or [0] * 2 * len(kernel))
    totals = [
        max(0, (math.ceil(length / stride) - 1) * stride + dilation * (size - 1) + 1 - length)
        for length, size, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if auto == "SAME_UPPER" else more + less


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """Along one or two axes. Exporters write dense layers and Conv1d with further axes of length 1."""
    count = x.ndim - 2
    strides, dilations = strides or [1] * count, dilations or [1] * count
    pads = _margins(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    x = _pad(x, pads, axes=range(2, x.ndim))
    long = [i for i in range(count) if x.shape[2 + i] > 1] or [0]
    if len(long) > 1 and x.shape[1:] == weight.shape[1:] and set(dilations) == {1}:
        return functional.linear(x.flatten(1), weight.flatten(1), bias).reshape(len(x), -1, *[1] * count)
    if len(long) > 2:
        raise ValueError("only convolutions along one or two axes are supported")
    x, weight = (each.reshape(*each.shape[:2], *(each.shape[2 + i] for i in long)) for each in (x, weight))
    convolve = functional.conv1d if len(long) == 1 else functional.conv2d
    out = convolve(x, weight, bias, [strides[i] for i in long], 0, [dilations[i] for i in long], group)
    return out.reshape(*out.shape[:2], *(out.shape[2 + long.index(i)] if i in long else 1 for i in range(count)))


def _pool(largest: bool) -> Operator:
    def apply(
        x: Tensor,
        *,
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        storage_order: int = 0,
        strides: Sequence[int] = (),
    ) -> Tensor:
        """One axis at a time, since ONNX may pad the two ends differently and PyTorch's pooling cannot."""
        count = x.ndim - 2
        strides, dilations = strides or [1] * count, dilations or [1] * count
        pads = _margins(x, kernel_shape, strides, dilations, pads, auto_pad)
        for i, (size, stride, dilation) in enumerate(zip(kernel_shape, strides, dilations, strict=True)):
            axis, length, before, after = 2 + i, x.shape[2 + i], pads[i], pads[count + i]
            last = length + after - dilation * (size - 1) + (stride - 1 if ceil_mode else 0)
            require_memory(8 * size * (last + before) * x.numel() / length / stride, "its pooling node")
            starts = np.arange(-before, min(last, length) if ceil_mode else last, stride)
            places = starts[:, None] + dilation * np.arange(size)
            inside = (places >= 0) & (places < length)
            if not len(starts) or not inside.any(1).all():
                raise ValueError("a pooling window lies outside its input")
            repeated = np.where(inside, places, np.where(inside, places, 0).max(1, keepdims=True))
            windows = _gather(x, repeated, axis=axis).movedim((axis, axis + 1), (-2, -1))
            counted = places < length + after if count_include_pad else inside
            shares = torch.tensor(inside / counted.sum(1, keepdims=True), dtype=x.dtype, device=x.device)
            x = (windows.amax(-1) if largest else (windows * shares).sum(-1)).movedim(-1, axis)
        return x

    return apply


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, *, epsilon: float = 1e-5, **settings: Any
) -> Tensor:
    if settings.get("training_mode"):
        raise ValueError("batch norm is in training mode: export the network for inference")
    return functional.batch_norm(x, mean, var, scale, bias, False, 0.0, epsilon)


def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = False, seed: int = 0) -> Tensor:
    if training_mode:
        raise ValueError("dropout is in training mode: export the network for inference")
    return x


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    out = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return out if bias is None else out + bias


def _rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return x * ((x**2).mean(list(range(axis % x.ndim, x.ndim)), True) + epsilon).rsqrt() * scale


def _softmax(function: Operator) -> Operator:
    def apply(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return apply


def _reduction(function: Operator) -> Operator:
    def apply(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = _ints(() if axes is None else axes)
        return x if noop_with_empty_axes and not chosen else function(x, chosen or list(range(x.ndim)), bool(keepdims))

    return apply


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, True)
    return x if keep else x.squeeze(axes)


# Shapes and positions


def _reshape(x: Tensor, shape: Any, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[i] for i, size in enumerate(_ints(shape))])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    chosen = _ints(axes)
    for axis in sorted(axis % (x.ndim + len(chosen)) for axis in chosen):
        x = x.unsqueeze(axis)
    return x


def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    if axes is not None and any(x.shape[axis] != 1 for axis in _ints(axes)):
        raise ValueError(f"the axes {_ints(axes)} of {tuple(x.shape)} cannot be squeezed")
    return x.squeeze() if axes is None else x.squeeze(_ints(axes))


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    count = len(_ints(starts))
    axes, steps = range(count) if axes is None else _ints(axes), [1] * count if steps is None else _ints(steps)
    for start, end, axis, step in zip(_ints(starts), _ints(ends), axes, steps, strict=True):
        x = _gather(x, np.arange(x.shape[axis])[max(start, -x.shape[axis]) : end : step], axis=axis)
    return x


def _positions(indices: Any, x: Tensor, size: Any) -> Tensor:
    return torch.as_tensor(indices + size * (indices < 0), device=x.device).long()


def _gather(x: Tensor, indices: Any, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    if (
        isinstance(indices, np.ndarray)
        and indices.size
        and (np.diff(indices.ravel()) == 1).all()
        and indices.min() >= 0
    ):
        taken = x.narrow(axis, int(indices.min()), indices.size)
    else:
        taken = x.index_select(axis, _positions(indices, x, x.shape[axis]).flatten())
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _coordinates(indices: Any, x: Tensor) -> tuple[Tensor, ...]:
    return tuple(_positions(indices[..., i], x, x.shape[i]) for i in range(indices.shape[-1]))


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction == "none":
        return x.index_put(_coordinates(indices, x), updates)
    combine = ELEMENTWISE[reduction.title()]
    places = indices.reshape(-1, indices.shape[-1])
    for place, update in zip(places, updates.reshape(len(places), *x.shape[places.shape[1] :]), strict=True):
        at = _coordinates(place[None], x)  # one at a time, since a place may come twice
        x = x.index_put(at, combine(x[at], update))
    return x


def _split(x: Tensor, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> Sequence[Tensor]:
    return x.split(math.ceil(x.shape[axis] / outputs) if split is None else _ints(split), axis)


def _pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Tensor:
    pads, axes = _ints(pads), range(x.ndim) if axes is None else _ints(axes)
    fill = 0.0 if value is None else _number(value)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if mode == "constant" and (before or after):
            x = functional.pad(x.movedim(axis, -1), (before, after), value=fill).movedim(-1, axis)
        elif before or after:
            x = _gather(x, np.pad(np.arange(x.shape[axis]), (before, after), mode), axis=axis)  # type: ignore[call-overload]
    return x


OPERATORS: dict[str, Operator] = {
    **ELEMENTWISE,
    "MatMul": torch.matmul,
    "Gemm": _gemm,
    "Einsum": lambda *parts, equation: torch.einsum(equation, *parts),
    "Conv": _conv,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "Dropout": _dropout,
    "Softmax": _softmax(torch.softmax),
    "LogSoftmax": _softmax(torch.log_softmax),
    "MaxPool": _pool(largest=True),
    "AveragePool": _pool(largest=False),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), True),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), True),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceSumSquare": _reduction(lambda x, *rest: (x**2).sum(*rest)),
    "ReduceL1": _reduction(lambda x, *rest: x.abs().sum(*rest)),
    "ReduceL2": _reduction(lambda x, *rest: torch.linalg.vector_norm(x, 2, *rest)),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, _positions(indices, x, x.shape[axis])),
    "GatherND": lambda x, indices: x[_coordinates(indices, x)],
    "ScatterND": _scatter,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, _ints(shape))),
    "Tile": lambda x, repeats: x.repeat(_ints(repeats)),
    "Pad": _pad,
}

# How many of an operator's leading inputs are data. The rest are shapes, positions and settings, and stay in NumPy.
DATA_INPUTS = {
    name: 1
    for name in OPERATORS
    if name.startswith(("Reduce", "Gather"))
    or name in ("Reshape", "Squeeze", "Unsqueeze", "Split", "Slice", "Expand", "Tile", "Pad", "Clip", "Pow", "Dropout")
}
