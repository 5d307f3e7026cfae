"""Apply the passes that give PTPE better moments, and keep the weights live through them."""

from collections.abc import Sequence

import torch

from ..program.ir import Program
from ..program.passes import cap_exponentials
from .recipe import Journal
from .tape import Ref


def rewritten(program: Program, constants: Sequence[Ref], journal: Journal) -> tuple[Program, list[Ref], list[Ref]]:
    """A Program of the same values, its constants, and the guards that must keep their values for it to stay right."""
    program, signed = cap_exponentials(program, lambda i: journal.values[constants[i].slot].cpu().numpy())
    return program, list(constants), [journal.derive(torch.lt, constants[i], 0) for i in sorted(signed)]
