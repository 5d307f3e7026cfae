"""Filter part of the data again with the noises rescaled, leaving the user's model as it is."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arrays import as_covariance, flatten_batch
from ..capture.signature import Signature
from ..estimation import arguments, sequences
from ..estimation.belief import Belief
from ..model.state_space import StateSpaceModel
from ..estimation.stages import label
from ..filters.track import Track
from . import residuals
from .checks import Masks
from .residuals import PLAIN, Residuals

_MOST_STEPS = 5000  # over all tracks: enough to find a variance to within a tenth or so
_MOST_NUMBERS = 5e6  # in the covariances of one trial


class Knob(NamedTuple):
    """A covariance to scale, or with `entry` one of its variances."""

    role: str  # "Q", "R", "P0" or "input_noise"
    sensor: str | None = None
    entry: int | None = None


class Trial:
    """Maps a factor for each knob to the innovations that the filter then has."""

    def __init__(
        self,
        model: StateSpaceModel,
        track: Track,
        z: Any,
        u: Any,
        options: Mapping[str, Any],
        ignored: Masks,
        ends: np.ndarray,
    ) -> None:
        """Readings that are `ignored` (tracks, T) count as missing, and each track stops at its entry of `ends`."""
        *self._batch, steps, size = track.mean.shape
        means, sensors = residuals.per_sensor(track.z_mean), arguments.by_sensor(model, z, options.get("R"))
        lengths = arguments.ragged_lengths(sensors[0][1])
        budget = max(100, min(_MOST_STEPS, int(_MOST_NUMBERS / sum(m.shape[-1] ** 2 for m in means.values()))))
        ends = ends.clip(max=budget)
        self._rows = np.flatnonzero((ends > 0) & (ends.cumsum() - ends < budget))
        self._ends = ends[self._rows]
        self.steps = int(self._ends.sum())

        logs = {}
        for sensor, own, _ in sensors:
            log = residuals.matched(own, label("z", sensor), means[sensor]).numpy()
            logs[sensor] = [
                np.where(ignored[sensor][i, : ends[i], None], np.nan, log[i, : ends[i]]) for i in self._rows
            ]
        self._z = logs.get(None, logs)
        u, dt = sequences._inputs(u, options.get("dt"), PLAIN, steps, lengths)
        self._u = None if u is None else self._timed(u, 1)
        self._options = {name: value for name, value in options.items() if name not in ("gate", "differentiable")}
        self._options |= {"dt": None if dt is None else self._timed(torch.atleast_2d(dt), 1)[..., 0], "readings": True}

        self.model = _twin(model)
        self.model.x0 = self._chosen(PLAIN.take(model.x0, "x0"), 1)
        self._parts: dict[Knob, Tensor] = {}  # covariances, or the live factors of those that are functions
        self.sizes: dict[Knob, int] = {}  # how many variances can be scaled apart
        noises = [(Knob("Q"), options.get("Q"), size)]
        noises += [(Knob("R", sensor), given, means[sensor].shape[-1]) for sensor, _, given in sensors]
        for knob, given, width in noises:
            self._add_noise(knob, arguments.pad_tracks(given, knob.role, PLAIN, lengths, axes=3), width)
        if u is not None and model._raw("input_noise") is not None:
            self._add_constant(Knob("input_noise"), u.shape[-1])
        if (start := options.get("start")) is None:
            self._add_constant(Knob("P0"), size)
        else:
            self._options["start"] = Belief._of(self._chosen(start._packed.cpu(), 2), start._factored, True)

    def _chosen(self, tensor: Tensor, trailing: int) -> Tensor:
        return flatten_batch(tensor.detach(), self._batch, trailing)[self._rows]

    def _timed(self, tensor: Tensor, trailing: int) -> Tensor:
        timed = tensor if tensor.ndim > trailing else tensor[None]
        return self._chosen(
            timed.narrow(-1 - trailing, 0, min(timed.shape[-1 - trailing], self._ends.max())), trailing + 1
        )

    def _add_constant(self, knob: Knob, size: int) -> None:
        self._parts[knob] = self._chosen(as_covariance(self.model._raw(knob.role), size, knob.role, PLAIN), 2)
        self.sizes[knob] = 1

    def _add_noise(self, knob: Knob, given: Any, size: int) -> None:
        own = self.model._raw(knob.role, knob.sensor)
        if given is None and callable(own):
            self._parts[knob], self.sizes[knob] = torch.ones((), dtype=torch.float64), 1
            scaled = _scaled(own, self._parts[knob])
            setattr(self.model, knob.role, scaled if knob.sensor is None else {**self.model.R, knob.sensor: scaled})
            return
        if given is None:
            cov = as_covariance(self.model._covariance(knob.role, knob.sensor, size), size, knob.role, PLAIN)
            cov = cov[..., None, :, :]
        else:
            cov = as_covariance(given, size, knob.role, PLAIN)
        self._parts[knob], self.sizes[knob] = self._timed(cov, 2), size

    def __call__(self, factors: Mapping[Knob, float]) -> dict[str | None, Residuals]:
        noises: dict[str, dict[str | None, Tensor]] = {"Q": {}, "R": {}}
        for whole, part in self._parts.items():
            scale = torch.ones(self.sizes[whole], dtype=torch.float64)
            for knob, factor in factors.items():
                if knob[:2] == whole[:2]:
                    scale[... if knob.entry is None else knob.entry] *= factor
            if not part.ndim:
                part.fill_(scale[0])
            elif whole.role in noises:
                noises[whole.role][whole.sensor] = part * (scale[:, None] * scale).sqrt()
            else:
                setattr(self.model, whole.role, part * scale)
        options: dict[str, Any] = self._options | {role: own.get(None, own or None) for role, own in noises.items()}
        return residuals.innovations(self.model, sequences.filter(self.model, self._z, self._u, **options), self._z)


def _twin(model: StateSpaceModel) -> StateSpaceModel:
    """A model of the same parts, which can be given others."""
    twin = copy.copy(model)
    for table in ("_parameters", "_buffers", "_modules", "_captures", "_forms"):
        vars(twin)[table] = dict(vars(model)[table])
    return twin


def _scaled(noise: Callable[..., Any], factor: Tensor) -> Callable[..., Any]:
    def scaled(*args: Any, **kwargs: Any) -> Any:
        return noise(*args, **kwargs) * factor.item()

    first = inspect.Parameter("_x", inspect.Parameter.POSITIONAL_ONLY)
    vars(scaled)["__signature__"] = inspect.Signature([first, *Signature.of(noise, "the noise").parameters])
    return scaled
