"""Small matrices that depend on the inputs are solved, inverted and factored inside the Program."""

import numpy as np
import pytest
import torch
from torch import linalg

import ptpe_filter as pf
from tests.capture.test_jumps import assert_exact_at_points, errors, points
from tests.support.oracles import close

pytestmark = pytest.mark.filterwarnings("error::ptpe_filter.FallbackWarning")

MIXING = torch.randn(3, 25, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def general(x, size=3):
    return (x @ MIXING + MIXING[0]).sin()[..., : size * size].unflatten(-1, (size, size))


def positive(x):
    return general(x) @ general(x).mT + torch.eye(3)


def hollow(x):
    """Its diagonal is zero, so elimination without pivots would fail."""
    return general(x) * (1 - torch.eye(3))


CASES = {
    "solve": lambda x: linalg.solve(general(x), x),
    "solve by a zero diagonal": lambda x: linalg.solve(hollow(x), x[..., None]),
    "solve from the right": lambda x: linalg.solve(general(x, 5), general(x, 5)[..., :2, :].exp(), left=False),
    "solve for a constant": lambda x: linalg.solve(general(x), MIXING[:, 0]),
    "solve a batch": lambda x: linalg.solve(torch.stack([general(x), hollow(x)], -3), MIXING[:, :2][None, None]),
    "inverses": lambda x: torch.inverse(general(x, 2)) + linalg.inv(general(x, 1)),
    "with a status": lambda x: (
        linalg.inv_ex(hollow(x))[0] @ linalg.cholesky_ex(positive(x))[0]
        + linalg.solve_ex(general(x), positive(x))[0]
        + linalg.cholesky_ex(positive(x) - 2 * torch.eye(3))[1].bool()[..., None, None]
    ),
    "determinants": lambda x: torch.stack([torch.det(general(x, size)) for size in (1, 2, 3, 5)], -1),
    "logarithms": lambda x: torch.stack([*linalg.slogdet(general(x)), positive(x).logdet()], -1),
    "cholesky": lambda x: linalg.cholesky(positive(x)) + linalg.cholesky(positive(x), upper=True),
    "by a factor": lambda x: (
        torch.cholesky_solve(general(x), factor := linalg.cholesky(positive(x)))
        + torch.cholesky_inverse(factor.mT, upper=True)
        + torch.cholesky_solve(general(x), MIXING[:, :3].tril())
    ),
    "triangular": lambda x: sum(
        linalg.solve_triangular(matrix, general(x), upper=upper, left=left, unitriangular=unit)
        for matrix in (positive(x), MIXING[:, :3])
        for upper, left, unit in ((True, True, False), (False, False, False), (False, True, True))
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_slopes_at_points(name):
    assert_exact_at_points(CASES[name], points(8, ties=False), 2)


def test_a_singular_determinant_keeps_its_slope(engine):
    out = pf.propagate(lambda x: x.reshape(2, 2).det(), [1.0, 2, 2, 4], 1, method="ekf", engine=engine)
    close(out.mean, [0])
    close(out.jacobian, [[4, -2, -2, 1]])


@pytest.mark.parametrize("mean", [[1.0, 0.1], [0, 0], [2, 0]])
def test_a_double_pendulum_has_the_moments_of_its_solution_by_hand(mean):
    def solved(x):
        coupling = (x[:, 0] - x[:, 1]).cos()
        mass = torch.stack([2 + 0 * coupling, coupling, coupling, 1 + 0 * coupling], -1).reshape(-1, 2, 2)
        return linalg.solve(mass, x.sin())

    def by_hand(x):
        coupling, (a, b) = (x[:, 0] - x[:, 1]).cos(), x.sin().unbind(-1)
        return torch.stack([a - coupling * b, 2 * b - coupling * a], -1) / (2 - coupling**2)[:, None]

    assert (errors(solved, mean, 0.05) < errors(by_hand, mean, 0.05) + 0.01).all()


def test_a_matrix_of_known_inputs_gives_a_linear_function(engine):
    def implicit_step(x, u):
        return linalg.solve(torch.eye(3) - general(u), x)

    x, u = torch.tensor(points(2, ties=False))
    out, inverse = pf.propagate(implicit_step, x, 1, u, engine=engine), linalg.inv(torch.eye(3) - general(u))
    close(out.mean, inverse @ x)
    close(out.cov, inverse @ inverse.T)


@pytest.mark.parametrize(
    ("fn", "limit"), [(lambda x: linalg.solve(x.diag_embed(), x), 12), (lambda x: x.diag_embed().det(), 6)]
)
def test_a_large_matrix_falls_back(fn, limit):
    with pytest.warns(pf.FallbackWarning, match=f"has 13 rows, and the limit here is {limit}"):
        pf.propagate(fn, np.ones(13), 0.01)


def test_a_pseudo_inverse_is_pointed_to_solve():
    with pytest.warns(pf.FallbackWarning, match="linalg_pinv has no closed form here, though torch.linalg.solve"):
        pf.propagate(lambda x: linalg.pinv(x.diag_embed()), np.ones(2), 0.01)
