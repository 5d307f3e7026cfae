"""`fit` against a linear model's exact likelihood, written here as one joint Gaussian with no filter in it."""

import copy
import io
import sys

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from torch import nn

import ptpe_filter as pf
from ptpe_filter.learning import fitting, likelihood
from tests.support.oracles import mlp

F, H = np.array([[0.8, 0.3], [-0.2, 0.7]]), np.array([[1.0, 0.0], [0.5, 1.0]])
TRUTH = {"F": F, "H": H, "Q": np.array([[0.5, 0.2], [0.2, 0.3]]), "R": np.diag([0.2, 0.4])}
TRUTH |= {"x0": np.array([2.0, -1.0]), "P0": 0.5 * np.eye(2)}


def joint(steps, F, H, Q, R, x0, P0):
    """The mean and covariance of all the readings of a track, flattened."""
    powers = [np.eye(len(F))]
    for _ in range(steps):
        powers.append(F @ powers[-1])
    seen = np.array([*(H @ power for power in powers), 0 * H])
    lags = np.subtract.outer(np.arange(steps), np.arange(steps))
    from_noise = seen[np.where(lags >= 0, lags, -1)].transpose(0, 2, 1, 3).reshape(steps * len(H), -1)
    from_start = seen[1:-1].reshape(-1, len(F))
    cov = from_noise @ np.kron(np.eye(steps), Q) @ from_noise.T + from_start @ P0 @ from_start.T
    return from_start @ x0, cov + np.kron(np.eye(steps), R)


def exact(tracks, **changes):
    mean, cov = joint(max(map(len, tracks)), **TRUTH | changes)
    total = 0.0
    for z in tracks:
        seen = np.flatnonzero(~np.isnan(z))
        root = np.linalg.cholesky(cov[np.ix_(seen, seen)])
        white = np.linalg.solve(root, z.ravel()[seen] - mean[seen])
        total -= white @ white / 2 + np.log(np.diag(root) * np.sqrt(2 * np.pi)).sum()
    return total


def simulated(lengths, gaps=0.15, seed=0):
    rng = np.random.default_rng(seed)
    tracks = [multivariate_normal(*joint(steps, **TRUTH)).rvs(random_state=rng).reshape(steps, 2) for steps in lengths]
    return [np.where(rng.random(z.shape) < gaps, np.nan, z) for z in tracks]


def maximum(tracks, changes, start):
    result = minimize(lambda p: -exact(tracks, **changes(p)) / 100, start, tol=1e-5)
    return -100 * result.fun, changes(result.x)


def linear(**changes):
    parts = {"f": F, "h": H} | {name: TRUTH[name] for name in ("Q", "R", "x0", "P0")} | changes
    return pf.StateSpaceModel(parts.pop("f"), parts.pop("h"), **parts)


def full(p):
    return np.array([[p[0], 0], [p[1], p[2]]]) @ np.array([[p[0], p[1]], [0, p[2]]])


TRACKS = simulated([30, 12, 25, 30, 7])


@pytest.fixture(scope="module")
def scalar_maximum():
    return maximum(TRACKS, lambda p: {"Q": p[0] ** 2 * np.eye(2), "R": p[1] ** 2 * np.eye(2)}, [1.0, 1.0])


def test_full_and_diagonal_noise_reach_the_exact_maximum_on_ragged_tracks_with_gaps():
    height, best = maximum(TRACKS, lambda p: {"Q": full(p), "R": np.diag(p[3:] ** 2)}, [1, 0, 1, 1, 1])
    model = linear(Q=np.eye(2), R=[3.0, 3.0])
    history = pf.fit(model, TRACKS)
    assert history[0] == pytest.approx(exact(TRACKS, Q=np.eye(2), R=3 * np.eye(2)))
    assert history[-1] == pytest.approx(height, abs=2e-3)
    assert (np.diff(history) >= 0).all()
    assert pf.filter(model, TRACKS).log_likelihood.sum() == pytest.approx(history[-1], abs=1e-9)
    np.testing.assert_allclose(model.Q, best["Q"], atol=5e-3)
    np.testing.assert_allclose(model.R, best["R"], atol=5e-3)
    assert model.R[0, 1] == 0


@pytest.mark.parametrize(
    ("method", "Q", "R"),
    [
        ("ptpe", 1e-14, 1),
        ("ekf", 1, 1e-14),
        ("ukf", 1e-9, 1e-9),
        ("ckf", 1e9, 1e-3),
        (pf.MonteCarlo(samples=8), 1, 1e9),
    ],
)
def test_every_method_finds_the_scalar_maximum_from_a_wild_start(scalar_maximum, method, Q, R):
    model = linear(Q=Q, R=R)
    assert pf.fit(model, TRACKS, method=method)[-1] == pytest.approx(scalar_maximum[0], abs=2e-3)
    for name in "QR":
        np.testing.assert_allclose(getattr(model, name), scalar_maximum[1][name], rtol=0.02)


def test_forms_survive_a_second_fit_and_an_edit_in_place_widens_them():
    model = linear(Q=1.0, R=[1.0, 1.0])
    for _ in range(2):
        pf.fit(model, TRACKS, epochs=2)
    assert model.Q[0, 0] == model.Q[1, 1]
    assert model.R[0, 0] != model.R[1, 1]
    assert model.Q[0, 1] == model.R[0, 1] == 0
    model.Q[0, 0] = 5
    pf.fit(model, TRACKS, learn="Q", epochs=2)
    assert model.Q[0, 0] != model.Q[1, 1]
    assert model.Q[0, 1] == 0


def test_a_zero_variance_stays_zero_and_a_singular_matrix_can_leave_the_boundary():
    model = linear(Q=np.diag([0.0, 1.0]))
    pf.fit(model, TRACKS, learn="Q")
    assert not model.Q[0].any()
    height, _ = maximum(TRACKS, lambda p: {"Q": full(p)}, [1, 0, 1])
    assert pf.fit(linear(Q=np.ones((2, 2))), TRACKS, learn="Q")[-1] == pytest.approx(height, abs=2e-3)


def test_the_start_is_the_mean_and_covariance_of_exact_first_readings():
    z = np.random.default_rng(1).normal(size=(40, 1, 2)) @ [[2.0, 1.0], [0.0, 0.5]] + [5, -3]
    model = pf.StateSpaceModel(np.eye(2), np.eye(2), Q=0, R=0, x0=[0, 0], P0=np.eye(2))
    pf.fit(model, z, learn=["x0", "P0"])
    np.testing.assert_allclose(model.x0, z.mean((0, 1)), atol=0.01)
    np.testing.assert_allclose(model.P0, np.cov(z[:, 0].T, bias=True), rtol=0.01)
    assert isinstance(pf.KalmanFilter(model).x, np.ndarray)


def test_each_track_learns_its_own_start_and_noise():
    z = np.random.default_rng(2).normal([[[1.0]], [[-4.0]], [[9.0]]], [[[1.0]], [[0.1]], [[3.0]]], (3, 30, 1))
    model = pf.StateSpaceModel([[1.0]], [[1.0]], Q=0, R=np.ones((3, 1, 1)), x0=np.zeros((3, 1)), P0=0)
    pf.fit(model, z, learn=["x0", "R"])
    np.testing.assert_allclose(model.x0, z.mean(1), atol=0.02)
    np.testing.assert_allclose(model.R[..., 0], z.var(1), rtol=0.02)


@pytest.mark.parametrize("units", [1.0, 1e5])
def test_a_matrix_reaches_the_exact_maximum_in_any_units(units):
    height, best = maximum(TRACKS, lambda p: {"F": p.reshape(2, 2)}, F.ravel())
    scale = np.array([units, 1 / units])
    square = np.outer(scale, scale)
    guess = np.array([[0.5, 0.1], [0.1, 0.5]]) * scale[:, None] / scale
    model = linear(f=guess, h=H / scale, Q=TRUTH["Q"] * square, x0=TRUTH["x0"] * scale, P0=TRUTH["P0"] * square)
    before = model.f
    assert pf.fit(model, TRACKS, learn="f")[-1] == pytest.approx(height, abs=2e-3)
    np.testing.assert_allclose(model.f.numpy() / scale[:, None] * scale, best["F"], atol=3e-3)
    np.testing.assert_array_equal(before, guess)


@pytest.mark.parametrize("start", [0.0, 1e-9, -1e3])
def test_a_weight_finds_its_size_from_any_start(start):
    weight = nn.Parameter(torch.tensor([start], dtype=torch.float64))
    model = pf.StateSpaceModel([[1.0]], lambda x: x + weight, Q=0, R=1.0, x0=[0.0], P0=0)
    pf.fit(model, [[40.0], [44.0]], learn="h")
    assert weight.item() == pytest.approx(42, abs=0.02)


def test_a_saturated_unit_does_not_run_away_or_stall_the_others():
    bias, gain = (nn.Parameter(torch.tensor([value], dtype=torch.float64)) for value in (6.0, 0.1))
    u = np.linspace(-1, 1, 20)
    model = pf.StateSpaceModel([[1.0]], lambda x, u: x + bias.tanh() + gain * u, Q=0, R=0.01, x0=[0.0], P0=0)
    pf.fit(model, 0.5 + 3 * u, u, learn="h")
    assert (bias.item(), gain.item()) == pytest.approx((np.arctanh(0.5), 3), abs=0.01)


def test_named_sensors_are_learned_together_or_one_by_one():
    z = {"a": [track[:, :1] for track in TRACKS], "b": [track[:, 1:] for track in TRACKS]}
    model = linear(h={"a": H[:1], "b": H[1:]}, R={"a": 0.2, "b": 9.0})
    _, best = maximum(TRACKS, lambda p: {"R": np.diag([0.2, p[0] ** 2])}, [1.0])
    pf.fit(model, z, learn=['R["b"]'])
    assert model.R["a"] == 0.2
    assert model.R["b"].item() == pytest.approx(best["R"][1, 1], rel=0.01)
    height, _ = maximum(TRACKS, lambda p: {"R": np.diag(p**2)}, [1.0, 1.0])
    assert pf.fit(model, z, learn="R")[-1] == pytest.approx(height, abs=2e-3)


def test_a_closure_and_the_noise_density_match_weighted_least_squares_under_uneven_steps():
    rng = np.random.default_rng(3)
    u, dt = rng.normal(size=60), rng.uniform(0.1, 2, 60)
    changes = 1.5 * u * dt + np.sqrt(0.3 * dt) * rng.normal(size=60)
    gain = nn.Parameter(torch.tensor([0.2]))
    model = pf.StateSpaceModel(pf.Continuous(lambda x, u: 0 * x + gain * u), [[1.0]], Q=1.0, R=0, x0=[0.0], P0=0)
    pf.fit(model, changes.cumsum(), u, dt=dt, learn=["f", "Q"])
    slope = (u * changes).sum() / (u * u * dt).sum()
    assert gain.item() == pytest.approx(slope, abs=2e-3)
    assert model.Q.item() == pytest.approx(np.mean((changes - slope * u * dt) ** 2 / dt), rel=0.01)


def test_the_weights_of_a_noise_function_and_the_callers_own_tensor_are_learned(scalar_maximum):
    level, R = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (0.0, 1.0))
    pf.fit(linear(Q=lambda x: level.exp(), R=R), TRACKS)
    assert level.exp().item() == pytest.approx(scalar_maximum[1]["Q"][0, 0], rel=0.02)
    assert R.item() == pytest.approx(scalar_maximum[1]["R"][0, 0], rel=0.02)
    assert level.grad is R.grad is None


def test_one_tensor_given_as_both_q_and_r_becomes_two(scalar_maximum):
    both = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    model = linear(Q=both, R=both)
    pf.fit(model, TRACKS)
    assert exact(TRACKS, Q=model.Q.numpy(), R=model.R.numpy()) == pytest.approx(scalar_maximum[0], abs=2e-3)


def test_numpy_code_is_fitted_by_differences():
    z = np.random.default_rng(4).normal(0, 2, (50, 1, 1))
    model = pf.StateSpaceModel(lambda x: torch.from_numpy(0 * x.numpy()), [[1.0]], Q=1.0, R=0, x0=[0.0], P0=1)
    pf.fit(model, z, learn="Q", method="ukf")
    assert model.Q.item() == pytest.approx(np.mean(z**2), rel=0.01)


class Echo(nn.Module):
    """A linear model whose second state is hidden."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.tensor([[0.9, 0.3], [-0.1, 0.9]], dtype=torch.float64))

    def forward(self, x, hidden):
        return (torch.cat([x, hidden], -1) @ self.matrix.T).split(1, -1)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("windows", [2, 64])
def test_the_gradient_through_windows_and_blocks_is_that_of_the_exact_likelihood(monkeypatch, recurrent, windows):
    tracks, hidden = simulated([11, 4, 7]), nn.Parameter(torch.tensor([[-1.0]], dtype=torch.float64))
    if recurrent:
        tracks = [z[:, :1] for z in tracks]
        model = pf.StateSpaceModel(pf.Recurrent(Echo(), hidden), [[1.0]], Q=0.1, R=2.0, x0=[2.0], P0=0.5)
    else:
        model = linear(f=Echo().matrix.detach(), Q=0.1, R=2.0)

    def truth(p):
        q, r = 0.1 * np.exp(2 * p[0]), 2 if recurrent else 2 * np.exp(2 * p[1])
        if recurrent:
            parts = {"x0": p[1:3], "F": p[3:].reshape(2, 2), "Q": np.diag([q, 0]), "P0": np.diag([0.5, 0])}
            return exact(tracks, H=H[:1], R=r * np.eye(1), **parts)
        return exact(tracks, Q=q * np.eye(2), R=r * np.eye(2), F=p[2:].reshape(2, 2))

    found = {}

    def measure(search, *_, **__):
        found["point"] = point = search.parameters.origin
        found["gradient"] = search.likelihood.gradient(point, search.likelihood.run(point))
        found["blocks"] = len(search.likelihood.blocks)
        return True

    monkeypatch.setattr(fitting, "_EXACT_WINDOWS", windows)
    monkeypatch.setattr(fitting, "converge", measure)
    history = pf.fit(model, tracks, learn=["Q", "x0" if recurrent else "R", "f"], optimiser="lbfgs", window=3)
    point = found["point"].numpy()
    assert history[0] == pytest.approx(truth(point))
    assert (found["blocks"] > 1) == (windows == 2)
    slopes = [(truth(point + step) - truth(point - step)) / 2e-6 for step in 1e-6 * np.eye(len(point))]
    np.testing.assert_allclose(found["gradient"], slopes, rtol=1e-4, atol=1e-6)


def test_autograd_reaches_the_same_maximum_as_differences(scalar_maximum):
    assert pf.fit(linear(Q=1.0, R=1.0), TRACKS, optimiser="lbfgs", window=4)[-1] == pytest.approx(
        scalar_maximum[0], abs=2e-3
    )


def test_adam_nears_the_exact_maximum_over_several_blocks(monkeypatch):
    height, _ = maximum(TRACKS, lambda p: {"F": p[:4].reshape(2, 2), "R": p[4] ** 2 * np.eye(2)}, [*F.ravel(), 1])
    monkeypatch.setattr(fitting, "_ADAM_WINDOWS", 20)
    model = linear(f=0.3 * np.eye(2), R=30.0)
    history = pf.fit(model, TRACKS, learn=["f", "R"], learning_rate=0.05, epochs=20, window=3)
    assert len(history) == 21
    assert height - 1 < history.max() <= height + 1e-3
    assert pf.filter(model, TRACKS).log_likelihood.sum() == pytest.approx(history.max())


def test_a_network_learns_a_sensor_from_noisy_readings_and_is_left_as_it_was_flagged():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 40), nn.Tanh(), nn.Linear(40, 1)).requires_grad_(False)
    rng = np.random.default_rng(5)
    u = rng.uniform(-2, 2, (300, 1, 1))
    z = np.sin(1.5 * u) + 0.1 * rng.normal(size=u.shape)
    model = pf.StateSpaceModel(lambda x, u: 0 * x + u, net, Q=1e-4, R=1.0, x0=[0.0], P0=1)
    with torch.inference_mode():
        pf.fit(model, z, u, learn=["h", "R"], epochs=80, learning_rate=0.05)
    grid = torch.linspace(-1.8, 1.8, 20)[:, None]
    assert (net(grid) - torch.sin(1.5 * grid)).abs().max() < 0.1
    assert 0.007 < model.R.item() < 0.015
    assert not any(p.requires_grad or p.grad is not None or p.dtype != torch.float32 for p in net.parameters())
    assert not any(b.requires_grad or b.is_inference() for b in model.buffers())


def test_only_unfrozen_weights_move_and_their_old_gradients_stay():
    net = nn.Linear(2, 2)
    net.bias.requires_grad_(False)
    net.weight.grad, before = torch.ones(2, 2), copy.deepcopy(net)
    pf.fit(linear(f=net), TRACKS, learn="f", optimiser="adam", epochs=3, window=2)
    assert torch.equal(net.bias, before.bias)
    assert not torch.equal(net.weight, before.weight)
    assert (net.weight.grad == 1).all()
    assert (net.weight.requires_grad, net.bias.requires_grad) == (True, False)


def test_a_long_log_is_never_filtered_whole(monkeypatch):
    z, sizes, real = np.random.default_rng(6).normal(0, 2, (3000, 1)), [], likelihood.try_problem

    def spy(problem, options):
        sizes.append(sum(problem.readings.track_lengths))
        return real(problem, options)

    monkeypatch.setattr(likelihood, "_RESULT_BYTES", 2e5)
    monkeypatch.setattr(likelihood, "try_problem", spy)
    model = pf.StateSpaceModel([[0.5]], [[1.0]], Q=1.0, R=1.0, x0=[0.0], P0=1)
    history = pf.fit(model, z, learn="R", epochs=2)
    assert max(sizes) < 1000
    assert history[-1] == pytest.approx(pf.filter(model, z).log_likelihood)


@pytest.mark.parametrize("optimiser", ["scoring", "adam"])
@pytest.mark.parametrize("trouble", [KeyboardInterrupt, RuntimeError])
def test_an_interrupt_or_an_error_keeps_the_best_model(monkeypatch, optimiser, trouble):
    heights, real = [], likelihood.Likelihood.run

    def run(self, vector):
        result = real(self, vector)
        if len(heights) == 6:
            raise trouble
        heights.append(result.total)
        return result

    monkeypatch.setattr(likelihood.Likelihood, "run", run)
    model = linear(f=0.3 * np.eye(2), R=5.0)
    with pytest.raises(trouble):
        pf.fit(model, TRACKS, learn=["f", "R"], optimiser=optimiser, window=2)
    assert max(heights) > heights[0]
    assert exact(TRACKS, F=model.f.numpy(), R=model.R.numpy()) == pytest.approx(max(heights))
    assert not model.f.requires_grad


@pytest.mark.parametrize("options", [{}, {"optimiser": "lbfgs"}, {"learning_rate": 3.0, "epochs": 40}])
def test_steps_that_break_the_filter_are_taken_back(options):
    weight = nn.Parameter(torch.tensor([1.0], dtype=torch.float64))
    model = pf.StateSpaceModel([[1.0]], lambda x: x + weight.sqrt(), Q=0, R=1e-2, x0=[0.0], P0=0)
    pf.fit(model, np.full((5, 1, 1), 0.3), learn="h", **options)
    assert weight.item() == pytest.approx(0.09, abs=0.02)


def test_the_bar_shows_only_on_a_terminal(monkeypatch):
    for terminal in (False, True):
        stream = io.StringIO()
        stream.isatty = lambda answer=terminal: answer
        monkeypatch.setattr(sys, "stderr", stream)
        pf.fit(linear(), TRACKS, learn="R", epochs=1)
        assert ("log-likelihood" in stream.getvalue()) == terminal


def test_running_out_of_default_epochs_warns(monkeypatch):
    monkeypatch.setattr(fitting, "_UPDATES", 1)
    with pytest.warns(RuntimeWarning, match="still improving"):
        pf.fit(linear(Q=50.0), TRACKS)


@pytest.mark.parametrize(
    ("parts", "arguments", "message"),
    [
        ({}, {"learn": ["S"]}, "learn"),
        ({}, {"learn": []}, "learn"),
        ({}, {"learn": None}, "learn"),
        ({}, {"epochs": 0}, "epochs"),
        ({}, {"window": 1.5}, "window"),
        ({}, {"learning_rate": np.nan}, "learning_rate"),
        ({}, {"learning_rate": 0.1, "optimiser": "lbfgs"}, "learning_rate"),
        ({}, {"optimiser": "sgd"}, "optimiser"),
        ({}, {"method": "best"}, "method"),
        ({}, {"gate": 3}, "gate must be a probability"),
        ({}, {"z": np.full((5, 2), np.nan)}, "no readings"),
        ({}, {"z": np.zeros((0, 2))}, "no readings"),
        ({}, {"z": np.zeros((5, 3))}, "z must have shape"),
        ({}, {"z": [[np.inf, 0]]}, "z must be finite"),
        ({}, {"z": np.zeros((5, 2)), "u": np.zeros((4, 1))}, "u must have shape"),
        ({"Q": 0}, {}, "Q is zero"),
        ({"f": lambda x: x}, {"learn": "f"}, "f has no weights"),
        ({"f": 1e200 * F}, {"learn": ["f", "Q"]}, "at step"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(parts, arguments, message):
    model = linear(**parts)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        pf.fit(model, **{"z": TRACKS} | arguments)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize("guess", [1e-4, 100])
def test_a_gate_gives_the_fit_without_the_outliers(guess, monkeypatch):
    monkeypatch.setattr(likelihood, "_RESULT_BYTES", 2e5)  # several blocks

    def model(Q, R):
        return pf.StateSpaceModel(0.9, {"a": 1, "b": 2}, Q=Q, R={"a": R, "b": R}, x0=[0], P0=1)

    _, z = pf.simulate(model(0.1, 0.2), 300, runs=2, seed=0)
    dirty, clean = z["a"].copy(), z["a"].copy()
    dirty[:, 7::30, 0], clean[:, 7::30] = np.geomspace(20, 2000, 10), np.nan
    gated, expected = model(guess, guess), model(0.1, 0.2)
    for each, a, options in ((gated, dirty, {"gate": 1 - 1e-6}), (expected, clean, {})):
        each.best = pf.fit(each, {"a": [a[0], a[1, :170]], "b": [z["b"][0], z["b"][1, :170]]}, **options).max()
    assert gated.best == pytest.approx(expected.best, abs=0.02)
    assert gated.R["a"].item() == pytest.approx(0.2, rel=0.2)


def test_a_sensor_without_weights_is_passed_over_unless_it_is_named():
    gain = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
    model = pf.StateSpaceModel(1, {"a": lambda x: gain * x, "b": torch.sin}, Q=0, R=1, x0=[2], P0=0)
    z = {"a": np.full((5, 1), 6.0), "b": np.zeros((5, 1))}
    pf.fit(model, z, learn="h")
    assert gain.item() == pytest.approx(3, abs=0.02)
    with pytest.raises(ValueError, match=r"h\['b'\] has no weights"):
        pf.fit(model, z, learn=["h", "h['b']"])


def test_an_impossible_reading_is_named_and_a_gate_leaves_it_out(monkeypatch):
    monkeypatch.setattr(likelihood, "_RESULT_BYTES", 2e4)  # several blocks

    def model():
        return pf.StateSpaceModel(1, {"noisy": 1, "exact": 1}, Q=0, R={"noisy": 1, "exact": 0}, x0=[2], P0=0)

    z = {"noisy": np.random.default_rng(7).normal(2, 0.5, (2, 90, 1)), "exact": np.full((2, 90, 1), 2.0)}
    z["exact"][1, 70] = 3
    with pytest.raises(pf.FilterError, match=r"z\['exact'\] is outside") as caught:
        pf.fit(model(), z, learn="R['noisy']")
    assert (caught.value.step, caught.value.track) == (70, (1,))
    history = pf.fit(gated := model(), z, learn="R['noisy']", gate=1 - 1e-9)
    assert gated.R["noisy"].item() == pytest.approx(np.mean((z["noisy"] - 2) ** 2), rel=0.01)
    assert history[-1] == pytest.approx(pf.filter(gated, z, gate=1 - 1e-9).log_likelihood.sum())


def test_a_failure_in_a_later_block_names_its_place_in_the_log(monkeypatch):
    monkeypatch.setattr(likelihood, "_RESULT_BYTES", 2e4)
    u = np.ones((2, 3, 90, 1))
    u[1, 2, 70] = -1
    model = pf.StateSpaceModel(lambda x, u: x + u.sqrt(), 1, Q=1, R=1, x0=[0], P0=1)
    with pytest.raises(pf.FilterError) as caught:
        pf.fit(model, np.zeros_like(u), u)
    assert (caught.value.step, caught.value.track) == (70, (1, 2))


def test_the_model_is_not_run_again_for_each_evaluation():
    gain, calls = nn.Parameter(torch.tensor(0.2, dtype=torch.float64)), []

    def count(epochs):
        calls.clear()
        gain.detach().fill_(0.2)
        pf.fit(linear(f=lambda x: calls.append(1) or gain * x.tanh()), TRACKS, learn=["f", "Q"], epochs=epochs)
        return len(calls)

    assert count(1) == count(5)


def test_a_function_that_branches_on_a_weight_is_followed_across_the_branch():
    weight = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
    model = pf.StateSpaceModel(1, lambda x: x + (weight if weight > 0 else 3 * weight), Q=0, R=1, x0=[0], P0=0)
    history = pf.fit(model, np.full((50, 1), -6.0), learn="h")
    assert weight.item() == pytest.approx(-2, abs=0.01)
    assert history[-1] == pytest.approx(pf.filter(model, np.full((50, 1), -6.0)).log_likelihood)


def test_each_track_may_have_its_own_input_noise_and_inputs_may_come_from_inference_mode():
    noise = np.array([0.1, 2])[:, None, None]
    model = pf.StateSpaceModel(pf.Continuous(lambda x, u: u - x), 1, Q=1, R=1, x0=[0], P0=1, input_noise=noise)
    with torch.inference_mode():
        z, u, dt = (torch.rand(shape, dtype=torch.float64) for shape in ((2, 4, 1), (1, 1), ()))
    history = pf.fit(model, z, u, dt=dt, optimiser="lbfgs", epochs=1)
    assert history[-1] == pytest.approx(pf.filter(model, z, u, dt=dt).log_likelihood.sum().item())


def test_the_default_for_many_weights_finds_the_noise_of_the_readings():
    """Unchecked, R falls to zero while f is still poor, and f then learns to predict from readings taken as exact."""
    u, x = np.repeat(np.random.randn(200, 1), 4, 0), np.zeros((800, 2))
    for t in range(1, 800):
        rate = x[t - 1, 1] + 0.2 * (u[t, 0] - 3 * np.sin(x[t - 1, 0]) - 0.8 * x[t - 1, 1])
        x[t] = x[t - 1, 0] + 0.2 * rate, rate
    net, z = mlp(3, 17, 2), x + np.random.normal(0, 0.03, x.shape)
    model = pf.StateSpaceModel(lambda x, u: x + net(torch.cat([x, u], -1)), np.eye(2), Q=0.01, R=0.01, x0=[0, 0], P0=1)
    pf.fit(model, z, u, learn=["f", "Q", "R"], epochs=200)
    assert model.R[0, 0].sqrt().item() == pytest.approx(0.03, rel=0.1)
    assert np.std(pf.filter(model, z, u).mean - x) < 0.015


def test_the_default_stops_short_of_fitting_the_noise_with_more_weights_than_readings():
    true = pf.StateSpaceModel(lambda x, u: 0.8 * x + u.tanh(), 1, Q=0.01, R=0.02, x0=[0], P0=0.1)
    u = np.random.randn(2, 150, 1)
    net, z = mlp(2, 24, 24, 1), pf.simulate(true, u=u, seed=0).z
    model = pf.StateSpaceModel(lambda x, u: net(torch.cat([x, u], -1)), 1, Q=0.1, R=0.1, x0=[0], P0=0.1)
    pf.fit(model, z[0], u[0], learn=["f", "Q", "R"])
    fitted, best = (pf.filter(each, z[1], u[1]).log_likelihood / 150 for each in (model, true))
    assert fitted > best - 0.25
