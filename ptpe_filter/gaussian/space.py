"""The space in which a state or a reading lives."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..arrays import device_constant
from .bounds import Bounds, project

_LONGEST_ARC = 2 * math.pi * 1.000001  # with room for bounds that were rounded to float32


@dataclass(frozen=True)
class Space:
    """`size` values, some of which are angles or have bounds. A longer vector goes on with plain numbers.

    `plus` (⊞) adds a move to a point, and `minus` (⊟) finds the move between two. `wrap`, `constrain` and `clip` bring
    a point back into the space. Bounds on an angle that are at most a turn apart mark an *arc*, wherever they lie.
    Any other bound applies to the plain number.
    """

    size: int
    angles: tuple[int, ...] = ()  # positions, counted from the front
    bounds: Bounds | None = None

    def wrap(self, points: Tensor) -> Tensor:
        """The same points (..., N), with their angles in [−π, π)."""
        if not self.angles:
            return points
        is_angle = device_constant(self.angle_flags(points.shape[-1]), torch.bool, points.device)
        return points - 2 * math.pi * torch.floor(points / (2 * math.pi) + 0.5) * is_angle

    def plus(self, points: Tensor, moves: Tensor) -> Tensor:
        return self.wrap(points + moves)

    def minus(self, ends: Tensor, starts: Tensor) -> Tensor:
        """The shortest moves from `starts` to `ends`."""
        return self.wrap(ends - starts)

    def constrain(self, mean: Tensor, cov_rows: Tensor) -> Tensor:
        """The most probable point (B, N) within the bounds. `cov_rows` (B, size, N) are the covariance's first."""
        return self.wrap(project(self._unwrap_to_arcs(mean), cov_rows, self.bounds) if self.bounds else mean)

    def clip(self, points: Tensor) -> Tensor:
        """The nearest points (..., size) within the bounds."""
        if not self.bounds:
            return points
        lower, upper = (device_constant(side, points.dtype, points.device) for side in self.bounds)
        return self.wrap(self._unwrap_to_arcs(points).clamp(lower, upper))

    def _unwrap_to_arcs(self, points: Tensor) -> Tensor:
        """The same points (..., N), with each angle that has an arc within π of the arc's centre."""
        sides = enumerate(zip(*self.bounds, strict=True)) if self.bounds and self.angles else ()
        arcs = {i: (low + high) / 2 for i, (low, high) in sides if i in self.angles and high - low <= _LONGEST_ARC}
        if not arcs:
            return points
        positions = range(points.shape[-1])
        centres = device_constant(tuple(arcs.get(i, 0.0) for i in positions), points.dtype, points.device)
        has_arc = device_constant(tuple(i in arcs for i in positions), torch.bool, points.device)
        return points - 2 * math.pi * torch.floor((points - centres) / (2 * math.pi) + 0.5) * has_arc

    def angle_flags(self, count: int) -> tuple[bool, ...]:
        """For each of the first `count` values, whether it is an angle."""
        return tuple(i in self.angles for i in range(count))

    def with_copy_at(self, offset: int) -> "Space":
        """The space of vectors that hold a second point from `offset` on."""
        return replace(self, angles=(*self.angles, *(offset + i for i in self.angles)))

    def without_copy(self) -> "Space":
        return replace(self, angles=tuple(i for i in self.angles if i < self.size))
