"""Keep a branch that is not taken out of autograd's results."""

from typing import cast

import torch
from torch import Tensor


class _Shield(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        """It needs nothing."""

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> Tensor:
        return gradients[0].masked_fill(gradients[0].isnan(), 0)

    @staticmethod
    def jvp(ctx: object, *tangents: Tensor) -> Tensor:
        return tangents[0].clone()


def shielded(value: Tensor) -> Tensor:
    """`value`, through which a gradient of NaN goes back as 0.

    A mask sends a gradient of 0 into the branch that it drops, and autograd multiplies that by the branch's slopes,
    which need not be finite. A branch that is taken and not finite shows in the result itself.
    """
    return cast(Tensor, _Shield.apply(value)) if value.requires_grad else value
