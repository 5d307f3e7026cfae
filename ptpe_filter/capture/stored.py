"""A Program as a module, which stands in for the function that it was captured from."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..program.ir import Program
from ..program.pointwise import evaluate
from .builder import Builder, Constant, Value
from .recipe import LIKE
from .tape import call_as_one


class StoredProgram(nn.Module):
    """Maps rows (batch, n + k), the uncertain input and then the known one, to (batch, m).

    Capturing a function that calls this gives back the same operations, so every method gives the same results.
    """

    def __init__(self, program: Program, constants: Sequence[Tensor]) -> None:
        super().__init__()
        self.program = program
        for i, constant in enumerate(constants):
            self.register_buffer(f"constant_{i}", constant)

    def _held(self) -> list[Tensor]:
        return [constant for _, constant in self.named_buffers(remove_duplicate=False)]

    def forward(self, rows: Tensor) -> Tensor:
        return call_as_one("program", self._evaluate, rows, owner=self)

    def _evaluate(self, rows: Tensor) -> Tensor:
        state, known = rows.tensor_split([self.program.ops[0].size], -1)
        return evaluate(self.program, [_like(constant, rows) for constant in self._held()], state, known).clone()

    def inline(self, builder: Builder, rows: Value) -> Value:
        """Append the operations to `builder`, for one row."""
        given, size, held = rows.reshape(-1), self.program.ops[0].size, self._held()
        blocks = [given[:size]]
        for op in self.program.ops[1:]:
            inputs = [blocks[span.block][span.start : span.start + span.size] for span in op.inputs]
            if op.kind == "known":
                blocks.append(given[size + int(op.params[0]) :][: op.size])
            elif op.kind == "gather":
                blocks.append(Value(builder, torch.cat([part.ids for part in inputs])[held[op.constants[0]].cpu()]))
            else:
                constants = [Constant(builder, builder.journal.derive(_like, held[i], LIKE)) for i in op.constants]
                blocks.append(builder.emit(op.kind, [op.size], inputs, op.params, constants, op.unit))
        out = self.program.output
        return blocks[out.block][out.start : out.start + out.size].reshape(*rows.shape[:-1], -1)


def _like(constant: Tensor, like: Tensor) -> Tensor:
    return constant.to(like) if constant.is_floating_point() else constant.to(like.device)
