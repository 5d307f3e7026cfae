"""A filter with a rank: exact where the truth has that rank, and a Nyström filter where it has not."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import ptpe_filter as pf
from ptpe_filter.gaussian.directions import seeds
from tests.support import model_zoo as zoo
from tests.support.oracles import Stepping, close, exact_posterior, random_cov, same_track

pytestmark = pytest.mark.filterwarnings("ignore:rank=[0-9]+ is too low")

ROUTES = {"native": {"engine": "native"}, "torch": {"engine": "torch"}, "gradients": {"differentiable": True}}
IN_DOUBLE = pf.PTPE(shortcuts=False)  # for engines to agree to rounding
RECURRENT_CASES = [("recurrent", 5), ("recurrent", 2), ("sensors", 4), ("narx", 4)]


@pytest.fixture(params=ROUTES)
def route(request):
    """The two engines, and the form that gradients and GPUs take."""
    return ROUTES[request.param]


def readings(*shape):
    z = np.random.default_rng(shape).normal(size=shape)
    z[..., 2, 0], z[..., 4, :] = np.nan, np.nan
    return z


def lstm_model(width=6, h=None, **given):
    torch.manual_seed(0)
    f, h = pf.Recurrent(Stepping(2, width)), np.array([[1.0, 0.3], [0, 1]]) if h is None else h
    return pf.StateSpaceModel(f, h, **{"Q": 0.1, "R": 0.3, "x0": [0.3, -0.2], "P0": 0.5} | given)


def of_whole_state(matrix, size, hidden):
    """The recurrent function (x, hidden) ↦ matrix (x, hidden), whose first `size` outputs are its own."""
    matrix = torch.tensor(matrix)

    def function(x, hidden):
        out = torch.cat([x, hidden], -1) @ matrix.T
        return out[..., :size], out[..., size:]

    return pf.Recurrent(function, hidden=torch.zeros(1, hidden, dtype=torch.float64))


def low_rank_problem(Q=0.1, R=0.3, P0=1.0, steps=6):
    """Two states and nine hidden values that stay in a plane, as a model and as the arguments of `exact_posterior`."""
    F = np.concatenate([np.random.randn(2, 11), np.random.randn(9, 2) @ np.random.randn(2, 11)]) / 5
    H, z = np.array([[1.0, 0.5], [0.0, 1.0]]), readings(steps, 2)
    model = pf.StateSpaceModel(of_whole_state(F, 2, 9), H, Q=Q, R=R, x0=[0.3, -0.2], P0=P0)
    Q, R, P0 = (np.diag(np.broadcast_to(each, 2)) for each in (Q, R, P0))
    whole = F, np.pad(H, ((0, 0), (0, 9))), np.pad(Q, (0, 9)), R, np.pad([0.3, -0.2], (0, 9)), np.pad(P0, (0, 9)), z
    return model, z, whole


def own_part(posterior):
    mean, cov, log_likelihood = posterior
    return mean[:, :2], cov[:, :2, :2], log_likelihood


# Against the truth


@pytest.mark.parametrize("how", [pf.filter, pf.smooth])
@pytest.mark.parametrize("rank", [4, 7])
def test_a_linear_model_of_low_rank_gets_its_exact_posterior(route, how, rank):
    model, z, whole = low_rank_problem()
    track, truth = how(model, z, rank=rank, **route), exact_posterior(*whole, smooth=how is pf.smooth)
    same_track(track, own_part(truth))
    close(track.final.mean, truth[0][-1]), close(track.final.cov, truth[1][-1])


@pytest.mark.parametrize("how", [pf.filter, pf.smooth])
@pytest.mark.parametrize("scales", [{"P0": 1e14, "R": 1e-6}, {"R": [0, 0.3]}, {"P0": 0, "Q": [0.1, 0]}], ids=str)
def test_so_does_one_with_a_vague_start_an_exact_reading_or_no_noise(engine, how, scales):
    model, z, whole = low_rank_problem(**scales)
    truth = exact_posterior(*whole, smooth=how is pf.smooth)
    same_track(how(model, z, rank=6, engine=engine), own_part(truth), 1e-6)


def test_a_recurrent_sensor_of_low_rank_gets_the_plain_result(route):
    h = of_whole_state(np.concatenate([np.random.randn(1, 9), np.random.randn(7, 1) @ np.random.randn(1, 9)]) / 4, 1, 7)
    model, z = pf.StateSpaceModel([[0.9, 0.2], [0, 0.8]], h, Q=0.1, R=0.2, x0=[1, 0], P0=1), readings(8, 1)
    for how in (pf.filter, pf.smooth):
        same_track(how(model, z, rank=3, **route), how(model, z))


def nystrom_filter(f, H, Q, R, x0, P0, z, size, rank):
    """With cubature points, and whole covariances. `f` maps rows of the whole state to rows of the next."""
    n, points = len(x0), np.concatenate([np.eye(rank), -np.eye(rank)]) * rank**0.5
    mean, factor = np.pad(x0, (0, size - n)), np.pad(np.linalg.cholesky(P0), ((0, size - n), (0, rank - n)))
    for reading in z:
        values = f(mean + points @ factor.T)
        mean, gain = values.mean(0), values.T @ points / len(points)
        cov = np.cov(values.T, bias=True) + np.pad(Q, (0, size - n))
        kept = np.eye(size, rank)
        kept[n:, n:] = gain[n:, : rank - n] + cov[n:, n:].trace() ** 0.5 * seeds(size - n, rank - n)
        nugget = kept[n:].T ** 2 @ (1e-5 * (cov - gain @ gain.T)).diagonal()[n:]
        factor = np.linalg.solve(np.linalg.cholesky(kept.T @ cov @ kept + np.diag(nugget)), kept.T @ cov).T
        slope = H @ factor[:n]
        weights = slope.T @ np.linalg.inv(slope @ slope.T + R)
        mean = mean + factor @ weights @ (reading - H @ mean[:n])
        factor = factor @ np.linalg.cholesky(np.eye(rank) - weights @ slope)
    return mean, factor @ factor.T


@pytest.mark.parametrize("rank", [2, 3, 6])
def test_it_is_a_nystrom_filter(route, rank):
    model, z = lstm_model(), np.random.randn(7, 2)

    @torch.no_grad()
    def f(rows):
        x, h, c = torch.tensor(rows).split([2, 6, 6], 1)
        x, (h, c) = model.f.net(x, (h[None].contiguous(), c[None].contiguous()))
        return torch.cat([x, h[0], c[0]], 1).numpy()

    H, eye = np.array([[1.0, 0.3], [0, 1]]), np.eye(2)
    mean, cov = nystrom_filter(f, H, 0.1 * eye, 0.3 * eye, [0.3, -0.2], 0.5 * eye, z, 14, rank)
    final = pf.filter(model, z, method="ckf", rank=rank, **route).final
    close(final.mean, mean), close(final.cov, cov)


def test_a_step_keeps_the_own_covariance_and_the_cross_covariance(engine):
    reduced, plain = (pf.KalmanFilter(lstm_model(), "ekf", engine, rank=rank) for rank in (4, None))
    for z in np.random.randn(4, 2):
        plain.belief = reduced.belief
        plain.predict(), reduced.predict()
        close(reduced.belief.cov[:2], plain.belief.cov[:2])
        assert np.linalg.eigvalsh(plain.belief.cov - reduced.belief.cov).min() > -1e-12
        plain.belief = reduced.belief
        plain.update(z), reduced.update(z)  # which loses nothing
        close(reduced.belief.cov, plain.belief.cov), close(reduced.belief.mean, plain.belief.mean)


@pytest.mark.parametrize(
    "method", ["ptpe", "ekf", pf.UKF(alpha=0.1), "monte-carlo", "ptpe-full", "ptpe-layerwise", "pl-dnn"], ids=str
)
def test_every_method_comes_near_its_plain_result(method):
    """Sigma points lie further out the more columns there are, which a small alpha makes harmless."""
    model, z = lstm_model(), readings(8, 2)
    if method == "pl-dnn":
        model.f = pf.Recurrent(Stepping(2, 12, nn.RNN, nonlinearity="relu"))
    found, plain = (pf.smooth(model, z, method=method, rank=rank) for rank in (8, None))
    assert (abs(found.mean - plain.mean) < 0.01 * plain.std).all() and np.allclose(found.std, plain.std, 0.01)


def test_the_gradient_is_that_of_the_result():
    model, z = lstm_model(), readings(5, 2)
    weight = model.f.net.rnn.weight_hh_l0

    def score(**route):
        track = pf.smooth(model, z, rank=4, **route)
        return track.log_likelihood + track.mean.sum() + track.cov.sum()

    score(differentiable=True).backward()
    direction, scores = torch.randn_like(weight), []
    for step in (1e-5, -2e-5):
        weight.data += step * direction
        scores.append(score(engine="torch"))
    close((weight.grad * direction).sum(), (scores[0] - scores[1]) / 2e-5, 1e-6)


# Engine against engine


def assert_routes_agree(run):
    first, *others = (run(**route) for route in ROUTES.values())
    for other in others:
        same_track(other, first, 1e-6, 1e-8)
        close(other.final.cov, first.final.cov, 1e-6, 1e-8)
        close(other.final.mean, first.final.mean, 1e-6, 1e-8)


@pytest.mark.parametrize("how", [pf.filter, pf.smooth])
@pytest.mark.parametrize(("name", "rank"), RECURRENT_CASES)
def test_the_engines_agree(name, rank, how):
    case = zoo.case(name)
    assert_routes_agree(lambda **route: case.run(how=how, rank=rank, gate=0.7, **route))


def driven_model(**given):
    return zoo.model(pf.Recurrent(zoo.DrivenCell(3, 2, nn.LSTM)), np.eye(2), **given)


def sensed_model(f, **given):
    return zoo.model(f, pf.Recurrent(zoo.Cell(2, 2, nn.LSTM)), **given)


def with_own_readings(model):
    return model, {"z": pf.simulate(model, 6, seed=0).z}


FEATURES = {
    "bounds": lambda: (lstm_model(bounds=([-0.1, 0], [0.2, None])), {}),
    "angles": lambda: (lstm_model(state_angles=[0], measurement_angles=[0], x0=[3.1, 0]), {}),
    "nonlinear sensor": lambda: (lstm_model(h=lambda x: x.sin() * x.flip(-1)), {}),
    "exact recurrent sensor": lambda: with_own_readings(sensed_model(np.eye(2), R=[0, 0.1])),
    "input noise": lambda: (driven_model(input_noise=0.3), {"u": zoo.noise(1)}),
    "noise function": lambda: (lstm_model(Q=lambda x, hidden: 0.1 + hidden[0].square().sum()), {}),
    "substeps": lambda: (sensed_model(pf.Continuous(lambda x: -x.sin(), substeps=2)), {"dt": 0.1}),
    "ragged": lambda: (lstm_model(), {"z": [readings(6, 2), readings(5, 2)]}),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_agrees_between_the_engines_and_is_near_its_plain_result(feature):
    model, given = FEATURES[feature]()
    given = {"z": readings(6, 2)} | given
    assert_routes_agree(lambda **route: pf.smooth(model, **given, method=IN_DOUBLE, rank=5, **route))
    found, plain = (pf.smooth(model, **given, rank=rank) for rank in (7, None))
    assert not (abs(found.mean - plain.mean) > 0.02 * plain.std).any()


def test_float32_is_near_float64(engine):
    model, z = lstm_model(), torch.tensor(readings(20, 2))
    wide, narrow = (pf.smooth(model, each, rank=6, engine=engine) for each in (z, z.float()))
    assert narrow.mean.dtype == torch.float32
    same_track(narrow, wide, 1e-3, 1e-4)


# Starts, online filters and files


def test_a_rank_of_the_whole_size_is_the_plain_filter(engine):
    model, z = lstm_model(), readings(6, 2)
    for rank in (14, 1000):
        same_track(pf.smooth(model, z, rank=rank, engine=engine), pf.smooth(model, z, engine=engine), 0, 0)


def test_a_run_goes_on_from_its_final_belief(engine):
    model, z = lstm_model(), readings(3, 9, 2)
    whole, first = (pf.filter(model, part, rank=5, engine=engine) for part in (z, z[:, :5]))
    close(pf.filter(model, z[:, 5:], start=first.final, rank=5, engine=engine).mean, whole.mean[:, 5:], 1e-12, 1e-14)


@pytest.mark.parametrize("source", ["covariance", "plain filter", "higher rank", "lower rank"])
def test_a_start_of_low_rank_is_kept_whole(route, source):
    model, z, _ = low_rank_problem()
    start = pf.filter(model, z, rank={"higher rank": 8, "lower rank": 3}.get(source)).final
    start = pf.Belief(start.mean, start.cov) if source == "covariance" else start
    same_track(pf.smooth(model, z, start=start, rank=5, **route), pf.smooth(model, z, start=start))


def test_a_start_of_full_rank_keeps_its_leading_directions():
    axes = np.linalg.qr(np.random.randn(14, 14))[0]
    cov = axes * 0.2 ** np.arange(14) @ axes.T
    kf = pf.KalmanFilter(lstm_model(), rank=6)
    kf.belief = pf.Belief(np.zeros(14), cov)
    close(kf.belief.cov[:2], cov[:2])
    assert np.linalg.matrix_rank(kf.belief.cov) == 6 and np.linalg.norm(kf.belief.cov - cov, 2) < 0.2**4


def test_assigning_x_and_P_keeps_the_hidden_state_given_x(engine):
    reduced, plain = (pf.KalmanFilter(lstm_model(), engine=engine, rank=rank) for rank in (4, None))
    reduced.predict(), reduced.predict()
    plain.belief, P = reduced.belief, random_cov(2)
    for kf in (reduced, plain):
        kf.x, kf.P = np.array([1.0, 2.0]), P
    close(reduced.belief.mean, plain.belief.mean), close(reduced.belief.cov, plain.belief.cov)


@pytest.mark.parametrize(("name", "rank"), RECURRENT_CASES)
def test_an_online_filter_with_a_lag_matches_the_smoother_and_survives_a_file(engine, name, rank, tmp_path):
    case = zoo.case(name)
    kf, truth = pf.KalmanFilter(case.model, engine=engine, rank=rank, lag=9), case.run(how=pf.smooth, rank=rank)
    for t in range(3):
        zoo.step(kf, case, t)
    pf.save(kf, tmp_path / "kf")
    loaded = pf.load(tmp_path / "kf")
    for t in range(3, zoo.STEPS):
        zoo.step(kf, case, t), zoo.step(loaded, case, t)
    same_track(kf.smoothed(), truth), same_track(loaded.smoothed(), truth)
    assert np.array_equal(loaded.belief.cov, kf.belief.cov)


def test_the_past_is_smoothed_as_it_was_after_the_model_has_changed(route):
    model, z = lstm_model(), readings(6, 2)
    kf, truth = pf.KalmanFilter(model, IN_DOUBLE, rank=5, lag=9, **route), pf.smooth(model, z, method=IN_DOUBLE, rank=5)
    for reading in z:
        kf.predict(), kf.update(reading)
    kf = pickle.loads(pickle.dumps(kf))
    kf.model.f.net.head.weight.data *= 2
    same_track(kf.smoothed(), truth)


def test_a_late_reading_counts_as_if_it_had_come_in_time(engine):
    model, z = lstm_model(), np.random.randn(4, 2)
    kf = pf.KalmanFilter(model, engine=engine, rank=4, lag=3)
    for t, reading in enumerate(z):
        kf.predict(), kf.update(None if t == 1 else reading)
    kf.update(z[1], delay=2)
    close(kf.belief.cov, pf.filter(model, z, rank=4, engine=engine).final.cov)


def test_many_tracks_hold_no_whole_covariance():
    model, z = lstm_model(100, x0=np.zeros((200, 2))), np.zeros((200, 1, 2))
    pf.filter(model, z, rank=4, method="ekf")
    with torch.profiler.profile(profile_memory=True) as profile:
        pf.filter(model, z, rank=4, method="ekf")
    tracemalloc.start()
    pf.filter(model, z, rank=4, method="ekf")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(peak, *(event.cpu_memory_usage for event in profile.events())) < 200 * 202**2 * 8 / 10


# What passes it on


def test_fit_raises_the_likelihood_that_the_filter_reports():
    for optimiser in ("scoring", "lbfgs"):
        model, z = lstm_model(), readings(12, 2)
        history = pf.fit(model, z, learn=("R", "P0"), rank=4, optimiser=optimiser, epochs=3, window=5)
        assert history.max() > history[0] + 1
        close(pf.filter(model, z, rank=4).log_likelihood, history.max())


def test_forecast_diagnose_and_compare_take_it():
    model, z = lstm_model(), 3 * readings(30, 2)
    track = pf.filter(model, z, rank=3)
    ahead = pf.filter(model, np.full((4, 2), np.nan), start=track.final, rank=3)
    close(pf.forecast(model, track.final, 4, rank=3).cov, ahead.cov)
    close(pf.compare(model, z, methods=["ptpe"], rank=3).log_likelihood.iloc[0], track.log_likelihood)
    assert "R" in str(pf.diagnose(model, z, rank=3))
    assert pf.simulate(model, 2, start=track.final).x.shape == (2, 2)


# What it says


def test_bad_ranks_are_refused_by_name():
    model, z = lstm_model(), readings(6, 2)
    for call in (lambda **given: pf.filter(model, z, **given), lambda **given: pf.KalmanFilter(model, **given)):
        with pytest.raises(ValueError, match="rank must be at least 2, the number of the model's own states"):
            call(rank=1)
        with pytest.raises(TypeError, match="rank must be an integer"):
            call(rank=4.0)
        for name in ("iterations", "components"):
            with pytest.raises(ValueError, match=f"rank cannot be combined with {name}"):
                call(rank=4, **{name: 2})


def test_a_failure_names_its_step(route):
    model = lstm_model(h=lambda x, u: x / u)
    with pytest.raises(pf.FilterError, match=r"h returned NaN or infinity.* at step 1"):
        pf.filter(model, np.ones((3, 2)), [1.0, 0.0, 1.0], rank=4, **route)


@pytest.mark.parametrize("is_sensor", [False, True])
def test_it_warns_once_if_the_rank_is_too_low(route, is_sensor):
    delays = of_whole_state(np.eye(6, k=-1) + np.eye(6, k=5) / 2, 1, 5)
    f, h = ([[0.0]], delays) if is_sensor else (delays, [[1.0]])
    model, z = pf.StateSpaceModel(f, h, Q=1, R=100, x0=[0.0], P0=1), np.zeros((9, 1))

    def online(rank):
        kf = pf.KalmanFilter(model, rank=rank, **route)
        for reading in z:
            kf.predict(), kf.update(reading)

    for run in (lambda rank: pf.filter(model, z, rank=rank, **route), online):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run(6), run(2)
        assert len(caught) == 1 and str(caught[0].message).startswith("rank=2 is too low")


def seasonal_model(lags):
    return pf.StateSpaceModel(
        pf.NARX(lambda past: 0.85 * past[:, :1] + 0.1 * past[:, -1:], lags=lags), [[1.0]], Q=1, R=4, x0=[0.0], P0=1
    )


@pytest.mark.parametrize("rank", [16, 30])
def test_it_warns_of_a_small_share_that_is_lost_at_every_step(route, rank):
    with pytest.warns(RuntimeWarning, match=f"rank={rank} is too low"):
        pf.filter(seasonal_model(40), np.zeros((120, 1)), rank=rank, **route)


def test_it_is_silent_if_the_rank_is_enough(route):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pf.filter(lstm_model(), readings(20, 2), rank=8, **route)


def test_the_summary_suggests_a_rank_for_a_large_hidden_state():
    assert "rank=16" in pf.summary(lstm_model(32), method="ekf")
    assert "rank" not in pf.summary(lstm_model(8), method="ekf") + pf.summary(seasonal_model(80))
