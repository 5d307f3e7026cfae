"""The state-space model: what the user gave, checked and held as a module."""

import importlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..arrays import ArrayLike, Kind, as_tensor, check_covariance, covariance_matrix, require_finite
from ..errors import require_memory

_COVARIANCES = ("Q", "R", "P0", "input_noise")


def _hold(module: nn.Module, name: str, value: Any) -> None:
    """Keep `value` where `.to()` and `.parameters()` find it, whatever was there before."""
    for table in (module._parameters, module._buffers, module._modules, vars(module)):
        table.pop(name, None)
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        module.register_buffer(name, value)
    else:
        nn.Module.__setattr__(module, name, value)


def _own(value: ArrayLike, name: str) -> Tensor:
    """A copy, unless gradients have to reach the caller's tensor."""
    tensor = require_finite(as_tensor(value, name), name)
    return tensor if tensor.requires_grad else tensor.clone()


def as_map(value: Any, name: str) -> Any:
    """A callable as it is, the network in an ONNX file, or a matrix (m, n)."""
    if isinstance(value, str | os.PathLike):
        return importlib.import_module("..onnx", __package__).from_onnx(value)
    if callable(value):
        return value
    if value is None:
        raise TypeError(f"{name} must be a matrix, a module or a function, got None")
    matrix = _own(value, name)
    if matrix.ndim > 2:
        raise ValueError(f"{name} must be one matrix or a callable, got shape {tuple(matrix.shape)}")
    return matrix


def _as_noise(value: Any, name: str) -> Any:
    if callable(value) and name[0] in "QR":
        return value
    tensor = _own(value, name)
    check_covariance(tensor, name)
    return torch.diag_embed(tensor) if tensor.ndim == 1 and not tensor.requires_grad else tensor


def _note_form(forms: dict[str, str], name: str, given: Any) -> None:
    if given is None or callable(given):
        forms.pop(name, None)
    else:
        forms[name] = ("scalar", "diagonal", "full")[min(2, as_tensor(given, name).ndim)]


_CONVERTERS: dict[str, Callable[[Any, str], Any]] = {"f": as_map, "h": as_map} | dict.fromkeys(_COVARIANCES, _as_noise)


class Sensors(nn.Module, MutableMapping[str, Any]):
    """`h` or `R` for each of several named sensors."""

    __hash__, __eq__ = nn.Module.__hash__, nn.Module.__eq__

    def __init__(self, role: str, parts: Mapping[str, Any], forms: dict[str, str]) -> None:
        super().__init__()
        if not parts or not all(isinstance(name, str) for name in parts):
            raise ValueError(f"{role} must name at least one sensor, by strings, got {list(parts)}")
        self.role, self.slots = role, {name: f"sensor_{i}" for i, name in enumerate(parts)}
        self._forms: dict[str, str] = {}
        self.update(parts)
        forms.update(self._forms)
        self._forms = forms

    def __getitem__(self, name: str) -> Any:
        return getattr(self, self.slots[name])

    def __setitem__(self, name: str, value: Any) -> None:
        _hold(self, self.slots[name], _CONVERTERS[self.role](value, f"{self.role}[{name!r}]"))
        if self.role == "R":
            _note_form(self._forms, f"R[{name!r}]", value)

    def __delitem__(self, name: str) -> None:
        raise TypeError("a model's sensors are fixed: build another model")

    def __iter__(self) -> Iterator[str]:
        return iter(self.slots)

    def __len__(self) -> int:
        return len(self.slots)


def _indices(value: Any, name: str) -> tuple[int, ...]:
    indices = np.atleast_1d(() if value is None else value)
    if indices.size and (indices.dtype.kind not in "iu" or indices.ndim > 1):
        raise TypeError(f"{name} must list positions as integers, got {value!r}")
    return tuple(indices.tolist())


def _names(value: Any, size: int) -> tuple[str, ...]:
    names = (
        tuple(f"x{i}" for i in range(size)) if value is None else (value,) if isinstance(value, str) else tuple(value)
    )
    if not all(isinstance(name, str) and name for name in names) or not len(set(names)) == len(names) == size:
        raise ValueError(f"state_names must be {size} distinct strings, got {value!r}")
    return names


def _bounds(value: Any, size: int) -> tuple[tuple[float, ...], ...]:
    if not hasattr(value, "__len__") or len(value) != 2:
        raise ValueError(f"bounds must be a pair (lower, upper), got {value!r}")
    sides = []
    for side, limit in zip(value, (-math.inf, math.inf), strict=True):
        given = as_tensor(side, "bounds").detach().cpu().double()
        if given.shape not in ((), (size,)):
            raise ValueError(f"each side of bounds must be a number or have shape ({size},), got {tuple(given.shape)}")
        sides.append(tuple(torch.where(given.isnan(), limit, given).expand(size).tolist()))
    if not all(low <= high and low < math.inf and high > -math.inf for low, high in zip(*sides, strict=True)):
        raise ValueError(f"bounds must be (lower, upper), and leave room for the state, got {value!r}")
    return tuple(sides)


def angle_flags(indices: Sequence[int], size: int, name: str) -> tuple[bool, ...]:
    if any(not -size <= i < size for i in indices):
        raise ValueError(f"{name} must be positions among {size} values, got {list(indices)}")
    return tuple(i in indices or i - size in indices for i in range(size))


class StateSpaceModel(nn.Module):
    """The model `x[t] = f(x[t−1], u[t]) + w`, `z[t] = h(x[t], u[t]) + v`, with `w ~ N(0, Q)` and `v ~ N(0, R)`.

    Each argument is also an attribute that can be assigned. A covariance is a scalar (times the identity), a vector
    (the diagonal) or matrices (..., n, n), and reads back as matrices. Arrays are copied, except tensors that require
    gradients.

    Args:
        f: The dynamics: a matrix, a module or function of `(x)` or `(x, u)`, `Recurrent`, `Continuous`, `NARX`,
            or the path of an ONNX file. A parameter named `dt` gets the time step.
        h: The measurement, in the same forms, or a dict of them by sensor name.
        Q: The process noise: a covariance, or a function of the same arguments as `f` that returns one.
        R: The measurement noise, in the same forms. With named sensors, one for all or a dict.
        x0: (..., n), the mean before the first step.
        P0: Its covariance.
        state_angles: Positions in `x` of angles in radians, which are wrapped to [−π, π).
        measurement_angles: Positions of angles in `z`, or a dict of them by sensor name.
        input_noise: The covariance of the error in `u`, as `f` sees it.
        bounds: (lower, upper), each a number or (n,), with None or infinity for no bound. A mean that falls outside
            moves to the most probable point within.
        state_names: For tables, plots and files. By default "x0", "x1" and so on.
    """

    f: Any
    h: Any
    Q: Any
    R: Any
    x0: Any
    P0: Any
    input_noise: Any
    state_angles: Any
    measurement_angles: Any
    bounds: Any
    state_names: Any

    def __init__(
        self,
        f: Any,
        h: Any,
        *,
        Q: ArrayLike,
        R: ArrayLike,
        x0: ArrayLike,
        P0: ArrayLike,
        state_angles: Sequence[int] = (),
        measurement_angles: Sequence[int] | Mapping[str, Sequence[int]] = (),
        input_noise: ArrayLike = None,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
        state_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self._captures: dict[Any, Any] = {}
        self._forms: dict[str, str] = {}  # whether each covariance was given as "scalar", "diagonal" or "full"
        self._reading_size: int | None = None  # once h has run
        self._sums: dict[Any, tuple[Any, Any, Any]] = {}  # by place: a function, a covariance, and their joint noise
        self.x0, self.P0, self.f, self.h, self.Q, self.R = x0, P0, f, h, Q, R
        self.state_angles, self.measurement_angles, self.input_noise = state_angles, measurement_angles, input_noise
        self.bounds, self.state_names = bounds, state_names

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "x0":
            self._set_start(value)
        elif name in _CONVERTERS:
            self._set_part(name, value)
        elif name == "bounds":
            vars(self)[name] = None if value is None else _bounds(value, self._size)
        elif name == "state_names":
            vars(self)[name] = _names(value, self._size)
        elif name == "state_angles":
            angle_flags(indices := _indices(value, name), self._size, name)
            vars(self)[name] = indices
        elif name == "measurement_angles":
            named = isinstance(value, Mapping)
            if named != bool(self._sensors) and (named or _indices(value, name)):
                raise ValueError(f"{name} must be a dict by sensor name exactly when h is")
            self._require_sensors(value if named else (), name)
            vars(self)[name] = {k: _indices(v, name) for k, v in value.items()} if named else _indices(value, name)
        else:
            super().__setattr__(name, value)

    def _set_start(self, value: ArrayLike) -> None:
        numpy, start = Kind.of(value, "x0").numpy, torch.atleast_1d(_own(value, "x0"))
        size = getattr(self, "_size", start.shape[-1])
        if start.shape[-1] != size or not start.numel():
            raise ValueError(f"x0 must have shape (..., {size or 'n'}), got {tuple(start.shape)}")
        require_memory(64 * size * size, f"a model with {size:,} states")
        _hold(self, "x0", start)
        self._size: int = size
        self._numpy = numpy

    def _set_part(self, name: str, value: Any) -> None:
        if name == "R" and self._sensors and not isinstance(value, Mapping):
            value = dict.fromkeys(self._sensors, value)
        if isinstance(value, Mapping) and name in ("h", "R"):
            if name == "R" and set(value) != set(self._sensors):
                raise ValueError(f"R must name the same sensors as h, {list(self._sensors)}, got {list(value)}")
            part: Any = Sensors(name, value, self._forms)
        else:
            part = None if value is None and name == "input_noise" else _CONVERTERS[name](value, name)
        if name == "h" and "R" in dir(self) and set(part if isinstance(part, Sensors) else ()) != set(self._sensors):
            raise ValueError("h must keep the same sensor names: build another model")
        if isinstance(part, Tensor):
            part = self._fitted(name, part, as_tensor(value, name))
        _hold(self, name, part)
        if name in _COVARIANCES:
            _note_form(self._forms, name, None if isinstance(part, Sensors) else value)
        if name == "h":
            self._reading_size = len(torch.atleast_2d(part)) if isinstance(part, Tensor) else None

    def _fitted(self, name: str, part: Tensor, given: Tensor) -> Tensor:
        """Check a matrix's shape where it is known, and store a plain covariance as matrices."""
        if name in ("f", "h"):
            check_matrix(part, name, self._size, square=name == "f")
        elif name != "input_noise" and (name != "R" or isinstance(self.h, Tensor)):
            matrix = covariance_matrix(given, self._size if name != "R" else len(torch.atleast_2d(self.h)), name)
            return part if part.requires_grad else matrix.clone()
        return part

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name not in _COVARIANCES or not isinstance(value, Tensor) or value.ndim > 1:
            return value
        size = len(value) if value.ndim else {"R": self._reading_size, "input_noise": None}.get(name, self._size)
        if size is None:
            return value
        matrix = covariance_matrix(value, size, name)
        if not value.requires_grad:  # so that an edit in place takes effect
            self._buffers[name] = matrix
        return matrix

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in (
            name for name, form in self._forms.items() if form == "scalar"
        ):  # a scalar becomes a matrix once its size is known
            held, saved = self._buffers.get(name), state_dict.get(prefix + name)
            if held is not None and saved is not None and held.shape != saved.shape:
                self._buffers[name] = saved.to(held, copy=True)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_captures": {}}

    @property
    def _sensors(self) -> tuple[str, ...]:
        h = self._modules.get("h")
        return tuple(h) if isinstance(h, Sensors) else ()

    def _require_sensors(self, names: Any, what: str) -> None:
        if unknown := [name for name in names if name not in self._sensors]:
            raise ValueError(
                f"{what} names the sensor {unknown[0]!r}, and the model has {list(self._sensors) or 'none'}"
            )

    def _raw(self, name: str, sensor: str | None = None) -> Any:
        """A part as it is stored. Where f or h has noise of its own, a plain Q or R is the function that adds both."""
        part = vars(self)[name] if name in vars(self) else super().__getattr__(name)
        part = part[sensor] if isinstance(part, Sensors) and sensor is not None else part
        fn = self._raw("f" if name == "Q" else "h", sensor) if name in ("Q", "R") and isinstance(part, Tensor) else None
        if fn is None or not hasattr(fn, "_noise_with"):
            return part
        kept = self._sums.get((name, sensor))
        if kept is None or kept[0] is not fn or kept[1] is not part:
            kept = self._sums[name, sensor] = fn, part, fn._noise_with(part, name)
        return kept[2]

    def _covariance(self, name: str, sensor: str | None, size: int) -> Tensor:
        """As it is stored, or as the scalar that it was given as if that alone fits `size`."""
        value: Tensor = self._raw(name, sensor)
        resized = sensor is None and self._forms.get(name) == "scalar" and value.ndim == 2 and len(value) != size
        return (
            value[0, 0] if resized and torch.equal(value, covariance_matrix(value[0, 0], len(value), name)) else value
        )

    def _noise_tensors(self) -> dict[str, Tensor]:
        parts = {name: self._raw(name) for name in ("Q", "R", "input_noise")}
        parts |= {f"R[{sensor!r}]": self._raw("R", sensor) for sensor in self._sensors}
        return {name: part for name, part in parts.items() if isinstance(part, Tensor)}

    def _entries(self) -> list[tuple[dict[str, Any], str, Any]]:
        """(table, key, object) for each part that a step depends on, to check by identity."""
        names = ("f", "h", "Q", "R", "input_noise", "state_angles", "measurement_angles", "bounds")
        owners = [self, *(part for part in self._modules.values() if isinstance(part, Sensors))]
        tables: list[Any] = [t for m in owners for t in (vars(m), m._parameters, m._buffers, m._modules)]
        return [(t, key, t[key]) for t in tables for key in t if key in names or key.startswith("sensor_")]

    @property
    def _kind(self) -> Kind:
        """Of online results."""
        return Kind(True) if self._numpy and self.x0.device.type == "cpu" else Kind.of(self.x0, "x0")


def check_matrix(matrix: Tensor, name: str, size: int, *, square: bool) -> None:
    rows, columns = torch.atleast_2d(matrix).shape
    if columns != size or not rows or (square and rows != size):
        expected = f"({size if square else 'm'}, {size})"
        hint = " (x0 is a row: a column counts as several tracks of one state)" * (size == 1)
        raise ValueError(
            f"{name} must have shape {expected} for x0 with {size} states, got {tuple(matrix.shape)}{hint}"
        )
