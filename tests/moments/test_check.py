"""PTPE's self-check: it takes points where the closed form is far off, and leaves the rest as it was."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ptpe_filter as pf
from ptpe_filter.compat import ExtendedKalmanFilter, UnscentedKalmanFilter
from tests.support.oracles import Stepping, close, mlp, normal_points, random_cov, same_track, sampled

CLOSED = pf.PTPE(check=False)


def turn(x):
    """A step at a constant turn rate. Its pole at a rate of zero cancels."""
    east, north, speed, heading, rate = x.unbind(-1)
    after = heading + 0.1 * rate
    moves = speed / rate * (after.sin() - heading.sin()), speed / rate * (heading.cos() - after.cos())
    return torch.stack([east + moves[0], north + moves[1], speed, after, rate], -1)


STRAIGHT, SPREAD = np.array([0, 0, 10, 0.5, 0.02]), np.array([1, 1, 1, 0.2, 0.1])


def turning(**changes):
    settings = {"Q": (0.1 * SPREAD) ** 2, "R": 1, "x0": STRAIGHT, "P0": SPREAD**2} | changes
    return pf.StateSpaceModel(turn, np.eye(2, 5), **settings)


def error(out, truth):
    """The worst output's miss: that of its mean in standard deviations, joined with the log ratio of those."""
    std = np.diag(truth[1]) ** 0.5
    return np.hypot((out.mean - truth[0]) / std, np.log(np.diag(out.cov) ** 0.5 / std)).max()


def deep_relu():
    return mlp(3, *[24] * 6, 2, unit=nn.ReLU, gain=2.6).requires_grad_(False)


WEIGHT = torch.ones(1, 1, dtype=torch.float64)
FAR_OFF = {
    "cancelled pole": lambda: (turn, STRAIGHT, np.diag(SPREAD**2)),
    "ratio of exponentials": lambda: (lambda x: x.exp() / x.exp().sum(-1, keepdim=True), np.zeros(3), 6 * np.eye(3)),
    "overflow": lambda: (lambda x: x.exp() / x.exp().sum(-1, keepdim=True), np.zeros(2), 1600 * np.eye(2)),
    "deep ReLU": lambda: (deep_relu(), np.zeros(3), 4 * np.eye(3)),
    "hidden by a dense map": lambda: (lambda x: x[..., :1] * ((2 * x[..., 1:]).cos() @ WEIGHT), np.zeros(2), np.eye(2)),
    "bearing at the origin": lambda: (lambda x: torch.atan2(x[..., 1:], x[..., :1]).cos(), np.zeros(2), np.eye(2)),
}


@pytest.mark.parametrize("name", FAR_OFF)
def test_points_take_over_where_the_closed_form_is_far_off(name, engine):
    fn, mean, cov = FAR_OFF[name]()
    out, truth = pf.propagate(fn, mean, cov, engine=engine), sampled(fn, mean, cov)
    assert out.sampled and error(out, truth) < 0.1
    scale = np.outer(np.diag(cov), np.diag(truth[1])) ** 0.5
    close(out.cross_cov / scale, truth[2] / scale, 0, 0.1)
    close(out.cov, out.jacobian @ cov @ out.jacobian.T + out.residual_cov)
    assert np.linalg.eigvalsh(out.residual_cov)[0] > -1e-14 * np.trace(out.cov)
    try:
        closed = pf.propagate(fn, mean, cov, method=CLOSED, engine=engine)
    except pf.FilterError:
        assert name == "overflow"
    else:
        assert not closed.sampled and error(closed, truth) > 0.25


@pytest.mark.parametrize(
    ("fn", "cov"), [(mlp(3, 32, 2), 100), (torch.exp, 9), (mlp(3, 32, 32, 2), 0.3), (lambda x: x[:1] / x[1:], 1e-3)]
)
def test_a_sound_closed_form_stays_as_it_is(fn, cov, engine):
    out, closed = (pf.propagate(fn, [1.0, 2, 3], cov, method=m, engine=engine) for m in ("ptpe", CLOSED))
    assert not out.sampled
    close(out.mean, closed.mean, 0, 0), close(out.cov, closed.cov, 0, 0)


def test_a_chain_is_exact_while_its_table_covers_the_belief(engine):
    assert not pf.propagate(lambda x: torch.sigmoid(10 * (x * x - 1)), [0.0], 1, engine=engine).sampled
    out = pf.propagate(lambda w: w.sin() / w, [[0.0], [1e-3]], [[[1.0]], [[2500.0]]], engine=engine)
    assert out.sampled.tolist() == [False, True]
    close(out.mean[0], [math.sqrt(math.pi / 2) * math.erf(0.5**0.5)])
    close(out.mean[1], [math.sqrt(math.pi / 2) / 50], 0, 0.02)


# Random compositions

UNARY = [
    torch.tanh,
    torch.relu,
    torch.sin,
    torch.abs,
    torch.square,
    lambda a: (2 * a.tanh()).exp(),
    lambda a: a.exp() / (1 + a.exp()),
    lambda a: a.sin() / a,
    lambda a: (0.1 + a * a).log(),
    lambda a: a.sign(),
]
BINARY = [
    torch.mul,
    torch.maximum,
    torch.hypot,
    lambda a, b: a / (1 + b * b),
    lambda a, b: a * b.sigmoid(),
    lambda a, b: torch.where(a > 0, b, -0.5 * a),
    lambda a, b: (a.sin() - b.sin()) / (a - b),
]


def composition(rng, size, depth):
    """Layers of random mixes and operations. Each is scaled on a sample, as training would leave it."""
    layers, points = [], torch.tensor(normal_points(size, 512))

    def apply(layer, x):
        unary, binary, mix, shift, scale = layer
        a, b = (x @ mix + shift).chunk(2, -1)
        return torch.cat([unary(a), binary(a, b)], -1) * scale

    for _ in range(depth):
        mix = torch.tensor(rng.normal(size=(points.shape[1], 4)) / points.shape[1] ** 0.5)
        layer = [
            UNARY[rng.integers(len(UNARY))],
            BINARY[rng.integers(len(BINARY))],
            mix,
            torch.tensor(rng.normal(size=4)),
        ]
        layers.append([*layer, 1 / apply([*layer, 1], points).square().mean(0).add(0.01).sqrt()])
        points = apply(layers[-1], points)
    head = torch.tensor(rng.normal(size=(4, 2)))

    def fn(x):
        for layer in layers:
            x = apply(layer, x)
        return x @ head

    return fn


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.integers(1, 6), st.integers(1, 3), st.sampled_from([0.1, 0.5, 1.5]))
def test_no_random_composition_is_far_off(seed, size, depth, spread):
    """Where an output's variance hangs on rare events, 256 points cannot find it, and nor do 16,384 settle it."""
    rng = np.random.default_rng(seed)
    fn, mean, cov = composition(rng, size, depth), rng.normal(size=size), spread**2 * np.eye(size)
    y = fn(torch.tensor(mean + spread * normal_points(size))).numpy()
    truth = y.mean(0), np.cov(y.T)
    native, other = (pf.propagate(fn, mean, cov, engine=engine) for engine in ("native", "torch"))
    scale = np.diag(native.cov).max() ** 0.5
    close(other.mean, native.mean, 1e-6, 1e-6 * scale), close(other.cov, native.cov, 1e-6, 1e-6 * scale**2)
    if y.std(0).min() > 1e-6 and (((y - truth[0]) / y.std(0)) ** 4).mean(0).max() < 30:
        assert error(native, truth) < 0.5


# What the points must keep


def test_a_narrow_direction_keeps_its_true_slope(engine):
    """Regression alone would divide a chance correlation by that direction's deviation."""
    out = pf.propagate(turn, STRAIGHT, np.array([1e-9, 1, 1e-7, 0.2, 0.1]) ** 2, engine=engine)
    assert out.sampled
    close(out.jacobian[:, [0, 2]], [[1, 0.1 * np.cos(0.5)], [0, 0.1 * np.sin(0.5)], [0, 1], [0, 0], [0, 0]], 0.05, 1e-6)


def test_linear_outputs_stay_exact_and_sums_are_conserved(engine):
    def fn(x):
        flow = x[0] * x[2].sin() / x[2] * (3 * x[1] * x[2]).cos()
        return torch.stack([x[0] - flow, x[1] + flow, 2 * x[2]])

    cov = random_cov(3)
    out, linear = pf.propagate(fn, [1, 2, 0.01], cov, engine=engine), np.array([[1, 1, 0], [0, 0, 0.5]])
    assert out.sampled
    close(out.jacobian[2], [0, 0, 2], 0, 1e-13), close(out.residual_cov[2], np.zeros(3), 0, 1e-13)
    close(linear @ out.mean, [3, 0.01]), close(linear @ out.residual_cov, np.zeros((2, 3)), 0, 1e-7)
    close(linear @ out.jacobian, [[1, 1, 0], [0, 0, 1]], 0, 1e-7)  # a sum holds to about √ε, by the ridge


def test_the_slope_against_a_known_input_is_that_of_the_mean(engine):
    def fn(x, u):
        return (u * x[0] * x[1]).sin() / x[1]

    out = pf.propagate(fn, [1, 0.01], [0.25, 1], [2.0], engine=engine)
    x = normal_points(2) * [0.5, 1] + [1, 0.01]
    assert out.sampled
    close(out.input_jacobian, [[np.mean(x[:, 0] * np.cos(2 * x[:, 0] * x[:, 1]))]], 0, 0.03)


def test_points_outside_the_domain_leave_the_closed_form(engine):
    def fn(x):
        return (x[:1] + 0.1 * x[1:] ** 2).sqrt()

    out, closed = (pf.propagate(fn, [0.1, 0], 1, method=m, engine=engine) for m in ("ptpe", CLOSED))
    assert not out.sampled
    close(out.cov, closed.cov)
    with pytest.raises(pf.FilterError, match="NaN"):
        pf.propagate(fn, [-9.0, 0], 1, engine=engine)


@pytest.mark.parametrize("degrees", [1, 180 / math.pi])
def test_an_angle_carries_on_across_its_cut(degrees, engine):
    def bearing(x):
        return degrees * torch.atan2(x[1:], x[:1])

    on_cut, clear = (pf.propagate(bearing, [side, 1e-9], 0.5, engine=engine) for side in (-1.0, 1.0))
    assert on_cut.sampled
    close(on_cut.mean / degrees, [math.pi], 0, 0.05), close(on_cut.cov, clear.cov, 0.1)


def wrapped_by_hand(x, dt=None):
    return torch.where(x + 0.1 > math.pi, x + 0.1 - 2 * math.pi, x + 0.1)


@pytest.mark.parametrize("start", [2.7, 2.9, 3.04, 3.1])
def test_a_declared_angle_may_be_wrapped_by_hand(start, engine):
    model = pf.StateSpaceModel(wrapped_by_hand, 1, Q=0, R=1, x0=[start], P0=0.01, state_angles=[0])
    track = pf.filter(model, [[np.nan]], engine=engine)
    close(np.exp(1j * track.mean[0]), [np.exp(1j * (start + 0.1))], 0, 1e-3), close(track.cov[0], [[0.01]], 0.01)


def test_a_drop_in_filter_wraps_by_its_hooks():
    def residual(a, b):
        return (a - b + np.pi) % (2 * np.pi) - np.pi

    kf = UnscentedKalmanFilter(1, 1, 1.0, lambda x: x, wrapped_by_hand, None, residual_x=residual)
    kf.x, kf.P, kf.Q = np.array([3.04]), 0.01 * np.eye(1), np.zeros((1, 1))
    with pytest.warns(pf.FallbackWarning, match="may wrap an angle"):
        kf.predict()
    close(kf.P, [[0.01]])


def test_a_heading_that_goes_right_round_keeps_its_variance(engine):
    model = turning(P0=np.array([1, 1, 1, 4, 0.1]) ** 2, Q=0, state_angles=[3])
    track = pf.filter(model, np.full((1, 2), np.nan), engine=engine)
    assert track.sampled[0]
    close(track.cov[0, 3, 3], 16 + 1e-4)


# In a filter


@pytest.fixture(scope="module")
def runs():
    return pf.simulate(turning(), 12, runs=3, seed=1)


@pytest.mark.parametrize("how", [{}, {"iterations": 3}, {"components": 2}, {"gate": 0.9}], ids=str)
@pytest.mark.parametrize("call", [pf.filter, pf.smooth])
def test_the_engines_agree_and_no_track_depends_on_another(call, how, runs):
    model = turning(x0=STRAIGHT + np.outer([0, 1, 20], np.eye(5)[4] * 0.1))
    model.h = lambda x: torch.stack([x[0] * x[4].sin() / x[4], x[1]])
    native, other = (call(model, runs.z, engine=engine, **how) for engine in ("native", "torch"))
    assert native.sampled[0].all() and not native.sampled[2].any()
    assert np.array_equal(native.sampled, other.sampled)
    same_track(other, native, 1e-5, 1e-6)
    model.x0 = model.x0[1]
    for engine, together in (("native", native), ("torch", other)):
        close(call(model, runs.z[1], engine=engine, **how).mean, together.mean[1], 1e-9, 1e-9)


def test_every_way_to_filter_gives_the_same_and_says_so(runs, engine):
    model, z = turning(), runs.z[0]
    track, kf = pf.filter(model, z, engine=engine), pf.KalmanFilter(model, engine=engine, lag=len(z))
    drop_in = ExtendedKalmanFilter(5, 2, fx=turn, hx=np.eye(2, 5))
    drop_in.x, drop_in.P, drop_in.Q = STRAIGHT.copy(), np.diag(SPREAD**2), np.diag((0.1 * SPREAD) ** 2)
    assert kf.sampled is False
    for reading, was_sampled in zip(z, track.sampled, strict=True):
        kf.predict(), kf.update(reading), drop_in.predict(), drop_in.update(reading)
        assert kf.sampled == was_sampled
    close(kf.x, track.mean[-1]), close(drop_in.x, track.mean[-1])
    assert np.array_equal(kf.smoothed().sampled, track.sampled)
    same_track(pf.filter(model, z, differentiable=True, engine="torch"), track)


def test_the_share_of_sampled_steps_is_reported(runs):
    model, z = turning(), [runs.z[0], runs.z[1, :5]]
    share = pf.filter(model, z).sampled.sum() / 17
    assert share > 0.5 and pf.diagnose(model, z, blame=False).sampled == share
    assert f"{share:.1%}" in repr(pf.diagnose(model, z, blame=False))
    assert pf.compare(model, z, methods=["ptpe", CLOSED, "ukf"]).sampled.tolist() == [share, 0, 0]
    assert "simulated steps were sampled" in pf.summary(model) and "self-check: off" in pf.summary(model, method=CLOSED)


def test_noise_that_drowns_the_error_saves_the_points(engine):
    z = np.full((1, 2), np.nan)
    assert [pf.filter(turning(Q=q), z, engine=engine).sampled[0] for q in (1e-3, 1e9)] == [True, False]


def test_a_saturated_hidden_state_is_not_sampled(engine):
    """Its cells have variances such as 1e-100, beside which any error is large."""
    model = pf.StateSpaceModel(pf.Recurrent(Stepping(2, 8)), [[1, 0]], Q=0.01, R=0.1, x0=[0, 3000], P0=[1, 25])
    assert not pf.filter(model, np.zeros((5, 1)), engine=engine).sampled.any()


def test_a_missing_reading_has_no_say(engine):
    def both(x):
        return torch.stack([(x[0] * x[1].tanh()).tanh(), x[0] * x[1].sin() / x[1]])

    start = {"Q": 0, "R": 0.01, "x0": [1, 0.01], "P0": 0.01}
    track = pf.filter(pf.StateSpaceModel(np.eye(2), both, **start), [[0.1, np.nan]], engine=engine)
    same_track(track, pf.filter(pf.StateSpaceModel(np.eye(2), lambda x: both(x)[:1], **start), [[0.1]], engine=engine))
    assert not track.sampled[0] and pf.filter(pf.StateSpaceModel(np.eye(2), both, **start), [[0.1, 1]]).sampled[0]


def test_the_moments_have_no_jump_where_the_points_come_in():
    """Halving the step in the mean halves the largest step in the result."""
    transform = pf.Transform(lambda x: x[:1] * x[1:].sin() / x[1:])

    def largest_step(count):
        out = transform(np.stack([np.ones(count), np.linspace(0.5, 3, count)], 1), [1e-4, 0.04])
        assert out.sampled[0] and not out.sampled[-1]
        return np.abs(np.diff(np.c_[out.mean, out.cov[:, 0] ** 0.5], axis=0)).max()

    assert largest_step(4000) < 0.55 * largest_step(2000)


@pytest.mark.parametrize("rate", np.linspace(0.02, 0.6, 5))
def test_gradients_match_differences(rate, runs, engine):
    def log_likelihood(x0, deviations):
        return pf.filter(
            turning(x0=x0, P0=deviations**2), runs.z[0, :2], differentiable=True, engine=engine
        ).log_likelihood

    given = [torch.tensor(x, requires_grad=True) for x in (np.r_[STRAIGHT[:4], rate], SPREAD)]
    assert torch.autograd.gradcheck(log_likelihood, given, eps=1e-7, atol=1e-5, fast_mode=True)


def test_gradients_survive_a_closed_form_that_overflows_and_a_singular_belief(engine):
    weight, mean = torch.ones(2, dtype=torch.float64, requires_grad=True), torch.zeros(3, 2, dtype=torch.float64)
    cov = torch.diag_embed(torch.tensor([[1600.0, 1600], [9, 0], [0.01, 0.01]], dtype=torch.float64)).requires_grad_()
    transform = pf.Transform(lambda x: (y := (weight * x + 1).exp())[..., :1] / y.sum(-1, keepdim=True), engine=engine)
    out = transform(mean, cov)
    assert out.sampled.tolist() == [True, True, False]
    (slope,) = torch.autograd.grad(out.cov.sum(), weight, retain_graph=True)
    assert torch.autograd.grad(out.cov.sum(), cov)[0].isfinite().all()
    with torch.no_grad():
        weight[0] += 1e-6
        close(slope[0], (transform(mean, cov).cov - out.cov).sum() / 1e-6, 1e-3)


def test_the_export_takes_points_and_states_its_worst_case(tmp_path):
    checked, closed = (pf.export_c(turning(), tmp_path / str(i), method=m) for i, m in enumerate(("ptpe", CLOSED)))
    assert checked.worst_multiplications > checked.multiplications == closed.worst_multiplications
    assert "in the worst case" in (tmp_path / "0" / "kalman.h").read_text() and "in every case" in str(closed)


def test_the_setting_is_checked_and_saved(tmp_path):
    with pytest.raises(TypeError, match="check must be True or False"):
        pf.PTPE(check="no")
    pf.save(pf.KalmanFilter(turning(), CLOSED), tmp_path / "kf")
    kf = pf.load(tmp_path / "kf")
    kf.predict()
    assert not kf.sampled


# A function that is not captured


def branching(x, dt=None):
    return torch.stack([x[0] * x[1], x[1].sin()]) if x[0] > 0 else x


@pytest.mark.parametrize("cov", [0, 1e-12, 4])
def test_the_ekf_of_a_function_that_is_not_captured_is_the_ekf(cov):
    with pytest.warns(pf.FallbackWarning, match="finite differences"):
        out = pf.propagate(branching, [2.0, 0], cov, method="ekf")
    close(out.mean, [0, 0]), close(out.jacobian, [[0, 2], [0, 1]], 0, 1e-6), close(out.residual_cov, np.zeros((2, 2)))
    assert not out.sampled


def test_so_it_is_in_a_drop_in_filter():
    kf = ExtendedKalmanFilter(2, 1, fx=branching, method="ekf")
    kf.x = np.array([2.0, 0])
    with pytest.warns(pf.FallbackWarning, match="finite differences"):
        kf.predict()
    close(kf.x, [0, 0]), close(kf.P, [[5, 2], [2, 2]], 1e-6)


def test_sigma_points_in_place_of_a_closed_form_count_as_sampled():
    model = pf.StateSpaceModel(branching, np.eye(2), Q=1, R=1, x0=[2.0, 0], P0=0.1)
    with pytest.warns(pf.FallbackWarning):
        table = pf.compare(model, np.ones((3, 2)), methods=["ptpe", "ptpe-full", "ekf", "ukf"])
    assert table.sampled.tolist() == [1, 1, 0, 0] and table.log_likelihood["ekf"] != table.log_likelihood["ukf"]
