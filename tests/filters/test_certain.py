"""Hidden values that depend only on known inputs carry no covariance, and that changes no result."""

import ctypes
import json
import pickle

import msgspec
import numpy as np
import pytest
import torch
from torch import nn

import ptpe_filter as pf
from ptpe_filter.filters.online import checkpoint_of
from ptpe_filter.gaussian.distributions import certain_rows, uncertain_part
from ptpe_filter.io.files import container
from tests.export.test_export import OK, Exported, check, run
from tests.support import model_zoo as zoo
from tests.support.oracles import close, random_cov, same_track

ROUTES = {"native": {"engine": "native"}, "torch": {"engine": "torch"}, "gradients": {"differentiable": True}}
CLOSED_FORM = pf.PTPE(check=False, shortcuts=False)  # the self-check's points depend on the number of variables
Z, U = zoo.readings(2), zoo.noise(1)


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]


class Driven(nn.Module):
    """x ↦ 0.8 x + head(rnn(u))."""

    def __init__(self, width=3):
        super().__init__()
        self.rnn, self.head = nn.LSTM(1, width, batch_first=True), nn.Linear(width, 2)
        self.double()

    def forward(self, x, u, hidden=None):
        out, hidden = self.rnn(u[:, None], hidden)
        return 0.8 * x + self.head(out[:, 0]), hidden


class Stacked(nn.Module):
    """A cell on u feeds one on x. Their hidden values alternate in one vector."""

    def __init__(self):
        super().__init__()
        self.on_u, self.on_x, self.head = nn.GRUCell(1, 3), nn.GRUCell(5, 3), nn.Linear(6, 2)
        self.double()

    def forward(self, x, u, hidden):
        driven = self.on_u(u, hidden[:, ::2])
        hidden = torch.stack([driven, self.on_x(torch.cat([x, driven], -1), hidden[:, 1::2])], -1).flatten(1)
        return x * driven[:, :2].cos() + self.head(hidden), hidden


def stacked(hidden=None):
    return pf.Recurrent(Stacked(), hidden=torch.randn(1, 6).double() / 2 if hidden is None else hidden)


def switching(x, u, hidden):
    bell = torch.exp(-(hidden**2)) / (1 + hidden**2)
    y = torch.where(hidden > 0, x.sin(), 0.5 * x) + torch.where(x > 0, hidden, bell)
    return y + torch.atan2(hidden[..., :1], hidden[..., 1:] + 2), bell * u - hidden.flip(-1)


def delay_line(x, u, hidden):
    """x takes three steps to reach the third value. The last two only ever hold u."""
    return 0.5 * x + hidden[..., 2:4], torch.cat([x[..., :1], hidden[..., :2], hidden[..., 4:], u], -1)


def hidden_noise(x, u, hidden):
    return 0.1 + u.square().sum() + (hidden[..., :2] * x).square()


# Each gives a model, and the rows of its whole state that are certain.
CASES = {
    "driven": lambda: (zoo.model(pf.Recurrent(Driven()), np.eye(2)), range(2, 8)),
    "stacked": lambda: (zoo.model(stacked(), lambda x: x + x.sin()), [2, 4, 6]),
    "sensor": lambda: (zoo.model(pf.Recurrent(zoo.Cell(2, 2, nn.GRU)), pf.Recurrent(Driven())), range(5, 11)),
    "both": lambda: (zoo.model(stacked(), stacked()), [2, 4, 6, 8, 10, 12]),
    "narx": lambda: (zoo.model(pf.NARX(zoo.mlp(7, 5, 2), lags=2, input_lags=3), np.eye(2)), [4, 5, 6]),
    "jumps": lambda: (zoo.model(pf.Recurrent(switching, hidden=[0.3, -0.4]), np.eye(2)), [2, 3]),
    "delay line": lambda: (zoo.model(pf.Recurrent(delay_line, hidden=[0.1] * 5), np.eye(2)), [5, 6]),
    "noise function": lambda: (zoo.model(stacked(), np.eye(2), Q=hidden_noise), [2, 4, 6]),
    "encoder": lambda: (zoo.model(stacked(nn.Linear(2, 6).double()), stacked()), [2, 4, 6, 8, 10, 12]),
    "input noise": lambda: (zoo.model(pf.Recurrent(Driven()), np.eye(2), input_noise=0.1), []),
    "noisy narx": lambda: (zoo.model(pf.NARX(zoo.mlp(4, 2), lags=1, input_lags=2), np.eye(2), input_noise=0.1), [3]),
}


def case(name):
    torch.manual_seed(0)
    return CASES[name]()[0]


def whole_start(model):
    """The model's own start, as a belief in which every hidden value has rows of a covariance."""
    start = pf.filter(model, Z[:0], U[:0]).final
    return pf.Belief(start.mean, start.cov)


@torch.no_grad()
def drive_of(model):
    """What a `Driven` adds to x at each step, and its last hidden state."""
    out, hidden = model.f.net.rnn(torch.tensor(U)[None])
    return model.f.net.head(out[0]).numpy(), torch.cat(hidden, -1).flatten()


def same_run(found, expected):
    same_track(found, expected)
    close(found.final.mean, expected.final.mean), close(found.final.cov, expected.final.cov)


def stepped(kf, steps=range(zoo.STEPS)):
    for t in steps:
        kf.predict(U[t]), kf.update(Z[t])
    return kf


@pytest.mark.parametrize("name", CASES)
def test_it_finds_the_certain_values_and_gives_them_no_covariance(name):
    model, rows = CASES[name]()
    belief = checkpoint_of(stepped(pf.KalmanFilter(model), [0])).belief
    assert certain_rows(belief).rows == tuple(rows) and uncertain_part(belief).size == belief.size - len(rows)


@pytest.mark.parametrize("how", [pf.filter, pf.smooth])
def test_a_driven_linear_model_gets_the_kalman_filter_with_that_drive(route, how):
    model = case("driven")
    track, (drive, hidden) = how(model, Z, U, **route), drive_of(model)
    same_track(track, how(zoo.model(lambda x, u: 0.8 * x + u, np.eye(2)), Z, drive))
    close(track.final.mean[2:], hidden)


@pytest.mark.parametrize("name", CASES)
def test_the_results_are_those_of_the_whole_covariance(name):
    model = case(name)
    whole = pf.smooth(model, Z, U, start=whole_start(model), method=CLOSED_FORM, gate=0.9)
    for route in ROUTES.values():
        same_run(pf.smooth(model, Z, U, method=CLOSED_FORM, gate=0.9, **route), whole)


@pytest.mark.parametrize("how", [pf.filter, pf.smooth])
@pytest.mark.parametrize("options", [{"iterations": 3}, {"components": 2}], ids=str)
def test_iterations_and_mixtures_see_the_drive_as_an_input(engine, how, options):
    model, options = zoo.model(pf.Recurrent(Driven()), lambda x: x**3 + x.flip(-1)), options | {"engine": engine}
    plain = zoo.model(lambda x, u: 0.8 * x + u, model.h)
    same_track(how(model, Z, U, **options), how(plain, Z, drive_of(model)[0], **options))


def test_an_iterated_smoother_with_a_recurrent_sensor_is_that_of_the_whole_covariance(engine):
    model, options = case("both"), {"method": CLOSED_FORM, "engine": engine, "iterations": 3}
    same_run(pf.smooth(model, Z, U, **options), pf.smooth(model, Z, U, start=whole_start(model), **options))


@pytest.mark.parametrize("options", [{}, {"method": "ukf"}, {"rank": 4}], ids=str)
def test_the_engines_agree_on_tracks_of_unequal_length(options):
    model = case("both")
    first, *others = (pf.smooth(model, [Z, Z[:4]], [U, -U[:4]], **options, **route) for route in ROUTES.values())
    for other in others:
        same_track(other, first, 1e-6, 1e-8), close(other.final.mean, first.final.mean, 1e-6, 1e-8)
    close(first.final.mean[1], pf.filter(model, Z[:4], -U[:4], **options).final.mean)


def test_a_start_with_a_spread_in_the_hidden_state_keeps_it(engine):
    model = zoo.model(pf.Recurrent(lambda x, u, hidden: (x + hidden, hidden + u), hidden=[0.0, 0.0]), np.eye(2))
    start, F = pf.Belief(np.zeros(4), random_cov(4)), np.eye(4) + np.eye(4, k=2)
    track = pf.filter(model, [[np.nan] * 2], U[:1], start=start, engine=engine)
    close(track.final.cov, F @ start.cov @ F.T + np.diag([0.02, 0.02, 0, 0]))


@pytest.mark.parametrize(("components", "tolerance"), [(1, 1e-9), (2, 1e-4)])
def test_values_stop_being_certain_when_the_model_lets_noise_reach_them(route, components, tolerance):
    """A mixture's search for where to split starts from a vector that depends on the number of variables."""
    model, options = case("both"), route | {"method": CLOSED_FORM, "components": components}
    kf, whole = (pf.KalmanFilter(model, **options) for _ in range(2))
    whole.belief = whole_start(model)
    stepped(kf, range(3)), stepped(whole, range(3))
    model.input_noise = 0.1
    stepped(kf, range(3, 6)), stepped(whole, range(3, 6))
    assert certain_rows(checkpoint_of(kf).belief).rows == (8, 10, 12)
    close(kf.belief.mean, whole.belief.mean, 0, tolerance), close(kf.belief.cov, whole.belief.cov, 0, tolerance)


def test_a_past_that_cannot_be_followed_across_such_a_change_says_so():
    kf = stepped(pf.KalmanFilter(case("both"), lag=2))
    kf.model.input_noise = 0.1
    with pytest.raises(ValueError, match="which of its hidden values are uncertain"):
        stepped(kf, [0]).smoothed()
    assert stepped(kf, [1, 2, 3]).smoothed().mean.shape == (3, 2)


def test_gradients_reach_the_weights_of_the_forward_pass():
    model = case("stacked")
    weight = model.f.net.on_u.weight_hh

    def score(**route):
        track = pf.smooth(model, Z, U, method=CLOSED_FORM, **route)
        return track.log_likelihood + track.cov.sum()

    score(differentiable=True).backward()
    direction, scores = torch.randn_like(weight), []
    for step in (1e-5, -2e-5):
        weight.data += step * direction
        scores.append(score())
    close((weight.grad * direction).sum(), (scores[0] - scores[1]) / 2e-5)


def test_an_edit_of_those_weights_takes_effect_at_the_next_step(engine):
    kf = stepped(pf.KalmanFilter(case("driven"), engine=engine), range(3))
    start = kf.belief
    kf.model.f.net.rnn.weight_hh_l0.data *= 3
    whole = pf.filter(kf.model, Z[3:], U[3:], start=pf.Belief(start.mean, start.cov))
    close(stepped(kf, range(3, 6)).belief.mean, whole.final.mean)


def test_a_forward_pass_that_fails_names_its_step(route):
    model = zoo.model(pf.Recurrent(lambda x, u, hidden: (x, hidden + 1 / u), hidden=[0.0]), np.eye(2))
    with pytest.raises(pf.FilterError, match=r"f returned NaN or infinity.* at step 1"):
        pf.filter(model, Z[:3], [1.0, 0.0, 1.0], **route)
    kf = pf.KalmanFilter(model, **route)
    kf.predict([2.0])
    with pytest.raises(pf.FilterError, match="f returned NaN or infinity"):
        kf.predict([0.0])
    assert kf.belief.mean[2] == 0.5


def test_assigning_x_and_P_leaves_the_certain_values(engine):
    kf, whole = stepped(pf.KalmanFilter(case("stacked"), engine=engine)), pf.KalmanFilter(case("stacked"))
    whole.predict(U[0])
    whole.belief, P = pf.Belief(kf.belief.mean, kf.belief.cov), random_cov(2)
    for each in (kf, whole):
        each.x, each.P = np.array([1.0, 2.0]), P
    close(kf.belief.mean, whole.belief.mean), close(kf.belief.cov, whole.belief.cov)


@pytest.mark.parametrize(("name", "options"), [("driven", {}), ("encoder", {}), ("both", {"rank": 4})], ids=str)
def test_an_online_filter_matches_the_smoother_and_survives_a_file(engine, name, options, tmp_path):
    model = case(name)
    kf, truth = pf.KalmanFilter(model, engine=engine, lag=9, **options), pf.smooth(model, Z, U, **options)
    pf.save(stepped(kf, range(3)), tmp_path / "kf")
    loaded = stepped(pf.load(tmp_path / "kf"), range(3, 6))
    same_run(stepped(kf, range(3, 6)).smoothed(), truth), same_run(loaded.smoothed(), truth)
    assert np.array_equal(loaded.belief.mean, kf.belief.mean)
    changed = pickle.loads(pickle.dumps(kf))
    changed.model.Q = 50.0
    same_track(changed.smoothed(), truth)


def test_a_late_reading_counts_as_if_it_had_come_in_time(engine):
    kf = pf.KalmanFilter(case("stacked"), engine=engine, lag=5)
    for t in range(6):
        kf.predict(U[t]), kf.update(None if t == 0 else Z[t])
    kf.update(Z[0], delay=5)
    close(kf.belief.mean, pf.filter(kf.model, Z, U).final.mean)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"certain_rows": [1, 4, 6]}, "those of hidden values, in order"),
        ({"certain_rows": [2, 4, 8]}, "those of hidden values, in order"),
        ({"certain_rows": [2, 4, 4]}, "those of hidden values, in order"),
        ({"certain_rows": [2, 4]}, r"must have shape \(2,\)"),
        ({"certain_rows": []}, "go together"),
    ],
)
def test_a_checkpoint_with_inconsistent_certain_values_is_refused(edit, message, tmp_path):
    pf.save(stepped(pf.KalmanFilter(case("stacked")), [0]), tmp_path / "kf")
    description, tensors = container.read(tmp_path / "kf")
    edited = json.loads(msgspec.json.encode(description))
    edited["filter"]["belief"] |= edit
    (tmp_path / "edited").write_bytes(container.encode(edited, tensors.arrays))
    with pytest.raises(ValueError, match=message):
        pf.load(tmp_path / "edited")


@pytest.mark.parametrize("rank", [None, 3])
def test_fit_learns_through_the_forward_pass_and_across_windows(rank):
    histories = []
    for window in (2, 6):
        model = case("stacked")
        histories.append(pf.fit(model, Z, U, learn="f", rank=rank, optimiser="lbfgs", epochs=3, window=window))
    assert histories[0].max() > histories[0][0]
    close(*histories, 1e-4), close(pf.filter(model, Z, U, rank=rank).log_likelihood, histories[1].max())


def test_forecast_simulate_and_diagnose_take_such_a_belief():
    model = case("stacked")
    final = pf.filter(model, Z, U).final
    whole = pf.Belief(final.mean, final.cov)
    close(*(pf.forecast(model, start, u=U, method=CLOSED_FORM).cov for start in (final, whole)))
    close(*(pf.simulate(model, u=U, start=start, seed=0).x for start in (final, whole)))
    assert "R" in str(pf.diagnose(model, 9 * np.tile(Z, (5, 1)), np.tile(U, (5, 1))))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("driven", {"dtype": "float"}),
        ("both", {"rank": 4}),
        ("noise function", {"iterations": 2}),
        ("jumps", {"components": 2}),
    ],
    ids=str,
)
def test_the_export_agrees_with_python(name, options, tmp_path):
    pf.export_c(case(name), tmp_path, u=U[0], **options)
    assert "OK: 40 steps" in check(tmp_path)


@pytest.mark.parametrize("options", [{}, {"components": 2}, {"rank": 4}], ids=str)
def test_an_exported_restart_encodes_both_kinds_of_hidden_value(options, tmp_path):
    model, cov = case("encoder"), [[0.3, 0.1], [0.1, 0.2]]
    options = options | {"method": CLOSED_FORM}
    needs, kf = pf.export_c(model, tmp_path, u=U[0], **options), pf.KalmanFilter(model, **options)
    run("gcc", "-shared", "-fPIC", "kalman.c", "-lm", "-o", "kalman.so", folder=tmp_path)
    c = Exported(ctypes.CDLL(str(tmp_path / "kalman.so")), needs.ram)
    assert c("init") == c("predict", U[3]) == c("restart", [1.0, 2.0], cov) == c("predict", U[0]) == OK
    assert c("update", Z[0]) == OK
    kf.belief = pf.Belief([1.0, 2.0], cov)
    c.assert_equals(stepped(kf, [0]))


def test_memory_grows_with_the_hidden_size_and_not_with_its_square(tmp_path):
    model = zoo.model(pf.Recurrent(Driven(128)), np.eye(2))
    assert pf.export_c(model, tmp_path, u=U[0]).ram < 8 * 20 * 256
    text = pf.summary(model, U[0])
    assert "drive 256 of those" in text and "linear, so every method is exact" in text and "rank" not in text
