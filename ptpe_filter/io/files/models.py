"""A StateSpaceModel to and from its description."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...arrays import covariance_matrix
from ...capture.stored import StoredProgram
from ...dynamics import Continuous, Recurrent
from ...errors import require_memory
from ...estimation.model import StateSpaceModel, angle_flags, check_matrix
from ...estimation.stages import label
from ...nests import leaves_of
from . import programs, schema
from .container import Tensors
from .functions import StoredContinuous, StoredFunction
from .programs import require
from .survey import Survey, Ways, example_inputs, noise_of

_WAYS = ((), ("u",), ("dt",), ("u", "dt"))


class Writer:
    def __init__(self, survey: Survey, tensors: Tensors, dtype: torch.dtype) -> None:
        """The programs' constants are computed in `dtype`."""
        self.survey, self.model, self.tensors = survey, survey.model, tensors
        self.like = torch.empty(0, dtype=dtype, device="cpu")

    @torch.no_grad()
    def describe(self) -> schema.Model:
        model, dynamics = self.model, self._stage("f", None, "")
        sensors = [self._stage(*place, str(i)) for i, place in enumerate(self.survey.places[1:])]
        on_input = model._raw("input_noise")
        return schema.Model(
            x0=self.tensors.put("x0", model.x0),
            P0=self._covariance("P0", None, model._size, "P0"),
            results="numpy" if model._kind.numpy else "torch",
            state_names=model.state_names,
            dynamics=dynamics,
            sensors=tuple(sensors),
            continuous=isinstance(model._raw("f"), Continuous),
            input_noise=None
            if on_input is None
            else self._covariance("input_noise", None, _u_size(dynamics.function), "input_noise"),
            bounds=model.bounds and self.tensors.put("bounds", torch.from_numpy(np.array(model.bounds))),
        )

    def _stage(self, role: str, sensor: str | None, suffix: str) -> schema.Stage:
        model, fn, noise_name = self.model, self.model._raw(role, sensor), noise_of(role)
        ways = self.survey.ways(role, sensor)
        width, hidden = ways.first.target.hidden_size, None
        size = ways.first.size - width
        function = (
            self.tensors.put(role + suffix, fn) if isinstance(fn, Tensor) else self._function(ways, role + suffix)
        )
        if width:
            parts = [part.to("cpu", torch.float64).flatten() for part in leaves_of(fn.hidden, Tensor)]
            start = torch.cat(parts) if parts else self.like.new_zeros(width)
            hidden = self.tensors.put(f"{role}{suffix}.hidden", start, narrow=True)
        noise: schema.Name | schema.Function
        if callable(model._raw(noise_name, sensor)):
            noise = self._function(self.survey.ways(noise_name, sensor, ways.first), noise_name + suffix)
        else:
            noise = self._covariance(noise_name, sensor, size, noise_name + suffix)
        angles = model.state_angles if role == "f" else model.measurement_angles
        angles = angles.get(sensor, ()) if isinstance(angles, dict) else angles
        return schema.Stage(function, noise, angles, hidden, sensor)

    def _function(self, ways: Ways, prefix: str) -> schema.Function:
        described = []
        for way, function in ways.functions.items():
            assert function.program
            constants, name = function.constants(self.like), ".".join((prefix, *way))
            described.append(programs.describe(function.program, constants, way, self.tensors, name))  # type: ignore[arg-type]
        u, dt = (() if x is None else tuple(x.tolist()) for x in ways.example)
        return schema.Function(tuple(described), ways.takes, ways.first.target.hidden_size, u, dt[0] if dt else None)  # type: ignore[arg-type]

    def _covariance(self, name: str, sensor: str | None, size: int, key: str) -> schema.Name:
        """In the form in which it was given, unless it has been edited out of that form."""
        value = self.model._covariance(name, sensor, size)
        form = self.model._forms.get(label(name, sensor), "full")
        if value.ndim == 2 and form != "full":
            short = value[0, 0] if form == "scalar" else value.diagonal()
            value = short if torch.equal(covariance_matrix(short, len(value), name), value) else value
        return self.tensors.put(key, value)


def _u_size(function: schema.Name | schema.Function) -> int:
    return len(function.example_u) if isinstance(function, schema.Function) else 0


class Reader:
    """Checks that a description's parts fit each other, and builds the model."""

    def __init__(self, saved: schema.Model, tensors: Tensors) -> None:
        self.saved, self.tensors = saved, tensors
        self.size = len(saved.state_names)
        self.whole_size = self.size
        self.reading_sizes: dict[str | None, int] = {}

    def restore(self) -> StateSpaceModel:
        saved, x0 = self.saved, self.tensors.real(self.saved.x0)
        require(x0.shape[-1:] == (self.size,), f"x0 has shape {tuple(x0.shape)}, for {self.size} state names")
        names = [sensor.name for sensor in saved.sensors]
        named = names != [None]
        require(not named or len(set(names) - {None}) == len(names), f"the sensors need distinct names, got {names}")
        require(saved.dynamics.name is None, "the dynamics cannot have a name")
        on_input = None
        if saved.input_noise is not None:
            require(k := _u_size(saved.dynamics.function), "input_noise is set, so f must take u")
            on_input = self._covariance(saved.input_noise, k, "input_noise")
        f, Q = self._stage(saved.dynamics, "f")
        parts = {sensor.name: (*self._stage(sensor, "h"), sensor.angles) for sensor in saved.sensors}
        angles: Any
        h, R, angles = ({name: part[i] for name, part in parts.items()} if named else parts[None][i] for i in range(3))
        return StateSpaceModel(
            f,
            h,
            Q=Q,
            R=R,
            x0=x0.numpy() if saved.results == "numpy" else x0,
            P0=self.tensors.real(saved.P0),
            state_angles=saved.dynamics.angles,
            measurement_angles=angles,
            input_noise=on_input,
            bounds=None if saved.bounds is None else tuple(torch.atleast_1d(self.tensors.real(saved.bounds))),
            state_names=saved.state_names,
        )

    def _stage(self, stage: schema.Stage, role: str) -> tuple[Any, Any]:
        name, noise_name = label(role, stage.name), label(noise_of(role), stage.name)
        continuous = role == "f" and self.saved.continuous
        width = stage.function.hidden_size if isinstance(stage.function, schema.Function) else 0
        require((stage.hidden is None) == (not width), f"{name} needs an initial hidden state exactly if it has one")
        if isinstance(stage.function, schema.Function):
            fn, sizes = self._function(stage.function, name, continuous)
            require(len(sizes) == 1, f"the programs of {name} give different sizes, {sorted(sizes)}")
            size = sizes.pop() - width
            require(size > 0, f"{name} gives no more values than its hidden state has")
        else:
            fn = self.tensors.real(stage.function)
            require(fn.ndim <= 2, f"{name} must be one matrix, got shape {tuple(fn.shape)}")
            check_matrix(fn, name, self.size, square=role == "f")
            size = len(torch.atleast_2d(fn))
        if role == "f":
            require(size == self.size, f"f must return the state's {self.size} values, got {size}")
        else:
            self.reading_sizes[stage.name] = size
        if continuous:
            timed = isinstance(fn, StoredFunction) and all("dt" in way for way in fn.ways)
            require(timed and not width, "continuous dynamics must be a function of dt without a hidden state")
        self.whole_size += width
        require_memory(64 * (self.whole_size + size) ** 2, f"a filter over {self.whole_size + size:,} variables")
        require(len(stage.angles) <= 2 * size, f"{name} has more angles than values")
        angle_flags(stage.angles, size, "state_angles" if role == "f" else "measurement_angles")
        if stage.hidden is not None:
            hidden = self.tensors.wide(stage.hidden)
            require(hidden.shape == (width,), f"the hidden state of {name} must have shape ({width},)")
            fn = Recurrent(fn, hidden[None])
        if not isinstance(stage.noise, schema.Function):
            return fn, self._covariance(stage.noise, size, noise_name)
        require(stage.noise.hidden_size in (0, width), f"{noise_name} takes another hidden state than that of {name}")
        noise, sizes = self._function(stage.noise, noise_name, False)
        require(
            sizes <= {1, size, size**2},
            f"{noise_name} must return a scalar or have shape ({size},) or ({size}, {size}), got {max(sizes)} values",
        )
        return fn, noise

    def _covariance(self, key: schema.Name, size: int, name: str) -> Tensor:
        value = self.tensors.real(key)
        require_memory(8 * size * size, f"{name}, for {size:,} variables,")
        covariance_matrix(value, size, name)
        return value

    def _function(self, saved: schema.Function, name: str, continuous: bool) -> tuple[Any, set[int]]:
        """The module, and the sizes of its programs' outputs."""
        ways = [program.given for program in saved.programs]
        require(
            saved.takes in _WAYS and len(set(ways)) == len(ways),
            f"{name} must list its inputs as u and then dt, and have one program for each way of calling it",
        )
        require(all(way in _WAYS and set(way) <= set(saved.takes) for way in ways), f"{name} cannot be given {ways}")
        require(
            any("u" in way for way in ways) == bool(len(saved.example_u)),
            f"{name} needs u's size exactly if it reads u",
        )
        noisy, stored = name == "f" and self.saved.input_noise is not None, {}
        for program in saved.programs:
            u_size = len(saved.example_u) * ("u" in program.given)
            uncertain = self.size + saved.hidden_size + u_size * noisy
            known = u_size * (not noisy) + ("dt" in program.given)
            try:
                stored[program.given] = StoredProgram(*programs.restore(program, self.tensors, uncertain, known))
            except MemoryError:
                raise
            except ValueError as fault:
                raise ValueError(f"in {name}, {fault}") from None
        sizes = {"x": self.size, "u": len(saved.example_u), "hidden": saved.hidden_size}
        example = example_inputs(saved.example_u or None, saved.example_dt)
        recurrent = bool(saved.hidden_size) and name[0] in "fh"
        function = (StoredContinuous if continuous else StoredFunction)(stored, saved.takes, sizes, example, recurrent)  # type: ignore[arg-type]
        return function, {module.program.output.size for module in stored.values()}
