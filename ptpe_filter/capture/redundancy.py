"""Take out of a tape the work that autograd does needlessly. The filter pays for every pair of units that is left."""

import functools
from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from ..nests import leaves_of, substitute
from .dataflow import storages_of
from .tape import Call, Ref, Tape

_ZEROS = frozenset({"zeros", "zeros_like", "new_zeros", "_efficientzerotensor"})
_PRODUCTS = frozenset({"mul", "mm", "bmm"})


def without_redundancy(tape: Tape) -> Tape:
    """`tape` with the same outputs, and fewer units and products."""
    tape = _with_subtractions_whole(tape)
    written = storages_of([call.written for call in tape.calls if not call.has_tag(torch.Tag.inplace_view)])
    return _without_repeats(_without_zero_products(_with_silu_whole(tape, written), written), written)


def _with_subtractions_whole(tape: Tape) -> Tape:
    """PyTorch's C++ computes 1 − y as `empty_like(y).fill_(1).sub_(y)`, and what is written to cannot be shared."""
    calls: list[Call] = []
    for call in tape.calls:
        calls.append(call)
        if [each.name for each in calls[-3:]] == ["empty_like", "fill_", "sub_"] and not call.kwargs:
            empty, fill, _ = calls[-3:]
            (y,), number = empty.args, fill.args[1]
            is_chain = fill.args[0] == empty.outputs[0] and call.args == (fill.outputs[0], y)
            if is_chain and isinstance(number, float) and call.outputs[0].dtype == y.dtype:
                calls[-3:] = [Call("rsub", torch.ops.aten.rsub.Scalar, (y, number), {}, call.outputs, where=call.where)]
    return replace(tape, calls=calls)


def _with_silu_whole(tape: Tape, written: set[int]) -> Tape:
    """Under `create_graph`, autograd spells SiLU's derivative out as (grad σ(x)) (x (1 − σ(x)) + 1)."""
    makers = {ref: call for call in tape.calls for ref in call.outputs if not call.kwargs}

    def arguments(result: object, name: str) -> tuple[object, ...]:
        """Those of the call that made `result`, if it has that name and nothing writes to its tensors."""
        call = makers.get(result) if isinstance(result, Ref) else None
        if call is None or call.name != name or storages_of((call.args, result)) & written:
            return None, None
        return call.args

    def whole(call: Call) -> Call:
        left, right = arguments(call.outputs[0], "mul") if call.name == "mul" else (None, None)
        (grad, gate), (bent, *added) = arguments(left, "mul"), arguments(right, "add")
        x, rest = arguments(bent, "mul")
        if added == [1] and arguments(rest, "rsub") == (gate, 1) and arguments(gate, "sigmoid") == (x,):
            return replace(call, name="silu_backward", function=torch.ops.aten.silu_backward.default, args=(grad, x))
        return call

    return replace(tape, calls=[*map(whole, tape.calls)])


def _zeros_at(place: Ref, like: Tensor) -> Tensor:
    return torch.empty_strided(place.shape, place.stride, dtype=place.dtype, device=like.device).zero_()


def _without_zero_products(tape: Tape, written: set[int]) -> Tape:
    """Forward mode multiplies each layer's input by its weights' tangent, which is zero. That would look uncertain."""
    calls, zeros = [], set[int]()
    for call in tape.calls:
        factors = [ref for ref in leaves_of(call.args, Ref) if ref.storage in zeros]
        if call.name in _PRODUCTS and factors and not call.written:
            call = Call("zeros", functools.partial(_zeros_at, call.outputs[0]), (factors[0],), {}, call.outputs)
        if call.name in _ZEROS:
            zeros |= storages_of(call.outputs) - written
        calls.append(call)
    return replace(tape, calls=calls)


def _without_repeats(tape: Tape, written: set[int]) -> Tape:
    """Each of a gradient and a Hessian runs the network again, and each row of the Hessian finds the same slopes."""
    calls, firsts = [], dict[Hashable, Call]()
    storages: dict[int, int] = {}  # from a repeat's to the original's

    def renamed(ref: Ref) -> Ref:
        return replace(ref, storage=storages.get(ref.storage, ref.storage))

    for call in tape.calls:
        args, kwargs, outputs, target = substitute((call.args, call.kwargs, call.outputs, call.written), Ref, renamed)
        call = replace(call, args=args, kwargs=kwargs, outputs=outputs, written=target)
        given, made = storages_of((args, kwargs)), storages_of(outputs)
        is_pure = made and not made & given and not (made | given) & written
        is_dense = all(len(ref.stride) == len(ref.shape) for ref in outputs)
        first = firsts.setdefault(_description(call), call) if is_pure and is_dense else call
        if first is call:
            calls.append(call)
            continue
        for repeat, original in zip(outputs, first.outputs, strict=True):
            storages[repeat.storage] = original.storage
            layout = repeat.shape, repeat.stride, repeat.offset  # a view of its own, as `squeeze_` may reshape it
            calls.append(Call("as_strided", torch.as_strided, (original, *layout), {}, (renamed(repeat),)))
    return replace(tape, calls=calls, outputs=[*map(renamed, tape.outputs)])


def _description(call: Call) -> Hashable:
    """Equal for calls that apply one operation to the same memory, through whichever views of it."""
    return call.function, repr(substitute((call.args, call.kwargs), Ref, lambda ref: replace(ref, slot=0)))
