"""Recurrent cells as functions of one vector, and made-up residuals in the patterns that such cells have."""

import functools

import torch
from torch import nn

from ptpe_filter.moments.cells import Cells, Pattern, Variable

STATES, WIDTH = 2, 8
PATTERNS = {
    "cell state": Pattern(4, 3, ((1, 3), (0, 2))),
    "cell output": Pattern(2, 2, ((0, 1),)),
    "layer": Pattern(1, 1, ()),
    "square": Pattern(2, 0, ((0, 0), (1, 0))),
}


def random_taps(sizes, latent, metric, dtype=torch.float64, device="cpu"):
    """For two tracks, a tap of each pattern that `sizes` names. Gains are slices, and the numbers of orders differ."""
    draw = functools.partial(torch.randn, 2, dtype=dtype, device=device)
    root = draw(latent, latent)

    def variable(size):
        gain = draw(latent, size + 3)[..., 1:-2]
        dual = root @ root.mT @ gain if metric else None
        linear = (gain * (dual if metric else gain)).sum(1)
        deviation = (linear + draw(size).square() / 9).sqrt()
        return Variable(gain, dual, linear, deviation, 1 / deviation)

    def tap(pattern, size):
        variables = tuple(variable(size) for _ in range(pattern.variables))
        weights, centre = tuple(draw(size) for _ in pattern.factors), None
        for weight, pair in zip(weights, pattern.factors, strict=True):
            x, y = (variables[v] for v in pair)
            mean = weight * (x.gain * (y.dual if metric else y.gain)).sum(1) * x.inverse * y.inverse
            centre = mean if centre is None else centre + mean
        orders = tuple(draw(2 if pattern.units == 2 else 4, size) for _ in range(pattern.units))
        return Cells(variables, orders, weights, pattern.factors, centre, draw(size).square())

    return [tap(PATTERNS[name], size) for name, size in sizes.items()]


class Flat(nn.Module):
    """Its input and output are the state, and then `count` hidden vectors. `step` maps those to new hidden ones."""

    def __init__(self, step, count, *layers):
        super().__init__()
        self.step, self.layers, self.head = step, nn.ModuleList(layers), nn.Linear(WIDTH, STATES)
        self.size = STATES + count * WIDTH

    def forward(self, packed):
        x, hidden = packed[..., :STATES], packed[..., STATES:].split(WIDTH, -1)
        hidden = self.step(x, *hidden, *self.layers)
        return torch.cat([x + self.head(hidden[0]), *hidden], -1)


def _by_hand(x, h, c, linear):
    i, f, g, o = linear(torch.cat([x, h], -1)).chunk(4, -1)
    c = torch.sigmoid(f + 1) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


def _stacked(x, h2, c2, h1, c1, first, second):
    h1, c1 = first(x, (h1, c1))
    return *second(h1, (h2, c2)), h1, c1


def _one_gate(x, h, gate, candidate):
    keep = torch.sigmoid(gate(torch.cat([x, h], -1)))
    return (keep * h + (1 - keep) * torch.tanh(candidate(torch.cat([x, keep * h], -1))),)


def _leaky(x, h, linear):
    a, b = linear(torch.cat([x, h], -1)).chunk(2, -1)
    wave = torch.sin(a)
    return (h - wave * torch.relu(b) - torch.tanh(wave - b * h),)


def _powers(x, h, linear):
    a, b, c = linear(torch.cat([x, h], -1)).chunk(3, -1)
    return (torch.where(a > -1, b**2 * h, c**3) / 4 + torch.tanh(c) * a,)


CELLS = {
    "lstm": lambda: Flat(lambda x, h, c, cell: cell(x, (h, c)), 2, nn.LSTMCell(STATES, WIDTH)),
    "gru": lambda: Flat(lambda x, h, cell: (cell(x, h),), 1, nn.GRUCell(STATES, WIDTH)),
    "stacked": lambda: Flat(_stacked, 4, nn.LSTMCell(STATES, WIDTH), nn.LSTMCell(WIDTH, WIDTH)),
    "lstm by hand": lambda: Flat(_by_hand, 2, nn.Linear(STATES + WIDTH, 4 * WIDTH)),
    "one gate": lambda: Flat(_one_gate, 1, *(nn.Linear(STATES + WIDTH, WIDTH) for _ in range(2))),
    "powers and a choice": lambda: Flat(_powers, 1, nn.Linear(STATES + WIDTH, 3 * WIDTH)),
    "leaky": lambda: Flat(_leaky, 1, nn.Linear(STATES + WIDTH, 2 * WIDTH)),
}
