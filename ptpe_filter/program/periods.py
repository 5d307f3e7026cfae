"""Which outputs of a Program are angles, because they come from a remainder or from atan2.

Such an output jumps by its period, and the closed form carries on across the jump. Points have to do likewise.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .ir import Level, Op, Program, apply_linear

_PARTS_OF_ATAN2 = ("atan", "behind")  # the units that are added to a bearing


def output_periods(program: Program, constants: Sequence[Tensor], like: Tensor) -> Tensor | None:
    """Each output's period (m,), or 0 where it has none. None if the Program has no angles."""
    if not any(op.unit in ("wrap", "behind") for op in program.ops):
        return None
    # 0 marks a value that keeps the period of what it is added to. NaN marks one that may itself be large and curved.
    periods: list[Tensor] = []
    for op in program.ops:
        inputs = [span.of(periods[span.block]) for span in op.inputs]
        if op.kind == "gather":
            periods.append(apply_linear(op, inputs, constants))
        elif op.kind == "add":
            periods.append(torch.maximum(*inputs))
        elif op.kind == "product" and (factor := program.ops[op.inputs[1].block]).kind == "constant":
            periods.append(inputs[0] * op.inputs[1].of(constants[factor.constants[0]]).detach().abs())
        else:
            periods.append(like.new_full((op.size,), _own_period(op)))
    return program.output.of(periods[program.output.block]).nan_to_num(0, 0)


def _own_period(op: Op) -> float:
    if op.kind == "bearing":
        return 2 * math.pi
    if op.unit == "wrap":
        return abs(op.params[0])
    return math.nan if op.level == Level.NONLINEAR and op.unit not in _PARTS_OF_ATAN2 else 0


def turns(differences: Tensor, periods: Tensor | None) -> Tensor:
    """The whole `periods` (m,) whose addition makes `differences` (..., m) shortest. 0 where those are not finite."""
    if periods is None:
        return torch.zeros_like(differences)
    return (-periods * torch.floor(differences.detach() / periods + 0.5)).nan_to_num(0, 0, 0)


def wrapped(differences: Tensor, periods: Tensor | None) -> Tensor:
    return differences if periods is None else differences + turns(differences, periods)
