"""Linearise in the C core, for callers that do the rest in PyTorch."""

from ctypes import addressof

import torch
from torch import Tensor

from .. import linalg
from ..moments.linearise import Linearisation, Lineariser
from .kernels import core, kernel_for
from .packing import address, pack_function


class NativeLineariser(Lineariser):
    """For a captured function on the CPU. It keeps no gradients."""

    def __call__(
        self, mean: Tensor, basis: Tensor, metric: Tensor | None, known: Tensor, *, jacobian: bool = False
    ) -> Linearisation:
        white = basis if metric is None else basis @ linalg.factor(metric)
        kernel, (count, size, latent), function = kernel_for(mean.dtype), white.shape, self.function
        packed = pack_function(function, self.method, kernel, latent, self.angles, jacobian=True)
        inputs, known = torch.cat([mean[:, None], white.mT], 1), known.contiguous()
        widths = [1, latent, function.size, size + function.known_size]
        results = mean.new_empty(count, function.size, sum(widths))
        work = kernel.workspace(core.transform_work(kernel.address, addressof(packed.struct)))
        buffers = inputs.data_ptr(), known.data_ptr(), results.data_ptr(), address(work)
        core.transform(kernel.address, addressof(packed.struct), count, *buffers)
        centre, gain, residual, slopes = results.split(widths, -1)
        gain = gain if metric is None else slopes[..., :size] @ basis
        return Linearisation(centre[..., 0], gain, residual, slopes if jacobian and not self.by_points else None)
