"""The JSON description in a saved file. docs/files.md explains each field. A `Name` is that of a tensor in the file."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

VERSION = 1

MOST_OPS = 200_000  # in one program
MOST_VALUES = 2**24  # in one program
MOST_READS = 2**29  # of weights and values in one program, counted at each use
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
    hidden_size: Count = 0
    example_u: tuple[float, ...] = ()
    example_dt: Annotated[float, Meta(ge=0)] | None = None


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
    bounds: Name | None = None


class Method(Record):
    name: str
    settings: dict[str, int | float | str | bool | None]


class Belief(Record):
    packed: Name
    mixture: tuple[Name, Name] | None = None  # the weights, and the packed components


class Call(Record):
    """A predict or an update, as it was given."""

    role: Literal["f", "h"]
    sensor: str | None = None
    h: Name | None = None
    u: Name | None = None
    dt: Name | None = None
    z: Name | None = None
    noise: Name | None = None


class Moment(Record):
    before: Belief
    calls: tuple[Call, ...]
    joint: Name
    log_likelihood: Name


class Past(Record):
    """What a filter with a lag remembers."""

    moments: Annotated[tuple[Moment, ...], Meta(min_length=1)]
    riding: Belief


class Filter(Record):
    method: Method
    engine: Literal["auto", "native", "torch"]
    belief: Belief
    factored: bool
    log_likelihood: Name
    rejected: Name | dict[str, Name]
    gate: float | None = None
    iterations: int = 1
    components: int = 1
    lag: int = 0
    differentiable: bool = False
    u: Name | None = None
    dt: Name | None = None
    past: Past | None = None


class Description(Record):
    model: Model
    filter: Filter | None = None
