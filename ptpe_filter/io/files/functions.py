"""What a loaded model has in place of the user's functions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...capture.stored import StoredProgram
from ...dynamics import Continuous
from ...estimation.stages import Inputs


class StoredFunction(nn.Module):
    """Called as `(x, u, hidden, *, dt)`, with only those parameters that the saved function had.

    Args:
        programs: One for each set of the inputs "u" and "dt" that it may be given.
        takes: The inputs that it has parameters for.
        sizes: Of x, of u and of the flat hidden state.
        example: Inputs that it has been given, where there are any.
        recurrent: Whether it returns (y, hidden).
    """

    def __init__(
        self,
        programs: Mapping[tuple[str, ...], StoredProgram],
        takes: Sequence[str],
        sizes: Mapping[str, int],
        example: Inputs,
        recurrent: bool,
    ) -> None:
        nn.Module.__init__(self)
        self.ways, self.programs = list(programs), nn.ModuleList(programs.values())
        self.takes, self.sizes, self.example, self.recurrent = tuple(takes), dict(sizes), example, recurrent

    def extra_repr(self) -> str:
        return f"takes={self.takes}, sizes={self.sizes}"

    def _parameter(self, name: str) -> Parameter:
        required = name == "x" or all(name in way for way in self.ways)
        kind = Parameter.KEYWORD_ONLY if name == "dt" else Parameter.POSITIONAL_OR_KEYWORD
        return Parameter(name, kind, default=Parameter.empty if required else None)

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        """The filter reads a function's signature to learn what to give it, so each instance has its own."""
        names = {"x", *self.takes, *["hidden"] * bool(self.sizes["hidden"])}
        signature = inspect.Signature([self._parameter(name) for name in ("x", "u", "hidden", "dt") if name in names])

        def call(*args: Any, **kwargs: Any) -> Any:
            return self._call(**signature.bind(*args, **kwargs).arguments)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    def _call(self, x: Tensor, u: Any = None, hidden: Any = None, dt: Any = None) -> Any:
        way = tuple(role for role, value in (("u", u), ("dt", dt)) if value is not None)
        if way not in self.ways:
            raise ValueError(
                f"it was saved for calls with {' or with '.join(map(_words, self.ways))}, not {_words(way)}"
            )
        width = self.sizes["hidden"]
        given = {"x": x, "hidden": x.new_zeros(width) if width and hidden is None else hidden, "u": u, "dt": dt}
        parts = {name: _like(part, x) for name, part in given.items() if part is not None}
        for name, part in parts.items():
            if name == "dt":
                parts[name] = part[..., None]
            elif part.shape[-1:] != (self.sizes[name],):
                raise ValueError(f"it was saved for {name} of {self.sizes[name]} values, got shape {tuple(part.shape)}")
        batch = np.broadcast_shapes(*(part.shape[:-1] for part in parts.values()))
        out = self.programs[self.ways.index(way)](torch.cat([part.expand(*batch, -1) for part in parts.values()], -1))
        return (out[..., :-width], out[..., -width:]) if self.recurrent else out


class StoredContinuous(StoredFunction, Continuous):
    """A whole integration step. As with any `Continuous` dynamics, the model's `Q` is per unit of time."""


def _like(value: Any, x: Tensor) -> Tensor:
    return value.to(x) if isinstance(value, Tensor) else x.new_tensor(value)


def _words(way: Sequence[str]) -> str:
    return "(" + ", ".join(("x", *way)) + ")"
