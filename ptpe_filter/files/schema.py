"""The JSON description in a saved file. docs/files.md explains each field. A `Name` is that of a tensor in the file."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

VERSION = 1

MOST_OPS = 200_000  # in one program
MOST_VALUES = 2**24  # in one program
MOST_WEIGHTS = 2**29  # in one program, counted at each use
MOST_SENSORS = 1000

Name = str
Role = Literal["u", "dt"]
Count = Annotated[int, Meta(ge=0, le=MOST_VALUES)]
Size = Annotated[int, Meta(ge=1, le=MOST_VALUES)]
Number = float | Literal["inf", "-inf"]
Span = tuple[Count, Count, Size]


class Record(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Op(Record):
    kind: str
    size: Size
    inputs: tuple[Span, ...] = ()
    params: Annotated[tuple[Number, ...], Meta(max_length=3)] = ()
    constants: Annotated[tuple[Name, ...], Meta(max_length=2)] = ()
    unit: str = ""


class Program(Record):
    given: tuple[Role, ...]
    ops: Annotated[tuple[Op, ...], Meta(min_length=1, max_length=MOST_OPS)]
    output: Span


class Function(Record):
    """One program for each way of calling it."""

    programs: Annotated[tuple[Program, ...], Meta(min_length=1, max_length=4)]
    takes: tuple[Role, ...] = ()
    u_size: Count = 0
    hidden_size: Count = 0


class Stage(Record):
    """The dynamics, or a sensor."""

    function: Name | Function
    noise: Name | Function
    angles: tuple[int, ...] = ()
    hidden: Name | None = None
    name: str | None = None


class Model(Record):
    x0: Name
    P0: Name
    results: Literal["numpy", "torch"]
    state_names: tuple[str, ...]
    dynamics: Stage
    sensors: Annotated[tuple[Stage, ...], Meta(min_length=1, max_length=MOST_SENSORS)]
    continuous: bool = False
    input_noise: Name | None = None


class Method(Record):
    name: str
    settings: dict[str, int | float | str | bool | None]


class Filter(Record):
    method: Method
    engine: Literal["auto", "native", "torch"]
    belief: Name
    factored: bool
    log_likelihood: Name
    differentiable: bool = False
    u: Name | None = None
    dt: Name | None = None


class Description(Record):
    model: Model
    filter: Filter | None = None
