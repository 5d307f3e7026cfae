"""Maximise the filter's log-likelihood."""

import math
import numbers
import warnings
from collections.abc import Sequence

import numpy as np
import torch

from ..arrays import ArrayLike
from ..errors import user_frame
from ..estimation import readings
from ..estimation.model import StateSpaceModel
from ..estimation.stages import Stager
from ..native.kernels import choose_engine
from ..transforms.methods import Method, require_integer, resolve_method
from .likelihood import Likelihood
from .log import Log
from .progress import progress_bar
from .search import Search, adam, quasi_newton
from .unknowns import Unknowns

_FEW_WEIGHTS = 100  # up to here quasi-Newton is the default
_FEW_UNKNOWNS = 40  # up to here native finite differences are quicker than autograd
_ADAM_WINDOWS, _EXACT_WINDOWS = 64, 1024  # side by side, at most
_UPDATES = 300


def require_rate(value: object) -> None:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"learning_rate must be a number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"learning_rate must be positive and finite, got {value}")


def fit(
    model: StateSpaceModel,
    z: ArrayLike,
    u: ArrayLike = None,
    *,
    learn: str | Sequence[str] = ("Q", "R"),
    dt: ArrayLike = None,
    method: str | Method = "ptpe",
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
        optimiser: "lbfgs", "adam", or "auto": Adam for more than 100 weights or if `learning_rate` is given.
        epochs: How often to go through the log. By default L-BFGS runs until it converges, and Adam for about 300
            updates.
        learning_rate: Adam's, at its peak. By default 0.01.
        window: How many steps of a track are differentiated at a time. Adam's gradients reach back three windows.
        seed: For the order in which Adam visits a long log.
        progress: Whether to draw a progress bar. By default, only on a terminal.

    Returns:
        The whole log's log-likelihood at the start and after each epoch. The largest is the fitted model's.
    """
    readings.require_model(model)
    method = resolve_method(method)
    if optimiser not in ("auto", "lbfgs", "adam"):
        raise ValueError(f"optimiser must be 'auto', 'lbfgs' or 'adam', got {optimiser!r}")
    if learning_rate is not None:
        require_rate(learning_rate)
        if optimiser == "lbfgs":
            raise ValueError("learning_rate is a setting of the optimiser 'adam', and 'lbfgs' was asked for")
    require_integer("epochs", 1 if epochs is None else epochs, 1, 10**9)
    require_integer("window", window, 1, 10**9)
    require_integer("seed", seed, 0, 2**63 - 1)

    with torch.inference_mode(False), torch.no_grad():
        log = Log(model, z, u, dt)
        stager = Stager(model, log.kind.take(model.x0, "x0"), log.inputs)
        stages = [stager.stage("f"), *(stager.stage("h", sensor) for sensor in log.z)]
        unknowns = Unknowns(model, learn, log, stages)
        count, functions = len(unknowns.origin), [function for stage in stages for function in stage.functions]
        many = count - unknowns.first_weight > _FEW_WEIGHTS
        by_adam = optimiser == "adam" or (optimiser == "auto" and (many or learning_rate is not None))
        native = choose_engine("auto", log.kind, False, functions) == "native"
        # Autograd may not see through what could not be captured.
        by_differences = (native and count <= _FEW_UNKNOWNS) or not all(function.program for function in functions)

        likelihood = Likelihood(log, unknowns, method, window)
        if by_adam or not by_differences:
            likelihood.plan_for_gradients(_ADAM_WINDOWS if by_adam else _EXACT_WINDOWS)
        first, converged = likelihood.run(None), True
        total = epochs or (math.ceil(_UPDATES / len(likelihood.blocks)) if by_adam else None)
        with progress_bar("Fitting", total, "epochs", progress) as bar:
            search = Search(likelihood, first, bar)
            try:
                if by_adam and total:
                    adam(search, total, learning_rate or 0.01, seed)
                else:
                    converged = quasi_newton(search, total or _UPDATES, by_differences=by_differences)
            finally:
                unknowns.keep(search.best)
    if not converged and epochs is None:
        message = f"fit was still improving after {search.epochs} epochs: call it again, or set epochs"
        warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1] + 1)
    if not by_adam:
        search.history[-1] = search.highest
    return np.array(search.history)
