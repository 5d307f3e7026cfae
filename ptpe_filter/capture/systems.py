"""Linear systems."""

from collections.abc import Callable

import torch

from . import functions as fn
from .builder import Constant, Operand, Value
from .tape import Unsupported


def _solve(matrix: Operand, b: Value, left: bool) -> Value:
    if not isinstance(matrix, Constant):
        raise Unsupported("a linear system whose matrix depends on the input")
    inverse = matrix.map(torch.linalg.inv)
    if left and b.shape == matrix.shape[:-1]:
        return fn.matmul(inverse, b[..., None])[..., 0]
    return fn.matmul(inverse, b) if left else fn.matmul(b, inverse)


RULES: dict[str, Callable[..., Value]] = {"linalg_solve": _solve}
