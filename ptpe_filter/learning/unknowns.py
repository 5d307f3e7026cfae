"""What `fit` learns, as one unconstrained vector."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..arrays import as_covariance
from ..estimation.model import StateSpaceModel, _hold
from ..estimation.stages import Stage, label
from ..linalg import gram
from .log import Log

Place = tuple[str, str | None]  # a part of the model, and its sensor

_FORMS = ("scalar", "diagonal", "full")
_RANGE = 40.0  # how far a log standard deviation may move, which keeps every variance positive and finite


def _assign(model: StateSpaceModel, place: Place, value: Tensor, *, shared: bool = False) -> None:
    (name, sensor), held = place, model._raw(*place)
    if held.requires_grad and held.is_leaf and not shared:  # the caller's own tensor
        held.detach().copy_(value)
    elif name == "x0":  # assigning would also change the type of online results
        _hold(model, name, value.to(held, copy=True))
    elif sensor is None:
        setattr(model, name, value.to(held))
    else:
        getattr(model, name)[sensor] = value.to(held)


class Covariance:
    """D C D, from the logs of the standard deviations D relative to their start, and a factor of the correlations C.

    The factor is a unit lower triangle with its rows normalised. A variance that starts at zero stays there.
    """

    def __init__(self, start: Tensor, form: str, name: str) -> None:
        self.variances, self.shape = start.diagonal(0, -2, -1).clamp(min=0), start.shape
        if not self.variances.any():
            raise ValueError(f"{name} is zero, and zero variances stay zero: start it from a positive guess")
        # An edit in place may have outgrown the form that was given.
        plain = start.ndim == 2 and torch.equal(start, torch.diag_embed(self.variances))
        needed = 2 if not plain else int((self.variances != self.variances[0]).any())
        self.form = _FORMS[max(needed, _FORMS.index(form))]
        self.free = self.variances > 0
        self.deviations = 1 if self.form == "scalar" else int(self.free.sum())
        self.pairs = (self.free[..., None] & self.free[..., None, :]).tril(-1) & (self.form == "full")
        unit, identity = torch.where(self.free, self.variances, 1).sqrt(), torch.eye(start.shape[-1]).to(start)
        # Slightly inside the cone, so that a singular start has a factor and can leave the boundary.
        root = torch.linalg.cholesky(torch.lerp(start / unit[..., None] / unit[..., None, :], identity, 1e-3))
        slopes = (root / root.diagonal(0, -2, -1)[..., None])[self.pairs]
        self.origin = torch.cat([start.new_zeros(self.deviations), slopes])
        self.scale = torch.ones_like(self.origin)

    def value(self, numbers: Tensor) -> Tensor:
        """In the form given: a scalar, the diagonal or matrices."""
        gains = (2 * numbers[: self.deviations].clamp(-_RANGE, _RANGE)).exp()
        if self.form == "scalar":
            return self.variances[0] * gains[0]
        gains = torch.ones_like(self.variances).masked_scatter(self.free, gains)
        if self.form == "diagonal":
            return self.variances * gains
        identity = torch.eye(self.shape[-1]).to(numbers).expand(self.shape)
        root = nn.functional.normalize(identity.masked_scatter(self.pairs, numbers[self.deviations :]), dim=-1)
        return gram((self.variances.sqrt() * gains.sqrt())[..., None] * root)


class Mean:
    """x0, in steps of its standard deviation after the first predict, roughly."""

    def __init__(self, start: Tensor, covariances: Iterable[Tensor]) -> None:
        variances = torch.stack([c.diagonal(0, -2, -1).reshape(-1, start.shape[-1]).mean(0) for c in covariances])
        spread = variances.sum(0).sqrt()
        self.shape, self.origin = start.shape, start.flatten()
        self.scale = torch.where(spread > 0, spread, 1).expand(start.shape).flatten()

    def value(self, numbers: Tensor) -> Tensor:
        return numbers.reshape(self.shape)


def _places(learn: Any, sensors: Iterable[str | None]) -> dict[str, list[Place]]:
    """The parts for each name in `learn`. "R" and "h" stand for those of every sensor that has readings."""
    options: dict[str, list[Place]] = {name: [(name, None)] for name in ("Q", "x0", "P0", "f")}
    for name in ("R", "h"):
        options[name] = [(name, sensor) for sensor in sensors]
        options |= {label(*place): [place] for place in options[name]}
    names = [learn] if isinstance(learn, str) or not isinstance(learn, Iterable) else list(learn)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"learn must list names among {list(options)}, got {learn!r}")
    names = [name if name in options else name.replace('"', "'") for name in names]
    if not names or not set(names) <= set(options):
        raise ValueError(f"learn must list one or more of {list(options)}, got {names}")
    return {name: own for name, own in options.items() if name in names}


def _weights(part: Any, used: Iterable[Tensor], name: str) -> list[Tensor]:
    """Those that require gradients. If the whole part is frozen, asking for it means all of its parameters."""
    if isinstance(part, Tensor):
        if not part.is_leaf:
            raise ValueError(f"{name} was computed from other tensors: give it as a function of them, or detach it")
        return [part]
    found = [*(part.parameters() if isinstance(part, nn.Module) else ()), *used]
    found = [weight for weight in found if weight.is_leaf and weight.is_floating_point()]
    return [w for w in found if w.requires_grad] or [w for w in found if isinstance(w, nn.Parameter)]


class Unknowns:
    """The vector holds x0 and the covariances, which reach the filter as arguments, then the weights, set in place.

    Attributes:
        origin: The vector at the start.
        scale: A typical change of each entry.
        deviations: Where the log standard deviations lie.
        in_covariances: Whether each entry belongs to a covariance.
    """

    def __init__(self, model: StateSpaceModel, learn: Any, log: Log, stages: list[Stage]) -> None:
        self.model, self._kind = model, log.kind
        self.given: dict[Place, Tensor] = {("x0", None): log.kind.take(model.x0, "x0").detach()}
        used: dict[Place, list[Tensor]] = {}
        sizes: dict[Place, int] = {("P0", None): model._size}
        for stage in stages:
            function, noise = ("h", "R") if stage.measures else ("f", "Q")
            used[function, stage.sensor] = stage.function.weights
            if stage.noise:
                used[noise, stage.sensor] = stage.noise.function.weights
            else:
                sizes[noise, stage.sensor] = stage.size
        for place, size in sizes.items():
            self.given[place] = as_covariance(model._covariance(*place, size), size, label(*place), log.kind).detach()

        named = _places(learn, list(log.z))
        chosen = list(dict.fromkeys(place for own in named.values() for place in own))
        self._parts = {place: self._part(place) for place in chosen if place in self.given}
        found = {place: _weights(model._raw(*place), used[place], label(*place)) for place in chosen if place in used}
        for name, own_places in named.items():
            if not any(place in self.given or found[place] for place in own_places):
                raise ValueError(
                    f"{name} has no weights to learn: it needs parameters, or tensors that require gradients "
                    "(the networks of a saved model are fixed)"
                )
        for place in found:
            if isinstance(matrix := model._raw(*place), Tensor) and not matrix.requires_grad:
                _assign(model, place, matrix)  # a copy, so that a matrix read earlier keeps its values
                found[place] = [model._raw(*place)]
        self.weights = list({id(weight): weight for weights in found.values() for weight in weights}.values())

        parts, weights = self._parts.values(), self._read_weights()
        self.origin = torch.cat([*(part.origin for part in parts), weights])
        self.scale = torch.cat([*(part.scale for part in parts), torch.ones_like(weights)])
        self._sizes = [len(part.origin) for part in parts]
        self.first_weight = sum(self._sizes)
        self.deviations: list[int] = []
        self.in_covariances = torch.zeros_like(self.origin, dtype=torch.bool)
        for own, part in zip(torch.arange(self.first_weight).split(self._sizes), parts, strict=False):
            if isinstance(part, Covariance):
                self.deviations += own[: part.deviations].tolist()
                self.in_covariances[own] = True

    def _part(self, place: Place) -> Covariance | Mean:
        if place[0] == "x0":
            return Mean(self.given[place], [self.given[p] for p in (("P0", None), ("Q", None)) if p in self.given])
        name = label(*place)
        return Covariance(self.given[place], self.model._forms[name], name)

    def _read_weights(self) -> Tensor:
        return torch.cat([self._kind.like, *(w.detach().flatten().to(self._kind.like) for w in self.weights)])

    def values(self, vector: Tensor) -> dict[Place, Tensor]:
        """x0 and the covariances that are being learned."""
        numbers = vector[: self.first_weight].split(self._sizes)
        return {place: part.value(own) for (place, part), own in zip(self._parts.items(), numbers, strict=False)}

    def set_weights(self, vector: Tensor) -> Tensor:
        """Returns the vector as the weights' own precision has rounded it."""
        numbers = vector.detach()[self.first_weight :].split([weight.numel() for weight in self.weights])
        for weight, own in zip(self.weights, numbers, strict=False):
            weight.detach().copy_(own.reshape(weight.shape))
        return torch.cat([vector[: self.first_weight], self._read_weights()])

    def keep(self, vector: Tensor | None) -> None:
        """Leave the model at `vector`, or with None as it was."""
        self.set_weights(self.origin if vector is None else vector)
        held = [id(self.model._raw(*place)) for place in self.given]
        for place, value in ({} if vector is None else self.values(vector)).items():
            _assign(self.model, place, value, shared=held.count(id(self.model._raw(*place))) > 1)

    @contextmanager
    def tracked(self) -> Iterator[None]:
        """Autograd follows the weights, whatever their flags were."""
        frozen = [weight for weight in self.weights if not weight.requires_grad]
        try:
            for weight in frozen:
                weight.requires_grad_(True)
            with torch.enable_grad():
                yield
        finally:
            for weight in frozen:
                weight.requires_grad_(False)
