"""What a model predicts for a log from its inputs alone, once a few readings have set the state."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..arrays import gradients
from ..errors import require_integer
from ..filters.options import Options
from ..filters.sequences import run_problem
from ..model.problem import Problem
from ..model.readings import Stretch
from .residuals import innovations

_LEAD, _LEAD_SHARE = 50, 0.2  # the usual number of steps that set the state, and the most of a short track


class Output(NamedTuple):
    """One component of the readings."""

    measured: np.ndarray  # (T,)
    mean: np.ndarray  # (T − lead,), of the free run
    std: np.ndarray  # (T − lead,), with the sensor's noise
    rms_error: float  # NaN without readings. Angles go the short way.


def of_track(problem: Problem, options: Options, track: int, lead: int | None) -> tuple[int, dict[str, Output]]:
    """The number of steps that set the state, and the outputs by name, for one of a problem's flat tracks."""
    if not (steps := problem.readings.track_lengths[track]):
        raise ValueError("z holds no steps to compare with a free run")
    lead = min(_LEAD, int(_LEAD_SHARE * steps)) if lead is None else lead
    require_integer("lead", lead, 0, steps - 1)
    problem = problem.select([Stretch(track, 0, steps)])
    z, is_free = problem.readings.z, torch.arange(steps, device="cpu")[None] >= lead
    problem = problem._replace(readings=problem.readings.without(dict.fromkeys(z, is_free)))
    with gradients(False):
        sensors = innovations(problem, run_problem(problem, replace(options, differentiable=False)))
    outputs = {}
    for stage in problem.stages[1:]:
        sensor, measured = sensors[stage.sensor], z[stage.sensor][0].detach()
        mean, std = sensor.predicted[0, lead:], sensor.cov[0, lead:].diagonal(0, -2, -1).clamp(min=0).sqrt()
        errors = stage.space.minus(measured[lead:], mean).square().nanmean(0).tolist()
        for i, name in enumerate(sensor.component_names):
            outputs[name] = Output(measured[:, i].numpy(), mean[:, i].numpy(), std[:, i].numpy(), math.sqrt(errors[i]))
    return int(lead), outputs
