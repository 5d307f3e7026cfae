"""ONNX's LSTM, GRU and RNN, unrolled over the sequence."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from .operators import ACTIVATIONS, Operator

State = list[Tensor]


class _Weights(NamedTuple):
    """Of one direction."""

    fresh: Tensor
    kept: Tensor
    fresh_bias: Tensor
    kept_bias: Tensor
    peepholes: Tensor | None

    def affine(self, x: Tensor, h: Tensor, rows: slice = slice(None)) -> Tensor:
        weight = torch.cat([self.fresh[rows], self.kept[rows]], 1)
        return linear(torch.cat([x, h], 1), weight, (self.fresh_bias + self.kept_bias)[rows])


def _lstm(w: _Weights, units: Sequence[Operator], x: Tensor, state: State, input_forget: int = 0) -> State:
    (gate, candidate, squash), (h, c) = units, state
    z, width = w.affine(x, h), h.shape[1]
    if w.peepholes is None:
        admit, show, keep = gate(z[:, : 3 * width]).chunk(3, 1)
    else:
        admit, keep = (gate(z.chunk(4, 1)[i] + w.peepholes.chunk(3)[i] * c) for i in (0, 2))
    c = (1 - admit if input_forget else keep) * c + admit * candidate(z[:, 3 * width :])
    if w.peepholes is not None:
        show = gate(z.chunk(4, 1)[1] + w.peepholes.chunk(3)[1] * c)
    return [show * squash(c), c]


def _gru(w: _Weights, units: Sequence[Operator], x: Tensor, state: State, linear_before_reset: int = 0) -> State:
    (gate, candidate), (h,) = units, state
    last = slice(2 * h.shape[1], None)
    keep, reset = gate(w.affine(x, h, slice(last.start))).chunk(2, 1)
    if linear_before_reset:
        z = linear(x, w.fresh[last], w.fresh_bias[last]) + reset * linear(h, w.kept[last], w.kept_bias[last])
    else:
        z = w.affine(x, reset * h, last)
    new = candidate(z)
    return [new + keep * (h - new)]


def _rnn(w: _Weights, units: Sequence[Operator], x: Tensor, state: State) -> State:
    return [units[0](w.affine(x, state[0]))]


def _unit(name: str, supplies: dict[str, Iterator[float]], clip: float | None) -> Operator:
    """Each activation takes what parameters it has from the front of the lists."""
    function = {key.lower(): item for key, item in ACTIVATIONS.items()}.get(name.lower())
    if function is None:
        raise ValueError(f"the activation {name} is not supported")
    takes = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    settings = {key: next(supply, takes[key].default) for key, supply in supplies.items() if key in takes}
    return lambda z: function(z if clip is None else z.clamp(-clip, clip), **settings)


def _layer(
    cell: Callable[..., State],
    defaults: Sequence[str],
    x: Tensor,
    fresh: Tensor,
    kept: Tensor,
    biases: Tensor | None = None,
    lengths: Any = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    **settings: int,
) -> list[Tensor]:
    steps, orders = x.unbind(layout), {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]
    if lengths is not None and (lengths != len(steps)).any():
        raise ValueError("padded sequences are not supported")
    supplies, count = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}, len(defaults)
    names = activations or [*defaults] * len(orders)
    # The clip is on the gates' inputs, and not on the cell state that the LSTM's third activation gets.
    units = [_unit(name, supplies, None if i % count == 2 else clip) for i, name in enumerate(names)]
    shape, sequences, finals = (len(steps[0]), kept.shape[-1]), [], []
    for i, order in enumerate(orders):
        both = fresh.new_zeros(2 * fresh.shape[1]) if biases is None else biases[i]
        weights = _Weights(fresh[i], kept[i], *both.chunk(2), None if peepholes is None else peepholes[i])  # type: ignore[call-arg]
        starts = (h, c) if cell is _lstm else (h,)
        states = [[x.new_zeros(shape) if s is None else s.select(layout, i)[: shape[0]].expand(shape) for s in starts]]
        for step in steps[::order]:
            states.append(cell(weights, units[i * count :][:count], step, states[-1], **settings))
        sequences.append(torch.stack([state[0] for state in states[1:]][::order], layout))
        finals.append(states[-1])
    return [torch.stack(sequences, 1 + layout), *(torch.stack(parts, layout) for parts in zip(*finals, strict=True))]


LAYERS: dict[str, Operator] = {
    "LSTM": functools.partial(_layer, _lstm, ("Sigmoid", "Tanh", "Tanh")),
    "GRU": functools.partial(_layer, _gru, ("Sigmoid", "Tanh")),
    "RNN": functools.partial(_layer, _rnn, ("Tanh",)),
}
