"""The core's reverse pass, against the torch engine, finite differences and exact arithmetic."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad

import ptpe_filter as pf
from ptpe_filter.errors import ModelTooLargeError
from ptpe_filter.filters import native_run, torch_run
from ptpe_filter.native.kernels import core
from tests.native.test_properties import random_problem
from tests.support import model_zoo
from tests.support.gradients import Problem, distance, track_loss, tracked, weighted_sum
from tests.support.operation_cases import CASES, MEAN
from tests.support.oracles import Stepping, close, exact_posterior, mlp, random_cov

# The slope of the variance that a unit's orders miss is a central difference, with an error of about 1e-8.
AGREEMENT = 1e-7


def engines_agree(problem, limit=AGREEMENT, **options):
    native, eager = (problem.gradients(engine=engine, **options) for engine in ("native", "torch"))
    assert distance(native, eager) < limit


def small_problem(steps=5, **given):
    net = mlp(2, 6, 6, 2, gain=2)
    parts = {"Q": 0.05 * np.eye(2), "R": [[0.2]], "x0": [0.3, -0.2], "P0": 0.3 * np.eye(2)} | given
    return Problem(pf.StateSpaceModel(lambda x: 0.7 * x + net(x), [[1, 0.5]], **parts), np.random.randn(steps, 1))


@pytest.mark.parametrize("name", model_zoo.CASES)
@pytest.mark.parametrize("method", ["ptpe", "ekf", "ukf"])
def test_every_kind_of_model_has_the_torch_engines_gradients(name, method):
    case = model_zoo.case(name)
    engines_agree(Problem(case.model, case.z, case.u, case.dt), method=method)


@settings(max_examples=settings().max_examples // 10)
@given(st.integers(0, 2**32 - 1), st.sampled_from(["ptpe", "ptpe", pf.PTPE(order=1), pf.PTPE(order=6), "monte-carlo"]))
def test_every_build_reverses_random_programs_as_torch_does(seed, method):
    model, z, u = random_problem(seed)
    model.P0 = model.P0 * [1, 20][seed % 2]  # wide enough to fail the self-check
    problem, options = Problem(model, z, u), {"method": method, "gate": 0.9}
    expected = problem.gradients(engine="torch", **options)
    for build in core.kernels():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PTPE_FILTER_BUILD", build)
            # Each engine allows for its own rounding in a unit's tail, which shows in the sixth digit of a gradient.
            assert distance(problem.gradients(engine="native", **options), expected) < 1e-5


def test_the_gradient_follows_the_self_checks_blend():
    """As the start widens, the points' weight climbs its ramps."""
    net, partly_sampled = mlp(2, 8, 8, 8, 2, unit=nn.ReLU, gain=3), 0
    for width in np.geomspace(0.02, 3, 14):
        model = pf.StateSpaceModel(net, lambda x: x[0] * x.tanh().sum() * x[1], Q=1e-3, R=1e-3, x0=[0.1, 0.2], P0=width)
        problem = Problem(model, [[0.1], [np.nan]])
        engines_agree(problem)
        partly_sampled += bool(problem.run().sampled.any())
    assert partly_sampled > 5


@pytest.mark.filterwarnings("ignore:.*substeps")
def test_continuous_time_with_a_noise_function_noisy_inputs_bounds_and_points():
    net = mlp(3, 8, 8, 2, unit=nn.ReLU, gain=4)
    f = pf.Continuous(lambda x, u: 4 * net(torch.cat([x, u], -1)).sin(), substeps=3)
    parts = {"R": 0.5, "x0": [0.1, 0.2], "P0": 0.5, "input_noise": [[0.2]], "bounds": (-0.3, [0.25, 9])}
    model = pf.StateSpaceModel(f, [[1.0, 1.0]], Q=lambda x: 0.01 + 0.1 * x * x, **parts)
    problem = Problem(model, np.random.randn(4, 1), np.random.randn(4, 1), np.full(4, 0.9))
    assert problem.run().sampled.any()
    engines_agree(problem)


class Driven(nn.Module):
    """An LSTM of the input alone, whose hidden state stays certain, and a GRU of the state."""

    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.head = nn.LSTMCell(1, 3), nn.GRUCell(2, 9), nn.Linear(12, 2)

    def forward(self, x, u, hidden=None):
        certain, uncertain = self.lstm(u, hidden and hidden[0]), self.gru(x, hidden and hidden[1])
        return x + self.head(torch.cat([certain[0], uncertain], -1)), (certain, uncertain)


@pytest.mark.parametrize("make", [Driven, lambda: Stepping(2, 20), lambda: Stepping(2, 9, num_layers=2)])
def test_recurrent_cells_and_tracks_of_different_lengths(make):
    f, lengths = make().double(), (4, 0, 2)
    model = pf.StateSpaceModel(pf.Recurrent(f), [[1.0, 0]], Q=0.1, R=0.2, x0=[0.1, 0.2], P0=1)
    z, u = ([tracked(np.random.randn(length, 1)) for length in lengths] for _ in "zu")
    inputs, found = u if make is Driven else None, []
    for engine in ("native", "torch"):
        loss = track_loss(pf.filter(model, z, inputs, differentiable=True, readings=True, engine=engine))
        found.append(torch.autograd.grad(loss, [*z, *u, *f.parameters()], materialize_grads=True))
    assert distance(*found) < AGREEMENT


@pytest.mark.parametrize("method", ["ptpe", "ekf", "ukf"])
def test_a_gradient_is_the_slope_of_the_loss(method):
    problem = small_problem()
    direction = [torch.randn_like(leaf) for leaf in problem.leaves]
    direction = [move + move.mT if move.shape == (2, 2) else move for move in direction]
    grads = problem.gradients(method=method, engine="native")
    slope = sum((grad * move).sum() for grad, move in zip(grads, direction, strict=True))
    close(slope, problem.difference(direction, method=method), 1e-6)


@pytest.mark.parametrize("unit", [torch.tanh, torch.atan, torch.erf, nn.functional.mish, torch.relu])
def test_a_variance_of_zero_has_its_one_sided_slope(unit):
    """With P0 = Q = 0, every unit and every factor of a product is certain."""

    def log_likelihood(P0, Q):
        model = pf.StateSpaceModel(
            lambda x: unit(x) * x.flip(-1), lambda x: unit(x.sum()), Q=Q, R=0.3, x0=[0.7, 0.9], P0=P0
        )
        return pf.filter(model, [[0.2], [np.nan], [0.9]], differentiable=True, engine="native").log_likelihood

    zeros, cov = [tracked(np.zeros((2, 2))) for _ in range(2)], torch.tensor(random_cov(2))
    for i, grad in enumerate(torch.autograd.grad(log_likelihood(*zeros), zeros)):
        # Both ends lie beyond zero, where a unit changes from its exact value to its fitted one.
        near, far = (log_likelihood(*(step * cov * (j == i) for j in range(2))) for step in (1e-9, 2e-9))
        close((grad * cov).sum(), (far - near) / 1e-9, 1e-4)


def test_a_layer_of_zeros_that_feeds_a_product_has_its_gradient():
    """The product's factor has no variance, and yet its covariance with the unit beside it has a slope."""
    weight = tracked(np.zeros((1, 2)))
    model = pf.StateSpaceModel(
        np.eye(2), lambda x: (x @ weight.T + 0.5) * x[..., :1] + x[..., 1:].tanh(), Q=0.1, R=0.1, x0=[0.3, 0.6], P0=1
    )
    problem = Problem(model, [[0.3], [1.0]])
    direction = [torch.randn_like(leaf) * (leaf is weight) for leaf in problem.leaves]
    method = pf.PTPE(check=False)
    slope = sum((grad * move).sum() for grad, move in zip(problem.gradients(method=method), direction, strict=True))
    close(slope, problem.difference(direction, method=method), 1e-6)


@pytest.mark.parametrize("P0", [1e8, 1e16])
def test_a_vague_start_leaves_the_gradient_its_digits(P0):
    """Two sensors read one mixture of the states. The covariance form loses as many digits as P0 has."""
    F, H, Q, R = np.array([[1, 0.7], [0.1, 0.9]]), np.array([[1, 0.3], [2, 0.6]]), np.diag([0.5, 0.25]), np.eye(2)
    z, given = np.random.randn(3, 2), [F, H, Q, R]

    def exact(parts):
        mean, cov, total = exact_posterior(*parts, [0, 1], P0 * np.eye(2), z)
        return total + mean[-1].sum() + cov[-1].sum()

    leaves = list(map(tracked, given))
    model = pf.StateSpaceModel(*leaves[:2], Q=leaves[2], R=leaves[3], x0=[0, 1], P0=P0)
    track = pf.filter(model, z, differentiable=True)
    grads = torch.autograd.grad(track.log_likelihood + track.mean[-1].sum() + track.cov[-1].sum(), leaves)
    # A move of H keeps its rows parallel, since the likelihood is as sharp as P0 is large across that.
    moves = np.random.randn(2, 2), np.outer([1, 2], np.random.randn(2)), random_cov(2), random_cov(2)
    for i, move in enumerate(moves):
        ends = [exact([part + step * move * (j == i) for j, part in enumerate(given)]) for step in (1e-6, -1e-6)]
        close((grads[i].numpy() * move).sum(), (ends[0] - ends[1]) / 2e-6, 1e-6)


def test_exact_readings_and_a_missing_reading_outside_its_domain_stay_finite():
    model = pf.StateSpaceModel(
        np.eye(2), lambda x: torch.stack([x[0], x[0], (x[1] - 99).log()]), Q=[0.0, 0.1], R=[0, 0, 1.0], x0=[0, 0], P0=1
    )
    grads = Problem(model, [[0.5, 0.5, np.nan], [0.5, np.nan, np.nan]]).gradients(engine="native")
    assert all(grad.isfinite().all() for grad in grads) and grads[0][0, 0] != 0


@pytest.mark.parametrize("name", list(CASES)[::3])
def test_the_moments_of_each_operation_have_the_torch_engines_gradients(name):
    mean, cov, found = tracked(MEAN + 0.01), tracked(random_cov(6, 0.3)), []
    for engine in ("native", "torch"):
        out = pf.propagate(CASES[name], mean, cov, method=pf.PTPE(check=False), engine=engine)
        loss = weighted_sum([out.mean, out.cov, out.cross_cov, out.jacobian, out.residual_cov])
        found.append(torch.autograd.grad(loss, [mean, cov], materialize_grads=True))
    assert distance(*found) < 10 * AGREEMENT


@pytest.mark.parametrize(("method", "spread"), [("ptpe", 0.1), ("ptpe", 0), ("ptpe", 9), ("ekf", 1), ("ukf", 1)])
def test_a_transform_has_gradients_against_its_weights_and_known_inputs(method, spread):
    net, gain, found = mlp(3, 8, 8, 2, gain=2), tracked(0.7), []
    leaves = list(map(tracked, (np.random.randn(4, 2), random_cov(2, spread), np.random.randn(4, 1))))
    for engine in ("native", "torch"):
        out = pf.propagate(
            lambda x, u: net(torch.cat([x, (gain * u).sin()], -1)), *leaves, method=method, engine=engine
        )
        loss = weighted_sum([part for part in vars(out).values() if part.is_floating_point()])
        found.append(torch.autograd.grad(loss, [*leaves, gain, *net.parameters()]))
    assert distance(*found) < AGREEMENT


def test_a_forecast_goes_back_through_the_filter_that_started_it():
    problem, found = small_problem(), []
    for engine in ("native", "torch"):
        ahead = pf.forecast(problem.model, problem.run(engine=engine).final, 4, differentiable=True, engine=engine)
        found.append(torch.autograd.grad(track_loss(ahead), problem.leaves))
    assert distance(*found) < AGREEMENT


def test_the_default_is_native_and_float32_gets_float32(monkeypatch):
    problem = small_problem()
    expected = problem.gradients(engine="torch")
    monkeypatch.setattr(torch_run, "run", None)
    track = pf.filter(problem.model, problem.z.float(), differentiable=True, readings=True)
    assert track.cov.dtype == track.final.mean.dtype == torch.float32
    assert distance(torch.autograd.grad(track_loss(track), problem.leaves), expected) < 1e-5


def test_threads_give_the_same_gradients(monkeypatch):
    problem = small_problem()
    problem.z = tracked(np.random.randn(9, 300, 1))
    problem.leaves[0] = problem.z
    alone = problem.gradients()
    monkeypatch.setattr(native_run, "thread_count", lambda: 3)
    assert distance(problem.gradients(), alone) < 1e-12


def test_second_derivatives_and_other_modes_of_autograd_still_work():
    z, net = torch.randn(3, 1).double(), mlp(1, 3, 1, gain=2)

    def run(noises, engine="auto"):
        model = pf.StateSpaceModel(net, 1, Q=noises[0], R=noises[1], x0=[0.2], P0=1)
        return pf.filter(model, z * noises[0], differentiable=True, engine=engine).mean

    def total(noises, engine="auto"):
        return run(noises, engine).square().sum()

    at, functional = torch.tensor([0.3, 0.5]).double(), torch.autograd.functional
    close(functional.hessian(total, at), functional.hessian(lambda x: total(x, "torch"), at))
    close(functional.jacobian(run, at, vectorize=True), functional.jacobian(run, at), AGREEMENT)

    model = pf.StateSpaceModel(net, 1, Q=0.3, R=0.5, x0=[0.2], P0=1)
    with forward_ad.dual_level():
        track = pf.filter(model, forward_ad.make_dual(z, torch.ones_like(z)), differentiable=True)
        slope = forward_ad.unpack_dual(track.log_likelihood).tangent
    (grad,) = torch.autograd.grad(pf.filter(model, z.requires_grad_(), differentiable=True).log_likelihood, z)
    close(slope, grad.sum(), AGREEMENT)


def test_a_gradient_is_of_the_weights_as_they_were_and_data_may_not_change():
    problem = small_problem()
    expected, loss = problem.gradients(), track_loss(problem.run())
    with torch.no_grad():
        problem.leaves[-2].mul_(2)
    problem.run()
    assert distance(torch.autograd.grad(loss, problem.leaves, retain_graph=True), expected) == 0
    with torch.no_grad():
        problem.z.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_records_go_with_the_results():
    problem, saved = small_problem(), []
    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(weakref.ref(x)) or x, lambda x: x):
            track = pf.filter(problem.model, problem.z, differentiable=True)
        largest = max(saved, key=lambda ref: 0 if ref() is None else ref().numel())
        del track
        assert largest() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"iterations": 2}, "iterations"), ({"components": 2}, "components"), ({"method": "ptpe-full"}, "ptpe-full")],
)
def test_what_only_the_torch_engine_can_reverse_is_named(options, cause):
    problem = small_problem(2)
    assert problem.run(**options).log_likelihood.requires_grad
    with pytest.raises(ValueError, match=cause):
        problem.run(engine="native", **options)


def test_the_memory_limit_counts_what_either_engine_keeps(engine, monkeypatch):
    model = pf.StateSpaceModel(pf.Recurrent(Stepping(1, 32)), 1, Q=0.1, R=0.1, x0=[0], P0=1)
    z = np.zeros((4000, 1))
    monkeypatch.setenv("PTPE_FILTER_MEMORY_GB", "0.2")
    assert pf.filter(model, z[:9], differentiable=True, engine=engine).log_likelihood.requires_grad
    with pytest.raises(ModelTooLargeError, match="the gradients for 4,000 steps"):
        pf.filter(model, z, differentiable=True, engine=engine)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_exponent_that_is_derived_from_a_weight_has_its_gradient(engine, is_frozen):
    a = nn.Parameter(torch.tensor(1.5, dtype=torch.float64), requires_grad=not is_frozen)
    model = pf.StateSpaceModel(lambda x: 0.3 * a * (1 + x * x) ** (a / 4), 1, Q=0.1, R=0.1, x0=0, P0=0.1)
    problem = Problem(model, np.random.randn(5, 1))
    direction = [torch.ones_like(leaf) * (leaf is a) for leaf in problem.leaves]
    (grad,) = torch.autograd.grad(track_loss(problem.run(engine=engine)), a)
    close(grad, problem.difference(direction), 1e-6)


def test_a_deviation_of_zero_spoils_no_gradient(engine):
    F, found = tracked([[0.9, 0.1], [0.2, 0.8]]), []
    for root in (lambda track: track.std[:, 1], lambda track: track.cov[:, 1, 1].sqrt()):
        model = pf.StateSpaceModel(F, np.eye(2), Q=0.1, R=[0, 0.1], x0=[0, 0], P0=1)
        found += torch.autograd.grad(
            root(pf.filter(model, np.ones((3, 2)), differentiable=True, engine=engine)).sum(), F
        )
    close(*found)


def test_arrays_may_be_reused_before_the_backward_pass(engine):
    gain, found = tracked(0.7), []
    for is_reused in (False, True):
        z, u = np.ones((4, 1)), np.full((4, 1), 2.0)
        model = pf.StateSpaceModel(lambda x, u: 0.5 * x + gain * u, 1, Q=0.1, R=0.1, x0=0, P0=1)
        total = pf.filter(model, z, u, differentiable=True, engine=engine).log_likelihood
        if is_reused:
            z[:], u[:] = np.nan, 0
        found += torch.autograd.grad(total, gain)
    close(*found)
