"""Write a filter as C99 that needs no heap and no library but libm."""

import os
from typing import Any

import numpy as np
import torch

from ..arrays import ArrayLike
from ..model.state_space import StateSpaceModel
from ..filters.options import Options
from ..io.files import as_path
from ..io.files.survey import Survey, example_inputs
from ..moments.methods import Method, resolve_method
from . import folder as folders
from . import replay, sources
from .plan import Plan
from .sources import Footprint

__all__ = ["export_c"]

_DTYPES = {"double": torch.float64, "float": torch.float32}


def export_c(
    model: StateSpaceModel,
    folder: str | os.PathLike[str],
    *,
    dtype: str = "double",
    method: str | Method = "ptpe",
    name: str = "kalman",
    gate: float | None = None,
    z: ArrayLike = None,
    u: ArrayLike = None,
    dt: ArrayLike = None,
) -> Footprint:
    """Write the native core, the model as constants, and `init`, `predict` and `update` on a caller-owned struct.

    `make check` in the folder builds the filter and replays a sequence against Python's results.

    Args:
        model: A model of one track, all of whose functions can be captured.
        folder: Where to write. Only the unedited files of an earlier export are ever replaced.
        dtype: "double" or "float".
        method: "ptpe", "ekf", "ukf", "ckf", "monte-carlo", or a `PTPE`, `UKF` or `MonteCarlo` object.
        name: The prefix of the C files and functions.
        gate: Reject a reading outside the region that holds this probability, such as 0.999.
        z: Readings (T, m) for `make check`, or a dict of them by sensor name. By default it makes some up.
        u: The inputs (T, k) that go with `z`. Without `z`, an example, if the size of `u` is not known yet.
        dt: The time step, or one for each step. A `dt` that has a default is taken in C once it has been given.

    Returns:
        The bytes needed, as `ram`, `stack`, `constants` and `flash`. It prints as a short report.
    """
    target = as_path(folder, "folder")
    sources.require_name(name)
    real = _c_type(dtype)
    options = Options(resolve_method(method), gate)
    if z is not None and u is not None:
        u = replay.as_sequence(u)
    survey = Survey(model, example_inputs(u, dt))
    try:
        with torch.no_grad():
            plan = Plan(survey, options, _DTYPES[real])
            recorded = replay.record(plan, z, u, dt)
    except MemoryError:
        raise
    except ValueError as fault:
        raise ValueError(f"the model cannot be exported: {fault}") from fault.__cause__
    files, footprint = sources.render(plan, recorded, name, real)
    folders.write(target, name, files)
    return footprint


def _c_type(dtype: Any) -> str:
    """NumPy's and PyTorch's types and names serve as well."""
    for real, kind in _DTYPES.items():
        same = np.dtype(real[0])
        if str(dtype) in (real, same.name, str(kind)) or dtype is same.type:
            return real
    raise ValueError(f"dtype must be 'double' or 'float', got {dtype!r}")
