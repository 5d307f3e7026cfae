"""What the optimisers share: the best point so far, and the restarts."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .likelihood import Likelihood, Pass

NEGLIGIBLE = 1e-3  # in log-likelihood: what moving 0.05 standard errors from the maximum costs


class Search:
    """Remembers the best point seen, and the log-likelihood after each epoch."""

    def __init__(self, likelihood: Likelihood, first: Pass, bar: Any) -> None:
        self.likelihood, self.unknowns, self._bar = likelihood, likelihood.unknowns, bar
        self.best: Tensor | None = None  # None while nothing has beaten the model as it was given
        self.highest, self.history = first.total, [first.total]

    def visit(self, vector: Tensor) -> Pass:
        result = self.likelihood.run(vector)
        if result.total > self.highest:
            self.best, self.highest = vector.detach().clone(), result.total
        return result

    def height(self, vector: Tensor) -> float:
        """The log-likelihood, or −∞ where the filter fails."""
        try:
            return self.visit(vector).total
        except ValueError:
            return -math.inf

    @property
    def summit(self) -> Tensor:
        return (self.unknowns.origin if self.best is None else self.best).clone()

    @property
    def epochs(self) -> int:
        return len(self.history) - 1

    def has_settled(self, since: int) -> bool:
        """Whether the last three epochs, all after epoch `since`, gained next to nothing."""
        return self.epochs - since >= 3 and self.highest - self.history[-4] < NEGLIGIBLE

    def end_epoch(self, value: float) -> None:
        self.history.append(value)
        self._bar.set_postfix_str(f"log-likelihood {self.highest:.7g}", refresh=False)
        self._bar.update()


def moved(vector: Tensor, where: int | list[int], change: float) -> Tensor:
    result = vector.clone()
    result[where] += change
    return result


def _raise_variances(search: Search, groups: list[list[int]]) -> None:
    """A variance that is far too small has no slope in its log, so raise it tenfold while that does no harm."""
    for group in groups:
        start = search.summit
        for decades in range(1, 25):
            if search.height(moved(start, group, decades * math.log(10) / 2)) < search.highest - NEGLIGIBLE:
                break


def converge(search: Search, epochs: int, climb: Callable[[Search, int], None]) -> bool:
    """Restart `climb` until that gains nothing, or `epochs` are spent. Returns whether it converged."""
    deviations = search.unknowns.deviations
    _raise_variances(search, [deviations] if deviations else [])
    while search.epochs < epochs:
        before = search.highest
        climb(search, epochs)
        _raise_variances(search, [[i] for i in deviations])
        if search.highest - before < 10 * NEGLIGIBLE:
            return True
    return False
