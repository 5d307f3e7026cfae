"""Innovations, their covariance, NIS and each step's likelihood, and the error that a failed step raises."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

import ptpe_filter as pf
from tests.support.oracles import Stepping, close, exact_posterior

NAN, EYE = np.nan, np.eye(2)
F, H, R = np.array([[0.9, 0.5], [-0.1, 1]]), np.array([[1.0, 0.2], [0.5, -1]]), np.array([[0.7, 0.2], [0.2, 0.4]])
SETTINGS = {"Q": 0.3 * EYE, "R": R, "x0": [1.0, -1], "P0": EYE}
Z = np.array([[0.4, 1], [NAN, 0.2], [NAN, NAN], [3.0, 0.5]])
WAYS = [{"differentiable": True}]
WAYS += [{"engine": e} | option for e in ("native", "torch") for option in ({}, {"iterations": 3}, {"components": 2})]


def model(**changes):
    f, h = (lambda x, a=a: x @ torch.tensor(a).T + 0 * x[..., :1].tanh() for a in (F, H))
    return pf.StateSpaceModel(**{"f": f, "h": h} | SETTINGS | changes)


def expected(t):
    """The predicted reading, its covariance, the NIS and the log-likelihood at step t."""
    mean, cov, _ = exact_posterior(F, H, **SETTINGS, z=[*Z[:t], [NAN, NAN]])
    z_mean, z_cov, seen = H @ mean[-1], H @ cov[-1] @ H.T + R, ~np.isnan(Z[t])
    if not seen.any():
        return z_mean, z_cov, NAN, 0.0
    miss, own = (Z[t] - z_mean)[seen], z_cov[np.ix_(seen, seen)]
    return z_mean, z_cov, miss @ np.linalg.solve(own, miss), multivariate_normal.logpdf(miss, cov=own)


@pytest.mark.parametrize("how", WAYS)
def test_each_step_is_reported_alike_online_and_in_a_track(how):
    kf = pf.KalmanFilter(model(), **how)
    tracks = [call(model(), Z, readings=True, **how) for call in (pf.filter, pf.smooth)]
    assert kf.innovation is None and kf.innovation_cov is None and np.isnan(float(kf.nis))
    for t, reading in enumerate(Z):
        z_mean, z_cov, nis, log_likelihood = expected(t)
        kf.predict()
        before, predicted = kf.x, kf.predict_reading()
        close(kf.x, before, 0, 0)
        close(predicted.mean, z_mean)
        close(predicted.cov, z_cov)
        kf.update(reading)
        found = [(kf.innovation, kf.innovation_cov, kf.nis, kf.log_likelihood)]
        found += [(each.innovation[t], each.z_cov[t], each.nis[t], each.step_log_likelihood[t]) for each in tracks]
        for values in found:
            for got, want in zip(values, (reading - z_mean, z_cov, nis, log_likelihood), strict=True):
                close(got, want)


def test_a_track_has_no_reports_unless_asked(engine):
    track = pf.filter(model(), Z, gate=0.99, engine=engine)
    assert track.innovation is track.nis is track.step_log_likelihood is track.z_cov is None


@pytest.mark.parametrize("how", WAYS)
def test_a_rejected_reading_keeps_its_innovation_and_scores_nothing(how):
    kf, (z_mean, z_cov, *_) = pf.KalmanFilter(model(), gate=0.99, **how), expected(0)
    kf.predict()
    kf.update([40, 0])
    miss = [40, 0] - z_mean
    close(kf.innovation, miss)
    close(kf.nis, miss @ np.linalg.solve(z_cov, miss))
    assert kf.rejected and kf.log_likelihood == 0


def test_an_innovation_of_angles_goes_the_short_way(engine):
    kf = pf.KalmanFilter(pf.StateSpaceModel(1, 1, Q=0, R=1, x0=[3.1], P0=1, measurement_angles=[0]), engine=engine)
    kf.update(-3.0)
    close(kf.innovation, [2 * np.pi - 6.1])


def test_named_sensors_report_in_dicts(engine):
    built = model(h={"a": H[:1], "b": H}, R={"a": 0.7, "b": R}, x0=np.ones((3, 2)))
    kf, track = pf.KalmanFilter(built, engine=engine), pf.filter(built, {"b": Z}, readings=True, engine=engine)
    kf.predict()
    everything, one = kf.predict_reading(), kf.predict_reading(sensor="b")
    assert list(everything.mean) == ["a", "b"] and everything.cov["a"].shape == (3, 1, 1)
    close(everything.cov["b"], one.cov)
    kf.update({"b": Z[0]})
    assert list(kf.nis) == list(track.nis) == ["b"]
    close(kf.innovation["b"], track.innovation["b"][:, 0])
    close(kf.log_likelihood, track.step_log_likelihood["b"][:, 0])
    with pytest.raises(ValueError, match="names the sensor 'c'"):
        kf.predict_reading(sensor="c")


def test_a_predicted_reading_takes_what_an_update_takes(engine):
    kf = pf.KalmanFilter(model(h=lambda x, u: x * u, R=1), engine=engine)
    close(kf.predict_reading(u=[2, 3]).cov, np.diag([5, 10]))
    close(kf.predict_reading(h=[[1, 1]], R=0.5).cov, [[2.5]])
    close(kf.predict_reading(h=torch.square).mean, [2, 2])
    with pytest.raises(pf.FilterError, match="h returned NaN"):
        kf.predict_reading(h=lambda x, u: x * u.sqrt(), u=[-1])


def test_predicting_a_recurrent_sensor_leaves_its_hidden_state(engine):
    kf = pf.KalmanFilter(model(h=pf.Recurrent(Stepping(2, 3))), engine=engine)
    kf.update([1, 2])
    before, predicted = kf.belief.mean, kf.predict_reading()
    close(kf.belief.mean, before, 0, 0)
    kf.update([0, 0])
    close(kf.innovation, -predicted.mean)


def test_reports_outlive_a_copy_and_a_predict(engine):
    kf = pf.KalmanFilter(model(), engine=engine)
    kf.update(Z[1])
    innovation, nis = kf.innovation, kf.nis
    kf.innovation[:] = 0
    kf.predict()
    for each in (kf, copy.deepcopy(kf)):
        close(each.innovation, innovation, 0, 0)
        assert each.nis == nis


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("call", [pf.filter, pf.smooth])
def test_a_failure_carries_its_step_and_track(call, how):
    built, u = model(f=lambda x, u: x.tanh() + u.sqrt()), np.ones((2, 3, 4, 1))
    u[1, 2, 3] = -1
    with pytest.raises(pf.FilterError) as raised:
        call(built, Z, u, **how)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert isinstance(error, ValueError) and (error.step, error.track) == (3, (1, 2))


def test_an_online_failure_has_a_track_and_no_step(engine):
    kf = pf.KalmanFilter(model(f=lambda x, u: x + u.sqrt(), x0=np.zeros((3, 2))), engine=engine)
    for _ in range(2):  # by the general route, and then by the light one
        with pytest.raises(pf.FilterError, match=r"f returned NaN.* in track 1") as raised:
            kf.predict(np.array([[1.0], [-1], [1]]))
        assert (raised.value.step, raised.value.track) == (None, (1,))


def test_the_noise_of_a_missing_reading_may_be_invalid(engine):
    kf = pf.KalmanFilter(model(R=lambda u: u), engine=engine)
    kf.update(None, u=[-1.0])
    assert np.isnan(kf.innovation_cov).all()
    with pytest.raises(pf.FilterError, match="R returned a covariance"):
        kf.update([1, NAN], u=[-1.0])
