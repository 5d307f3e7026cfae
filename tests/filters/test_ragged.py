"""Tracks of very different lengths, on the torch engine."""

import numpy as np
import pytest
import torch

import ptpe_filter as pf
from ptpe_filter.filters.torch_stage import TorchStage
from tests.support.oracles import close, mlp

LENGTHS = [2, 40, 0, 3, 12, *[2] * 30, 11]


def problem():
    net = mlp(2, 4, 2)
    model = pf.StateSpaceModel(lambda x, u: net(x) * u.sqrt(), [[1, 0]], Q=0.1, R=0.5, x0=[0, 0], P0=1)
    return model, [np.random.randn(length, 1) for length in LENGTHS], [np.ones((length, 1)) for length in LENGTHS]


@pytest.mark.parametrize("options", [{}, {"components": 2}, {"iterations": 2}, {"differentiable": True}])
def test_groups_give_what_the_native_engine_gives(options):
    model, z, u = problem()
    found = pf.smooth(model, z, u, engine="torch", readings=True, gate=0.9, **options)
    truth = pf.smooth(model, z, u, readings=True, gate=0.9, **options | {"differentiable": False})
    for field in ("mean", "cov", "log_likelihood", "nis", "innovation", "step_log_likelihood", "rejected"):
        close(getattr(found, field), getattr(truth, field), 1e-6, 1e-8)
    close(found.final.cov, truth.final.cov, 1e-6, 1e-8)


def test_short_tracks_do_not_pay_for_long_ones(monkeypatch):
    model, z, u = problem()
    rows, linearise = [], TorchStage.linearise
    monkeypatch.setattr(
        TorchStage,
        "linearise",
        lambda self, belief, feed, *rest: rows.append(len(feed.known)) or linearise(self, belief, feed, *rest),
    )
    pf.filter(model, z, u, engine="torch")
    assert sum(rows) / 2 < len(LENGTHS) * max(LENGTHS) / 5


def test_a_failure_in_a_group_names_its_own_track():
    model, z, u = problem()
    u[7][1] = -1
    with pytest.raises(pf.FilterError, match="at step 1 in track 7"):
        pf.filter(model, z, u, engine="torch")


def test_gradients_add_up_over_the_groups():
    Q = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    model, z = pf.StateSpaceModel(1, 1, Q=Q, R=1, x0=[0], P0=1), problem()[1]
    together = pf.filter(model, z, differentiable=True).log_likelihood.sum()
    apart = sum(pf.filter(model, own, differentiable=True).log_likelihood for own in z)
    close(*(torch.autograd.grad(total, Q)[0] for total in (together, apart)))
