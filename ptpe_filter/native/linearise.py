"""Linearise in the C core, for callers that do the rest in PyTorch."""

from ctypes import addressof

import torch
from torch import Tensor

from ..capture.function import Function
from ..gaussian.space import Space
from ..moments.linearise import Linearisation
from ..moments.methods import Method
from .kernels import core, kernel_for
from .packing import address, pack_function


class NativeLineariser:
    """Called as a `Lineariser` is, for a captured function on the CPU. It keeps no gradients."""

    needs_white_latent = True

    def __init__(self, function: Function, method: Method, space: Space) -> None:
        """The function's outputs lie in `space`."""
        self._function, self._method, self._angles = function, method, space.angles

    def __call__(self, mean: Tensor, basis: Tensor, latent_cov: Tensor | None, known: Tensor) -> Linearisation:
        assert latent_cov is None
        kernel, latent, size = kernel_for(mean.dtype), basis.shape[-1], self._function.size
        packed = pack_function(self._function, self._method, kernel, latent, self._angles)
        inputs, known = torch.cat([mean[:, None], basis.mT], 1), known.contiguous()
        results = mean.new_empty(len(mean), size, 1 + latent + size)
        work = kernel.workspace(core.function_work(kernel.address, addressof(packed.struct)))
        buffers = inputs.data_ptr(), known.data_ptr(), results.data_ptr(), address(work)
        core.linearise(kernel.address, addressof(packed.struct), len(mean), *buffers)
        centre, gain, residual = results.split([1, latent, size], -1)
        return Linearisation(centre[..., 0], gain, residual)
