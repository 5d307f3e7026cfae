"""Save a model or a running filter as one file, and load it without the user's classes."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from ...arrays import ArrayLike
from ...model.state_space import StateSpaceModel
from ...filters.online import KalmanFilter
from ..atomic import atomic_write
from . import container, schema
from .checkpoints import FilterReader, FilterWriter, last_inputs
from .container import Tensors
from .models import Reader, Writer
from .survey import Survey, example_inputs

__all__ = ["load", "save"]


def save(
    model: StateSpaceModel | KalmanFilter, path: str | os.PathLike[str], *, u: ArrayLike = None, dt: ArrayLike = None
) -> None:
    """Write a model, or a filter with its model and its belief, as one safetensors file.

    The file holds the captured operations and the weights, and no code. If saving fails, `path` stays as it was.

    Args:
        model: The model or the filter. A function that can only run by sigma points cannot be saved.
        path: Where to write.
        u: An example input (..., k). Needed only where a function takes `u` and has not run yet.
        dt: An example time step. The saved functions take any other too.
    """
    if not isinstance(model, StateSpaceModel | KalmanFilter):
        raise TypeError(f"model must be a StateSpaceModel or a KalmanFilter, got {type(model).__name__}")
    target = as_path(path, "path")
    try:
        description, tensors, _ = _describe(model, u, dt)
    except MemoryError:
        raise
    except ValueError as fault:
        raise ValueError(f"the model cannot be saved: {fault}") from fault.__cause__
    with atomic_write(target) as draft:
        draft.write_bytes(container.encode(description, tensors.arrays))


def load(path: str | os.PathLike[str]) -> Any:
    """Read a file from `save`, as a `StateSpaceModel` or a `KalmanFilter` on the CPU. No code in it is ever run.

    Raises:
        ValueError: If the file is truncated, edited, invalid or from a newer release.
    """
    source = as_path(path, "path")
    try:
        with torch.inference_mode(False):
            description, tensors = container.read(source)
            reader = Reader(description.model, tensors)
            model = reader.restore()
            if description.filter is None:
                return model
            return FilterReader(description.filter, model, tensors).restore(reader.whole_size)
    except MemoryError:
        raise
    except (ValueError, TypeError) as fault:
        raise ValueError(f"{source} cannot be loaded: {fault}") from None


class Sizes(NamedTuple):
    """What a model takes and gives."""

    states: int
    hidden: int  # of all recurrent functions together
    readings: dict[str | None, int]  # by sensor name, or under None
    u: int  # 0 if it reads none
    needs_u: bool
    takes_dt: bool
    needs_dt: bool


def sizes(model: StateSpaceModel, *, u: ArrayLike = None) -> Sizes:
    """Of a loaded model, or of any other that can be saved."""
    description, _, reader = _describe(model, u, None)
    stages = (description.model.dynamics, *description.model.sensors)
    functions = [fn for stage in stages for fn in (stage.function, stage.noise) if isinstance(fn, schema.Function)]

    def needs(role: str) -> bool:
        return any(all(role in program.given for program in fn.programs) for fn in functions)

    return Sizes(
        states=reader.size,
        hidden=reader.whole_size - reader.size,
        readings=reader.reading_sizes,
        u=next((len(fn.example_u) for fn in functions if fn.example_u), 0),
        needs_u=needs("u"),
        takes_dt=any("dt" in program.given for fn in functions for program in fn.programs),
        needs_dt=needs("dt"),
    )


def as_path(path: Any, name: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a path, got {type(path).__name__}")
    return Path(path).expanduser()


def _describe(saved: StateSpaceModel | KalmanFilter, u: Any, dt: Any) -> tuple[schema.Description, Tensors, Reader]:
    """The description is read back here, so that whatever is written can be loaded."""
    tensors, asked = Tensors(), example_inputs(u, dt)
    if isinstance(saved, KalmanFilter):
        survey = Survey(saved.model, asked, example_inputs(*last_inputs(saved)))
        # Constants in the filter's own precision, to resume with the very same numbers.
        model = Writer(survey, tensors, saved._kind.dtype).describe()
        description = schema.Description(model, FilterWriter(tensors).describe(saved))
    else:
        description = schema.Description(Writer(Survey(saved, asked), tensors, torch.float64).describe())
    try:
        description = msgspec.json.decode(msgspec.json.encode(description), type=schema.Description)
    except msgspec.ValidationError as fault:
        raise ValueError(f"it is beyond what a file can hold: {fault}") from None
    reader = Reader(description.model, tensors)
    reader.restore()
    return description, tensors, reader
