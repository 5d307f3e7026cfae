"""One track's online step as a single light call into the C core."""

import functools
from collections.abc import Callable, Sequence
from ctypes import addressof
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..capture.owners import snapshot
from ..native import structs
from ..native.kernels import core, kernel_for
from ..native.packing import address
from .native_engine import NativeStage
from .options import Options
from .stages import Stage


class Stepper:
    """`step(belief, next, u, dt, z, noise)` fills `next` and gives the log-likelihood.

    It gives None instead if the model has changed, an argument is in an unusual form, or anything fails. Where PyTorch
    computes part of the known input, the whole of that goes in place of `u`.
    """

    def __init__(
        self,
        stage: Stage,
        options: Options,
        belief: Tensor,
        u_size: int,
        noises: Sequence[Tensor | None],
        entries: Sequence[Any],
        watched: Sequence[Tensor],
    ) -> None:
        """`entries` and the `watched` tensors are those of the model that `noises` were made from."""
        kernel, size = kernel_for(belief.dtype), belief.shape[-1]
        self._stage = native = NativeStage(stage, options, kernel)
        self.hosted = any(part.function.hosted for part in stage.parts)
        if self.hosted:
            u_size = stage.noisy_size + sum(part.function.known_size for part in stage.parts)
        places = {"u": range(u_size), "dt": [u_size]}
        sources = places["u"] if self.hosted else [i for _, roles in stage.parts for r in roles for i in places[r]]
        self._buffers = [
            np.array(sources, np.int32),
            np.empty(u_size + 1 + stage.size**2),
            *(kernel.empty(count) for count in (len(sources), stage.size, stage.size**2)),
            kernel.workspace(core.stage_work(kernel.address, addressof(native.struct), size)),
            *(
                None if noise is None else noise.detach().clone(memory_format=torch.contiguous_format).numpy()
                for noise in noises
            ),
        ]
        self._watch = (
            (*entries, *(entry for part in stage.parts for entry in part.function.entries)),
            (*map(snapshot, watched), *(each for part in native.parts for each in part.snapshots)),
        )
        head = kernel.address, addressof(native.struct), np.ndarray, *self._watch
        self.plan = structs.Plan(*head, *map(address, self._buffers), size, u_size, len(sources))
        self.size = size
        self.step: Callable[..., float | None] = functools.partial(core.step, addressof(self.plan))

    def is_current(self) -> bool:
        return bool(core.unchanged(*self._watch))
