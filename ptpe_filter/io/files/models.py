"""A StateSpaceModel to and from its description."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...arrays import covariance_matrix
from ...capture.augmented import Output
from ...capture.function import Function
from ...capture.stored import StoredProgram
from ...dynamics import Continuous, Recurrent
from ...errors import require_memory
from ...model.definition import Equation, Form, Part
from ...model.inputs import Inputs
from ...model.parts import angle_positions, check_matrix
from ...model.state_space import StateSpaceModel
from ...model.unknowns import Unknown
from ...nests import leaves_of
from . import programs, schema
from .functions import StoredContinuous, StoredFunction
from .schema import require
from .tensors import Tensors
from .variants import VariantFinder, Variants
from .weights import WeightReader, WeightWriter

_INPUT_SETS = ((), ("u",), ("dt",), ("u", "dt"))


class ModelWriter:
    """Describes a model, and puts its arrays among `tensors`. The programs' constants are computed in `dtype`."""

    def __init__(self, finder: VariantFinder, tensors: Tensors, dtype: torch.dtype) -> None:
        self._finder, self._tensors = finder, tensors
        self._like = torch.empty(0, dtype=dtype, device="cpu")
        equations = finder.definition.equations
        with torch.no_grad():
            self._variants = {equation: finder.variants(equation) for equation in equations}
            self._encoders = {equation: finder.encoder(equation) for equation in equations}
        maps = _functions([*(each.function for each in self._variants.values()), *self._encoders.values()])
        finder.definition.unknowns.require_used_by(maps)
        self._weights = WeightWriter([*maps, *_functions(each.noise for each in self._variants.values())], tensors)

    @torch.no_grad()
    def describe(self) -> schema.Model:
        definition, put = self._finder.definition, self._tensors.put
        dynamics = self._stage(definition.dynamics, "f", "Q")
        sensors = [self._stage(equation, f"h{i}", f"R{i}") for i, equation in enumerate(definition.sensors.values())]
        input_noise, bounds = definition.input_noise, definition.space.bounds
        unknowns = (
            schema.Unknown(name, put(f"unknown{i}", value), put(f"unknown{i}.P0", x.P0), put(f"unknown{i}.Q", x.Q))
            for i, ((name, x), value) in enumerate(
                zip(definition.unknowns.items(), definition.unknowns.tensors, strict=True)
            )
        )
        return schema.Model(
            x0=put("x0", definition.x0),
            P0=put("P0", _in_form(definition.P0, definition.forms["P0"])),
            results="numpy" if definition.kind.numpy else "torch",
            state_names=definition.state_names,
            dynamics=dynamics,
            sensors=tuple(sensors),
            continuous=isinstance(definition.dynamics.function, Continuous),
            substeps=definition.dynamics.substeps,
            input_noise=None
            if input_noise is None
            else put("input_noise", _in_form(input_noise, definition.forms["input_noise"])),
            bounds=None
            if bounds is None
            else put("bounds", torch.from_numpy(np.array(bounds)[:, : definition.state_size])),
            unknowns=tuple(unknowns),
            weights=self._weights.describe(),
        )

    def _stage(self, equation: Equation, key: str, noise_key: str) -> schema.Stage:
        """The keys begin the names of its tensors."""
        source, variants = equation.function, self._variants[equation]
        unknowns = self._finder.definition.unknowns
        width = variants.function.fullest.target.hidden_size
        function: schema.Name | schema.Function
        if isinstance(source, Tensor) and not unknowns.reaches(source):
            function = self._tensors.put(key, source)
        else:
            function = self._function(variants.function, key)
        hidden: schema.Name | schema.Function | None = None
        if encoder := self._encoders[equation]:
            hidden = self._function(encoder, f"{key}.hidden")
        elif isinstance(source, Recurrent) and width:
            parts = [part.to("cpu", torch.float64).flatten() for part in leaves_of(source.hidden, Tensor)]
            start = torch.cat(parts) if parts else self._like.new_zeros(width)
            hidden = self._tensors.put(f"{key}.hidden", start, narrow=True)
        noise: schema.Name | schema.Function
        if variants.noise:
            noise = self._function(variants.noise, noise_key)
        else:
            size = variants.function.fullest.size - width
            cov = equation.covariance(size if equation.measures else size - unknowns.size)
            noise = self._tensors.put(noise_key, _in_form(cov, equation.noise_form))
        return schema.Stage(function, noise, equation.angles, hidden, equation.sensor if equation.is_named else None)

    def _function(self, variants: Variants, key: str) -> schema.Function:
        described = []
        for given, function in variants.functions.items():
            assert function.program
            names = self._weights.put_constants(function, self._like, ".".join((key, *given)))
            described.append(programs.describe(function.program, names, given))
        u, dt = variants.example.u, variants.example.dt
        return schema.Function(
            programs=tuple(described),
            takes=variants.takes,
            hidden_size=variants.fullest.target.hidden_size,
            example_u=() if u is None else tuple(u.tolist()),
            example_dt=None if dt is None else dt.item(),
        )


def _functions(found: Iterable[Variants | None]) -> list[Function]:
    return [function for variants in found if variants for function in variants.functions.values()]


def _in_form(cov: Tensor, form: Form) -> Tensor:
    """As the scalar or the diagonal that it was given as, unless it has been edited out of that form."""
    if cov.ndim != 2 or form == "full":
        return cov
    short = cov[0, 0] if form == "scalar" else cov.diagonal()
    return short if torch.equal(covariance_matrix(short, len(cov), "a covariance"), cov) else cov


class Sizes(NamedTuple):
    """What a model takes and gives."""

    states: int
    hidden: int  # of all recurrent functions together
    readings: dict[str, int]  # by sensor. A model without named sensors has one, under "".
    has_named_sensors: bool
    u: int  # 0 if it reads none
    needs_u: bool
    takes_dt: bool
    needs_dt: bool


class _StageParts(NamedTuple):
    function: Part
    noise: Part
    angles: tuple[int, ...]
    size: int  # of what the function gives, without its hidden state


class ModelReader:
    """Checks that a description's parts fit each other, and builds the model."""

    def __init__(self, saved: schema.Model, tensors: Tensors) -> None:
        self._saved, self._tensors, self._size = saved, tensors, len(saved.state_names)
        self._hidden_size = sum(stage.hidden_size for stage in (saved.dynamics, *saved.sensors))
        self._weights = WeightReader(saved, tensors)
        self._unknowns = [
            nn.Parameter(tensors.wide(each.value).clone(), requires_grad=False) for each in saved.unknowns
        ]
        self._unknown_size = sum(unknown.numel() for unknown in self._unknowns)

    def restore(self) -> tuple[StateSpaceModel, Sizes]:
        saved, x0 = self._saved, self._tensors.real(self._saved.x0)
        require(x0.shape[-1:] == (self._size,), f"x0 has shape {tuple(x0.shape)}, for {self._size} state names")
        require(saved.dynamics.name is None, "the dynamics cannot have a name")
        require(saved.continuous or not saved.substeps, "only continuous dynamics have substeps")
        names, named = [sensor.name for sensor in saved.sensors], saved.has_named_sensors
        require(not named or len(set(names) - {None}) == len(names), f"the sensors need distinct names, got {names}")
        require(len({each.name for each in saved.unknowns}) == len(saved.unknowns), "the unknowns need distinct names")
        input_noise = None
        if saved.input_noise is not None:
            require(saved.dynamics.u_size, "input_noise is set, so f must take u")
            input_noise = self._covariance(saved.input_noise, saved.dynamics.u_size, "input_noise")
        dynamics = self._stage(saved.dynamics, measures=False)
        sensors = {sensor.name or "": self._stage(sensor, measures=True) for sensor in saved.sensors}
        model = StateSpaceModel(
            dynamics.function,
            {name: sensor.function for name, sensor in sensors.items()} if named else sensors[""].function,
            Q=dynamics.noise,
            R={name: sensor.noise for name, sensor in sensors.items()} if named else sensors[""].noise,
            x0=x0.numpy() if saved.results == "numpy" else x0,
            P0=self._tensors.real(saved.P0),
            state_angles=dynamics.angles,
            measurement_angles={name: each.angles for name, each in sensors.items()} if named else sensors[""].angles,
            input_noise=input_noise,
            bounds=None if saved.bounds is None else tuple(torch.atleast_1d(self._tensors.real(saved.bounds))),
            state_names=saved.state_names,
            unknowns={
                each.name: Unknown(tensor, self._tensors.real(each.P0), self._tensors.real(each.Q))
                for each, tensor in zip(saved.unknowns, self._unknowns, strict=True)
            },
        )
        return model, self._sizes({name: sensor.size for name, sensor in sensors.items()})

    def _sizes(self, readings: dict[str, int]) -> Sizes:
        functions = self._saved.functions
        return Sizes(
            states=self._size,
            hidden=self._hidden_size,
            readings=readings,
            has_named_sensors=self._saved.has_named_sensors,
            u=next((len(function.example_u) for function in functions if function.example_u), 0),
            needs_u=any(function.needs("u") for function in functions),
            takes_dt=any(function.reads("dt") for function in functions),
            needs_dt=any(function.needs("dt") for function in functions),
        )

    def _stage(self, stage: schema.Stage, *, measures: bool) -> _StageParts:
        sensor = "" if stage.name is None else f"[{stage.name!r}]"
        name, noise_name = (f"h{sensor}", f"R{sensor}") if measures else ("f", "Q")
        width = stage.hidden_size
        require((stage.hidden is None) == (not width), f"{name} needs an initial hidden state exactly if it has one")
        if not measures and self._saved.continuous:
            timed = isinstance(stage.function, schema.Function) and stage.function.needs("dt")
            require(timed and not width, "continuous dynamics must be a function of dt without a hidden state")
        function, size = self._map(stage, name, measures=measures)
        require(measures or size == self._size, f"f must return the state's {self._size} values, got {size}")
        variables = self._size + self._unknown_size + self._hidden_size + size
        require_memory(64 * variables**2, f"a filter over {variables:,} variables")
        require(len(stage.angles) <= 2 * size, f"{name} has more angles than values")
        angle_positions(stage.angles, size, "measurement_angles" if measures else "state_angles")
        if stage.hidden is not None:
            assert isinstance(function, StoredFunction)
            function = Recurrent(function, self._hidden(stage.hidden, width, name))
        if not isinstance(stage.noise, schema.Function):
            return _StageParts(function, self._covariance(stage.noise, size, noise_name), stage.angles, size)
        require(stage.noise.hidden_size in (0, width), f"{noise_name} takes another hidden state than that of {name}")
        noise = self._function(stage.noise, noise_name, output=Output.SAME if measures else Output.PROCESS_NOISE)
        sizes, whole = stage.noise.output_sizes, size if measures else size + self._unknown_size
        require(
            sizes <= {whole, whole**2} | ({1} if whole == size else set()),
            f"{noise_name} must return a scalar or have shape ({whole},) or ({whole}, {whole}), "
            f"got {max(sizes)} values",
        )
        return _StageParts(function, noise, stage.angles, size)

    def _hidden(self, saved: schema.Name | schema.Function, width: int, name: str) -> Tensor | StoredFunction:
        """The first hidden state (1, width) of the function `name`, or the encoder that gives it."""
        fault = f"the hidden state of {name} must have shape ({width},)"
        if not isinstance(saved, schema.Function):
            hidden = self._tensors.wide(saved)
            require(hidden.shape == (width,), fault)
            return hidden[None]
        require(saved.output_sizes == {width}, fault)
        require(not saved.takes and not saved.hidden_size, f"hidden= of {name} can take nothing but x")
        return self._function(saved, f"hidden= of {name}")

    def _map(self, stage: schema.Stage, name: str, *, measures: bool) -> tuple[Part, int]:
        """The stage's matrix or function, and how many values it gives besides a hidden state."""
        if not isinstance(stage.function, schema.Function):
            matrix = self._tensors.real(stage.function)
            require(matrix.ndim <= 2, f"{name} must be one matrix, got shape {tuple(matrix.shape)}")
            check_matrix(matrix, name, self._size, square=not measures)
            return matrix, len(torch.atleast_2d(matrix))
        function = self._function(
            stage.function,
            name,
            kind=StoredContinuous if not measures and self._saved.continuous else StoredFunction,
            output=Output.SAME if measures else Output.STATE,
            recurrent=stage.hidden_size > 0,
            u_is_noisy=not measures and self._saved.input_noise is not None,
        )
        if isinstance(function, StoredContinuous):
            function.substeps = self._saved.substeps
        sizes = stage.function.output_sizes
        require(len(sizes) == 1, f"the programs of {name} give different sizes, {sorted(sizes)}")
        size = sizes.pop() - stage.hidden_size - (0 if measures else self._unknown_size)
        require(size > 0, f"{name} gives no more values than its hidden state has")
        return function, size

    def _covariance(self, key: schema.Name, size: int, name: str) -> Tensor:
        value = self._tensors.real(key)
        require_memory(8 * size * size, f"{name}, for {size:,} variables,")
        covariance_matrix(value, size, name)
        return value

    def _function(
        self,
        saved: schema.Function,
        name: str,
        *,
        kind: type[StoredFunction] = StoredFunction,
        output: Output = Output.SAME,
        recurrent: bool = False,
        u_is_noisy: bool = False,
    ) -> StoredFunction:
        sets = [program.given for program in saved.programs]
        require(
            saved.takes in _INPUT_SETS and len(set(sets)) == len(sets),
            f"{name} must list its inputs as u and then dt, and have one program for each way of calling it",
        )
        require(
            all(given in _INPUT_SETS and set(given) <= set(saved.takes) for given in sets),
            f"{name} cannot be given {sets}",
        )
        require(saved.reads("u") == bool(saved.example_u), f"{name} needs u's size exactly if it reads u")
        stored = {}
        for program in saved.programs:
            u_size = len(saved.example_u) if "u" in program.given else 0
            noisy_size, dt_size = u_size if u_is_noisy else 0, program.given.count("dt")
            uncertain = self._size + self._unknown_size + saved.hidden_size + noisy_size
            known = u_size - noisy_size + dt_size
            try:
                restored = programs.restore(program, self._tensors, self._weights, uncertain, known)
                stored[program.given] = StoredProgram(*restored)
            except MemoryError:
                raise
            except ValueError as fault:
                raise ValueError(f"in {name}, {fault}") from None
        sizes = {"x": self._size, "u": len(saved.example_u), "hidden": saved.hidden_size}
        example = Inputs.example(saved.example_u or None, saved.example_dt)
        return kind(stored, saved.takes, sizes, example, recurrent, self._unknowns, output)
