"""What an engine is asked to run, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..transforms.methods import Method
from .algebra import BAD_NOISE, BAD_OUTPUT, Feed
from .stages import Stage


@dataclass(frozen=True)
class Job:
    """At each of `steps` steps, run every stage in turn, for a flat batch of tracks."""

    stages: Sequence[Stage]
    feeds: Sequence[Feed]
    method: Method
    start: Tensor  # (batch, N + 1, N)
    factored: bool
    steps: int
    batch_shape: tuple[int, ...]
    lengths: Tensor | None = None  # (batch,), on the CPU: steps past these give NaN
    smooth: bool = False
    online: bool = False  # a single call of predict or update

    def error(self, failure: int, stage: int, step: int, track: int) -> ValueError:
        function, noise = self.stages[stage].function.name, self.stages[stage].noise_name
        what = {
            BAD_OUTPUT: f"{function} returned NaN or infinity, or its moments overflowed",
            BAD_NOISE: f"{noise} returned a covariance that is not finite, symmetric and positive semi-definite",
        }.get(failure, f"the belief overflowed after {function}")
        index = tuple(int(i) for i in np.unravel_index(track, self.batch_shape or (1,)))
        where = f" in track {index[0] if len(index) == 1 else index}" if self.batch_shape else ""
        return ValueError(what + ("" if self.online else f" at step {step}") + where)


class Result(NamedTuple):
    mean: Tensor  # (batch, T, n)
    cov: Tensor  # (batch, T, n, n)
    log_likelihood: Tensor  # (batch,)
    final: Tensor  # (batch, N + 1, N)
