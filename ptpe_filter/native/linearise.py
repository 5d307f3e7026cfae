"""Linearise in the C core, for callers that do the rest in PyTorch."""

from ctypes import addressof

import torch

from ..capture.function import Function
from ..gaussian.space import Space
from ..moments.base import Linearisation, Site
from ..moments.methods import Method, without_shortcuts
from .kernels import core, kernel_for
from .packing import address, pack_function


class NativeLineariser:
    """Called as a `Lineariser` is, for a captured function on the CPU. It keeps no gradients."""

    needs_white_latent = True

    def __init__(self, function: Function, method: Method, space: Space) -> None:
        """The function's outputs lie in `space`."""
        self._function, self._method, self._angles = function, without_shortcuts(method), space.angles

    def __call__(self, site: Site) -> Linearisation:
        assert site.latent_cov is None
        function, tracks, latent = self._function, len(site.mean), site.basis.shape[-1]
        kernel, size = kernel_for(site.mean.dtype), function.size
        packed = pack_function(function, self._method, kernel, latent, self._angles)
        noise = site.mean.new_zeros(tracks, function.own_size) if site.noise is None else site.noise
        inputs, known = torch.cat([site.mean[:, None], site.basis.mT], 1), torch.cat([site.known, noise], 1)
        results = site.mean.new_empty(tracks, size * (1 + latent + size) + 1)
        work = kernel.workspace(core.function_work(kernel.address, addressof(packed.struct)))
        buffers = inputs.data_ptr(), known.data_ptr(), results.data_ptr(), address(work)
        core.linearise(kernel.address, addressof(packed.struct), tracks, *buffers)
        centre, gain, residual = results[:, :-1].unflatten(1, (size, -1)).split([1, latent, size], -1)
        return Linearisation(centre[..., 0], gain, residual, results[:, -1])
