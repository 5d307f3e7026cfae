"""Noise through the substeps of `Continuous` dynamics, against Van Loan's formula, closed forms and sampling."""

import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.linalg import expm

import ptpe_filter as pf
from tests.support.oracles import close, exact_posterior

pytestmark = pytest.mark.filterwarnings("error:.*substeps")
both_engines = pytest.mark.parametrize("engine", ["native", "torch"])

NAN, H, X0 = np.nan, np.array([[1.0, 0]]), np.array([1.0, -1])
SPRING, STIFF = np.array([[0, 1], [-4, -0.4]]), np.array([[-1.0, 1], [0, -50]])
RATE = np.array([[0.2, 0.1], [0.1, 1]])
RANDOM = np.random.default_rng(0)
Z, U = RANDOM.normal(size=(2, 4, 1))


def van_loan(A, Q, dt):
    """Φ and ∫ Φ Q Φᵀ ds, over a short piece that is then doubled, which keeps the digits of a stiff A."""
    n = len(A)
    block = expm(np.block([[-A, Q], [0 * A, A.T]]) * dt / 256)
    transition = block[n:, n:].T
    noise = transition @ block[:n, n:]
    for _ in range(8):
        transition, noise = transition @ transition, transition @ noise @ transition.T + noise
    return transition, noise


def linear(A):
    return lambda x: x @ torch.tensor(A).T + 0 * x[..., :1].tanh()  # so that each method really runs


def model(derivative, substeps, **changes):
    settings = {"h": H, "Q": RATE, "R": 0.5, "x0": X0, "P0": 0} | changes
    return pf.StateSpaceModel(pf.Continuous(derivative, substeps=substeps), **settings)


def scalar(derivative, substeps=1, **changes):
    return model(derivative, substeps, **{"h": 1, "Q": 0, "x0": [1.0], "P0": 0.01} | changes)


def predicted(built, dt, u=None, **options):
    track = pf.filter(built, [[NAN]], u, dt=dt, **options)
    return track.mean[0], track.cov[0]


def swing(x):
    return torch.stack([x[..., 1], -x[..., 0].sin()], -1)


# Noise


@pytest.mark.parametrize(
    ("A", "counts", "engine"), [(SPRING, (8, 16), "native"), (SPRING, (8, 16), "torch"), (STIFF, (100, 200), "native")]
)
def test_the_noise_approaches_van_loans_at_third_order(A, counts, engine):
    expected = van_loan(A, RATE, 1.0)[1]
    errors = [abs(predicted(model(linear(A), n), 1.0, engine=engine)[1] / expected - 1).max() for n in counts]
    assert errors[0] < 0.02 and errors[1] < errors[0] / 6


@both_engines
@pytest.mark.parametrize("method", ["ptpe", "ekf", "ukf"])
def test_one_substep_is_exact_for_a_constant_velocity(method, engine):
    built = model(linear(np.eye(2, k=1)), 1, Q=[0, 1])
    close(predicted(built, 10.0, method=method, engine=engine)[1], [[1000 / 3, 50], [50, 10]])


@both_engines
def test_a_noise_function_follows_the_state_and_sees_the_whole_dt(engine):
    """With x = exp(−s) and Q = x² dt, the variance is dt² exp(−2 dt)."""
    built = scalar(lambda x: -x, 32, Q=lambda x, dt: x * x * dt, P0=0)
    assert_allclose(predicted(built, 2.0, engine=engine)[1], [[4 * np.exp(-4)]], rtol=0.005)


@both_engines
def test_a_noise_function_is_only_asked_within_the_bounds(engine):
    built = scalar(lambda x: 0 * x - 1, 4, Q=lambda x: 0.01 * x, bounds=(0, None))
    close(predicted(built, 2.0, engine=engine)[0], [0])


@both_engines
def test_the_error_in_u_lasts_for_the_whole_step(engine):
    built = scalar(lambda x, u: u - x, 20, P0=0, input_noise=0.3)
    assert_allclose(predicted(built, 2.0, [[1.0]], engine=engine)[1], [[0.3 * (1 - np.exp(-2)) ** 2]], rtol=1e-5)


@both_engines
@pytest.mark.parametrize("options", [{}, {"method": "ukf"}, {"iterations": 2}, {"components": 2}])
def test_filters_and_smoothers_give_the_exact_posterior(options, engine):
    transition, noise = van_loan(SPRING, RATE, 0.3)
    built = model(linear(SPRING), 6, Q=5.0, P0=1)
    for call in (pf.filter, pf.smooth):
        mean, cov, _ = exact_posterior(
            F=transition, H=H, Q=noise, R=0.5, x0=X0, P0=np.eye(2), z=Z, smooth=call is pf.smooth
        )
        track = call(built, Z, dt=0.3, Q=np.stack([RATE] * len(Z)), engine=engine, **options)
        close(track.mean, mean, atol=1e-4), close(track.cov, cov, atol=1e-4)
    kf = pf.KalmanFilter(built, engine=engine, lag=len(Z), **options)
    for z in Z:
        kf.predict(dt=0.3, Q=RATE)
        kf.update(z)
    close(kf.smoothed().mean, mean, atol=1e-4)


@both_engines
@pytest.mark.parametrize("substeps", [1, 16])
def test_more_substeps_do_not_lose_the_variance_that_curvature_adds(substeps, engine):
    """Over a time of 1, x₀ gains x₁², which has the mean 1 and the variance 2."""
    built = model(lambda x: torch.stack([x[1] ** 2, 0 * x[0]]), substeps, Q=0, x0=[0, 0], P0=[0, 1])
    mean, cov = predicted(built, 1.0, engine=engine)
    close(mean, [1, 0]), close(cov, [[2, 0], [0, 1]], atol=1e-5)


@both_engines
def test_noise_feels_the_nonlinearity_within_a_long_step(engine):
    """dx = −x³ dt + dw settles at a density ∝ exp(−x⁴ / 2), whose variance is 0.478."""
    _, cov = predicted(scalar(lambda x: -(x**3), 60, Q=1, x0=[0.0]), 3.0, engine=engine)
    assert_allclose(cov, [[0.478]], rtol=0.1)


@pytest.mark.parametrize("options", [{}, {"method": "ekf"}, {"method": "ukf"}, {"iterations": 3}, {"components": 2}])
def test_the_engines_agree_on_a_nonlinear_model(options):
    built = model(
        lambda x, u: swing(x) + u * x.cos(),
        3,
        Q=lambda x: 0.05 + 0.1 * x * x,
        P0=0.3,
        input_noise=0.1,
        state_angles=[0],
    )
    native, other = (pf.smooth(built, Z, U, dt=0.4, engine=engine, **options) for engine in ("native", "torch"))
    close(native.mean, other.mean, atol=1e-6), close(native.cov, other.cov, atol=1e-6)


def test_a_function_that_is_not_captured_passes_its_noise_too():
    built = model(lambda x: SPRING @ np.asarray(x), 8, P0=1e-12)
    assert_allclose(predicted(built, 1.0, method="ukf")[1], van_loan(SPRING, RATE, 1.0)[1], rtol=0.02)


def test_gradients_pass_through_the_substeps(engine):
    def log_likelihood(gain, Q):
        built = model(lambda x: gain * swing(x), 3, Q=Q, P0=0.1)
        return pf.filter(built, Z[:2], dt=0.5, differentiable=True, engine=engine).log_likelihood

    given = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (1.2, [0.1, 0.3])]
    assert torch.autograd.gradcheck(log_likelihood, given, fast_mode=True)


def test_simulated_noise_is_the_filters():
    built = model(linear(SPRING), 3, P0=0.1)
    x = pf.simulate(built, 1, dt=0.9, runs=40_000, seed=0).x[:, 0]
    mean, cov = predicted(built, 0.9)
    close(x.mean(0), mean, atol=0.015), close(np.cov(x.T), cov, atol=0.015)


def test_fit_finds_the_rate_behind_long_steps():
    transition, noise = van_loan(-np.eye(1), np.eye(1), 2.0)
    z = [np.zeros(1)]
    for draw in np.random.default_rng(1).normal(size=(2000, 1)):
        z.append(transition @ z[-1] + np.sqrt(noise[0]) * draw)
    built = scalar(lambda x: -x, 8, Q=0.3, R=1e-6, x0=[0.0])
    pf.fit(built, np.array(z), dt=2.0, learn="Q")
    assert_allclose(built.Q, [[1]], rtol=0.1)


def test_a_saved_model_keeps_its_substeps_and_can_take_more(tmp_path):
    built, x = model(swing, 3, P0=0.1), torch.tensor(X0)
    pf.save(built, tmp_path / "model")
    loaded = pf.load(tmp_path / "model")
    for substeps in (3, 7):
        close(predicted(loaded, 1.0)[1], predicted(model(swing, substeps, P0=0.1), 1.0)[1])
        close(loaded.f(x, dt=1.0), pf.Continuous(swing, substeps=substeps)(x, dt=1.0))
        loaded.f.substeps = 7


def test_a_subclass_with_a_forward_of_its_own_runs_whole(tmp_path):
    class Shifted(pf.Continuous):
        def forward(self, x, *, dt):
            return super().forward(x, dt=dt) + 1

    built = pf.StateSpaceModel(Shifted(lambda x: 0 * x, substeps=4), 1, Q=3, R=1, x0=[0], P0=0)
    pf.save(built, tmp_path / "model")  # which then holds a whole step, as a file of version 1 does
    for each in (built, pf.load(tmp_path / "model")):
        mean, cov = predicted(each, 2.0)
        close(mean, [1]), close(cov, [[6]])


# Steps that are too long

TOO_LONG = {
    "decay": (scalar(lambda x: -x), 5.0),
    "at rest, where only the variance is wrong": (scalar(lambda x: -x, x0=[0.0], P0=0, Q=1), 5.0),
    "where Runge-Kutta stands still": (scalar(lambda x: -x), 2.7853),
    "stable, with a settled variance that is wrong": (scalar(lambda x: -x, 40, x0=[0.0], Q=1), 100.0),
    "a phase that slips a little in each substep": (
        model(linear(np.array([[0.0, 1], [-1, 0]])), 60, Q=0, P0=1e-4),
        60.0,
    ),
    "a clock that drives a fast wave": (model(lambda x: torch.stack([x[1].cos(), 1 + 0 * x[1]]), 1, Q=0, P0=1e-6), 9.0),
}


@both_engines
@pytest.mark.parametrize("method", ["ptpe", "ekf"])
@pytest.mark.parametrize("name", TOO_LONG)
def test_a_step_that_is_too_long_gets_a_warning(name, method, engine):
    with pytest.warns(RuntimeWarning, match="substeps"):
        predicted(*TOO_LONG[name], method=method, engine=engine)


@both_engines
def test_so_does_one_that_is_too_long_only_away_from_the_mean(engine):
    built = scalar(lambda x: -(x**3), x0=[0.0], P0=1)
    predicted(built, 0.5, method="ekf", engine=engine)
    with pytest.warns(RuntimeWarning, match="substeps"):
        predicted(built, 0.5, engine=engine)


@both_engines
@pytest.mark.parametrize("options", [{}, {"components": 2}, {"iterations": 2}])
def test_the_warning_names_the_step_and_the_track(options, engine):
    dt = np.full((3, 4), 0.1)
    dt[0, 3] = dt[1, 2] = 5  # the first track has ended by then
    with pytest.warns(RuntimeWarning, match="at step 2 in track 1.*substeps"):
        pf.smooth(scalar(linear(-np.eye(1))), [Z[:2], Z, Z], dt=dt, engine=engine, **options)


@both_engines
def test_an_online_filter_warns_once_and_takes_more_substeps_at_once(engine):
    built = scalar(lambda x: -x)
    kf = pf.KalmanFilter(built, engine=engine)
    kf.predict(dt=0.0), kf.predict(dt=0.1)
    with pytest.warns(RuntimeWarning, match="substeps"):
        kf.predict(dt=5.0)
    kf.predict(dt=5.0)
    built.f.substeps, kf.x = 20, [1.0]
    kf.predict(dt=5.0)
    close(kf.x, [np.exp(-5)], atol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda built: pf.simulate(built, 3, dt=5.0),
        lambda built: pf.forecast(built, steps=3, dt=5.0),
        lambda built: pf.fit(built, Z, dt=5.0, learn="R"),
        lambda built: pf.diagnose(built, np.tile(Z, (10, 1)), dt=5.0),
    ],
)
def test_every_other_call_warns_once(call):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(scalar(lambda x: -x, Q=0.1))
    assert sum("substeps" in str(each.message) for each in caught) == 1


@both_engines
def test_an_overflow_points_to_the_substeps(engine):
    with pytest.raises(pf.FilterError, match="substeps"):
        pf.forecast(scalar(lambda x: -(x**3), x0=[3.0]), steps=9, dt=5.0, engine=engine)


ORDINARY = {
    "known exactly": (model(swing, 1, Q=0), 0.1),
    "at rest": (model(swing, 2, Q=0, x0=[np.pi, 0]), 0.1),
    "a vague start": (model(swing, 1, P0=1e6), 0.05),
    "dry friction": (model(lambda x: torch.stack([x[1], -x[0] - 0.3 * x[1].sign()]), 1, P0=0.1, x0=[0, 0]), 0.05),
    "stiff, with enough substeps": (model(linear(STIFF), 5, P0=1), 0.1),
    "near the edge of a domain": (scalar(lambda x: 0.1 - x.clamp(min=1e-3).sqrt(), Q=1e-4, R=100), 0.02),
}


@pytest.mark.parametrize("method", ["ptpe", "ekf", "ukf"])
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_models_get_no_warning(name, method):
    built, dt = ORDINARY[name]
    z = pf.simulate(built, 40, dt=dt, runs=4, seed=0, start=pf.Belief(built.x0.numpy(), 0)).z
    pf.filter(built, z, dt=dt, method=method)
    pf.filter(built, torch.tensor(z).float(), dt=dt, method=method)
    pf.filter(built, z[:, :2], dt=dt, method=method, engine="torch")


def test_a_large_sensor_leaves_the_integrator_intact():
    """The stages of a native run share one workspace."""
    torch.manual_seed(0)
    h = torch.nn.Sequential(torch.nn.Linear(1, 200), torch.nn.Tanh(), torch.nn.Linear(200, 3)).double()
    built = pf.StateSpaceModel(pf.Continuous(lambda x: -x, substeps=2), h, Q=0.1, R=0.1, x0=[0.0], P0=1)
    native, reference = (pf.filter(built, np.zeros((5, 3)), dt=0.1, engine=name) for name in ("native", "torch"))
    assert_allclose(native.mean, reference.mean, atol=1e-4 * reference.std.min())
