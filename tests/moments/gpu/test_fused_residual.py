"""The tiled forms of T R Tᵀ on the torch engine, against R written out in full."""

import functools

import pytest
import torch
from torch.testing import assert_close

from ptpe_filter.moments import residual


def written_out(direction, dual, orders, slope, lone):
    rho = torch.einsum("bri,brj->bij", direction, direction if dual is None else dual)
    pairs = sum(torch.einsum("bi,bj,bij->bij", a, a, rho**k) for k, a in enumerate(orders.unbind(1), 2))
    return slope @ ((pairs + pairs.mT) / 2 + torch.diag_embed(lone)) @ slope.mT


def arguments(tracks, latent, count, size, metric):
    draw = functools.partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    shapes = (latent, size), (latent, size), (count, size), (3, size), (size,)
    direction, dual, *rest = ((draw(tracks, *shape) / 2).requires_grad_() for shape in shapes)
    return direction, dual if metric else None, *rest


@pytest.mark.parametrize("tile", [2**19, 500])
@pytest.mark.parametrize(
    ("latent", "count", "size", "metric", "form"),
    [
        (4, 4, 67, False, "monomials"),
        (1, 9, 7, False, "monomials"),
        (7, 1, 61, False, "monomials"),
        (4, 4, 67, True, "pairs"),
        (20, 4, 31, False, "pairs"),
        (2, 1, 1, False, "pairs"),
    ],
)
def test_values_and_derivatives(monkeypatch, tile, latent, count, size, metric, form):
    monkeypatch.setitem(residual._TILE, "cpu", tile)
    monkeypatch.delattr(residual, "_sum_pairs" if form == "monomials" else "_sum_monomials")
    given = arguments(3, latent, count, size, metric)
    leaves = [x for x in given if x is not None]

    def derivatives(function):
        value = function(*given)
        first = torch.autograd.grad(value.atan().sum(), leaves, create_graph=True)
        return value, first, torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

    assert_close(derivatives(residual.contract), derivatives(written_out), rtol=1e-8, atol=1e-9)


def test_torch_func_differentiates_several_tiles(monkeypatch):
    monkeypatch.setitem(residual._TILE, "cpu", 50)
    given = arguments(2, 3, 2, 11, True)
    assert_close(*(torch.func.jacrev(function)(*given) for function in (residual.contract, written_out)))


def test_the_backward_pass_keeps_nothing_the_size_of_r():
    given, kept = arguments(16, 4, 4, 512, True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        residual.contract(*given)
    assert 0 < sum(kept) < 2 * sum(x.numel() for x in given)
