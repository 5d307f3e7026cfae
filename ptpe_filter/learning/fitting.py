"""Maximise the filter's log-likelihood."""

import math
import numbers
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..arrays import ArrayLike
from ..errors import require_integer, user_frame
from ..estimation import arguments
from ..model.state_space import StateSpaceModel
from ..filters.options import Options
from ..estimation.stages import Stage, Stager
from ..moments.methods import Method, native_obstacle, resolve_method
from ..native.kernels import choose_engine
from .descent import adam, lbfgs
from .likelihood import Likelihood
from .log import Log
from .progress import progress_bar
from .scoring import climb
from .search import Search, converge
from .unknowns import Unknowns

_FEW = 100  # unknowns, up to which native finite differences beat autograd
_ADAM_WINDOWS, _EXACT_WINDOWS = 64, 1024  # side by side, at most
_UPDATES = 300
_ROUNDS = 10  # of fitting and gating in turn, at most


def require_rate(value: object) -> None:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"learning_rate must be a number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"learning_rate must be positive and finite, got {value}")


def _suitable(unknowns: Unknowns, log: Log, stages: list[Stage], method: Method) -> str:
    count, functions = len(unknowns.origin), [function for stage in stages for function in stage.functions]
    if count - unknowns.first_weight > _FEW:
        return "adam"
    if not all(function.program for function in functions):  # autograd may not see through it either
        return "scoring"
    native = choose_engine("auto", log.kind, native_obstacle(method), functions) == "native"
    return "scoring" if count <= _FEW and native else "lbfgs"


def _maximise(
    model: StateSpaceModel,
    log: Log,
    learn: str | Sequence[str],
    method: Method,
    optimiser: str,
    epochs: int | None,
    learning_rate: float | None,
    window: int,
    seed: int,
    progress: bool | None,
) -> tuple[Search, bool]:
    """One fit, on every reading in `log`. Also returns whether it converged."""
    stager = Stager(model, log.kind.take(model.x0, "x0"), log.inputs)
    stages = [stager.stage("f"), *(stager.stage("h", sensor) for sensor in log.z)]
    unknowns = Unknowns(model, learn, log, stages)
    if optimiser == "auto":
        optimiser = _suitable(unknowns, log, stages, method) if learning_rate is None else "adam"
    likelihood, by_adam = Likelihood(log, unknowns, method, window), optimiser == "adam"
    if optimiser == "scoring":
        likelihood.plan_for_differences()
    else:
        likelihood.plan_for_gradients(_ADAM_WINDOWS if by_adam else _EXACT_WINDOWS)
    first, converged = likelihood.run(None), True
    total = epochs or (math.ceil(_UPDATES / len(likelihood.blocks)) if by_adam else None)
    with progress_bar("Fitting", total, "epochs", progress) as bar:
        search = Search(likelihood, first, bar)
        try:
            if by_adam and total:
                adam(search, total, learning_rate or 0.01, seed)
            else:
                converged = converge(search, total or _UPDATES, climb if optimiser == "scoring" else lbfgs)
        finally:
            unknowns.keep(search.best)
    if not by_adam:
        search.history[-1] = search.highest
    return search, converged


def fit(
    model: StateSpaceModel,
    z: ArrayLike,
    u: ArrayLike = None,
    *,
    learn: str | Sequence[str] = ("Q", "R"),
    dt: ArrayLike = None,
    method: str | Method = "ptpe",
    gate: float | None = None,
    optimiser: str = "auto",
    epochs: int | None = None,
    learning_rate: float | None = None,
    window: int = 32,
    seed: int = 0,
    progress: bool | None = None,
) -> np.ndarray:
    """Change the model in place to maximise Σ log p(z[t] | z[:t]) over all tracks, as `filter` computes it.

    The model is left at the best point seen, also when an interrupt or an error passes through. A covariance stays
    scalar, diagonal or full, as it was given, and a variance of zero stays zero.

    Args:
        model: The model, whose values are the starting point.
        z: Readings (..., T, m), NaN where missing; or a list of tracks (T_i, m); or a dict of these by sensor name.
        u: Known inputs (..., T, k).
        learn: Among "Q", "R", "x0", "P0", "f" and "h", or one sensor's part, such as "R['gps']". For a function these
            mean its weights that require gradients, or all its parameters if every one is frozen.
        dt: The time step, or one for each step, (..., T).
        method: As for `filter`.
        gate: Leave out the readings that `filter` rejects at this probability, such as 0.999. The first fit counts
            every reading, and each later one those that the last model lets through, until that set stays the same.
        optimiser: "scoring" (Fisher scoring by finite differences), "lbfgs" or "adam". "auto" takes Adam for more than
            100 weights or if `learning_rate` is given, scoring for up to 100 unknowns on the native engine, and
            otherwise L-BFGS.
        epochs: How often to go through the log. By default Adam makes about 300 updates, and the others run until
            they converge.
        learning_rate: Adam's, at its peak. By default 0.01.
        window: How many steps of a track are differentiated at a time. Adam's gradients reach back three windows.
        seed: For the order in which Adam visits a long log.
        progress: Whether to draw a progress bar. By default, only on a terminal.

    Returns:
        The whole log's log-likelihood at the start and after each epoch. The largest is the fitted model's. With
        `gate`, those of the last fit.
    """
    arguments.require_model(model)
    method = Options(resolve_method(method), gate).method
    if optimiser not in ("auto", "scoring", "lbfgs", "adam"):
        raise ValueError(f"optimiser must be 'auto', 'scoring', 'lbfgs' or 'adam', got {optimiser!r}")
    if learning_rate is not None:
        require_rate(learning_rate)
        if optimiser not in ("auto", "adam"):
            raise ValueError(f"learning_rate is a setting of the optimiser 'adam', and {optimiser!r} was asked for")
    require_integer("epochs", 1 if epochs is None else epochs, 1, 10**9)
    require_integer("window", window, 1, 10**9)
    require_integer("seed", seed, 0, 2**63 - 1)

    with torch.inference_mode(False), torch.no_grad():
        log = Log(model, z, u, dt)
        left_out: dict[str | None, Tensor] = {}
        for rounds_left in reversed(range(_ROUNDS)):
            search, converged = _maximise(
                model, log.without(left_out), learn, method, optimiser, epochs, learning_rate, window, seed, progress
            )
            if gate is None:
                break
            rejected = search.likelihood.rejected(search.best, log, gate)
            if all(torch.equal(own, left_out.get(sensor, torch.zeros_like(own))) for sensor, own in rejected.items()):
                break
            left_out = rejected
            if not rounds_left:
                message = f"the gate's decisions were still changing after {_ROUNDS} fits: try a gate nearer to 1"
                warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1] + 1)
    if not converged and epochs is None:
        message = f"fit was still improving after {search.epochs} epochs: call it again, or set epochs"
        warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1] + 1)
    return np.array(search.history)
