"""Rewrites of a Program that keep its values, and give PTPE better moments."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .ir import Program
from .signs import signs


def cap_exponentials(program: Program, values_of: Callable[[int], np.ndarray]) -> tuple[Program, set[int]]:
    """Turn each exp(z) whose z is never positive into exp(min(z, 0)).

    PTPE puts a Gaussian in place of a z such as −|x|². That reaches far above zero, where exp is huge and z never is.

    Args:
        program: The Program to rewrite.
        values_of: Gives today's values of a constant, by its position.

    Returns:
        The new Program, and the positions of the constants that must keep their signs for it to stay right.
    """
    ops, relied_on, consulted = list(program.ops), set[int](), set[int]()

    def signs_of(position: int) -> np.ndarray:
        consulted.add(position)
        return np.where(values_of(position) < 0, -1, 1)

    for block, op in enumerate(program.ops):
        consulted.clear()
        if op.unit == "exp" and op.level and (signs(ops, op.inputs[0], signs_of, values_of) < 0).all():
            ops[block] = replace(op, unit="capped_exp")
            relied_on |= consulted
    return replace(program, ops=tuple(ops)), relied_on
