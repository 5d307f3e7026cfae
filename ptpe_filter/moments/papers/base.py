"""What these methods share: matrices carried through a Program's linear parts, which act only as operators."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...program.ir import PRODUCTS, Program, Span, apply_linear
from ..ptpe import Sweep

Rows = dict[int, Tensor]  # for some blocks, (batch, rows, size). The others' are zero.


class PaperSweep(Sweep):
    """A `Sweep` that takes a method in place of an order."""

    def __init__(self, program: Program, constants: Sequence[Tensor], method: Any, *belief: Any) -> None:
        self.method = method
        self._last_use = {span.block: block for block, op in enumerate(program.ops) for span in op.inputs}
        self._last_use[program.output.block] = len(program.ops)
        super().__init__(program, constants, getattr(method, "order", 0), *belief)

    @classmethod
    def held(cls, program: Program) -> int:
        """Roughly how many numbers one track holds at once, beyond those of a `Sweep`."""
        return 0

    @classmethod
    def multiplications(cls, program: Program, forward: int, latent: int) -> int:
        """Roughly, beyond those for the means and gains. `forward` counts those of one pass through the Program."""
        return program.output.size * forward

    def _covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """Of two blocks, from their gains (batch, r, ·)."""
        return a.mT @ self._dual(b)

    def _carry(self, rows: Rows, start: int, stop: int) -> Rows:
        """Push `rows` through the operations from `start` up to `stop`, by their gains. Gives those still needed."""
        rows = dict(rows)
        for block in range(start, stop):
            op = self.program.ops[block]
            if op.level and any(span.block in rows for span in op.inputs):
                rows[block] = self._through(block, rows)
            for span in op.inputs:
                if self._last_use[span.block] == block:
                    rows.pop(span.block, None)
        return rows

    def _through(self, block: int, rows: Rows) -> Tensor:
        op = self.program.ops[block]
        if op.kind == "unit" or op.kind in PRODUCTS:
            pairs = zip(op.inputs, self.local_gains(block), strict=True)
            terms = (span.of(rows[span.block]) * gain[:, None] for span, gain in pairs if span.block in rows)
            return functools.reduce(torch.add, terms)
        like = next(iter(rows.values()))
        return apply_linear(op, [rows_of(span, rows, like) for span in op.inputs], self.constants, bias=False)


def rows_of(span: Span, rows: Rows, like: Tensor) -> Tensor:
    return span.of(rows[span.block]) if span.block in rows else like.new_zeros(*like.shape[:2], span.size)


def source_sizes(program: Program) -> list[int]:
    """Of the operations that leave a residual."""
    return [op.size for op in program.ops if op.is_source or program.is_product(op)]


def widest(program: Program) -> int:
    return max(op.size for op in program.ops)
