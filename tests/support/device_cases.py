"""Models and data that take each route through a step on a GPU."""

import math

import torch
from torch import nn

import ptpe_filter as pf
from ptpe_filter.capture.tape import TransparentTensor

METHODS = ["ptpe", "ekf", "ukf", "ckf", pf.MonteCarlo(samples=64)]
TRACKS, STEPS = 5, 10


class Remote(TransparentTensor):
    """Says that its memory is elsewhere."""

    is_cpu = False


def mlp(*units, outputs=3):
    layers = [part for unit in units for part in (unit, nn.Linear(9, 9))]
    return nn.Sequential(nn.Linear(3, 9), *layers[:-1], nn.Linear(9, outputs))


class Memory(nn.Module):
    def __init__(self, kind, outputs=3, width=4):
        super().__init__()
        self.core, self.out = kind(3, width, batch_first=True), nn.Linear(width, outputs)

    def forward(self, x, hidden):
        y, hidden = self.core(x[:, None], hidden)
        return self.out(y[:, 0]), hidden


def swing(x, u):
    return torch.stack([x[1], -x[0].sin() - 0.1 * x[1] ** 3 + u[0], torch.where(u[0] > 0, u[1], -u[1]) - x[2]])


def radar(x):
    return torch.stack([(x[0] ** 2 + (x[1] + 4) ** 2).sqrt(), torch.atan2(x[1] + 4, x[0])])


def case(name):
    """A model on the CPU, and the arguments of `pf.filter` for it. Each takes its own route through a step."""
    torch.manual_seed(0)
    z = torch.randn(TRACKS, STEPS, 2, dtype=torch.float64) / 2
    z[0, 2], z[1, 3, 0] = math.nan, math.nan
    u = torch.randn(TRACKS, STEPS, 2, dtype=torch.float64)
    parts, given = {
        "mlp": lambda: ({}, {}),
        "mixtures and ramps": lambda: (
            {"f": mlp(nn.SiLU(), nn.ReLU()), "h": mlp(nn.GELU(), nn.Hardtanh(), outputs=2)},
            {},
        ),
        "other units": lambda: ({"f": mlp(nn.ELU(), nn.Mish(), nn.LayerNorm(9), pf.elementwise(nn.Tanhshrink()))}, {}),
        "lstm": lambda: ({"f": pf.Recurrent(Memory(nn.LSTM))}, {}),
        "cells": lambda: ({"f": pf.Recurrent(Memory(nn.LSTM, width=16))}, {}),
        "rank": lambda: ({"f": pf.Recurrent(Memory(nn.LSTM, width=8))}, {"rank": 12}),
        "gru sensor": lambda: ({"h": pf.Recurrent(Memory(nn.GRU, 2))}, {}),
        "inputs": lambda: ({"f": pf.Continuous(swing)}, {"u": u, "dt": 0.05 + u[..., 0].abs() / 20}),
        "input noise": lambda: ({"f": lambda x, u: x.tanh() + u[0] * u[1], "input_noise": 0.1}, {"u": u}),
        "angles": lambda: ({"h": radar, "state_angles": [2], "measurement_angles": [1]}, {"z": z + 2}),
        "noise functions": lambda: (
            {"Q": lambda x: 0.1 * x[:, None] * x + torch.diag(0.1 + x * x), "R": lambda x: 1 + x[:2] ** 2},
            {},
        ),
        "singular": lambda: ({"P0": 0, "Q": [0.1, 0.1, 0]}, {}),
        "sensors": lambda: (
            {"h": {"a": torch.eye(3)[:2], "b": mlp(nn.Sigmoid(), outputs=2)}, "R": {"a": 0.3, "b": 0.2}},
            {"z": {"a": z, "b": u}},
        ),
        "ragged": lambda: ({}, {"z": [track[: STEPS - i] for i, track in enumerate(z)]}),
        "several bounds": lambda: ({"bounds": ([-0.2, -0.3, -math.inf], [0.3, 0.2, math.inf])}, {}),
        "gate and bounds": lambda: (
            {"bounds": ([-0.2, -math.inf, -math.inf], [0.3, math.inf, math.inf])},
            {"gate": 0.7, "readings": True},
        ),
        "iterations": lambda: ({"h": mlp(nn.Softplus(), outputs=2)}, {"iterations": 2}),
        "components": lambda: ({}, {"components": 2}),
    }[name]()
    usual = {
        "f": mlp(nn.Tanh(), nn.Tanh()),
        "h": torch.eye(3)[:2],
        "Q": 0.1,
        "R": 0.3,
        "x0": torch.ones(3) / 4,
        "P0": 0.5,
    }
    return pf.StateSpaceModel(**usual | parts), {"z": z} | given


CASES = ["mlp", "mixtures and ramps", "other units", "lstm", "gru sensor", "inputs", "input noise", "angles"]
CASES += [
    "noise functions",
    "singular",
    "sensors",
    "ragged",
    "several bounds",
    "gate and bounds",
    "iterations",
    "components",
    "cells",
    "rank",
]


class _TimedCell(nn.Module):
    decay = 0.8

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(2, 16), nn.Linear(16, 2)

    def forward(self, x, hidden=None):
        hidden = self.cell(x, hidden)
        return self.decay * x + self.head(hidden[0]), hidden


def timed_model(name, dtype=torch.float32):
    """The "mlp" or "lstm" that `benchmarks/gpu.py` times, and its network. It reads the first half of its states."""
    torch.manual_seed(0)
    if name == "lstm":
        states, net = 2, _TimedCell()
    else:
        states, net = 4, nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))
    net = net.to(dtype).requires_grad_(False)
    f, h = pf.Recurrent(net) if name == "lstm" else net, torch.eye(states)[: states // 2]
    return pf.StateSpaceModel(f, h, Q=0.09, R=0.09, x0=torch.zeros(states), P0=1.0), net
