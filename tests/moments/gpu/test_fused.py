"""The Triton kernels against the torch functions that they stand in for: on a GPU if there is one, else interpreted."""

import collections
import functools
import itertools
import math
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ptpe_filter as pf
from ptpe_filter import linalg
from ptpe_filter.filters.options import Options
from ptpe_filter.fusion import dispatch
from ptpe_filter.gaussian.covariance import CovGaussian
from ptpe_filter.moments.cells import residuals_at, tap_covariance
from ptpe_filter.moments.ptpe import through_units
from ptpe_filter.moments.residual import contract
from ptpe_filter.nests import leaves_of, map_tensors
from ptpe_filter.program.ir import Level, Op
from ptpe_filter.program.pointwise import UNITS
from tests.support.cells import PATTERNS, random_taps

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

pytestmark = [
    pytest.mark.skipif(not dispatch.has_triton(), reason="Triton is not installed"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # from NumPy, in the interpreter's masked lanes
]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
SMOOTH = [("tanh",), ("sigmoid",), ("softplus",), ("silu",), ("gelu",)]
CLAMPS = [("clamp", 0.0, math.inf, 0.0), ("clamp", 0.1, math.inf, -1.0), ("clamp", -0.7, 1.3, 0.01)]


@pytest.fixture
def launches(monkeypatch):
    """Turns the kernels on, afresh, and counts their launches."""
    counts, load = collections.Counter(), dispatch.load

    def counted(name):
        def launch(*args, **kwargs):
            counts[name] += 1
            return load(name).launch(*args, **kwargs)

        return load(name)._replace(launch=launch)

    monkeypatch.setattr(dispatch, "DEVICES", {DEVICE})
    monkeypatch.setattr(dispatch, "load", counted)
    monkeypatch.setattr(dispatch, "_agreed", set())
    monkeypatch.setattr(dispatch, "_broken", set())
    monkeypatch.delenv("PTPE_FILTER_TRITON", raising=False)
    torch.manual_seed(0)
    return counts


def plain(function, *args, **kwargs):
    return dispatch._without_kernels(function, *args, **kwargs)


def draw(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, device=DEVICE)


def settings(unit, order=3):
    return {"op": Op("unit", 1, Level.NONLINEAR, params=unit[1:], unit=unit[0]), "order": order, "constants": ()}


def sources(tracks, latent, count, outputs, size, dtype=torch.float64, metric=True):
    direction = nn.functional.normalize(draw(tracks, latent, size, dtype=dtype) + 1, dim=1)
    dual = direction * torch.linspace(0.5, 1, latent).to(direction)[:, None] if metric else None
    rest = (draw(tracks, *shape, size, dtype=dtype) for shape in ((count,), (outputs,), ()))
    return direction, dual, *rest


@DTYPES
@pytest.mark.parametrize("unit", SMOOTH + CLAMPS, ids=str)
def test_units_match_torch_from_no_variance_to_a_huge_one(launches, unit, dtype):
    means = torch.tensor([-40, -6, -1.3, -0.7, -1e-3, 0, 0.1, 0.8, 1.3, 2.5, 9], dtype=dtype, device=DEVICE)
    spreads = torch.tensor([0, 1e-9, 1e-3, 0.1, 0.6, 2, 10], dtype=dtype, device=DEVICE)[:, None]
    gain = nn.functional.normalize(draw(7, 3, 11, dtype=dtype), dim=1) * spreads[..., None]
    given = means.expand(7, -1), 0.3 * spreads.expand(-1, 11) ** 2, gain, 0.7 * gain
    found, truth = through_units(*given, **settings(unit)), plain(through_units, *given, **settings(unit))
    assert launches == {"moments.gpu.coefficients.THROUGH_UNITS": 2}
    # The scaled orders hold the root of a variance that is known only to rounding, so their squares are compared.
    found, truth = ([*x[:7], x[7][:, :2], x[7] * x[7].abs(), x[8]] for x in (found, truth))
    tolerance = 40 * torch.finfo(dtype).eps * (1 + spreads**2)
    for ours, theirs in zip(found, truth, strict=True):
        assert ((ours - theirs).abs().flatten(1) <= tolerance * (1 + theirs.abs().flatten(1))).all()


@pytest.mark.parametrize("order", [1, 2, 8])
@pytest.mark.parametrize("unit", [SMOOTH[0], SMOOTH[3], CLAMPS[2]], ids=str)
def test_units_of_other_orders_with_a_white_latent(launches, unit, order):
    given = draw(5, 58)[:, ::2], None, draw(5, 29, 1).mT + 3, None
    assert_close(
        through_units(*given, **settings(unit, order)),
        plain(through_units, *given, **settings(unit, order)),
        rtol=1e-10,
        atol=1e-11,
    )
    assert launches


@DTYPES
@pytest.mark.parametrize("unit", SMOOTH, ids=str)
def test_without_variance_a_unit_gives_its_own_value_to_every_digit(launches, unit, dtype):
    mean = torch.tensor([[-9, -0.4, -1e-4, -1e-20, 0, 1e-7, 0.01, 0.3, 20]], dtype=dtype, device=DEVICE)
    found = through_units(mean, None, mean.new_zeros(1, 2, 9), None, **settings(unit))
    assert_close(found[0], UNITS[unit[0]](mean.double())[0].to(dtype), rtol=300 * torch.finfo(dtype).eps, atol=0)
    assert not found[7].any()
    assert launches


def test_a_ramp_far_below_its_kink_keeps_its_digits(launches):
    mean = -torch.tensor([[3.0, 8, 15, 30]], dtype=torch.float64, device=DEVICE)
    slope = through_units(mean, None, torch.ones_like(mean)[:, None], None, **settings(CLAMPS[0]))[3]
    assert_close(slope, torch.special.log_ndtr(mean).exp(), rtol=1e-11, atol=0)
    assert launches


@pytest.mark.parametrize("unit", SMOOTH + CLAMPS, ids=str)
def test_a_nan_is_passed_on_and_stays_in_its_track(launches, unit):
    mean, gain = draw(4, 3), draw(4, 2, 3)
    mean[1], mean[3], gain[3] = math.nan, math.nan, 0
    assert through_units(mean, None, gain, None, **settings(unit))[0].isnan().all(1).tolist() == [0, 1, 0, 1]
    assert launches


@DTYPES
@pytest.mark.parametrize(
    ("shape", "metric"),
    [((2, 4, 4, 4, 13), True), ((1, 1, 1, 1, 1), False), ((1, 8, 2, 3, 9), False), ((2, 19, 5, 67, 71), True)],
    ids=str,
)
def test_contraction_matches_torch(launches, shape, metric, dtype):
    given = sources(*shape, dtype, metric)
    truth = plain(contract, *given)
    assert_close(contract(*given), truth, rtol=0, atol=50 * torch.finfo(dtype).eps * float(truth.abs().max()))
    assert launches["moments.gpu.pairs.CONTRACT"] == 2


@pytest.mark.parametrize(
    "shapes", [[(4, 3), (4, 67)], [(2, 3), (2, 1), (2, 2)], [(4, 3), (1, 2)], [(1, 2), (9, 3)]], ids=str
)
def test_contraction_of_several_sources_and_blocks_of_columns(shapes):
    given = [part for count, size in shapes for part in sources(2, 3, count, 2, size)]
    assert_close(
        dispatch.load("moments.gpu.pairs.CONTRACT").launch(*given), plain(contract, *given), rtol=1e-11, atol=1e-11
    )


@pytest.mark.parametrize(
    ("sizes", "metric", "dtype"),
    [((3, 5), True, torch.float32), ((17, 2), True, torch.float64), ((2, 1, 3, 2), False, torch.float64)],
    ids=str,
)
def test_cells_match_torch(launches, sizes, metric, dtype):
    taps = random_taps(dict(zip(PATTERNS, sizes, strict=False)), 2, metric, dtype, DEVICE)
    close = functools.partial(assert_close, rtol=100 * torch.finfo(dtype).eps, atol=100 * torch.finfo(dtype).eps)
    close(tap_covariance(taps), plain(tap_covariance, taps))
    for cells, offsets in zip(taps, itertools.cycle([draw(2, 3, 2, dtype=dtype), draw(3, 2, dtype=dtype)])):
        close(residuals_at(offsets, cells), plain(residuals_at, offsets, cells))
    assert launches == {"moments.gpu.cells.COVARIANCE": 2, "moments.gpu.cells.VALUES_AT": 2 * len(taps)}


def test_gradients_pass_through_the_cells_kernel(launches):
    taps = map_tensors(random_taps({"cell output": 3}, 2, True, device=DEVICE), torch.Tensor.requires_grad_)

    def gradients():
        return torch.autograd.grad(tap_covariance(taps).atan().sum(), leaves_of(taps, torch.Tensor), allow_unused=True)

    assert_close(gradients(), plain(gradients))
    assert launches == {"moments.gpu.cells.COVARIANCE": 2}


def test_units_read_one_gate_of_a_wider_block(launches):
    gain = draw(3, 2, 12)[..., 4:9]
    given = draw(3, 12)[:, 4:9], None, gain[:1].expand(3, -1, -1), gain[:1] * draw(3, 2, 1).abs()
    assert_close(through_units(*given, **settings(SMOOTH[1])), plain(through_units, *given, **settings(SMOOTH[1])))
    assert launches


@pytest.mark.parametrize("case", ["tanh", "clamp", "narrow", "wide"])
def test_first_and_second_derivatives_match_torch(launches, case):
    root, metric = draw(2, 3, 5).requires_grad_(), draw(2, 3, 1).abs().requires_grad_()
    rest = draw(2, 9 if case == "wide" else 2, 5).requires_grad_()

    def derivatives():
        gain = root * torch.tensor([0.0, 1], device=DEVICE)[:, None, None]  # the first track has no variance
        if case in ("narrow", "wide"):
            results = [contract(gain, metric * gain, rest[:, :2], rest, rest[:, 0] ** 2)]
        else:
            results = through_units(
                rest[:, 0], None, gain, metric * gain, **settings((SMOOTH[0], CLAMPS[2])[case != "tanh"])
            )
        first = torch.autograd.grad(sum(x.atan().sum() for x in results), (root, metric, rest), create_graph=True)
        return first, torch.autograd.grad(sum(x.atan().sum() for x in first), (root, metric, rest))

    assert_close(derivatives(), plain(derivatives), rtol=1e-7, atol=1e-9)
    assert launches


def test_forward_mode_and_torch_func_see_the_torch_path(launches):
    a, b = draw(2, 3, 3), draw(2, 3, 3)
    assert_close(torch.vmap(linalg.product)(a[None], b[None])[0], a @ b)
    with torch.autograd.forward_ad.dual_level():
        result = linalg.product(torch.autograd.forward_ad.make_dual(a, b), b)
        assert_close(torch.autograd.forward_ad.unpack_dual(result).tangent, b @ b)
    assert not launches


@DTYPES
def test_products_of_strided_and_shared_matrices(launches, dtype):
    a, b = draw(23, 7, 3, dtype=dtype).mT, draw(7, 10, dtype=dtype)[:, ::2].expand(23, -1, -1)
    assert_close(linalg.product(a, b), a @ b)
    assert launches == {"linalg.gpu.PRODUCT": 2}


@pytest.mark.parametrize(("rows", "inner", "columns"), [(34, 34, 34), (1, 68, 5), (5, 68, 1), (3, 1, 4)])
def test_products_of_the_sizes_of_a_recurrent_state(launches, rows, inner, columns):
    a, b = draw(2, rows, inner), draw(2, columns, inner).mT
    assert_close(linalg.product(a, b), a @ b)
    assert launches == {"linalg.gpu.PRODUCT": 2}


@DTYPES
def test_dots_and_symmetric_parts_of_strided_matrices(launches, dtype):
    a, b = draw(13, 5, 9, dtype=dtype).mT[:, 2:7], draw(5, 5, dtype=dtype).expand(13, -1, -1)
    assert_close(linalg.column_dots(a, b), linalg.diagonal(a.mT @ b))
    assert torch.equal(linalg.symmetric(a), (a + a.mT) / 2)
    assert launches == {"linalg.gpu.COLUMN_DOTS": 2, "linalg.gpu.SYMMETRIC": 2}


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_the_largest_entry_of_a_long_row_shows_whether_all_are_finite(bad):
    rows = draw(3, 1156).sign() * torch.finfo(torch.float64).max
    rows[1, 700] = bad
    assert linalg._largest_if_long(rows).isfinite().tolist() == [[True], [False], [True]]


@DTYPES
@pytest.mark.parametrize("size", [1, 3, 4, 19])
def test_factors_and_solves_of_singular_and_badly_scaled_matrices(size, dtype):
    torch.manual_seed(size)
    units = torch.logspace(-6, 6, size).to(DEVICE, dtype)
    rows = draw(5, size, 3 * size, dtype=dtype)
    rows[0], rows[1, size // 2], rows[2, -1] = 0, 0, rows[2, 0]
    cov = linalg.gram(rows * units[:, None])
    floor = 1e-3 * units.expand(5, -1) ** 2
    close = functools.partial(assert_close, rtol=0, atol=3000 * torch.finfo(dtype).eps)
    for lift in (draw(5, size) > 0, None):
        root = plain(linalg.cholesky, cov, floor, lift)
        found = dispatch.load("linalg.gpu.CHOLESKY").launch(cov, floor, lift)
        close(found / units[:, None], root / units[:, None])
        assert torch.equal(found == 0, root == 0)
    rhs = (draw(5, 3, size, dtype=dtype) * units).mT
    close(dispatch.load("linalg.gpu.SOLVE_LOWER").launch(root, rhs), plain(linalg.solve_lower, root, rhs))


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.LSTMCell(3, 8), nn.Linear(8, 3)

    def forward(self, x, hidden):
        hidden = self.cell(x, hidden)
        return self.out(hidden[0]), hidden


def small_model(kind, dtype=torch.float64):
    layers = nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2), nn.ReLU(), nn.Linear(2, 3)
    f = pf.Recurrent(Cell()) if kind == "lstm" else nn.Sequential(*layers)
    model = pf.StateSpaceModel(f, torch.eye(3)[:2], Q=0.2, R=0.1, x0=torch.ones(3), P0=torch.tensor([1.0, 0, 2]))
    z = draw(2, 2, 2, dtype=dtype)
    z[0, 1, 0] = math.nan
    return model.to(DEVICE), z


@pytest.mark.parametrize(("kind", "dtype"), [("mlp", torch.float32), ("mlp", torch.float64), ("lstm", torch.float64)])
def test_whole_smoother_matches_the_square_root_engine(launches, monkeypatch, kind, dtype):
    model, z = small_model(kind, dtype)
    z = z[:1] if kind == "lstm" else z  # the interpreter takes one block of threads at a time
    truth = plain(pf.smooth, model, z.cpu().double(), engine="torch")
    monkeypatch.setattr(Options, "torch_form", lambda *_: CovGaussian)  # the form that a GPU uses
    found, tolerance = pf.smooth(model, z, engine="torch"), 2e-5 if dtype == torch.float32 else 1e-9
    for field in ("mean", "cov", "log_likelihood"):
        assert_close(getattr(found, field).cpu().double(), getattr(truth, field), rtol=tolerance, atol=tolerance)
    residual = "moments.gpu.cells.COVARIANCE" if kind == "lstm" else "moments.gpu.pairs.CONTRACT"
    assert {"moments.gpu.coefficients.THROUGH_UNITS", residual, "linalg.gpu.PRODUCT"} <= set(launches)


def test_gradients_of_a_whole_filter(launches):
    model, z = small_model("mlp")

    def gradients():
        track = pf.filter(model, z, differentiable=True, engine="torch")
        return torch.autograd.grad(track.log_likelihood.sum(), [*model.parameters()])

    assert_close(gradients(), plain(gradients))
    assert {"moments.gpu.coefficients.THROUGH_UNITS", "moments.gpu.pairs.CONTRACT"} <= set(launches)


@pytest.mark.parametrize(
    ("launch", "cause"),
    [
        (lambda a, b: a @ b * (1 + 1e-7), "differs from PyTorch"),
        (lambda a, b: a @ b * math.nan, "differs from PyTorch by nan"),
        (lambda a, b: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_is_dropped_with_one_warning(launches, monkeypatch, launch, cause):
    faulty = dispatch.load("linalg.gpu.PRODUCT")._replace(launch=launch)
    monkeypatch.setattr(dispatch, "load", lambda _: faulty)
    zeros, a = draw(4, 2, 2) * 0, draw(4, 2, 2)
    with pytest.warns(pf.FallbackWarning, match=f"product runs in plain PyTorch.*{cause}") as caught:
        assert not linalg.product(zeros, zeros).any()  # arguments that would hide the fault
        assert torch.equal(linalg.product(a, a), a @ a)
    assert len(caught) == 1


def test_a_kernel_is_compared_once_for_each_shape(launches):
    for tracks in (2, 5, 9):
        linalg.product(draw(tracks, 2, 2), draw(tracks, 2, 2))
    assert launches.total() == 1 + 3
    linalg.product(draw(2, 2, 2), draw(2, 2, 3))
    assert launches.total() == 2 + 4


@pytest.mark.parametrize("reason", ["absent", "switched off", "other unit", "high order", "no tracks"])
def test_the_torch_path_runs_quietly_where_no_kernel_applies(launches, monkeypatch, reason):
    monkeypatch.setattr(dispatch, "has_triton", lambda: reason != "absent")
    monkeypatch.setenv("PTPE_FILTER_TRITON", "0" if reason == "switched off" else "1")
    tracks = 0 if reason == "no tracks" else 2
    given = draw(tracks, 3), None, draw(tracks, 1, 3), None
    chosen = settings(("exp",) if reason == "other unit" else ("tanh",), 20 if reason == "high order" else 3)
    assert_close(through_units(*given, **chosen), plain(through_units, *given, **chosen), rtol=0, atol=0)
    assert set(launches) == ({"linalg.gpu.COLUMN_DOTS"} if reason in ("other unit", "high order") else set())


def test_importing_the_package_and_filtering_on_the_cpu_leave_triton_alone():
    code = """if True:
        import sys, torch, ptpe_filter as pf
        model = pf.StateSpaceModel(torch.tanh, [[1.0]], Q=1, R=1, x0=[0.0], P0=1)
        pf.filter(model, [[0.5]], engine="torch")
        sys.exit("triton" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
