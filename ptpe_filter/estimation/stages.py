"""A predict or an update, captured and ready for either engine."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays import Kind, as_covariance, broadcast_batches
from ..capture.calling import Target
from ..capture.function import Function
from ..capture.signature import Signature, is_required
from ..dynamics import Continuous, Recurrent
from ..errors import user_frame, warn
from ..nests import leaves_of
from .bounds import Bounds
from .model import StateSpaceModel, angle_flags, check_matrix

_MOST_CAPTURES = 32


class Inputs(NamedTuple):
    """The known inputs: `u` (..., k) and `dt` (..., 1), where given."""

    u: Tensor | None = None
    dt: Tensor | None = None

    def joined(self, roles: Sequence[str], like: Tensor) -> Tensor:
        """(..., k), of the inputs named in `roles`."""
        parts = {role: getattr(self, role) for role in roles}
        if len(parts) < 2:
            return next(iter(parts.values()), like.new_empty(0))
        batch = broadcast_batches({role: part.shape[:-1] for role, part in parts.items()})
        return torch.cat([part.expand(*batch, -1) for part in parts.values()], -1)


class Captured(NamedTuple):
    function: Function
    roles: tuple[str, ...]  # which of u and dt it takes


@dataclass(frozen=True)
class Stage:
    """y = function(x, hidden) + noise. A predict makes y the new x, and an update compares it with a reading."""

    captured: Captured
    noise: Captured | None  # where the noise is a function
    noise_name: str
    sensor: str | None
    measures: bool
    size: int  # of y
    state_size: int
    hidden_start: int  # where its hidden state lies in the filter's state
    angles: tuple[bool, ...]  # in y
    state_angles: tuple[bool, ...]
    dt_index: int  # where dt lies in the known input if it scales the noise, else −1
    bounds: Bounds | None

    @property
    def function(self) -> Function:
        return self.captured.function

    @property
    def parts(self) -> list[Captured]:
        return [self.captured, self.noise] if self.noise else [self.captured]

    @property
    def functions(self) -> list[Function]:
        return [part.function for part in self.parts]

    @property
    def hidden_size(self) -> int:
        return self.function.target.hidden_size

    @property
    def noisy_size(self) -> int:
        """How many entries at the front of the known input are uncertain."""
        return self.function.target.uncertain_size - self.state_size - self.hidden_size

    @property
    def known_size(self) -> int:
        """Of the function's part of the known input. The noise function's part follows it."""
        return self.noisy_size + self.function.known_size

    def known(self, inputs: Inputs, like: Tensor) -> Tensor:
        """The whole known input (..., k)."""
        parts = []
        for function, roles in self.parts:
            given = inputs.joined(roles, like)
            noisy = self.noisy_size if function is self.function else 0
            if function.hosted:
                given = torch.cat([given[..., :noisy], function.complete(given[..., noisy:])], -1)
            parts.append(given)
        return Inputs(*parts).joined(Inputs._fields[: len(parts)], like)

    def is_current(self) -> bool:
        return all(function.is_current() for function in self.functions)


class Stager:
    """Makes the stages of a model. Captures are kept on the model, and checked each time that they are reused."""

    def __init__(self, model: StateSpaceModel, example: Tensor, inputs: Inputs) -> None:
        """Functions are tried near the first entries of `example` (..., N) and of `inputs`."""
        self.model, self.inputs = model, inputs
        self._example = _first_row(example)[: model._size]
        self._checked: dict[Any, Captured] = {}

    def _capture(self, fn: Any, name: str, *, noisy: bool = False, owner: Function | None = None) -> Captured:
        """`owner` is the function whose hidden state a noise function may ask for."""
        signature = _signature_of(fn, name)
        for role in ("u", "dt"):
            if is_required(getattr(signature, role)) and getattr(self.inputs, role) is None:
                raise ValueError(f"{name} takes {role}, and none was given: pass {role}=")
        roles = tuple(r for r in ("u", "dt") if getattr(signature, r) and getattr(self.inputs, r) is not None)
        if noisy and "u" not in roles:
            raise ValueError(f"input_noise is set, so {name} must take u, and u must be given")
        shapes = tuple(() if role == "dt" else getattr(self.inputs, role).shape[-1:] for role in roles)
        hidden = owner.target.hidden if owner and signature.hidden else None
        key = (name, id(fn), roles, shapes, noisy, tuple(part.shape for part in leaves_of(hidden, Tensor)))
        if key not in self._checked:
            kept = self.model._captures.pop(key, None)
            if kept is None or not (
                kept.function.is_current() if isinstance(fn, Tensor) else kept.function.is_unchanged()
            ):
                target = _target(fn, name, signature, self.model._size, roles, shapes, hidden, noisy)
                known = [_first_row(getattr(self.inputs, role)).to(self._example) for role in roles]
                kept = Captured(Function(target, torch.cat([self._example, *known])), roles)
            self._checked[key] = self.model._captures[key] = kept
            if len(self.model._captures) > _MOST_CAPTURES:
                del self.model._captures[next(iter(self.model._captures))]
        return self._checked[key]

    def _own_function(self, role: str, sensor: str | None) -> Captured:
        noisy = role == "f" and self.model._raw("input_noise") is not None
        return self._capture(self.model._raw(role, sensor), label(role, sensor), noisy=noisy)

    def _recurrent(self) -> list[tuple[str, str | None]]:
        places = [("f", None), *(("h", sensor) for sensor in self.model._sensors or [None])]
        return [place for place in places if isinstance(self.model._raw(*place), Recurrent)]

    def takes_inputs(self, role: str, sensor: str | None) -> bool:
        """Whether the stage can depend on u or dt, through its function, its noise or another's hidden state."""
        parts = [self.model._raw(role, sensor), self.model._raw("Q" if role == "f" else "R", sensor)]
        parts += [self.model._raw(*place) for place in self._recurrent()]
        names = [role, "Q" if role == "f" else "R", *(place[0] for place in self._recurrent())]
        return any(s.u or s.dt for s in map(_signature_of, parts, names))

    def warn_of_unused_inputs(self) -> None:
        places = [(name, sensor) for name in "hR" for sensor in self.model._sensors or [None]]
        signatures = [_signature_of(self.model._raw(*place), place[0]) for place in [("f", None), ("Q", None), *places]]
        for role, given in self.inputs._asdict().items():
            if given is not None and not any(getattr(signature, role) for signature in signatures):
                which = "a second required parameter, or one named u" if role == "u" else "a parameter named dt"
                warn(f"{role} is given, and has no effect: none of the model's functions has {which}", UserWarning)

    def can_size_hidden(self) -> bool:
        """Whether the inputs suffice to run every recurrent function, which is how hidden states get their sizes."""
        signatures = [self.model._raw(*place).signature for place in self._recurrent()]
        return not any(
            getattr(s, role) and getattr(self.inputs, role) is None for s in signatures for role in ("u", "dt")
        )

    def initial_hidden(self, like: Tensor) -> Tensor:
        """The hidden states of f and then of each sensor, joined."""
        parts = [like.new_empty(0)]
        for place in self._recurrent():
            size, given = self._own_function(*place).function.target.hidden_size, self.model._raw(*place).hidden
            parts += (
                [like.new_zeros(size)] if given is None else [p.to(like).flatten() for p in leaves_of(given, Tensor)]
            )
        return torch.cat(parts)

    def stage(self, role: str, sensor: str | None = None, *, h: Any = None, own_noise: bool = True) -> Stage:
        """The predict (`role` "f") or a sensor's update ("h"). `h` stands in for the model's."""
        model, measures, size = self.model, role == "h", self.model._size
        if isinstance(h, Recurrent):
            raise ValueError("a Recurrent h needs a place in the state: give it to the model, as a named sensor")
        captured = self._own_function(role, sensor) if h is None else self._capture(h, "h")
        function, start = captured.function, size
        outputs = function.size - function.target.hidden_size
        if not measures and outputs != size:
            raise ValueError(f"f must return the state's {size} values, got {outputs}")
        if function.target.hidden_size:
            places = self._recurrent()
            sizes = [self._own_function(*place).function.target.hidden_size for place in places]
            start += sum(sizes[: places.index((role, sensor))])
        if measures and h is None and sensor is None:
            model._reading_size = outputs
        noise_name, noise = label("R" if measures else "Q", sensor), None
        if own_noise and callable(given := model._raw(noise_name[0], sensor)):
            noise = self._capture(given, noise_name, owner=function)
            if noise.function.size not in (1, outputs, outputs**2):
                raise ValueError(
                    f"{noise_name} must return a scalar or have shape ({outputs},) or ({outputs}, {outputs}), "
                    f"got {noise.function.size} values"
                )
        _warn_of_lost_noise(function, noise, noise_name)
        angles = state_angles = angle_flags(model.state_angles, size, "state_angles")
        if measures:
            declared = model.measurement_angles
            declared = declared.get(sensor, ()) if isinstance(declared, dict) else declared
            if h is not None and declared and outputs != self.stage(role, sensor).size:
                raise ValueError("measurement_angles are declared for another h: give the model named sensors")
            angles = angle_flags(declared, outputs, "measurement_angles")
        scaled = not measures and isinstance(model._raw("f"), Continuous)
        dt_index = sum(shape[0] for shape in function.target.known if shape) if scaled else -1
        return Stage(
            captured,
            noise,
            noise_name,
            sensor,
            measures,
            outputs,
            size,
            start,
            angles,
            state_angles,
            dt_index,
            model.bounds,
        )


def noises(model: StateSpaceModel, stage: Stage, kind: Kind, given: Any = None) -> tuple[Tensor | None, Tensor | None]:
    """The stage's checked covariances: the added noise (`given`, or the model's) and the noise on `u`."""
    added = on_input = None
    if not stage.noise:
        given = model._covariance(stage.noise_name[0], stage.sensor, stage.size) if given is None else given
        added = as_covariance(given, stage.size, stage.noise_name, kind)
    if stage.noisy_size:
        on_input = as_covariance(model._raw("input_noise"), stage.noisy_size, "input_noise", kind)
    return added, on_input


def _warn_of_lost_noise(function: Function, noise: Captured | None, name: str) -> None:
    """A network with noise of its own may run inside a function, where the model cannot know how that noise enters."""
    heard = noise.function._prober.owners.objects if noise else {}
    if any(hasattr(part, "_noise_with") and key not in heard for key, part in function._prober.owners.objects.items()):
        warnings.warn(
            f"{function.name} uses a variational network, and {name} leaves out its doubt: give the model the network "
            f"itself as {function.name}, or a function that calls the network's noise or doubt as {name}",
            stacklevel=user_frame()[1] + 1,
        )


def label(name: str, sensor: str | None) -> str:
    return name if sensor is None else f"{name}[{sensor!r}]"


def _first_row(tensor: Tensor) -> Tensor:
    rows = tensor.detach()
    return rows[(0,) * (rows.ndim - 1)] if rows.numel() else rows.new_ones(rows.shape[-1])


def _signature_of(fn: Any, name: str) -> Signature:
    if isinstance(fn, Recurrent):
        return fn.signature
    if isinstance(fn, Tensor):
        return Signature()
    return Signature.of_noise(fn, name) if name[0] in "QR" else Signature.of(fn, name)


def _target(
    fn: Any,
    name: str,
    signature: Signature,
    size: int,
    roles: Sequence[str],
    shapes: tuple[tuple[int, ...], ...],
    hidden: Any,
    noisy: bool,
) -> Target:
    recurrent, network = isinstance(fn, Recurrent), fn
    if isinstance(fn, Tensor):
        check_matrix(fn, name, size, square=name == "f")
        network = _times(fn)

    def call(x: Tensor, state: Any, *known: Tensor) -> Any:
        given = dict(zip(roles, known, strict=True)) | ({"hidden": state} if recurrent or state is not None else {})
        return signature.call(network, x, given)

    forgetful = not recurrent and signature.hidden is not None and name[0] in "fh"
    start, routing = fn.hidden if recurrent else hidden, signature.describe([*roles, *["hidden"] * recurrent])
    return Target(name, fn, call, size, shapes, start, recurrent, int(noisy), forgetful, routing)


def _times(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.nn.functional.linear(x, torch.atleast_2d(matrix))
