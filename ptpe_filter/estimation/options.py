"""How a filter works, apart from its model."""

import functools
import numbers
from dataclasses import dataclass

from ..arrays import Kind
from ..errors import require_integer
from ..moments.methods import Method, native_obstacle


@dataclass(frozen=True)
class Options:
    method: Method
    gate: float | None = None
    iterations: int = 1
    components: int = 1
    readings: bool = False  # also report the prediction of each reading
    differentiable: bool = False
    engine: str = "torch"  # as asked for

    def __post_init__(self) -> None:
        require_integer("iterations", self.iterations, 1, 1000)
        require_integer("components", self.components, 1, 64)
        if self.gate is not None and not (isinstance(self.gate, numbers.Real) and 0 < self.gate < 1):
            raise ValueError(f"gate must be a probability between 0 and 1, such as 0.999, got {self.gate!r}")

    @property
    def needs_torch(self) -> str:
        """Why the native engine cannot run this, if it cannot."""
        if self.iterations > 1 or self.components > 1:
            return "iterations and components need the torch engine"
        return "it keeps no gradients" if self.differentiable else native_obstacle(self.method)

    def factored(self, kind: Kind) -> bool:
        """Whether beliefs are held as square-root factors."""
        return kind.device.type == "cpu" and not self.differentiable and self.components == 1

    def gate_limits(self, size: int) -> tuple[float, ...]:
        """The largest squared Mahalanobis distance that passes, for 0 to `size` readings."""
        assert self.gate is not None
        return _chi_square_quantiles(float(self.gate), size)


@functools.lru_cache(maxsize=64)
def _chi_square_quantiles(probability: float, size: int) -> tuple[float, ...]:
    from scipy.special import chdtri

    return (0.0, *(float(chdtri(freedom, 1 - probability)) for freedom in range(1, size + 1)))
