"""Run an online filter's calls: by the light native call where it can, and else by a job of one step."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arrays import Kind, require_finite
from ..moments.linearise import warn_if_fallback
from ..native.kernels import choose_engine
from . import arguments, engines
from .job import Job
from .model import StateSpaceModel, as_map
from .options import Options
from .stages import Inputs, Stage, Stager, label, noises
from .stepper import Stepper
from .torch_step import State

_MOST_STEPS = 64

# The role "f" or "h", the sensor, a stand-in for h, and whether each of u, dt and a stand-in for the noise is absent.
Key = tuple[str, str | None, Any, bool, bool, bool]


class Call(NamedTuple):
    """A predict, or one sensor's update, as the user gave it."""

    role: str
    sensor: str | None = None
    h: Any = None
    u: Any = None
    dt: Any = None
    z: Any = None
    noise: Any = None


@dataclass
class Step:
    key: Key
    stage: Stage
    engine: str
    u_size: int
    entries: list[Any]  # the model's parts when the stage was made
    stager: Stager | None  # where it knows the sizes of the hidden states
    size: int  # of the whole state, then
    stepper: Stepper | None = None

    def is_current(self) -> bool:
        return all(key in table and table[key] is item for table, key, item in self.entries) and self.stage.is_current()


class Steps:
    """Keeps a step ready for each kind of call."""

    def __init__(self, model: StateSpaceModel, options: Options, engine: str, kind: Kind) -> None:
        self.model, self.options, self.kind = model, options, kind
        self._wanted, self._engine = engine, choose_engine(engine, kind, options.needs_torch)
        self._warned = set[str]()
        self._steps: dict[Key, Step] = {}
        self._stand_ins: dict[Any, Any] = {}
        self.quick: dict[Key, Stepper] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_steps": {}, "_stand_ins": {}, "quick": {}}

    def forget(self) -> None:
        self._steps.clear()
        self.quick.clear()

    @property
    def engine(self) -> str:
        return "torch" if any(step.engine == "torch" for step in self._steps.values()) else self._engine

    def inputs(self, u: Any, dt: Any, batch: tuple[int, ...]) -> Inputs:
        inputs = Inputs(
            None if u is None else require_finite(arguments.step_vector(u, "u", self.kind, batch), "u"),
            None if dt is None else arguments.time_steps(dt, self.kind),
        )
        arguments.require_within(() if inputs.dt is None else inputs.dt.shape[:-1], batch, "dt")
        return inputs

    def prepare(self, call: Call, inputs: Inputs, mean: Tensor) -> Step:
        """The step for `call`, made anew if the model has changed. Functions are tried near `mean`."""
        h = None if call.h is None else self.stand_in(call.h)
        key = (call.role, call.sensor, h, call.u is None, call.dt is None, call.noise is None)
        step, u_size = self._steps.get(key), 0 if inputs.u is None else inputs.u.shape[-1]
        if step and step.is_current():
            if step.u_size == u_size:
                return step
            if any("u" in part.roles for part in step.stage.parts):
                raise ValueError(f"u must have {step.u_size} values as before, got {u_size}")
        stager = Stager(self.model, mean, inputs)
        stage = stager.stage(call.role, call.sensor, h=h, own_noise=call.noise is None)
        if call.role == "f":
            stager.warn_of_unused_inputs()
        engine = choose_engine(self._wanted if self._engine == "native" else "torch", self.kind, "", stage.functions)
        if stage.function.obstacle not in self._warned:
            warn_if_fallback(stage.function, self.options.method)
            self._warned.add(stage.function.obstacle)
        if len(self._steps) >= _MOST_STEPS:
            self.forget()
        self.quick.pop(key, None)
        sized = stager if stage.hidden_size or stager.can_size_hidden() else None
        size = stage.state_size + (len(sized.initial_hidden(mean)) if sized else 0)
        self._steps[key] = Step(key, stage, engine, u_size, self.model._entries(), sized, size)
        return self._steps[key]

    def run(self, step: Step, call: Call, inputs: Inputs, state: State) -> tuple[State, Any, Any]:
        """The new belief, the log-likelihood, and whether the gate turned the reading away."""
        stage, kind, batch, z = step.stage, self.kind, tuple(state.packed.shape[:-2]), None
        if stage.measures:
            name, given = label("z", stage.sensor), np.full(stage.size, np.nan) if call.z is None else call.z
            z = require_finite(arguments.step_vector(given, name, kind, batch, stage.size), name, missing=True)
        known, covs = stage.known(inputs, state.packed), noises(self.model, stage, kind, call.noise)
        for name, cov in zip((stage.noise_name, "input_noise"), covs, strict=True):
            arguments.require_within(() if cov is None else cov.shape[:-2], batch, name)
        if step.engine == "native" and not batch:
            stepper, belief = self._stepper(step, state.packed, covs), state.packed.numpy()
            rest = (known, None) if stepper.hosted else (inputs.u, None if inputs.dt is None else float(inputs.dt))
            own, result = None if call.noise is None else covs[0], np.empty_like(belief)
            if (log_likelihood := stepper.step(belief, result, *map(plain, (*rest, z, own)))) is not None:
                return State(torch.from_numpy(result)), log_likelihood, stepper.plan.rejected
        parts = zip((known, z, *covs), (-2, -2, -3, -3), strict=True)
        feed = engines.flat_feed([None if x is None else x.unsqueeze(time) for x, time in parts], batch, 1)
        start, factored = engines.flat_state(state, batch), self.options.factored(kind)
        job = Job([stage], [feed], self.options, start, factored, 1, batch, online=True)
        out = engines.unflatten(engines.run(job, step.engine), batch)
        return (
            out.final,
            out.log_likelihood,
            False if out.reports[0].rejected is None else out.reports[0].rejected[..., 0],
        )

    def _stepper(self, step: Step, packed: Tensor, covs: tuple[Tensor | None, Tensor | None]) -> Stepper:
        if step.stepper is None or step.stepper.size != packed.shape[-1] or not step.stepper.is_current():
            watched = list(self.model._noise_tensors().values())
            step.stepper = Stepper(step.stage, self.options, packed, step.u_size, covs, step.entries, watched)
        if not step.stepper.hosted:
            self.quick[step.key] = step.stepper
        return step.stepper

    def stand_in(self, h: Any) -> Any:
        """One object for all equal callables and for all matrices of one shape, so that it is captured only once."""
        if len(self._stand_ins) >= _MOST_STEPS:
            self._stand_ins.clear()
        if callable(h):
            if isinstance(h, Hashable):
                return self._stand_ins.setdefault(h, h)
            return self._stand_ins.setdefault(id(h), _Identified(h))
        if isinstance(h, str):
            return self._stand_ins.get(h) or self._stand_ins.setdefault(h, as_map(h, "h"))
        matrix = as_map(h, "h")
        if self.options.differentiable or not isinstance(matrix, Tensor):
            return matrix
        with torch.inference_mode(False), torch.no_grad():
            room = self._stand_ins.setdefault(matrix.shape, torch.empty(matrix.shape, dtype=torch.float64))
            return room.copy_(matrix)


class _Identified:
    """Makes a callable that cannot be hashed usable in a key."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def plain(value: Any) -> Any:
    """A CPU tensor as an array that shares its memory."""
    if isinstance(value, Tensor) and value.is_cpu and value.dtype != torch.bfloat16:
        return value.detach().numpy()
    return value
