"""`y[mask] = f(x[mask])`, for a mask that depends on the inputs.

The length of `x[mask]` varies, and a Program's sizes do not. So a selection holds every candidate, `f` runs on all of
them, and the write chooses. That is right for an elementwise `f`, and any other use of a selection is refused.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .builder import Operand, Value
from .choices import where
from .tape import Call, Ref, Unsupported

MISUSE = "it selects by a mask that depends on the input, other than as y[mask] = f(x[mask]) with an elementwise f"


@dataclass(frozen=True)
class Mask:
    """The index of an operation that takes whole axes, and then the places where `truth` holds."""

    truth: Value
    skipped: int  # axes before the mask's own
    trailing: int  # axes after them

    @property
    def everything(self) -> tuple[slice | Tensor, ...]:
        """The same index, with a mask that holds everywhere."""
        return (*[slice(None)] * self.skipped, torch.ones(self.truth.shape, dtype=torch.bool))

    def matches(self, other: "Mask") -> bool:
        return self.trailing == other.trailing and self.truth.builder.are_alike(self.truth, other.truth)

    def is_spanned_by(self, ref: Ref) -> bool:
        """Whether a tensor that is no selection varies along the selected axis, when it is broadcast against one."""
        return len(ref.shape) > self.trailing and ref.shape[-1 - self.trailing] != 1

    def read(self, x: Value) -> Value:
        return x[self.everything]

    def write(self, target: Value, values: Operand) -> Value:
        ids = target.ids.clone()
        ids[self.everything] = where(self.truth.reshape(-1, *[1] * self.trailing), values, self.read(target)).ids
        return Value(target.builder, ids)


@dataclass(frozen=True)
class Selection:
    """A tensor of the tape that holds those of `candidates` that `mask` picks."""

    mask: Mask
    candidates: Value
    reads: frozenset[int]  # the slots of the reads by a mask that it comes from


def drops_leading_ones(call: Call) -> bool:
    """Whether `call` is the view that PyTorch takes of the values before it writes them. Broadcasting undoes it."""
    if call.name != "view":
        return False
    return call.outputs[0].shape == tuple(itertools.dropwhile(lambda size: size == 1, call.args[0].shape))


def require_alignment(mask: Mask, selections: Sequence[Selection], others: Sequence[Ref]) -> None:
    """Raises `Unsupported` unless the operands of an elementwise operation line up, whatever the mask picks."""
    if not all(mask.matches(selection.mask) for selection in selections) or any(map(mask.is_spanned_by, others)):
        raise Unsupported(MISUSE)
