"""The space in which a state or a reading lives."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..arrays import device_constant
from .bounds import Bounds, project


@dataclass(frozen=True)
class Space:
    """`size` values, some of which are angles or have bounds. A longer vector goes on with plain numbers.

    Filters move a point only by `plus` (⊞), and compare points only by `minus` (⊟).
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
        return self.wrap(project(mean, cov_rows, self.bounds) if self.bounds else mean)

    def clip(self, points: Tensor) -> Tensor:
        """The nearest points (..., size) within the bounds."""
        return points.clamp(*(points.new_tensor(side) for side in self.bounds)) if self.bounds else points

    def angle_flags(self, count: int) -> tuple[bool, ...]:
        """For each of the first `count` values, whether it is an angle."""
        return tuple(i in self.angles for i in range(count))

    def with_copy_at(self, offset: int) -> "Space":
        """The space of vectors that hold a second point from `offset` on."""
        return replace(self, angles=(*self.angles, *(offset + i for i in self.angles)))

    def without_copy(self) -> "Space":
        return replace(self, angles=tuple(i for i in self.angles if i < self.size))
