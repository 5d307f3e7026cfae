"""Put sensors that report at their own times on one timeline."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..arrays import ArrayLike, as_tensor, require_finite


@dataclass(frozen=True, eq=False)
class Timeline:
    """Arguments for `filter` and `smooth`: `pf.filter(model, line.z, line.u, dt=line.dt)`.

    Attributes:
        t: (T,), every time at which a sensor reports or the input changes.
        dt: (T,), the time since the step before.
        z: For each sensor (T, m), NaN where it does not report.
        u: (T, k), the input in force during each step, or None.
    """

    t: np.ndarray
    dt: np.ndarray
    z: dict[str, np.ndarray]
    u: np.ndarray | None


def _series(pair: tuple[ArrayLike, ArrayLike], name: str) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair (times, values)")
    times = (
        require_finite(as_tensor(pair[0], f"the times of {name}"), f"the times of {name}").double().numpy(force=True)
    )
    values = as_tensor(pair[1], name).double().numpy(force=True)
    if times.ndim != 1 or values.ndim not in (1, 2) or len(times) != len(values):
        raise ValueError(f"{name} must pair times (T,) with values (T, size), got {times.shape} and {values.shape}")
    if len(stuck := np.flatnonzero(np.diff(times) <= 0)):
        i = stuck[0] + 1
        raise ValueError(f"the times of {name} must increase, and {times[i]} at index {i} follows {times[i - 1]}")
    return times, values if values.ndim == 2 else values[:, None]


def align(
    z: Mapping[str, tuple[ArrayLike, ArrayLike]],
    u: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    start: float | None = None,
) -> Timeline:
    """Merge sensors of different rates, with one step for each distinct time.

    Args:
        z: For each sensor, its times (T_i,) and readings (T_i, m_i).
        u: Times and values of the input. Each value holds from its time until the next.
        start: The time that `x0` describes. By default, the earliest time given.
    """
    if not isinstance(z, Mapping) or not z:
        raise TypeError("z must be a dict from each sensor's name to its (times, readings)")
    sensors = {name: _series(pair, f"z[{name!r}]") for name, pair in z.items()}
    inputs = None if u is None else _series(u, "u")
    t = np.unique(np.concatenate([times for times, _ in sensors.values()]))
    if not len(t):
        raise ValueError("z holds no readings")
    start = min([t[0], *(() if inputs is None else inputs[0][:1])]) if start is None else start
    if not start <= t[0]:
        raise ValueError(f"start must not come after the first reading, at {t[0]}, got {start}")
    held = None
    if inputs is not None:
        if not len(inputs[0]) or inputs[0][0] > start:
            raise ValueError(f"u must begin no later than the start, at {start}")
        t = np.union1d(t, inputs[0][(inputs[0] > start) & (inputs[0] < t[-1])])
        held = inputs[1][np.searchsorted(inputs[0], np.append(start, t[:-1]), side="right") - 1]
    logs = {name: np.full((len(t), values.shape[1]), np.nan) for name, (_, values) in sensors.items()}
    for name, (times, values) in sensors.items():
        logs[name][np.searchsorted(t, times)] = values
    return Timeline(t, np.diff(t, prepend=start), logs, held)
