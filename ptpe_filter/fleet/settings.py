"""What to read from each log, and how to filter it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ..errors import require_integer
from ..io.logs.options import Format
from ..moments.methods import Method, resolve_method

Columns = str | Sequence[str]


@dataclass(frozen=True)
class Settings:
    """The options of `run_logs`, checked. `z` is by sensor name, or under None."""

    z: dict[str | None, tuple[str, ...]]
    u: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    dt: float | None = None
    smooth: bool = False
    lag: int | None = None
    method: Method = field(default_factory=lambda: resolve_method("ptpe"))
    device: str = "cpu"
    gate: float | None = None
    components: int | None = None
    iterations: int | None = None
    format: Format = field(default_factory=Format)

    @classmethod
    def of(cls, z: Columns | Mapping[str, Columns], u: Columns = (), time: Columns = (), **options: Any) -> "Settings":
        """`options` are the other fields here, and those of `Format`."""
        own, reading = ({f.name for f in fields(kind)} - {"format"} for kind in (cls, Format))
        if unknown := sorted(set(options) - own - reading):
            raise TypeError(f"there is no option {unknown[0]!r}")
        sensors: Any = z if isinstance(z, Mapping) else {None: z}
        return cls(
            {sensor: _columns(columns, "z") for sensor, columns in sensors.items()},
            _columns(u, "u"),
            _columns(time, "time"),
            method=resolve_method(options.pop("method", "ptpe")),
            device=str(options.pop("device", "cpu")),
            format=Format(**{name: options[name] for name in reading & set(options)}),
            **{name: options[name] for name in own & set(options)},
        )

    def __post_init__(self) -> None:
        if not self.z:
            raise ValueError("z must name the columns of at least one sensor")
        if self.dt is not None and not 0 <= self.dt < math.inf:
            raise ValueError(f"dt must be finite and not negative, got {self.dt}")
        if self.lag is not None:
            require_integer("lag", self.lag, 1, 10**9)

    @property
    def estimator(self) -> dict[str, Any]:
        """Keywords for `filter` and `smooth`."""
        given = {name: getattr(self, name) for name in ("method", "gate", "components", "iterations")}
        return {name: value for name, value in given.items() if value is not None}


def _columns(value: Columns | None, name: str) -> tuple[str, ...]:
    columns = () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(column, str) and column.strip() for column in columns):
        raise TypeError(f"{name} must be column names, or positions like '@3', got {value!r}")
    return columns
