"""How a filter works, apart from its model."""

import functools
import numbers
from collections.abc import Iterable
from dataclasses import dataclass

from ..arrays import Kind
from ..errors import require_integer
from ..gaussian.covariance import CovGaussian
from ..gaussian.square_root import SqrtGaussian
from ..model.stage import Stage
from ..moments.methods import PTPE, Method, native_obstacle
from ..native.kernels import check_engine, choose_engine

_ONLINE_GRADIENTS = "it keeps no gradients from step to step, but only through whole sequences, as in pf.filter"


@dataclass(frozen=True)
class Options:
    """The arguments of `pf.filter` of the same names, checked."""

    method: Method = PTPE()  # noqa: RUF009
    engine: str = "auto"
    gate: float | None = None
    iterations: int = 1
    components: int = 1
    readings: bool = False
    differentiable: bool = False
    rank: int | None = None

    def __post_init__(self) -> None:
        check_engine(self.engine)
        require_integer("iterations", self.iterations, 1, 1000)
        require_integer("components", self.components, 1, 64)
        if self.gate is not None and not (isinstance(self.gate, numbers.Real) and 0 < self.gate < 1):
            raise ValueError(f"gate must be a probability between 0 and 1, such as 0.999, got {self.gate!r}")
        if self.rank is not None:
            require_integer("rank", self.rank, 1, 2**31 - 1)
            for name in ("iterations", "components"):
                if getattr(self, name) > 1:
                    raise ValueError(f"rank cannot be combined with {name}, which needs the whole covariance")

    def rank_for(self, states: int, size: int) -> int | None:
        """The rank of a belief over `size` values, of which `states` are the model's own. None for the plain filter."""
        if self.rank is not None and self.rank < states:
            raise ValueError(
                f"rank must be at least {states}, the number of the model's own states, whose covariance is kept "
                f"whole, got {self.rank}"
            )
        return None if self.rank is None or self.rank >= size else int(self.rank)

    def result_kind(self, kind: Kind) -> Kind:
        """Results follow the type of the data, but gradients need tensors."""
        return kind._replace(numpy=False) if self.differentiable else kind

    def engine_for(self, kind: Kind, stages: Iterable[Stage] = (), gradient_obstacle: str = _ONLINE_GRADIENTS) -> str:
        """Either "native" or "torch". Raises if the native engine is asked for and cannot run these.

        `gradient_obstacle` is why it could not find gradients, if it could not. By default the filter is online.
        """
        obstacle = native_obstacle(self.method) or (gradient_obstacle if self.differentiable else "")
        return choose_engine(
            self.engine, kind, obstacle, [function for stage in stages for function in stage.functions]
        )

    def torch_form(self, kind: Kind) -> type[SqrtGaussian] | type[CovGaussian]:
        """How the torch engine holds one Gaussian. Factors need a CPU, and have no gradient where they are singular."""
        return SqrtGaussian if kind.device.type == "cpu" and not self.differentiable else CovGaussian

    def gate_limits(self, size: int) -> tuple[float, ...]:
        """The largest NIS that passes the gate, for 0 to `size` readings."""
        assert self.gate is not None
        return _chi_square_quantiles(float(self.gate), size)

    @property
    def gate_share(self) -> float:
        """A reading passes a mixture's gate if components of this much weight let it."""
        return 0.0 if self.gate is None else min(0.5, 1 - float(self.gate))


@functools.lru_cache(maxsize=64)
def _chi_square_quantiles(probability: float, size: int) -> tuple[float, ...]:
    from scipy.special import chdtri

    return (0.0, *(float(chdtri(freedom, 1 - probability)) for freedom in range(1, size + 1)))
