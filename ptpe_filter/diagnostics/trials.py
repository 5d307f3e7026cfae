"""Filter part of the data again with the noises rescaled, leaving the user's model as it is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arrays import distinct
from ..filters.job import Result
from ..filters.options import Options
from ..filters.sequences import try_problem
from ..gaussian.covariance import CovGaussian
from ..gaussian.distributions import uncertain_part, with_uncertain
from ..gaussian.reduced import ReducedGaussian
from ..model.problem import Problem
from ..model.readings import Stretch
from ..model.stage import Stage
from .residuals import Masks, Sensors, component_names, innovations

_MOST_STEPS = 5000  # over all tracks: enough to find a variance to within a tenth or so
_MOST_NUMBERS = 5e6  # in the covariances of one trial


class Noise(NamedTuple):
    """A covariance to scale, or with `entry` one of its variances."""

    name: str  # "Q", "R", "R['gps']", "P0" or "input_noise"
    entry: int | None = None
    label: str = ""  # what findings call that variance

    def __str__(self) -> str:
        return self.label or self.name


Factors = Mapping[Noise, float]  # what each is multiplied by


class Trial:
    """A problem, cut down to be run many times with other sizes of noise.

    Attributes:
        steps: How many are filtered, over all tracks.
        noises: Each covariance that can be scaled, with the parts of it that can be scaled apart.
    """

    def __init__(self, problem: Problem, options: Options, ignored: Masks, ends: np.ndarray, *, has_P0: bool) -> None:
        """Readings that are `ignored` count as missing, and each track stops at its entry of `ends`.

        `has_P0` says that the problem starts from the model's own x0 and P0.
        """
        numbers = sum(stage.size**2 for stage in problem.stages if stage.measures)
        budget = max(100, min(_MOST_STEPS, int(_MOST_NUMBERS / numbers)))
        ends = ends.clip(max=budget)
        tracks = np.flatnonzero((ends > 0) & (ends.cumsum() - ends < budget)).tolist()
        self.problem = _without(problem, ignored).select([Stretch(i, 0, int(ends[i])) for i in tracks])
        self._options = replace(options, gate=None, differentiable=False)
        self.steps = int(ends[tracks].sum())
        self.noises = {Noise(stage.equation.noise_name): self._variances(stage) for stage in problem.stages}
        for name, is_present in (("input_noise", problem.readings.input_noise is not None), ("P0", has_P0)):
            if is_present:
                self.noises[Noise(name)] = [Noise(name)]

    def _variances(self, stage: Stage) -> list[Noise]:
        """Those of a stage's covariance. A noise function is scaled only as a whole."""
        name = stage.equation.noise_name
        if stage.noise_function or stage.size == 1:
            return [Noise(name)]
        if stage.measures:
            labels = [f"R for {reading}" for reading in component_names(stage.equation.label("z"), stage.size)]
        else:
            labels = [f"Q for {state}" for state in self.problem.compiled.definition.state_names]
        return [Noise(name, entry, label) for entry, label in enumerate(labels)]

    def run(self, factors: Factors) -> Result:
        """Filter with each noise multiplied by its factor. Raises FilterError where that fails."""
        compiled, stages, readings, belief = self.problem
        whole = {noise.name: factor for noise, factor in factors.items() if noise.entry is None}
        noises = {name: _scaled(distinct(cov), name, factors) for name, cov in readings.noises.items()}
        readings = readings.with_noises(noises)
        stages = [
            replace(stage, equation=replace(stage.equation, noise_scale=whole.get(stage.equation.noise_name, 1.0)))
            if stage.noise_function
            else stage
            for stage in stages
        ]
        if (cov := readings.input_noise) is not None:
            readings = replace(readings, input_noise=_scaled(distinct(cov), "input_noise", factors).expand_as(cov))
        start = uncertain_part(belief)
        if "P0" in whole and isinstance(start, ReducedGaussian):
            start = start._replace(factor=start.factor * whole["P0"] ** 0.5)
        elif "P0" in whole:
            assert isinstance(start, CovGaussian)
            start = start._replace(cov=start.cov * whole["P0"])
        return try_problem(Problem(compiled, stages, readings, with_uncertain(belief, start)), self._options)

    def innovations(self, result: Result) -> Sensors:
        return innovations(self.problem, result)


def innovations_without(problem: Problem, options: Options, ignored: Masks) -> Sensors:
    """Those of the whole problem, with the `ignored` readings missing. Raises FilterError where that fails."""
    problem = _without(problem, ignored)
    return innovations(problem, try_problem(problem, replace(options, differentiable=False)))


def _without(problem: Problem, ignored: Masks) -> Problem:
    missing = {sensor: torch.from_numpy(marks) for sensor, marks in ignored.items()}
    return problem._replace(readings=problem.readings.without(missing))


def _scaled(cov: Tensor, name: str, factors: Factors) -> Tensor:
    """The covariance `name`, with its variances multiplied by their factors and its correlations kept."""
    scale = cov.new_ones(cov.shape[-1])
    for noise, factor in factors.items():
        if noise.name == name:
            scale[... if noise.entry is None else noise.entry] *= factor
    return cov * torch.outer(scale, scale).sqrt()
