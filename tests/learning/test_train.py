"""`train` against systems whose dynamics and noise are known."""

import numpy as np
import pandas as pd
import pytest
import torch

import ptpe_filter as pf


def pendulum(x, u):
    return x + 0.2 * np.stack([x[..., 1], u[..., 0] - 3 * np.sin(x[..., 0]) - 0.8 * x[..., 1]], -1)


def recorded(step, size, steps, noise, seed=0):
    rng = np.random.default_rng(seed)
    u, x = rng.normal(size=(steps, 1)), np.zeros((steps, size))
    for t in range(1, steps):
        x[t] = step(x[t - 1], u[t]) + rng.normal(0, noise, size)
    return x, u


def predicted(model, x, u=None):
    with torch.no_grad():
        return model.f(*(torch.tensor(part) for part in (x, u) if part is not None)).numpy()


NOISE = np.array([0.01, 0.03])
X, U = recorded(pendulum, 2, 2000, NOISE)


def test_an_mlp_recovers_the_dynamics_and_the_noise_and_filters_honestly():
    model = pf.train(X, U, h=[[1.0, 0.0]], R=0.01, state_names=["angle", "rate"], width=16, updates=400)
    np.testing.assert_allclose(model.Q.diagonal().sqrt(), NOISE, rtol=0.2)
    x, u = recorded(pendulum, 2, 400, NOISE, seed=1)
    assert (np.median(abs(predicted(model, x, u) - pendulum(x, u)), 0) < NOISE / 3).all()
    track = pf.filter(model, x[:, :1] + np.random.default_rng(2).normal(0, 0.1, (400, 1)), u)
    scores = (track.mean - x) / np.sqrt(track.cov.diagonal(0, 1, 2))
    assert 0.7 < scores.std() < 1.3
    assert (track.mean - x)[:, 0].std() < 0.06
    assert model.state_names == ("angle", "rate")
    assert all(parameter.grad is None for parameter in model.parameters())


def test_an_lstm_remembers_what_an_mlp_cannot():
    rng = np.random.default_rng(0)
    u = rng.normal(size=(1200, 1))
    x = np.roll(u, 2, 0) + 0.1 * rng.normal(size=u.shape)
    forgetful, model = (pf.train(x, u, kind=kind, width=8, updates=250, learning_rate=0.03) for kind in ("mlp", "lstm"))
    assert forgetful.Q.item() > 0.7
    assert 0.007 < model.Q.item() < 0.03
    assert (pf.filter(model, np.full((100, 1), np.nan), u[:100]).mean - x[:100])[5:].std() < 0.2


def test_q_comes_from_held_out_steps_so_memorising_noise_does_not_shrink_it():
    model = pf.train(np.random.default_rng(0).normal(size=(150, 6)), width=48, updates=200)
    assert model.Q.diagonal().mean() > 0.8


@pytest.mark.parametrize("kind", ["mlp", "lstm"])
def test_no_step_spans_a_gap_or_joins_two_logs(kind):
    logs = [start + np.arange(float(steps))[:, None] for start, steps in ((0, 40), (500, 1), (-300, 55))]
    logs[0][20:] += 77
    logs[0][20] = np.nan
    model = pf.train(logs, kind=kind, width=2, updates=2)
    assert model.Q.item() < 1e-12
    track = pf.filter(model, [[np.nan]] * 3, start=pf.Belief([10.0], 0))
    np.testing.assert_allclose(track.mean[:, 0], [11, 12, 13])


def test_units_offsets_and_constant_columns_do_not_matter():
    scale, options = np.array([1e6, 1e-6]), {"width": 4, "updates": 20}
    plain, scaled = pf.train(X, U, **options), pf.train(X * scale + [1e10, 0], 1e3 * U, **options)
    np.testing.assert_allclose(scaled.Q.numpy() / np.outer(scale, scale), plain.Q, rtol=1e-2)
    states, inputs = np.column_stack([X, np.full(len(X), 7.1)]), np.column_stack([U, 0 * U + 0.1])
    track = pf.filter(pf.train(states, inputs, **options), states[:20], inputs[:20])
    np.testing.assert_allclose(track.mean[:, 2], 7.1, atol=1e-3)


def test_an_angle_that_wraps_is_learned_as_a_steady_turn():
    angle = np.angle(np.exp(0.4j * np.arange(200)))
    model = pf.train(angle, state_angles=[0], width=2, updates=2)
    assert model.Q.item() < 1e-12
    np.testing.assert_allclose(pf.filter(model, angle).mean[5:, 0], angle[5:], atol=1e-2)


def test_the_seed_decides_the_model_and_the_global_generator_is_untouched():
    state = torch.get_rng_state()
    with torch.no_grad():
        first, same, other = (pf.train(X.reshape(4, -1, 2), width=4, updates=20, seed=seed).Q for seed in (1, 1, 2))
    assert torch.equal(first, same)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_the_default_r_is_a_tenth_of_each_readings_spread():
    model = pf.train(X, h={"both": np.eye(2), "square": lambda x: x[..., :1] ** 2}, width=2, updates=1)
    np.testing.assert_allclose(model.R["both"], np.diag(X.var(0)) / 100, rtol=0.01)
    np.testing.assert_allclose(model.R["square"], [[np.var(X[:, 0] ** 2) / 100]], rtol=0.01)


@pytest.mark.parametrize(("u", "message"), [(None, "f takes u"), (np.ones((5, 2)), "trained with 1 inputs")])
def test_a_missing_or_wider_input_is_an_error(u, message):
    with pytest.raises(ValueError, match=message):
        pf.filter(pf.train(X, U, width=2, updates=1), X[:5], u)


@pytest.mark.parametrize("kind", ["mlp", "lstm"])
@pytest.mark.parametrize("u", [None, U[:60]])
def test_the_model_can_be_saved_at_once(tmp_path, kind, u):
    model = pf.train(X[:60], u, kind=kind, width=2, updates=2)
    pf.save(model, tmp_path / "model")
    np.testing.assert_allclose(pf.filter(pf.load(tmp_path / "model"), X[:60], u).mean, pf.filter(model, X[:60], u).mean)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "gru"}, "kind"),
        ({"states": X[:10]}, "at least 25"),
        ({"states": np.where(np.arange(2000)[:, None] % 2, X, np.nan)}, "at least 25"),
        ({"states": []}, "at least 25"),
        ({"states": 3.0}, "states must have shape"),
        ({"states": X + np.inf}, "states must be finite"),
        ({"states": [X, X[:50, :1]]}, "same columns"),
        ({"u": U[1:]}, "u must have a row"),
        ({"h": np.eye(3)}, "h must have shape"),
        ({"R": -1}, "R has the negative"),
        ({"state_names": ["a"]}, "state_names"),
        ({"width": 0}, "width"),
        ({"updates": 0}, "updates"),
        ({"learning_rate": -1}, "learning_rate"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pf.train(**{"states": X} | arguments)


@pytest.mark.parametrize(
    ("columns", "names"), [(["p", "v"], ("p", "v")), ([0, 1], ("x0", "x1")), (["p", "p"], ("x0", "x1"))]
)
def test_a_frame_names_the_states(columns, names):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=columns)
    assert pf.train(frame, updates=1, width=2).state_names == names
