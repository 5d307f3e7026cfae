"""Make each remainder a shift with gain 1, the unit "wrap", or a sawtooth with true moments where its jump matters."""

from collections.abc import Sequence
from dataclasses import replace

from ..program.ir import Op, Program, Span
from . import functions as fn
from .builder import Value
from .copies import ProgramCopy
from .recipe import Journal
from .rounding import REMAINDER, REMAINDER_OF_SIZE
from .seams import jump_matters
from .tape import Ref

_UNSETTLED = (REMAINDER, REMAINDER_OF_SIZE)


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
    if sawteeth := {block for block in blocks if program.ops[block].level and jump_matters(program, block, numbers)}:
        copy = ProgramCopy(program, constants, journal)
        for block in filter(sawteeth.__contains__, copy.blocks()):
            op = program.ops[block]
            copy[copy.numbers(Span(block, 0, op.size))] = _sawtooth(op, copy[copy.numbers(op.inputs[0])])
        program, constants = copy.finish()
    ops = (replace(op, unit="wrap") if op.unit in _UNSETTLED else op for op in program.ops)
    return replace(program, ops=tuple(ops)), constants
