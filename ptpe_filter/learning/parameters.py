"""What `fit` learns, as one unconstrained vector."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.functional import jacobian

from ..arrays import as_covariance, covariance_matrix, entry_names
from ..capture.function import Function, learnable
from ..linalg import gram
from ..model.definition import Equation, Form, Part
from ..model.parts import hold
from ..model.problem import Problem
from ..model.stage import Stage
from ..model.state_space import StateSpaceModel
from ..model.unknowns import NO_UNKNOWNS, Unknowns
from .names import weight_name

Values = dict[str, Tensor]  # x0, P0 and each constant noise, by a name such as "R['gps']"

_FORMS: tuple[Form, ...] = ("scalar", "diagonal", "full")
_RANGE = 40.0  # how far a log standard deviation may move, which keeps every variance positive and finite
_LONGEST_STEP = 3.0  # in a log standard deviation or a correlation's slope


class _Attribute(NamedTuple):
    """A part of the model that `learn` can name. It has either a constant `value` or a `function` with weights."""

    letter: str  # "f", "h", "Q", "R", "x0" or "P0"
    held: Part  # as the model stores it
    equation: Equation | None = None
    value: Tensor | None = None  # checked, with a covariance as matrices
    form: Form = "full"
    function: Function | None = None
    encoder: Function | None = None  # of the function's first hidden state
    unknowns: Unknowns = NO_UNKNOWNS  # the model's unknowns, which the filter estimates and a fit leaves alone

    @property
    def name(self) -> str:
        return self.equation.label(self.letter) if self.equation else self.letter

    def assign(self, model: StateSpaceModel, value: Tensor) -> Tensor:
        """Give the model a copy of `value`, in the type that it had, and return what the model then holds."""
        assert isinstance(self.held, Tensor)
        value = value.to(self.held, copy=True)
        if self.equation and self.equation.is_named:
            getattr(model, self.letter)[self.equation.sensor] = value
            return getattr(model, self.letter)[self.equation.sensor]
        if self.letter == "x0":  # a plain assignment would also change the type of online results
            hold(model, "x0", value)
        else:
            setattr(model, self.letter, value)
        return getattr(model, self.letter)


def _attributes(problem: Problem) -> list[_Attribute]:
    """All that could be learned from the problem's readings, in the order that they take in the vector."""
    definition, kind = problem.compiled.definition, problem.readings.kind

    def function(letter: str, stage: Stage) -> _Attribute:
        part, equation = stage.equation.function, stage.equation
        found = _Attribute(letter, part, equation, function=stage.function, encoder=stage.encoder)
        return found._replace(unknowns=definition.unknowns)

    def noise(letter: str, stage: Stage) -> _Attribute:
        equation, captured = stage.equation, stage.noise_function
        function = captured.function if captured else None
        found = _Attribute(letter, equation.noise, equation, stage.own_noise_cov(kind), equation.noise_form, function)
        return found._replace(unknowns=definition.unknowns)

    dynamics, *sensors = problem.stages
    P0 = as_covariance(definition.P0, definition.state_size, "P0", kind)
    return [
        noise("Q", dynamics),
        _Attribute("x0", definition.x0, value=kind.take(definition.x0, "x0")),
        _Attribute("P0", definition.P0, value=P0, form=definition.forms["P0"]),
        function("f", dynamics),
        *(noise("R", stage) for stage in sensors),
        *(function("h", stage) for stage in sensors),
    ]


def _weights(attribute: _Attribute) -> list[Tensor]:
    """Those that are `learnable`, and are not the model's unknowns."""
    part = attribute.held
    if attribute.function is None or (isinstance(part, Tensor) and attribute.unknowns.covers(part)):
        return []
    if isinstance(part, Tensor):
        if not part.is_leaf:
            raise ValueError(
                f"{attribute.name} was computed from other tensors: give it as a function of them, or detach it"
            )
        return [part]
    found = [*(part.parameters() if isinstance(part, nn.Module) else ()), *attribute.function.weights]
    found += attribute.encoder.weights if attribute.encoder else []
    return [weight for weight in learnable(w for w in found if w.is_leaf) if not attribute.unknowns.covers(weight)]


def _chosen(learn: str | Iterable[str], attributes: list[_Attribute]) -> list[_Attribute]:
    """The attributes that `learn` names. "R" and "h" stand for those of every sensor that has readings."""
    options = list(dict.fromkeys(name for each in attributes for name in (each.letter, each.name)))
    names = [learn] if isinstance(learn, str) or not isinstance(learn, Iterable) else list(learn)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"learn must list names among {options}, got {learn!r}")
    names = [name if name in options else name.replace('"', "'") for name in names]
    if not names or not set(names) <= set(options):
        raise ValueError(f"learn must list one or more of {options}, got {names}")
    for name in names:
        if not any(each.value is not None or _weights(each) for each in attributes if name in (each.letter, each.name)):
            raise ValueError(
                f"{name} has no weights to learn: it needs parameters, or tensors that require gradients, "
                "other than the model's unknowns"
            )
    return [each for each in attributes if each.letter in names or each.name in names]


class Covariance:
    """D C D, from the logs of the standard deviations D relative to their start, and a factor of the correlations C.

    The factor is a unit lower triangle with its rows normalised. A variance that starts at zero stays there.
    """

    def __init__(self, start: Tensor, form: Form, name: str) -> None:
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
        unit, identity = torch.where(self.free, self.variances, 1).sqrt(), start.new_ones(start.shape[-1]).diag()
        # Slightly inside the cone, so that a singular start has a factor and can leave the boundary.
        root = torch.linalg.cholesky(torch.lerp(start / unit[..., None] / unit[..., None, :], identity, 1e-3))
        slopes = (root / root.diagonal(0, -2, -1)[..., None])[self.pairs]
        self.origin = torch.cat([start.new_zeros(self.deviations), slopes])
        self.scale = torch.ones_like(self.origin)

    @property
    def free_entries(self) -> Tensor:
        """Which entries of its `value` can change, leaving out those above the diagonal."""
        if self.form == "full":
            return self.pairs | torch.diag_embed(self.free)
        return self.free[0] if self.form == "scalar" else self.free

    def value(self, numbers: Tensor) -> Tensor:
        """The covariance for these entries of the vector, in its form: a scalar, the diagonal or matrices."""
        gains = (2 * numbers[: self.deviations].clamp(-_RANGE, _RANGE)).exp()
        if self.form == "scalar":
            return self.variances[0] * gains[0]
        gains = torch.ones_like(self.variances).masked_scatter(self.free, gains)
        if self.form == "diagonal":
            return self.variances * gains
        identity = numbers.new_ones(self.shape[-1]).diag().expand(self.shape)
        root = nn.functional.normalize(identity.masked_scatter(self.pairs, numbers[self.deviations :]), dim=-1)
        return gram((self.variances.sqrt() * gains.sqrt())[..., None] * root)


class Mean:
    """x0, in steps of its standard deviation after the first predict, roughly."""

    def __init__(self, start: Tensor, covariances: Iterable[Tensor]) -> None:
        variances = torch.stack([c.diagonal(0, -2, -1).reshape(-1, start.shape[-1]).mean(0) for c in covariances])
        deviations = variances.sum(0).sqrt()
        self.shape, self.origin = start.shape, start.flatten()
        self.free_entries = torch.ones_like(start, dtype=torch.bool)
        self.scale = torch.where(deviations > 0, deviations, 1).expand(start.shape).flatten()

    def value(self, numbers: Tensor) -> Tensor:
        return numbers.reshape(self.shape)


class Parameters:
    """The vector holds x0 and the covariances, which reach the filter as data, and then the weights, set in place.

    A matrix to be learned is first replaced in the model by a copy, so that one read earlier keeps its values.

    Attributes:
        origin: The vector at the start.
        scale: A typical change of each entry.
        first_weight: Where the weights begin.
        deviations: Where the log standard deviations lie.
        in_covariances: Whether each entry belongs to a covariance.
    """

    def __init__(self, model: StateSpaceModel, learn: str | Iterable[str], problem: Problem) -> None:
        self._model, self._like = model, problem.readings.kind.like
        self._unknowns = problem.compiled.definition.unknowns
        self._unknowns_start = self._unknowns.with_mean(self._like).detach()  # it stays, even within a learned weight
        attributes = _attributes(problem)
        chosen = _chosen(learn, attributes)
        self._constants = {each.name: each for each in attributes if each.value is not None}
        self._given = {each.name: each.value.detach() for each in attributes if each.value is not None}
        self._parts = {each.name: self._part(each) for each in chosen if each.value is not None}
        self._chosen, found = chosen, []
        for each in chosen:
            matrix = each.held if each.function and isinstance(each.held, Tensor) else None
            if matrix is not None and not matrix.requires_grad and not each.unknowns.reaches(matrix):
                found.append(each.assign(model, matrix))
            else:
                found += _weights(each)
        self.weights = list({id(weight): weight for weight in found}.values())

        parts, weights = self._parts.values(), self._read_weights()
        self.origin = torch.cat([*(part.origin for part in parts), weights])
        self.scale = torch.cat([*(part.scale for part in parts), torch.ones_like(weights)])
        self._sizes = [len(part.origin) for part in parts]
        self.first_weight = sum(self._sizes)
        self.deviations: list[int] = []
        self.in_covariances = torch.zeros_like(self.origin, dtype=torch.bool)
        for entries, part in zip(torch.arange(self.first_weight, device="cpu").split(self._sizes), parts, strict=False):
            if isinstance(part, Covariance):
                self.deviations += entries[: part.deviations].tolist()
                self.in_covariances[entries] = True

    def _part(self, attribute: _Attribute) -> Covariance | Mean:
        given = self._given
        if attribute.letter == "x0":
            return Mean(given["x0"], [given[name] for name in ("P0", "Q") if name in given])
        return Covariance(given[attribute.name], attribute.form, attribute.name)

    def _read_weights(self) -> Tensor:
        return torch.cat([self._like, *(weight.detach().flatten().to(self._like) for weight in self.weights)])

    def _learned(self, vector: Tensor | None) -> Values:
        """The values that are being learned, each in its own form."""
        if vector is None:
            return {}
        numbers = vector[: self.first_weight].split(self._sizes)
        return {name: part.value(entries) for (name, part), entries in zip(self._parts.items(), numbers, strict=False)}

    def values(self, vector: Tensor | None) -> Values:
        """x0, and every constant covariance as matrices. None stands for the model exactly as it was given."""
        values = self._given | {
            name: value if name == "x0" else covariance_matrix(value, self._given[name].shape[-1], name)
            for name, value in self._learned(vector).items()
        }
        return self._unknowns.with_start_and_noise(values, self._unknowns_start)

    def set_weights(self, vector: Tensor | None) -> None:
        """Write the vector's weights into the model, or with None those that it was given."""
        numbers = (self.origin if vector is None else vector).detach()[self.first_weight :]
        for weight, entries in zip(self.weights, numbers.split([w.numel() for w in self.weights]), strict=False):
            weight.detach().copy_(entries.reshape(weight.shape))

    def rounded(self, vector: Tensor) -> Tensor:
        """The nearest vector that the weights' own precision can hold. It is left in the weights."""
        self.set_weights(vector)
        return torch.cat([vector[: self.first_weight], self._read_weights()])

    def keep(self, vector: Tensor | None) -> None:
        """Leave the model at `vector`, or with None as it was."""
        self.set_weights(vector)
        for name, value in self._learned(vector).items():
            attribute, held = self._constants[name], self._constants[name].held
            is_shared = sum(other.held is held for other in self._constants.values()) > 1
            if isinstance(held, Tensor) and held.requires_grad and held.is_leaf and not is_shared:
                held.detach().copy_(value)  # the caller's own tensor
            else:
                attribute.assign(self._model, value)

    def quantities(self) -> tuple[list[str], Tensor, Tensor]:
        """What the vector stands for, in the user's terms: names, the values as given, and their slopes against it.

        A covariance has a quantity for each entry that is free, on or below its diagonal. An entry of a weight that is
        one of the model's unknowns has none.
        """
        names, values, slopes = list[str](), list[Tensor](), list[Tensor]()
        for name, part in self._parts.items():
            given = self._given[name]
            if isinstance(part, Covariance) and part.form != "full":
                given = part.variances[0] if part.form == "scalar" else part.variances
            is_free = part.free_entries.flatten()
            names += itertools.compress(entry_names(name, given.shape), is_free.tolist())
            values.append(given.flatten()[is_free])
            slopes.append(jacobian(part.value, part.origin).reshape(len(is_free), -1)[is_free])
        for i, weight in enumerate(self.weights):
            is_free, given = ~self._unknowns.entries_in(weight).flatten(), weight.detach().flatten().to(self._like)
            names += itertools.compress(
                entry_names(self._name_of(weight) or f"weights {i}", weight.shape), is_free.tolist()
            )
            values.append(given[is_free])
            slopes.append(torch.ones_like(given).diag()[is_free])
        return names, torch.cat(values), torch.block_diag(*slopes)

    def _name_of(self, weight: Tensor) -> str | None:
        for each in self._chosen:
            held = getattr(self._model, each.letter)  # a matrix has been replaced by its copy
            held = held[each.equation.sensor] if each.equation and each.equation.is_named else held
            if each.function and (name := weight_name(weight, each.name, held, each.function)):
                return name
        return None

    def probes(self, vector: Tensor, curvature: Tensor, share: float = 2e-3) -> Tensor:
        """A small `share` of each parameter's standard error or size, and enough to change a float32 weight."""
        sizes, least = self.scale.clone(), torch.zeros_like(vector)
        if self.weights:
            first, rounding = self.first_weight, max(torch.finfo(weight.dtype).eps for weight in self.weights)
            sizes[first:] = torch.where(vector[first:] != 0, vector[first:].abs(), 1)
            least[first:] = 2 * rounding * vector[first:].abs()
        informed = torch.minimum(share * curvature.rsqrt(), 1e-2 * sizes)
        return torch.where(curvature > 0, informed, 1e-5 * sizes).maximum(least)

    @property
    def groups(self) -> list[slice]:
        """The entries of x0, of each covariance, and of each tensor of weights."""
        ends = itertools.accumulate([*self._sizes, *(weight.numel() for weight in self.weights)], initial=0)
        return [slice(*pair) for pair in itertools.pairwise(ends) if pair[0] < pair[1]]

    def reach(self, vector: Tensor) -> Tensor:
        """How far one step may move each parameter. Without a limit, a saturated unit's weights would run away."""
        first = self.first_weight
        parts = [torch.where(self.in_covariances[:first], _LONGEST_STEP, math.inf).to(vector)]
        for sizes in vector[first:].abs().split([weight.numel() for weight in self.weights]):
            parts.append(sizes.maximum(sizes.mean()) if sizes.any() else torch.full_like(sizes, math.inf))
        return torch.cat(parts)

    @contextmanager
    def tracked(self) -> Iterator[None]:
        """A context in which autograd follows the weights, whatever their flags were."""
        frozen = [weight for weight in self.weights if not weight.requires_grad]
        try:
            for weight in frozen:
                weight.requires_grad_(True)
            with torch.enable_grad():
                yield
        finally:
            for weight in frozen:
                weight.requires_grad_(False)
