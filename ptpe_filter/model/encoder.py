"""The function of the starting mean that gives a `Recurrent` network its first hidden state."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..arrays import require_finite
from ..capture.function import Function
from ..nests import leaves_of, substitute


class FlatEncoder:
    """Calls an encoder on a batch of one, and joins the parts of its result, as a capture needs them."""

    def __init__(self, encoder: Callable[[Tensor], object]) -> None:
        self._encoder = encoder
        self._shapes: object = None  # the nest that it last gave, with each part's shape in the part's place

    def __call__(self, x: Tensor, _: object) -> Tensor:
        nest = substitute(self._encoder(x.reshape(1, -1)), np.ndarray, torch.as_tensor)
        if not (parts := leaves_of(nest, Tensor)):
            raise TypeError(f"it must return a tensor, or a tuple, list or dict of them, got {type(nest).__name__}")
        self._shapes = substitute(nest, Tensor, lambda part: part.shape)
        return torch.cat([part.reshape(-1) for part in parts])

    def zeros(self) -> object:
        return substitute(self._shapes, torch.Size, lambda shape: torch.zeros(shape, device="cpu"))


def hidden_like(encoder: Function) -> object:
    """A nest of zeros, laid out as the hidden state that a captured `FlatEncoder` gives."""
    assert isinstance(encoder.target.call, FlatEncoder)
    return encoder.target.call.zeros()


def encode(encoder: Function, x: Tensor) -> Tensor:
    """The flat hidden states (..., H) for the means `x` (..., n), with today's weights."""
    rows = x.reshape(-1, x.shape[-1])
    if not len(rows):
        return x.new_empty(*x.shape[:-1], encoder.size)
    hidden = encoder.evaluate(encoder.constants(rows), rows, encoder.complete(rows[:, :0]))
    return require_finite(hidden, f"the result of {encoder.name}").reshape(*x.shape[:-1], -1)
