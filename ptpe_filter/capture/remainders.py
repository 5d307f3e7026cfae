"""Tell the remainders that wrap an angle from those whose jump matters.

The unit "wrap" is a shift with gain 1. That is right for an output, which carries on across the jump as an angle does,
and under a sine that the jump moves by whole turns. Any other unit or product, such as an interpolation's, would read
only the mean's side of the jump. There the remainder becomes a sawtooth, which has true moments.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..program.ir import Level, Op, Program, Span, apply_linear
from . import functions as fn
from .builder import Value
from .copies import ProgramCopy
from .recipe import Journal
from .rounding import REMAINDER, REMAINDER_OF_SIZE
from .tape import Ref

_UNSETTLED = (REMAINDER, REMAINDER_OF_SIZE)
_SLACK = 1e-3  # of a turn, so that 6.28 counts as one


def _factor(program: Program, span: Span, constants: Sequence[Tensor]) -> Tensor:
    """The values of a known span, or NaN where they are not plain constants."""
    op = program.ops[span.block]
    if op.kind == "constant":
        return span.of(constants[op.constants[0]])
    if op.kind == "gather":
        return span.of(apply_linear(op, [_factor(program, each, constants) for each in op.inputs], constants))
    return torch.full((span.size,), math.nan, dtype=torch.float64, device="cpu")


def _carried(program: Program, op: Op, jumps: Sequence[Tensor], constants: Sequence[Tensor]) -> Tensor | None:
    """How far an operation's values move when its inputs do by `jumps`, up to a sign. None unless it is affine."""
    if op.unit or program.is_product(op):
        return jumps[0] if op.unit == REMAINDER_OF_SIZE else None
    if op.kind == "mask" or (op.kind == "product" and program.ops[op.inputs[0].block].unit == REMAINDER_OF_SIZE):
        return jumps[0] + jumps[1]  # the factor is 0 or ±1
    if op.kind == "product":
        return torch.where(jumps[0] == 0, 0, jumps[0] * _factor(program, op.inputs[1], constants))
    return apply_linear(op, jumps, constants, bias=False)


def _is_blind_to(op: Op, jumps: Tensor) -> bool:
    """Whether an operation repeats itself after each of these jumps of its input."""
    if op.unit not in ("sin", "wrap", REMAINDER):
        return False
    turns = jumps / (math.tau if op.unit == "sin" else op.params[0])
    return bool(((turns - turns.round()).abs() <= _SLACK * turns.round().abs()).all())


def _jump_matters(program: Program, remainder: int, constants: Sequence[Tensor]) -> bool:
    """Whether the jumps in this block reach a unit or a product that sees them, and reach no output as they are."""
    first, is_seen = program.ops[remainder], False
    jumps = {remainder: first.params[0] * torch.eye(first.size, dtype=torch.float64, device="cpu")}  # a row for each
    none = jumps[remainder].new_zeros(first.size, 1)
    for block, op in enumerate(program.ops):
        if op.level == Level.KNOWN or not any(span.block in jumps for span in op.inputs):
            continue
        inputs = [
            span.of(jumps[span.block]) if span.block in jumps else none.expand(-1, span.size) for span in op.inputs
        ]
        if (carried := _carried(program, op, inputs, constants)) is not None:
            jumps[block] = carried
        elif any(each.any() for each in inputs):
            is_seen = is_seen or not _is_blind_to(op, inputs[0])
    output = program.output
    return is_seen and not (output.block in jumps and output.of(jumps[output.block]).any())


def _sawtooth(op: Op, z: Value) -> Value:
    (period,) = op.params
    turns = (z / period).unit("floor")
    if op.unit == REMAINDER_OF_SIZE:
        turns = fn.cancelling_sum(turns, (-z).unit("step"))
    return z - turns * period


def settle_remainders(program: Program, constants: Sequence[Ref], journal: Journal) -> tuple[Program, Sequence[Ref]]:
    """A Program of the same values in which each remainder is a "wrap" or a sawtooth, and its constants."""
    if not (blocks := [block for block, op in enumerate(program.ops) if op.unit in _UNSETTLED]):
        return program, constants
    numbers = [journal.values[ref.slot].detach().cpu() for ref in constants]
    numbers = [each.double() if each.is_floating_point() else each for each in numbers]
    if sawteeth := {block for block in blocks if program.ops[block].level and _jump_matters(program, block, numbers)}:
        copy = ProgramCopy(program, constants, journal)
        for block in filter(sawteeth.__contains__, copy.blocks()):
            op = program.ops[block]
            copy[copy.numbers(Span(block, 0, op.size))] = _sawtooth(op, copy[copy.numbers(op.inputs[0])])
        program, constants = copy.finish()
    ops = (replace(op, unit="wrap") if op.unit in _UNSETTLED else op for op in program.ops)
    return replace(program, ops=tuple(ops)), constants
