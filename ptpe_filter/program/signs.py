"""Which values of a Program can never be negative, or never positive."""

from collections.abc import Callable, Sequence

import numpy as np

from .ir import Op, Span

ConstantReader = Callable[[int], np.ndarray]

_NEVER_NEGATIVE = ("exp", "capped_exp", "sigmoid", "softplus", "step")


def signs(ops: Sequence[Op], target: Span, signs_of: ConstantReader, values_of: ConstantReader) -> np.ndarray:
    """For each value of `target`: 1 if never negative, −1 if never positive, else 0.

    `signs_of(i)` gives the signs of constant i, as ±1. `values_of(i)` gives its values, and is asked only for indices.
    """
    found: dict[int, np.ndarray] = {}

    def of(span: Span) -> np.ndarray:
        return found[span.block][span.start : span.start + span.size]

    needed = {target.block}
    for index in range(target.block, 0, -1):
        if index in needed and ops[index].kind not in ("dense", "bearing") and not _is_never_negative(ops[index]):
            needed.update(span.block for span in ops[index].inputs)
    for index in sorted(needed):
        op = ops[index]
        if _is_never_negative(op):
            found[index] = np.ones(op.size)
        elif op.kind == "constant":
            found[index] = signs_of(op.constants[0])
        elif op.kind == "gather":
            found[index] = np.concatenate([of(span) for span in op.inputs])[values_of(op.constants[0])]
        elif op.kind == "product":
            found[index] = of(op.inputs[0]) * of(op.inputs[1])
        elif op.kind in ("add", "total"):
            first = of(op.inputs[0])
            terms = (
                np.stack([first, op.params[0] * of(op.inputs[1])]) if op.kind == "add" else first.reshape(-1, op.size)
            )
            found[index] = np.where((terms == terms[0]).all(0), terms[0], 0)
        elif op.unit == "pole" and op.params[0]:
            found[index] = (of(op.inputs[0]) > 0) * 1.0
        else:
            found[index] = np.zeros(op.size)
    return of(target)


def _is_never_negative(op: Op) -> bool:
    if op.unit == "clamp":
        return op.params[0] >= 0 and op.params[2] <= 0 and (op.params[2] == 0 or op.params[1] == np.inf)
    return op.unit in _NEVER_NEGATIVE or (op.unit == "power" and op.params[0] % 2 == 0)
