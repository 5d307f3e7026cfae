"""Tell the remainders that wrap an angle from those whose jump matters.

The unit "wrap" is a shift with gain 1. That is right for an output, which carries on across the jump as an angle does,
and under a sine. Any other unit or product, such as an interpolation's, would read only the mean's side of the jump.
There the remainder becomes a sawtooth, which has true moments.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import Flag, auto

from ..program.ir import Level, Op, Program, Span
from . import functions as fn
from .builder import Value
from .copies import ProgramCopy
from .recipe import Journal
from .rounding import WRAP_OF_SIZE
from .tape import Ref

_WRAPS = ("wrap", WRAP_OF_SIZE)


class _Use(Flag):
    """What becomes of a value after affine maps."""

    NONE = 0
    OUTPUT = auto()
    CURVE = auto()  # it goes into a product, or into a unit that is not periodic


def _uses(program: Program) -> list[_Use]:
    """Of each block."""
    uses = [_Use.NONE] * len(program.ops)
    uses[program.output.block] = _Use.OUTPUT
    for block, op in reversed(list(enumerate(program.ops))):
        for span in op.inputs:
            uses[span.block] |= _use_of_inputs(program, op, uses[block])
    return uses


def _use_of_inputs(program: Program, op: Op, own: _Use) -> _Use:
    if op.level == Level.KNOWN or op.unit == "sin":
        return _Use.NONE
    return _Use.CURVE if (op.unit and op.unit not in _WRAPS) or program.is_product(op) else own


def _sawtooth(op: Op, z: Value) -> Value:
    (period,) = op.params
    turns = (z / period).unit("floor")
    if op.unit == WRAP_OF_SIZE:
        turns = fn.cancelling_sum(turns, (-z).unit("step"))
    return z - turns * period


def settle_remainders(program: Program, constants: Sequence[Ref], journal: Journal) -> tuple[Program, Sequence[Ref]]:
    """A Program of the same values in which each remainder is a "wrap" or a sawtooth, and its constants."""
    if not any(op.unit in _WRAPS for op in program.ops):
        return program, constants
    uses = _uses(program)
    if sawteeth := {i for i, op in enumerate(program.ops) if op.unit in _WRAPS and op.level and uses[i] == _Use.CURVE}:
        copy = ProgramCopy(program, constants, journal)
        for block in filter(sawteeth.__contains__, copy.blocks()):
            op = program.ops[block]
            copy[copy.numbers(Span(block, 0, op.size))] = _sawtooth(op, copy[copy.numbers(op.inputs[0])])
        program, constants = copy.finish()
    ops = (replace(op, unit="wrap") if op.unit in _WRAPS else op for op in program.ops)
    return replace(program, ops=tuple(ops)), constants
