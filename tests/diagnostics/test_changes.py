"""`diagnose` on logs drawn here, with faults whose kind and step are known."""

import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import ptpe_filter as pf

STEPS, ONSET = 500, 300
SIGMA = 0.1  # of both noises


def lag(**changes):
    parts = {"f": lambda x, u: 0.8 * x + u[:1], "h": 1, "Q": SIGMA**2, "R": SIGMA**2, "x0": [0], "P0": 0.1}
    return pf.StateSpaceModel(**parts | changes)


def draw(runs=None, *, seed=0, onset=ONSET, sensors=1, control=None, **fault):
    """Readings (runs, STEPS, sensors) and inputs of `lag`. A sensor's fault is in the last one.

    `control` gives the input from white noise, the last input and the readings so far.
    """
    rng, count = np.random.default_rng(seed), runs or 1
    x, z, u = 0.1**0.5 * rng.normal(size=count), np.zeros((count, STEPS, sensors)), np.zeros((count, STEPS, 1))
    for t in range(STEPS):
        now, white = fault if t >= onset else {}, rng.normal(size=count)
        u[:, t, 0] = white if control is None else control(white, u[:, t - 1, 0], z[:, : max(t, 1), 0])
        x = now.get("pole", 0.8) * x + now.get("gain", 1) * u[:, t - now.get("delay", 0), 0]
        x += now.get("push", 1) * SIGMA * rng.normal(size=count)
        noise = rng.normal(size=(count, sensors))
        noise[:, -1] = now.get("noise", 1) * noise[:, -1] + now.get("bias", 0) + now.get("drift", 0) * (t - onset)
        z[:, t] = x[:, None] + SIGMA * noise
        if now.get("stuck"):
            z[:, t, -1] = z[:, t - 1, -1]
    return (z, u) if runs else (z[0], u[0])


@pytest.mark.parametrize(
    ("fault", "error", "symptom"),
    [
        ({"bias": 8}, 2, r"lie \S+ standard deviations higher"),
        ({"bias": -300}, 0, ""),
        ({"drift": -0.2}, 25, ""),
        ({"gain": 0.8}, 10, "grow from"),
        ({"pole": 0.7}, 15, "grow from"),
        ({"noise": 3}, 10, "grow from"),
        ({"push": 4}, 10, "grow from"),
        ({"stuck": True}, 2, "z repeats one value"),
    ],
)
def test_a_fault_is_dated_and_not_blamed_on_the_noise(fault, error, symptom):
    z, u = draw(9, **fault)
    steps = pf.diagnose(lag(), z, u, blame=False).changed_at
    assert (steps >= 0).all()
    assert np.median(np.abs(steps - ONSET)) <= error
    found = pf.diagnose(lag(), z[0], u[0])
    (finding,) = found.findings
    assert re.match(rf"The model stopped fitting at step {found.changed_at}: .*{symptom}", finding)
    assert finding.endswith("judged on the steps before the change, where nothing looks wrong.")
    assert found.changed_at.shape == found.lost_at.shape == ()


@pytest.mark.parametrize("factor", [1 / 10, 10])
def test_a_noise_that_was_wrong_before_the_change_gets_the_factor_from_before(factor):
    z, u = draw(gain=0.3)
    model = lag(Q=SIGMA**2 / factor, R=SIGMA**2 / factor, P0=1)
    found = pf.diagnose(model, z, u)
    assert abs(found.changed_at - ONSET) <= 5
    assert found.findings[0].endswith("The findings below come from the steps before the change.")
    times = [float(re.fullmatch(r"[QR] is about (\S+) times too \w+\.", line)[1]) for line in found.findings[1:]]
    assert times == pytest.approx([10, 10], rel=0.4)


def test_a_right_model_changes_no_more_often_than_the_confidence_says():
    logs = zip(*draw(40), strict=True)
    assert sum(pf.diagnose(lag(), z, u, confidence=0.9, blame=False).changed_at >= 0 for z, u in logs) <= 4


@pytest.mark.parametrize(
    "fault", [{"bias": 8}, {"gain": 0.5}, {"pole": 0.95}, {"noise": 30}, {"push": 2}, {"delay": 1}]
)
def test_a_model_that_never_fitted_has_no_change(fault):
    for z, u in zip(*draw(4, onset=0, **fault), strict=True):
        found = pf.diagnose(lag(), z, u, blame=False)
        assert found.changed_at == -1
        assert not found.ok


@pytest.mark.parametrize("gate", [None, 0.999])
@pytest.mark.parametrize(("size", "count"), [(1, 1), (1e3, 1), (1e9, 1), (1e3, 2)])
def test_outliers_are_no_change_and_hide_none(size, count, gate):
    for fault, expected in (({}, -1), ({"gain": 0.5}, ONSET)):
        z, u = draw(**fault)
        z[150 : 150 + count] += size
        assert pf.diagnose(lag(), z, u, gate=gate, blame=False).changed_at == pytest.approx(expected, abs=3)


def test_a_slow_start_is_no_change_and_hides_none():
    rng = np.random.default_rng(0)
    model, z = pf.StateSpaceModel(1, 1, Q=0.002, R=1, x0=[30], P0=0.05), rng.normal(size=900)
    assert pf.diagnose(model, z, blame=False).changed_at == -1
    z[600:] *= 3
    assert abs(pf.diagnose(model, z, blame=False).changed_at - 600) <= 10


def test_a_fault_that_passes_is_found_and_the_first_of_two_is_given():
    model, z = pf.StateSpaceModel(0, 1, Q=0.5, R=0.5, x0=[0], P0=1), np.random.default_rng(0).normal(size=20_000)
    z[7000:7030] += 2.5
    assert abs(pf.diagnose(model, z, blame=False).changed_at - 7000) <= 3
    z[15_000:] *= 10
    assert abs(pf.diagnose(model, z, blame=False).changed_at - 7000) <= 3


def test_a_sensor_that_sticks_is_found_even_where_the_model_expects_little_movement():
    model = pf.StateSpaceModel(1, 1, Q=0.1, R=1, x0=[0], P0=1)
    z = pf.simulate(model, 300, seed=0).z
    z[200:] = z[199]
    found = pf.diagnose(model, z)
    assert abs(found.changed_at - 200) <= 10
    assert "stuck" in found.findings[0]


@pytest.mark.parametrize("gate", [None, 0.999])
def test_the_faulty_reading_is_named_among_several_with_gaps(gate):
    z, u = draw(sensors=3, noise=4)
    z[np.random.default_rng(1).random(z.shape) < 0.3] = np.nan
    joint = pf.diagnose(lag(h=np.ones((3, 1))), z, u, gate=gate)
    sensors = {"a": z[:, :2], "b": z[:, 2:]}
    named = pf.diagnose(lag(h={"a": np.ones((2, 1)), "b": 1}), sensors, u, gate=gate)
    assert joint.changed_at == named.changed_at == pytest.approx(ONSET, abs=10)
    assert "z[2]" in joint.findings[0]
    assert "z['b']" in named.findings[0]


def test_each_track_of_a_batch_has_its_own_step():
    (z, u), (faulty, _) = draw(6), draw(6, gain=0.3)
    z[4] = faulty[4]
    batch = [torch.tensor(x, dtype=torch.float32).reshape(2, 3, STEPS, 1) for x in (z, u)]
    found = pf.diagnose(lag(), *batch)
    assert_array_equal(found.changed_at >= 0, [[0, 0, 0], [0, 1, 0]])
    assert f"1 of 6 tracks (track (1, 1) at step {found.changed_at[1, 1]})" in found.findings[0]
    assert len(found.findings) == 1

    lengths = [5, 250, STEPS, 0, 400, 100]
    ragged = pf.diagnose(lag(), *([run[:n] for run, n in zip(x, lengths, strict=True)] for x in (z, u)))
    assert ragged.changed_at == pytest.approx([-1, -1, -1, -1, ONSET, -1], abs=2)


def test_the_true_errors_are_judged_before_the_change_too():
    z, u = draw(bias=5, sensors=2)
    truth = z[:, :1]  # a sensor without the bias
    found = pf.diagnose(lag(), z[:, 1:], u, truth=np.where(np.arange(STEPS)[:, None] < ONSET, np.nan, truth))
    assert not found.nees.ok
    assert len(found.findings) == 1


CONTROLS = {
    "slow": lambda white, last, z: 0.98 * last + 0.2 * white,
    "proportional": lambda white, last, z: -0.5 * z[:, -1],
    "integral": lambda white, last, z: -0.3 * z[:, -1] - 0.02 * z.sum(1) + 0.02 * white,
    "relay": lambda white, last, z: -0.2 * np.sign(z[:, -1]),
}


def follows(z, u, **options):
    return [line for line in pf.diagnose(lag(), z, u, blame=False, **options).findings if " follow u" in line]


@pytest.mark.parametrize("control", CONTROLS)
def test_slow_inputs_and_feedback_are_not_taken_for_a_wrong_response(control):
    right = zip(*draw(20, control=CONTROLS[control]), strict=True)
    assert sum(bool(follows(z, u, confidence=0.95)) for z, u in right) <= 3
    for fault in ({"push": 5}, {"noise": 5}, {"bias": 10}):  # these correlate the innovations with each other
        assert not follows(*draw(onset=0, control=CONTROLS[control], **fault))


def test_a_wrong_response_names_its_input_and_lag_and_no_noise():
    z, u = draw(onset=0, gain=0.8)
    others = np.random.default_rng(1).normal(size=(STEPS, 1))
    model = lag(f=lambda x, u: 0.8 * x + u[1:2])
    (finding,) = pf.diagnose(model, z, np.hstack([others, u, np.ones_like(u)])).findings
    assert re.match(r"The innovations of z follow u\[1\], most of all at the same step \(-0\.[78]", finding)
    z, u = draw()
    z[4:] += 0.2 * u[:-4]
    assert "4 steps earlier (+" in pf.diagnose(lag(), z, u).findings[0]
    assert follows(*draw(onset=0, gain=0.7, control=CONTROLS["slow"]))


def test_a_slight_link_leaves_a_wrong_sensor_noise_to_be_found():
    findings = pf.diagnose(lag(), *draw(8, onset=0, gain=0.85, noise=4)).findings
    assert " follow u" in findings[0]
    assert re.fullmatch(r"R is about 1\d times too small\.", findings[-1])
    assert not any(line.startswith("Q") for line in findings)


def test_a_right_model_of_a_noisy_input_has_no_finding():
    u = np.random.randn(2000, 1)
    z = pf.simulate(lag(), u=u, seed=0).z
    assert pf.diagnose(lag(input_noise=0.25), z, u + np.random.normal(0, 0.5, u.shape)).findings == ()


def test_a_coarse_sensor_that_leaves_its_first_level_is_no_change():
    walk = pf.StateSpaceModel(1, 1, Q=1e-5, R=1e-4, x0=20, P0=0)
    z = pf.simulate(walk, 600, seed=0).z.round(1)
    assert pf.diagnose(pf.StateSpaceModel(1, 1, Q=1e-5, R=0.1**2 / 12 + 1e-4, x0=20, P0=1), z).changed_at == -1
