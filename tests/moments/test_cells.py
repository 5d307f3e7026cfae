"""The residual by cells, against quadrature of its polynomial and against the sum over all pairs of sources."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ptpe_filter as pf
from ptpe_filter.moments import plan, ptpe, residual
from ptpe_filter.moments.cells import residuals_at, tap_covariance
from ptpe_filter.program.ir import Level
from tests.support.captures import captured
from tests.support.cells import CELLS, PATTERNS, random_taps


@pytest.mark.parametrize("tile", [2**19, 40])
def test_the_covariance_is_that_of_the_polynomial(monkeypatch, tile):
    monkeypatch.setitem(residual._TILE, "cpu", tile)
    taps = random_taps(dict(zip(PATTERNS, (3, 2, 4, 1), strict=True)), 2, metric=False)
    nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(6))  # exact up to degree 11
    weights = torch.outer(weights, weights).flatten() / weights.sum() ** 2
    values = torch.cat([residuals_at(torch.cartesian_prod(nodes, nodes), cells) for cells in taps], -1)
    lone = torch.diag_embed(torch.cat([cells.lone for cells in taps], -1))
    assert (weights @ values).abs().max() < 1e-13
    assert_close(tap_covariance(taps), values.mT @ (weights[:, None] * values) + lone, rtol=1e-12, atol=1e-13)


def written_out(sweep):
    """T R Tᵀ, with each operation's own slopes and no taps."""
    adjoints = sweep.adjoints(Level.NONLINEAR)
    pairs = [(source, adjoints[block]) for block, cells in sweep.residuals.items() for source in cells.sources()]
    total = sum((slope * source.lone[:, None]) @ slope.mT for source, slope in pairs)
    for (a, left), (b, right) in itertools.product(pairs, pairs):
        rho = a.direction.mT @ (b.direction if b.dual is None else b.dual)
        orders = enumerate(zip(a.orders.unbind(1), b.orders.unbind(1), strict=False), 2)
        total = total + left @ sum(x[:, :, None] * y[:, None] * rho**k for k, (x, y) in orders) @ right.mT
    return total


@pytest.mark.parametrize("metric", [False, True], ids=["white", "metric"])
@pytest.mark.parametrize("name", CELLS)
def test_every_route_gives_the_same_residual_and_gradients(name, metric):
    net = CELLS[name]().double()
    function = captured(net, net.size)
    mean = torch.randn(2, net.size, dtype=torch.float64, requires_grad=True)
    root = (torch.randn(2, net.size, 3, dtype=torch.float64) * torch.tensor([0.5, 0])[:, None, None]).requires_grad_()
    basis, cov = (torch.eye(net.size).double().expand(2, -1, -1), root @ root.mT) if metric else (root, None)
    sweep = ptpe.Sweep(function.program, function.constants(mean), 3, mean, basis, cov, mean[:, :0])

    def with_gradients(omega):
        return omega, torch.autograd.grad(
            omega.atan().sum(), [mean, root, *net.parameters()], retain_graph=True, materialize_grads=True
        )

    truth, usual = with_gradients(written_out(sweep)), plan.plan_of(function.program)
    assert usual.by_cells
    for by_cells, pushes in ((False, False), (True, False), (True, True)):
        sweep._plan = usual._replace(by_cells=by_cells, pushes=pushes)
        assert_close(with_gradients(sweep.residual(sweep.tap_adjoints())), truth, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", CELLS)
def test_the_engines_agree(name):
    net = CELLS[name]().double().requires_grad_(False)
    mean = torch.randn(3, net.size, dtype=torch.float64)
    ours, native = (pf.propagate(net, mean, 0.3, engine=engine) for engine in ("torch", "native"))
    for field in ("mean", "cov", "cross_cov", "sampled"):
        assert_close(getattr(ours, field), getattr(native, field))


def test_an_mlp_with_many_outputs_keeps_the_sum_that_is_linear_in_its_units():
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 64))
    assert not plan.plan_of(captured(net, 2).program).by_cells
