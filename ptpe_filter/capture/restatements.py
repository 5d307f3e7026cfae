"""ATen operations that go on the tape as other operations, because their rules could not tell their cases apart.

Each takes the operation's arguments by name, and gives its result, or None to leave the operation as it is.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def _attention(query: Tensor, attn_mask: Tensor | None, **others: object) -> Tensor | None:
    """A boolean mask becomes one to add."""
    if attn_mask is None or attn_mask.dtype != torch.bool:
        return None
    bias = torch.where(attn_mask, query.new_zeros(()), -math.inf)
    result: Tensor = torch.ops.aten.scaled_dot_product_attention(query, attn_mask=bias, **others)
    return result


def _index_put(self: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor | None:
    """With accumulation, as in the derivative of `x[indices]`, it becomes a sum at flat positions."""
    if not accumulate:
        return None
    places = torch.ops.aten.index(torch.arange(self.numel(), device=self.device).view(self.shape), indices)
    if values.ndim > places.ndim:
        return None
    return self.flatten().index_add(0, places.flatten(), values.expand(places.shape).flatten()).view(self.shape)


RESTATEMENTS: dict[str, Callable[..., Tensor | None]] = {
    "scaled_dot_product_attention": _attention,
    "index_put": _index_put,
}
