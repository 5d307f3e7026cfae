"""The online alarm: its rate, its dates, and what becomes of it in copies and files."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import ptpe_filter as pf
from ptpe_filter.filters import alarm
from ptpe_filter.filters.online import checkpoint_of

ONSET = 40


def noise_alone(tracks=(), size=1, **changes):
    """Its readings are independent, each N(0, 1)."""
    parts = {"f": np.zeros((size, size)), "h": np.eye(size), "Q": 0.5, "R": 0.5, "x0": np.zeros((*tracks, size))}
    return pf.StateSpaceModel(**parts | changes, P0=1)


def shifted(*shape, by=4.0):
    """Readings (steps, ...) of `noise_alone`, whose last number gains a bias at the onset."""
    z = np.random.default_rng(0).normal(size=(ONSET + 20, *shape))
    z.reshape(len(z), -1)[ONSET:, -1] += by
    return z


def feed(kf, z):
    for reading in z:
        kf.predict()
        kf.update(reading)
    return kf


def sums_of(kf):
    return [watch.sums for watch in checkpoint_of(kf).alarm.watches.values()]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.floats(0.3, 4), st.floats(-2, 2))
def test_both_forms_give_the_best_stretch_of_the_log_likelihood_ratios(seed, scale, mean):
    rng = np.random.default_rng(seed)
    white, predicted, z = rng.normal(mean, scale, 25), rng.normal(size=25), rng.integers(1, 3, 25).astype(float)
    regressors = np.ones(25), np.sign(np.append(0, white[:-1])), np.sign(np.diff(predicted, prepend=0))
    laws = [norm(shift * each) for each in regressors for shift in (-1.5, -0.5, 0.5, 1.5)]
    ratios = [
        np.minimum(law.logpdf(white) - norm.logpdf(white), 3) for law in (*laws, norm(0, 2**0.5), norm(0, 6**0.5))
    ]
    ratios.append(np.where(np.diff(z, prepend=0) == 0, 0.5, -100))
    expected = [max(each[first : t + 1].sum() for each in ratios for first in range(t + 2)) for t in range(25)]

    values, watch, online = alarm.Values(white, predicted, z), alarm.Watch.blank(1, 1), []
    for t in range(25):
        watch = watch.after(t, alarm.Values(*(x[t].reshape(1, 1) for x in values)))
        online.append(watch.sums.max())
    assert_allclose(online, expected, atol=1e-9)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(alarm, "_NUMBERS_AT_ONCE", 100)
        assert_allclose(alarm.largest_sums(values), expected, atol=1e-9)


def test_false_alarms_come_below_the_stated_rate_but_not_far_below_under_feedback():
    tracks, steps, rate, rng = 600, 300, 1e-3, np.random.default_rng(0)
    R = np.array([[1, 0.8], [0.8, 1]])
    model = pf.StateSpaceModel(lambda x, u: x + u, np.ones((2, 1)), Q=1, R=R, x0=np.zeros((tracks, 1)), P0=1)
    kf, x = pf.KalmanFilter(model, alarm=rate), rng.normal(size=(tracks, 1))
    for _ in range(steps):
        kf.predict(u := -0.5 * kf.x)
        x = x + u + rng.normal(size=x.shape)
        kf.update(np.where(rng.random((tracks, 2)) < 0.1, np.nan, x + rng.multivariate_normal([0, 0], R, tracks)))
    assert rate / 100 < (kf.changed_at >= 0).mean() / steps < rate


@pytest.mark.parametrize(
    "options", [{}, {"engine": "torch"}, {"gate": 0.999}, {"components": 2}, {"differentiable": True}, {"lag": 2}]
)
def test_only_the_faulty_track_rings_with_its_date(options):
    z = shifted(2, 2, 3)
    z[::3, ..., 0], z[20] = np.nan, np.nan
    kf = feed(pf.KalmanFilter(noise_alone((2, 2), 3), alarm=1e-5, **options), z[: ONSET + 2])
    assert_array_equal(kf.changed_at, -np.ones((2, 2)))
    steps = np.asarray(feed(kf, z[ONSET + 2 :]).changed_at).ravel()
    assert steps == pytest.approx([-1, -1, -1, ONSET], abs=1.5)
    assert isinstance(kf.changed_at, torch.Tensor) == ("differentiable" in options)


def test_named_late_and_stand_in_readings_are_watched_at_their_own_steps():
    z, sensors = shifted(2), {"a": [[1.0, 0]], "b": [[0, 1.0]]}
    named = pf.KalmanFilter(noise_alone(size=2, h=sensors), alarm=1e-5, lag=3)
    stand_in = pf.KalmanFilter(noise_alone(size=2), alarm=1e-5)
    for t, (a, b) in enumerate(z):
        named.predict(), stand_in.predict()
        named.update({"a": a})
        if t >= 3:
            named.update({"b": z[t - 3, 1]}, delay=3)
        stand_in.update([a, None])
        stand_in.update(b, h=sensors["b"], R=0.5)
    assert named.changed_at == stand_in.changed_at == pytest.approx(ONSET, abs=3)


def test_a_repeated_exact_reading_and_one_without_variance_count_as_nothing():
    z = shifted(1)
    once = feed(pf.KalmanFilter(noise_alone(Q=1, R=0), alarm=1e-5), z)
    thrice = feed(pf.KalmanFilter(noise_alone(h=[[1], [3], [0]], Q=1, R=0), alarm=1e-5), z * [1, 3, 0])
    assert_allclose(sums_of(thrice)[0][:, :1], sums_of(once)[0], atol=1e-9)
    assert not sums_of(thrice)[0][:, 1:].any()


def test_an_outlier_and_cautious_noises_ring_nothing_but_a_stuck_sensor_does():
    z = np.random.default_rng(0).normal(size=400)
    z[100] = 1e200
    walk = pf.StateSpaceModel(1, 1, Q=1, R=100, x0=[0], P0=1)
    kf = feed(pf.KalmanFilter(walk, gate=0.999, alarm=1e-4), z)
    assert kf.changed_at == -1
    assert feed(kf, np.full(30, z[-1])).changed_at == 400


def test_the_alarm_changes_no_estimate_and_only_a_reset_clears_it():
    z = shifted(1)
    plain, kf = (feed(pf.KalmanFilter(noise_alone(), alarm=rate), z) for rate in (None, 1e-5))
    assert_array_equal(kf.x, plain.x)
    step = kf.changed_at
    assert type(step) is int and step >= 0
    kf.belief, kf.x = plain.belief, [0.0]
    assert feed(kf, z[:ONSET]).changed_at == step
    kf.reset_alarm()
    assert kf.changed_at == -1
    assert feed(kf, z).changed_at == step + len(z) + ONSET

    assert plain.changed_at is None
    with pytest.raises(ValueError, match="alarm="):
        plain.reset_alarm()


def test_copies_and_files_go_on_as_the_filter_does_and_a_failed_call_leaves_no_trace(tmp_path):
    z = shifted(3, 2)
    whole = feed(pf.KalmanFilter(noise_alone((3,), 2), alarm=1e-5), z)
    kf = feed(pf.KalmanFilter(noise_alone((3,), 2), alarm=1e-5), z[: ONSET + 2])
    for call in (lambda: kf.update([np.inf, 0]), lambda: kf.predict(Q=-1)):
        with pytest.raises(ValueError):
            call()
    pf.save(kf, tmp_path / "kf")
    for twin in (copy.copy(kf), copy.deepcopy(kf), pickle.loads(pickle.dumps(kf)), pf.load(tmp_path / "kf"), kf):
        assert (twin.changed_at == -1).all()
        assert_array_equal(feed(twin, z[ONSET + 2 :]).changed_at, whole.changed_at)
        assert_array_equal(sums_of(twin), sums_of(whole))
    pf.save(whole, tmp_path / "rung")
    assert pf.load(tmp_path / "rung").changed_at[2] == whole.changed_at[2] >= 0


@pytest.mark.parametrize("rate", [0, 0.999, -1e-4, True, np.nan, "1e-4"])
def test_a_bad_rate_is_named(rate):
    with pytest.raises(ValueError, match="alarm must be the false alarms for each step"):
        pf.KalmanFilter(noise_alone(), alarm=rate)
