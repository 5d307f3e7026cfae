"""Record a sequence of steps in Python, for the exported filter to repeat."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arrays import ArrayLike, Kind
from ..errors import user_frame
from ..estimation import arguments, sequences
from ..filters.online import KalmanFilter
from ..estimation.stages import Inputs, label
from .plan import Plan, Step

_MADE_UP_STEPS, _MOST_STEPS, _MOST_NUMBERS = 40, 500, 300_000
# Differences count in standard deviations, plus this share of the value and of the deviation before the call.
_ROUNDING_SHARE = 1e-3
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3}
_LOOSEST = 0.1


class Data(NamedTuple):
    inputs: np.ndarray  # (T, k + 1): u, then dt
    z: list[np.ndarray]  # (T, m) for each sensor


class Replay(NamedTuple):
    data: Data
    results: np.ndarray  # (calls, n + n² + 2): x, P, the log-likelihood and whether the gate rejected
    scales: np.ndarray  # (calls, n), in which differences are measured
    tolerance: float
    float_error: float | None  # between Python's own float32 and float64 results, in those scales


def as_sequence(u: ArrayLike) -> Tensor:
    """(..., T, k). As in `filter`, a vector holds one number for each step."""
    given = Kind(True).take(u, "u")
    return given if given.ndim > 1 else given.reshape(-1, 1)


def record(plan: Plan, z: ArrayLike, u: ArrayLike, dt: ArrayLike) -> Replay:
    """Of the first steps of `z`, or of made-up readings. The results are always those of float64."""
    size, dtype = plan.model._size, plan.belief.dtype
    most = max(2, _MOST_NUMBERS // (len(plan.steps) * (size + 1) ** 2))
    if z is None:
        data = _made_up(plan, u, dt, min(most, _MADE_UP_STEPS))
    else:
        data = _given(plan, z, u, dt, min(most, _MOST_STEPS))
    results = _run(plan, data, torch.float64)
    x, deviations = results[:, :size], np.sqrt(results[:, size:-2][:, :: size + 1])
    scales = (deviations + _ROUNDING_SHARE * (np.abs(x) + np.roll(deviations, 1, 0)))[1:]
    if dtype == torch.float64:
        return Replay(data, results[1:], scales, _TOLERANCES[dtype], None)
    error = _difference(plan, _run(plan, data, dtype)[1:], results[1:], scales)
    if error > _LOOSEST / 10:
        warnings.warn(
            f"in float, this filter strays {error:.2g} standard deviations from its results in double: "
            'export it with dtype="double", or shift and scale its states',
            stacklevel=user_frame()[1] + 1,
        )
    return Replay(data, results[1:], scales, float(np.clip(10 * error, _TOLERANCES[dtype], _LOOSEST)), error)


def _difference(plan: Plan, found: np.ndarray, expected: np.ndarray, scales: np.ndarray) -> float:
    """The largest, as the exported check measures it."""
    change, angles = found - expected, np.flatnonzero(plan.steps[0].stage.state_angles)
    change[:, angles] = (change[:, angles] + np.pi) % (2 * np.pi) - np.pi
    pairs = (scales[:, None] * scales[..., None]).reshape(len(scales), -1)
    units = np.concatenate([scales, pairs, 1 + np.abs(expected[:, -2:])], 1)
    return float(np.divide(np.abs(change), units, out=np.zeros_like(units), where=units > 0).max())


def _filter(plan: Plan, dtype: torch.dtype) -> KalmanFilter:
    start = plan.model.x0
    plan.model.x0 = start.to("cpu", dtype)
    try:
        return KalmanFilter(plan.model, plan.options.method, gate=plan.options.gate)
    finally:
        plan.model.x0 = start


def _predict(plan: Plan, kf: KalmanFilter, row: np.ndarray) -> None:
    kf.predict(row[:-1] if plan.u_size else None, dt=None if plan.inputs.dt is None else float(row[-1]))


def _update(kf: KalmanFilter, step: Step, z: np.ndarray) -> tuple[float, bool]:
    sensor = step.stage.sensor
    kf.update(z if sensor is None else {sensor: z})
    return float(kf.log_likelihood), bool(kf.rejected if sensor is None else kf.rejected[sensor])


def _run(plan: Plan, data: Data, dtype: torch.dtype) -> np.ndarray:
    """The results at the start and after each call."""
    kf = _filter(plan, dtype)

    def rows() -> Iterator[np.ndarray]:
        def row(*outcome: float) -> np.ndarray:
            return np.concatenate([kf.x.double().numpy(), kf.P.double().numpy().ravel(), outcome])

        yield row(0, False)
        for t, inputs in enumerate(data.inputs):
            try:
                _predict(plan, kf, inputs)
                yield row(0, False)
                for step, z in zip(plan.steps[1:], data.z, strict=True):
                    yield row(*_update(kf, step, z[t]))
            except ValueError as fault:
                raise ValueError(f"in {dtype}, the sequence to replay fails at step {t}: {fault}") from None

    return np.stack(list(rows()))


def _rounded(plan: Plan, values: Any) -> np.ndarray:
    """As the C filter will see them."""
    return np.asarray(values, plan.belief.numpy().dtype).astype(np.float64)


def _joined(plan: Plan, steps: int, columns: Sequence[Any]) -> np.ndarray:
    """(steps, k + 1), from the rows of u and of dt, which repeat as needed."""
    parts = []
    for example, given, absent in zip(plan.inputs, columns, (0, 1), strict=True):
        rows = np.zeros((1, absent)) if example is None else np.asarray(given).reshape(-1, len(example))
        parts.append(rows[np.arange(steps) % len(rows)])
    return _rounded(plan, np.concatenate(parts, 1))


def _given(plan: Plan, z: Any, u: Any, dt: Any, most: int) -> Data:
    kind, logs = Kind(True), {sensor: own for sensor, own, _ in arguments.by_sensor(plan.model, z, None)}
    logs = {sensor: sequences._log(own, label("z", sensor), kind, None) for sensor, own in logs.items()}
    steps = len(next(iter(logs.values()))) if logs else 0
    if not steps or any(log.ndim > 2 for log in logs.values()):
        raise ValueError("z must be one track (T, m) of at least one step")
    inputs, readings = sequences._inputs(u, dt, kind, steps, None), []
    for role, example in plan.inputs._asdict().items():
        given = getattr(inputs, role)
        if example is not None and (given is None or given.ndim > 2):
            raise ValueError(f"the model takes {role}, so give that of the same one track along with z")
    for stage in (step.stage for step in plan.steps[1:]):
        log = logs.get(stage.sensor, torch.full((steps, stage.size), torch.nan, device="cpu"))
        readings.append(_rounded(plan, sequences._shaped(log, label("z", stage.sensor), stage, steps)[:most]))
    return Data(_joined(plan, min(steps, most), inputs), readings)


def _made_up(plan: Plan, u: Any, dt: Any, steps: int) -> Data:
    """Readings near those that the filter expects, with gaps and outliers, for as long as it stays finite."""
    random, columns = np.random.default_rng(0), list[Any]()
    for name, example, given in zip(Inputs._fields, plan.inputs, (u, dt), strict=True):
        rows = None if given is None else Kind(True).take(given, name).numpy()
        if example is not None and (rows is None or rows.size <= len(example)):
            share = random.uniform(size=(steps, len(example)))
            rows = np.where(example.numpy() == 0, 0.1 * share, example.numpy() * (1 - 0.3 * share))
        columns.append(rows)
    inputs, kf, rows_of_z = _joined(plan, steps, columns), _filter(plan, torch.float64), []
    for t, row in enumerate(inputs):
        try:
            _predict(plan, kf, row)
            own = []
            for step in plan.steps[1:]:
                mean, deviation = _expected(plan, kf, step, row)
                z = mean + deviation * random.normal(size=len(mean)) * (30 if plan.options.gate and t % 10 == 4 else 1)
                z[: {7: 1, 9: len(z)}.get(t % 10, 0)] = np.nan
                own.append(_rounded(plan, z))
                _update(kf, step, own[-1])
        except ValueError as fault:
            if t:
                break
            raise ValueError(f"its first step fails ({fault}): pass a sequence to replay, as z=, u= and dt=") from None
        rows_of_z.append(own)
    return Data(inputs[: len(rows_of_z)], [np.stack(log) for log in zip(*rows_of_z, strict=True)])


def _expected(plan: Plan, kf: KalmanFilter, step: Step, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The reading at the belief's mean, and the standard deviations of its noise."""
    stage, mean = step.stage, kf.belief.mean
    state = torch.cat([mean[: stage.state_size], mean[stage.hidden_start :][: stage.hidden_size]])
    values, known = [], torch.from_numpy(inputs[step.sources])
    for function in stage.functions:
        own, known = known.tensor_split([function.known_size])
        values.append(function.evaluate(function.constants(mean), state[: function.target.uncertain_size], own).numpy())
    noise = (values[1] if step.noise is None else step.noise).ravel()
    variances = noise[:: stage.size + 1] if len(noise) > stage.size else noise
    return values[0][: stage.size], np.sqrt(np.abs(variances))
