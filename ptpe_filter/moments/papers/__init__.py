"""The papers' own methods, and the costly refinement of ours. Each is a `Sweep` with its own rule for the units."""

from ..methods import FullPTPE, Layerwise, PaperMethod
from .base import PaperSweep
from .full import FullSweep
from .layerwise import LayerwiseSweep, VarianceSweep
from .pl_dnn import SplitSweep


def sweep_class(method: PaperMethod) -> type[PaperSweep]:
    if isinstance(method, Layerwise):
        return VarianceSweep if method.variance_only else LayerwiseSweep
    return FullSweep if isinstance(method, FullPTPE) else SplitSweep
