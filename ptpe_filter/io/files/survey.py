"""Capture a model's functions for good: in each way that they can be called, without changing the model."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...arrays import ArrayLike, Kind, require_finite
from ...capture.function import Function
from ...capture.signature import is_required
from ...dynamics import Continuous, Recurrent
from ...estimation import arguments
from ...model.state_space import StateSpaceModel
from ...estimation.stages import Captured, Inputs, Stager, _first_row, _signature_of, label
from .functions import StoredFunction


class Ways(NamedTuple):
    """A function, captured once for each set of inputs that it can be given. The fullest comes first."""

    functions: dict[tuple[str, ...], Function]
    takes: tuple[str, ...]
    example: Inputs  # None where it reads none, or where no example of dt is known

    @property
    def first(self) -> Function:
        return next(iter(self.functions.values()))


def example_inputs(u: ArrayLike, dt: ArrayLike) -> Inputs:
    """One step's u (k,) and dt (1,), from one step's or from a sequence's (..., k) and (...)."""
    kind = Kind(True)
    if u is not None:
        u = require_finite(torch.atleast_1d(kind.take(u, "u")), "u")
        if not u.shape[-1]:
            raise ValueError(f"u must have shape (..., k) with at least one value, got {tuple(u.shape)}")
    steps = None if dt is None else arguments.time_steps(dt, kind)
    return Inputs(*(None if x is None else _first_row(x) for x in (u, steps)))


def require_program(function: Function) -> Function:
    if function.program is None:
        raise ValueError(f"{function.name} cannot be captured, so it only runs as Python code: {function.obstacle}")
    if function.hosted:
        assert function._lowered
        calls = [call for call in function._lowered.prelude.calls if call.name != "derived"]
        raise ValueError(
            f"{function.name} has PyTorch compute {calls[-1].name} of u or dt ({calls[-1].where}), which only runs as "
            "Python code: compute that value beforehand, and pass it as a part of u"
        )
    return function


class Survey:
    def __init__(self, model: StateSpaceModel, asked: Inputs, last: Inputs | None = None) -> None:
        """`asked` holds the user's examples, and `last` the inputs of a running filter."""
        arguments.require_model(model)
        self.model = copy.copy(model)
        vars(self.model).update({key: dict(table) for key, table in vars(model).items() if type(table) is dict})
        self.asked, self._last = asked, last or Inputs()
        self._runs: list[Captured] = list(reversed(model._captures.values()))

    @property
    def places(self) -> list[tuple[str, str | None]]:
        return [("f", None), *(("h", sensor) for sensor in self.model._sensors or [None])]

    @staticmethod
    def some_dt() -> Tensor:
        return torch.tensor([0.1], dtype=torch.float64, device="cpu")

    def stager(self, inputs: Inputs) -> Stager:
        return Stager(self.model, Kind(True).take(self.model.x0, "x0"), inputs)

    def runs_of(self, fn: Any) -> list[Captured]:
        """How the model has called `fn`, the latest first."""
        return [run for run in self._runs if run.function.target.source is fn]

    def _examples(self, fn: Any) -> Iterator[Inputs]:
        yield self.asked
        yield from map(_inputs_of, self.runs_of(fn))
        yield _stored_inputs(fn)
        yield self._last
        yield from map(_inputs_of, self._runs)
        for role, sensor in self.places:
            yield from (_stored_inputs(self.model._raw(name, sensor)) for name in (role, noise_of(role)))

    def inputs_for(self, fn: Any) -> Inputs:
        """Plausible inputs. Each is None if nothing tells it."""
        columns = zip(*self._examples(fn), strict=True)
        return Inputs(*(next((x for x in column if x is not None), None) for column in columns))

    def _parameters(self, fn: Any, name: str) -> dict[str, bool]:
        """Whether each input that `fn` takes is required."""
        signature, noisy = _signature_of(fn, name), name == "f" and self.model._raw("input_noise") is not None
        found = {"u": signature.u, "dt": signature.dt}
        if isinstance(fn, Continuous) and not isinstance(fn, StoredFunction) and not noisy:
            found["u"] = fn._signature.u
        return {role: is_required(p) or (noisy and role == "u") for role, p in found.items() if p}

    def ways(self, part: str, sensor: str | None, owner: Function | None = None) -> Ways:
        """Of "f", "h", "Q" or "R". A way that fails is left out, unless the user has run it or asked for it."""
        fn, name = self.model._raw(part, sensor), label(part, sensor)
        required, example = self._parameters(fn, name), self.inputs_for(fn)
        inputs = example._replace(dt=self.some_dt() if example.dt is None else example.dt)
        wanted = {tuple(role for role in run.roles if role in required) for run in self.runs_of(fn)}
        if "u" in required and inputs.u is None and (required["u"] or not (wanted or _stored(fn))):
            raise ValueError(
                f"{name} takes u, and its size is not known: pass an example as u=, or run the model once before"
            )
        if any(getattr(self.asked, role) is not None for role in required):
            wanted.add(tuple(role for role in required if required[role] or getattr(self.asked, role) is not None))
        choices = [[(r,)] * (getattr(inputs, r) is not None) + [()] * (not must) for r, must in required.items()]
        functions, faults = dict[tuple[str, ...], Function](), []
        for way in (sum(choice, ()) for choice in itertools.product(*choices)):
            stager = self.stager(Inputs(**{role: getattr(inputs, role) for role in way}))
            try:
                captured = stager._capture(fn, name, owner=owner) if owner else stager._own_function(part, sensor)
                function = require_program(captured.function)
                if any(_sizes(other) != _sizes(function) for other in functions.values() if not owner):
                    raise ValueError(f"the size of what {name} returns depends on whether it is given u or dt")
                functions[way] = function
            except ValueError as fault:
                if way in wanted or isinstance(fault, MemoryError):
                    raise
                faults.append(fault)
        if not functions:
            raise faults[0]
        read = {role: getattr(example, role) for way in functions for role in way}
        return Ways(functions, tuple(required), Inputs(**read))


def noise_of(role: str) -> str:
    return "Q" if role == "f" else "R"


def _sizes(function: Function) -> tuple[int, int]:
    return function.size, function.target.hidden_size


def _inputs_of(run: Captured) -> Inputs:
    known: Tensor = run.function._prober.example[run.function.target.size :]
    timed = "dt" in run.roles
    return Inputs(known[: len(known) - timed] if "u" in run.roles else None, known[-1:] if timed else None)


def _stored(fn: Any) -> StoredFunction | None:
    inner = fn.net if isinstance(fn, Recurrent) else fn
    return inner if isinstance(inner, StoredFunction) else None


def _stored_inputs(fn: Any) -> Inputs:
    return stored.example if (stored := _stored(fn)) else Inputs()
