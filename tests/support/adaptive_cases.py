"""Models with unknowns, each beside the same model with those written into its state by hand."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import nn
from torch.func import functional_call

import ptpe_filter as pf
from tests.support.oracles import Stepping, mlp

STEPS = 8


class Pair(NamedTuple):
    model: pf.StateSpaceModel
    by_hand: pf.StateSpaceModel
    data: dict  # z, and any u and dt


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def readings(size=1):
    return np.random.default_rng(size).normal(0.3, 0.3, (STEPS, size))


def inputs():
    return np.sin(np.arange(STEPS) + 1.0)[:, None]


def rate(x, u, log_mass, spring):
    return torch.stack([x[..., 1], (u[..., 0] - spring * torch.sin(x[..., 0])) / log_mass.exp()], -1)


def grey_box():
    """Derived values, shared by f and two sensors, beside an angle, bounds and a noisy input."""
    log_mass, spring = tensor(0.2), nn.Parameter(tensor(1.5))
    shared = {"R": {"angle": 0.1, "force": 0.2}, "input_noise": 0.01}
    model = pf.StateSpaceModel(
        lambda x, u: x + 0.1 * rate(x, u, log_mass, spring),
        {"angle": [[1, 0]], "force": lambda x: spring * x[..., :1] + 1 / (3 + log_mass)},
        **{"Q": 0.01, "x0": [0.3, 0], "P0": [0.1, 0.2], "state_angles": [-2], "bounds": (-1, [1, 0.1])} | shared,
        unknowns={"log_mass": pf.Unknown(log_mass, P0=0.05, Q=1e-3), "spring": pf.Unknown(spring, P0=0.3)},
    )
    by_hand = pf.StateSpaceModel(
        lambda s, u: torch.cat([s[..., :2] + 0.1 * rate(s, u, s[..., 2], s[..., 3]), s[..., 2:]], -1),
        {"angle": [[1, 0, 0, 0]], "force": lambda s: s[..., 3:] * s[..., :1] + 1 / (3 + s[..., 2:3])},
        **{"Q": [0.01, 0.01, 1e-3, 0], "x0": [0.3, 0, 0.2, 1.5], "P0": [0.1, 0.2, 0.05, 0.3]} | shared,
        state_angles=[0],
        bounds=([-1, -1, None, None], [1, 0.1, None, None]),
    )
    return Pair(model, by_hand, {"z": {"angle": readings(), "force": -readings()}, "u": inputs()})


def continuous():
    """A slice of a parameter, whose drift is a rate, beside a noise function."""
    both = nn.Parameter(tensor([0.2, 1.5]))
    model = pf.StateSpaceModel(
        pf.Continuous(lambda x, u: rate(x, u, *both), substeps=2),
        [[1, 0]],
        **{"Q": lambda x: 0.01 * (1 + both[1] * x**2), "R": 0.1, "x0": [0.3, 0], "P0": 0.1},
        unknowns={"spring": pf.Unknown(both[1], P0=0.1, Q=0.02)},
    )
    by_hand = pf.StateSpaceModel(
        pf.Continuous(lambda s, u: nn.functional.pad(rate(s, u, tensor(0.2), s[..., 2]), (0, 1)), substeps=2),
        [[1, 0, 0]],
        Q=lambda s: nn.functional.pad(0.01 * (1 + s[..., 2:] * s[..., :2] ** 2), (0, 1), value=0.02),
        **{"R": 0.1, "x0": [0.3, 0, 1.5], "P0": 0.1},
    )
    return Pair(model, by_hand, {"z": readings(), "u": inputs(), "dt": np.linspace(0.05, 0.2, STEPS)})


def matrix():
    """One matrix as f and, transposed, within h. Its drift is a whole matrix, and joins a noise function's."""
    A, drift = tensor([[0.9, 0.1], [-0.2, 0.8]]), 1e-3 * (np.eye(4) + 0.5)
    model = pf.StateSpaceModel(
        A,
        lambda x: x @ A,
        **{"Q": lambda x: 0.01 + 0.01 * x[..., :1] ** 2, "R": 0.1, "x0": [1, 0], "P0": 0.1},
        unknowns={"A": pf.Unknown(A, P0=[[0.01, 0.02], [0.03, 0.04]], Q=drift)},
    )
    noise, states = tensor(block_diag(np.zeros((2, 2)), drift)), tensor(np.diag([1.0, 1, 0, 0, 0, 0]))
    by_hand = pf.StateSpaceModel(
        lambda s: torch.cat([s[2:].reshape(2, 2) @ s[:2], s[2:]]),
        lambda s: s[:2] @ s[2:].reshape(2, 2),
        Q=lambda s: noise + states * (0.01 + 0.01 * s[0] ** 2),
        **{"R": 0.1, "x0": [1, 0, *A.flatten().tolist()], "P0": [0.1, 0.1, 0.01, 0.02, 0.03, 0.04]},
    )
    return Pair(model, by_hand, {"z": readings(2)})


def of_network(net, names, *, as_h=False, wrap=None):
    """Some parameters of a network of two states, which `functional_call` takes from the state by hand."""
    parameters = {name: net.get_parameter(name) for name in names}
    start = torch.cat([each.detach().flatten() for each in parameters.values()]).tolist()

    def with_weights(s, *hidden):
        x, *parts = s.flatten().split([2, *(each.numel() for each in parameters.values())])
        weights = {name: part.view_as(parameters[name]) for name, part in zip(names, parts, strict=True)}
        out = functional_call(net, weights, (x[None], *hidden))
        y = out[0] if hidden else out
        y = y if as_h else torch.cat([y, s.reshape(1, -1)[:, 2:]], -1)
        return (y, out[1]) if hidden else y

    count = len(start)
    own = wrap(net) if wrap else net
    other = wrap(lambda s, hidden=None: with_weights(s, hidden)) if wrap else lambda s: with_weights(s)
    parts = (
        [(np.eye(2), own), (np.eye(2 + count), other)] if as_h else [(own, np.eye(2)), (other, np.eye(2, 2 + count))]
    )
    unknowns = {name: pf.Unknown(each, P0=0.01, Q=1e-4) for name, each in parameters.items()}
    model = pf.StateSpaceModel(*parts[0], Q=0.01, R=0.1, x0=[0.3, 0], P0=0.1, unknowns=unknowns)
    by_hand = pf.StateSpaceModel(
        *parts[1], Q=[0.01] * 2 + [1e-4] * count, R=0.1, x0=[0.3, 0, *start], P0=[0.1] * 2 + [0.01] * count
    )
    return Pair(model, by_hand, {"z": readings(2)})


def narx():
    net = nn.Linear(3, 1, bias=False).double()
    model = pf.StateSpaceModel(
        pf.NARX(net, lags=2, input_lags=1), 1, Q=0.01, R=0.1, x0=[0.3], P0=0.1, unknowns={"net": pf.Unknown(net, 0.1)}
    )

    def step(past, u):  # each lag holds x and the weights
        return torch.cat([(torch.cat([past[:, [0, 4]], u], 1) * past[:, 5:]).sum(1, True), past[:, 5:]], 1)

    x0 = [0.3, *net.weight[0].tolist()]
    by_hand = pf.StateSpaceModel(
        pf.NARX(step, lags=2, input_lags=1), np.eye(1, 4), Q=[0.01, 0, 0, 0], R=0.1, x0=x0, P0=0.1
    )
    return Pair(model, by_hand, {"z": readings(), "u": inputs()})


CASES = {
    "grey_box": grey_box,
    "continuous": continuous,
    "matrix": matrix,
    "narx": narx,
    "last_layer": lambda: of_network(mlp(2, 3, 2), ["2.weight", "2.bias"]),
    "recurrent_f": lambda: of_network(Stepping(2, 2), ["head.weight"], wrap=pf.Recurrent),
    "recurrent_h": lambda: of_network(Stepping(2, 2, nn.GRU), ["head.bias"], as_h=True, wrap=pf.Recurrent),
}


def joined(track):
    """The means and the deviations (..., T, n + p) of x and then of the unknowns."""
    axes = track.mean.shape[:-1]
    estimates = (track, *track.unknowns.values())
    return [np.concatenate([getattr(x, part).reshape(*axes, -1) for x in estimates], -1) for part in ("mean", "std")]
