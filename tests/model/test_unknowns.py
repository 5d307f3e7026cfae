"""Unknowns get the posterior of Bayesian regression, and whatever a model that is augmented by hand gets."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal
from torch import nn

import ptpe_filter as pf
from tests.support.adaptive_cases import CASES, STEPS, inputs, joined, of_network, readings, tensor
from tests.support.oracles import Stepping, close, mlp, random_cov

PLAIN = {"Q": 0.01, "R": 0.1, "x0": [0.3], "P0": 0.1}


def assert_agree(track, by_hand, tolerance=1e-9):
    states = track.mean.shape[-1]
    for found, expected in zip(joined(track), (by_hand.mean, by_hand.std), strict=True):
        close(found, expected, tolerance, tolerance)
    close(track.cov, by_hand.cov[..., :states, :states], tolerance, tolerance)
    close(track.log_likelihood, by_hand.log_likelihood, tolerance, tolerance)


def scaled(gain=None, **changes):
    """x ↦ gain · x + u."""
    gain = tensor(0.8) if gain is None else gain
    unknowns = {"gain": pf.Unknown(gain, P0=0.04, Q=1e-3)}
    return pf.StateSpaceModel(lambda x, u: gain * x + u, 1, **PLAIN | {"unknowns": unknowns} | changes)


def scaled_by_hand(**changes):
    settings = {"Q": [0.01, 1e-3], "R": 0.1, "x0": [0.3, 0.8], "P0": [0.1, 0.04]} | changes
    return pf.StateSpaceModel(lambda s, u: torch.cat([s[1:] * s[:1] + u, s[1:]]), [[1, 0]], **settings)


@settings(max_examples=5)
@given(st.integers(0, 99), st.integers(1, 3), st.integers(1, 2), st.sampled_from(["native", "torch"]))
def test_a_last_layer_on_known_features_gets_the_posterior_of_bayesian_regression(seed, width, outputs, engine):
    torch.manual_seed(seed), np.random.seed(seed)
    net, u, z = mlp(2, width, outputs), np.random.randn(12, 2), np.random.randn(12, outputs)
    before, prior = copy.deepcopy(net.state_dict()), random_cov(width * outputs)
    unknowns = {"W": pf.Unknown(net[2].weight, P0=prior), "b": pf.Unknown(net[2].bias, P0=2)}
    model = pf.StateSpaceModel(1, lambda x, u: net(u), **PLAIN, unknowns=unknowns)

    features = net[:2](torch.tensor(u)).detach().numpy()
    design = np.concatenate([np.hstack([np.kron(np.eye(outputs), row), np.eye(outputs)]) for row in features])
    start, P0 = np.append(before["2.weight"], before["2.bias"]), block_diag(prior, 2 * np.eye(outputs))
    cov = np.linalg.inv(np.linalg.inv(P0) + design.T @ design / 0.1)
    mean = cov @ (np.linalg.solve(P0, start) + design.T @ z.ravel() / 0.1)
    evidence = multivariate_normal(design @ start, design @ P0 @ design.T + 0.1 * np.eye(len(design)))

    for run, step in ((pf.filter, -1), (pf.smooth, 0)):
        track = run(model, z, u, engine=engine)
        assert track.unknowns["W"].std.shape == (12, outputs, width) and track.cov.shape == (12, 1, 1)
        close(joined(track)[0][step, 1:], mean), close(joined(track)[1][step, 1:], np.sqrt(cov.diagonal()))
        close(track.log_likelihood, evidence.logpdf(z.ravel()))
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())


def test_the_product_of_an_uncertain_weight_and_an_uncertain_state_has_its_exact_moments():
    track = pf.forecast(scaled(), u=[[0.5]])
    close(track.mean[0], [0.8 * 0.3 + 0.5]), close(track.cov[0], [[0.64 * 0.1 + 0.09 * 0.04 + 0.1 * 0.04 + 0.01]])
    close(track.unknowns["gain"].std, [0.041**0.5])


@pytest.mark.parametrize("name", CASES)
def test_the_results_are_those_of_a_state_that_is_augmented_by_hand(name):
    model, by_hand, data = CASES[name]()
    method = pf.PTPE(check=False, shortcuts=False)
    for run, options in ((pf.filter, {"engine": "torch"}), (pf.smooth, {}), (pf.filter, {"iterations": 3})):
        assert_agree(run(model, **data, method=method, **options), run(by_hand, **data, method=method, **options))


@pytest.mark.parametrize("options", [{}, {"method": "ukf"}, {"method": "ekf", "gate": 0.9}, {"components": 2}])
def test_every_kind_of_filter_takes_them(options):
    model, by_hand, data = CASES["grey_box"]()
    assert_agree(pf.smooth(model, **data, **options), pf.smooth(by_hand, **data, **options))


def test_a_rank_counts_them_among_the_own_states():
    model, by_hand, data = CASES["recurrent_f"]()
    assert_agree(pf.filter(model, **data, rank=9), pf.filter(by_hand, **data, rank=9), 1e-4)
    with pytest.raises(ValueError, match="rank must be at least 6"):
        pf.filter(model, **data, rank=5)


class Convolved(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.unit = nn.Conv1d(1, 2, 2, padding=1), nn.LayerNorm(3), nn.PReLU()
        self.double()

    def forward(self, x):
        return self.unit(self.norm(self.conv(x[:, None]))).mean(-1)


@pytest.mark.parametrize(
    ("make", "names", "wrap"),
    [
        (Convolved, ["conv.weight", "norm.bias", "unit.weight"], None),
        (Convolved, ["conv.bias", "norm.weight"], None),
        (lambda: Stepping(2, 1), ["rnn.weight_hh_l0", "rnn.bias_ih_l0"], pf.Recurrent),
    ],
)
def test_any_layer_may_hold_them(make, names, wrap):
    """The slopes against the weights come from autograd."""
    net = make()
    model = of_network(net, names, wrap=wrap).model
    x = tensor([[0.3, 0.0]]).requires_grad_()
    out = (net(x)[0] if wrap else net(x))[0]
    slopes = [torch.autograd.grad(y, [x, *map(net.get_parameter, names)], retain_graph=True) for y in out]
    J = torch.stack([torch.cat([part.flatten() for part in row]) for row in slopes]).numpy()
    track = pf.forecast(model, steps=1, method="ekf")
    (
        close(track.mean[0], out),
        close(track.cov[0], 0.1 * J[:, :2] @ J[:, :2].T + 0.01 * (J[:, 2:] @ J[:, 2:].T + np.eye(2))),
    )


def test_weights_that_lie_in_one_vector_or_are_read_through_data_are_told_apart():
    net = mlp(1, 3, 1)
    unknowns = {"head": pf.Unknown(net[2], P0=0.1)}
    expected = pf.filter(pf.StateSpaceModel(net, 1, **PLAIN, unknowns=unknowns), readings())
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(net.parameters()).detach(), net.parameters())
    bias = net[2].bias.data
    model = pf.StateSpaceModel(lambda x: net[:2](x) @ net[2].weight.T + bias, 1, **PLAIN, unknowns=unknowns)
    assert list(expected.unknowns) == ["head.weight", "head.bias"] and "1 dense map" in pf.summary(model)
    close(*(joined(track) for track in (pf.filter(model, readings()), expected)))


def test_an_encoder_reads_them_at_their_starting_mean():
    gain = tensor(0.5)
    f = pf.Recurrent(lambda x, hidden: (gain * x + hidden, 0 * hidden), hidden=lambda x: gain * x)
    model = pf.StateSpaceModel(f, 1, **PLAIN, unknowns={"gain": pf.Unknown(gain, P0=1)})
    close(pf.forecast(model, pf.Belief([2, 3], 0.1), steps=1).mean, [[12]])


@pytest.mark.filterwarnings("ignore::ptpe_filter.FallbackWarning")
def test_functions_without_a_program_run_beside_them():
    def signed(x):
        return x if x[0] > -50 else -x

    model, by_hand = scaled(), scaled_by_hand()
    model.h, by_hand.h = signed, lambda s: signed(s[:1])
    model.Q, by_hand.Q = lambda x: 0.01 + signed(x) ** 2, lambda s: torch.cat([0.01 + s[:1] ** 2, tensor([1e-3])])
    assert_agree(pf.filter(model, readings(), inputs()), pf.filter(by_hand, readings(), inputs()))

    gain = tensor(1.0)
    model = pf.StateSpaceModel(signed, lambda x: gain * x, **PLAIN, unknowns={"gain": pf.Unknown(gain, P0=0.04)})
    by_hand = scaled_by_hand(Q=[0.01, 0], x0=[0.3, 1])
    by_hand.f, by_hand.h = np.eye(2), lambda s: s[:1] * s[1:]
    assert_agree(pf.filter(model, readings()), pf.filter(by_hand, readings()))


def test_a_run_goes_on_from_its_end_and_a_belief_over_x_restarts_them():
    model, by_hand, z, u = scaled(), scaled_by_hand(), readings(), inputs()
    first, other = pf.filter(model, z, u), pf.filter(by_hand, z, u)
    assert_agree(pf.forecast(model, first.final, u=u), pf.forecast(by_hand, other.final, u=u))
    restarted = pf.filter(by_hand, z, u, start=pf.Belief([2, 0.8], [3, 0.04]))
    assert_agree(pf.filter(model, z, u, start=pf.Belief([2], 3)), restarted)
    mixture = pf.filter(pf.StateSpaceModel(lambda x: torch.sin(3 * x), 1, **PLAIN), z, components=2).final
    prior = pf.forecast(model, mixture, u=[[0]], components=2)
    close(prior.mean[0], 0.8 * mixture.mean), close(prior.unknowns["gain"].std, [0.041**0.5])

    recurrent = pf.StateSpaceModel(pf.Recurrent(lambda x, hidden: (hidden, x), hidden=[[0.0]]), 1, **PLAIN)
    with pytest.raises(ValueError, match="comes from a model with other unknowns"):
        pf.filter(model, z, u, start=pf.filter(recurrent, z).final)


def test_batches_ragged_tracks_and_given_noises_speak_of_x_alone():
    z, u = [readings(), readings()[:5]], [inputs(), inputs()[:5]]
    noises = np.linspace(0.01, 0.1, STEPS)[:, None, None]
    track = pf.filter(scaled(x0=[[0.3], [1]]), z, u, Q=noises)
    whole = np.stack([np.diag([q, 1e-3]) for q in noises.ravel()])
    assert_agree(track, pf.filter(scaled_by_hand(x0=[[0.3, 0.8], [1, 0.8]]), z, u, Q=whole))
    frame = track.to_frame()
    assert list(frame) == ["x0", "x0_std", "gain", "gain_std"]
    close(frame.loc[1, "gain_std"], track.unknowns["gain"].std[1, :5])


def test_an_online_filter_keeps_its_sizes_and_follows_edits(engine):
    model, by_hand = scaled(), scaled_by_hand()
    kf, other = (pf.KalmanFilter(each, engine=engine, lag=3) for each in (model, by_hand))
    for t, (z, u) in enumerate(zip(readings(), inputs(), strict=True)):
        if t == 1:
            kf.x, other.x = [1], [1, other.x[1]]
            regression = other.P[1, 0] / other.P[0, 0]
            slopes = np.array([1, regression])
            kf.P, other.P = 2, other.P + (2 - other.P[0, 0]) * np.outer(slopes, slopes)
        if t == 3:
            model.unknowns["gain"].Q.fill_(0.01), by_hand.Q[1, 1].fill_(0.01)
        kf.predict(u, Q=0.5 if t > 4 else None), other.predict(u, Q=[0.5, 0.01] if t > 4 else None)
        kf.update(z, h=[[2]] if t % 2 else None), other.update(z, h=[[2, 0]] if t % 2 else None)
        close(kf.x, other.x[:1]), close(kf.P, other.P[:1, :1])
        close(kf.unknowns["gain"].mean, other.x[1]), close(kf.unknowns["gain"].std, other.P[1, 1] ** 0.5)
    assert_agree(kf.smoothed(), other.smoothed())
    assert other.unknowns == {}

    model.unknowns = None
    with pytest.raises(ValueError, match="build another KalmanFilter"):
        kf.predict([0])


def test_a_simulation_draws_them_and_diagnostics_judge_x():
    model, by_hand, u = scaled(), scaled_by_hand(), inputs()
    (x, z), (s, other_z) = (pf.simulate(each, u=u, runs=20, seed=0) for each in (model, by_hand))
    close(x, s[..., :1]), close(z, other_z)
    s[..., 1] = np.nan
    found, expected = (pf.compare(each, z, u, truth=t, methods=["ptpe"]) for each, t in ((model, x), (by_hand, s)))
    close(*(table[["log_likelihood", "nis", "rmse", "coverage"]] for table in (found, expected)))
    assert pf.diagnose(model, z, u, truth=x).ok
    assert "R" in str(pf.diagnose(scaled(R=1e-3), z, u)) and "unknowns: gain" in pf.summary(model, u[0])


def test_gradients_reach_the_start_and_the_covariances():
    values = [tensor(value).requires_grad_() for value in (0.8, 0.04, 1e-3)]
    model = scaled(values[0])
    model.unknowns = {"gain": pf.Unknown(*values)}
    track = pf.filter(model, readings(), inputs(), differentiable=True)
    found = torch.autograd.grad(track.log_likelihood + track.unknowns["gain"].std[-1], values)

    def score(gain, P0, Q):
        track = pf.filter(scaled_by_hand(x0=[0.3, gain], P0=[0.1, P0], Q=[0.01, Q]), readings(), inputs())
        return track.log_likelihood + track.std[-1, 1]

    centre = np.array([0.8, 0.04, 1e-3])
    close(
        torch.stack(found), [(score(*centre + step) - score(*centre - step)) / 2e-7 for step in 1e-7 * np.eye(3)], 1e-5
    )


@pytest.mark.parametrize("optimiser", ["scoring", "lbfgs"])
def test_a_fit_learns_the_rest_and_leaves_them_alone(optimiser):
    """With z = a u₀ + b u₁ + v and a unknown, the likelihood is that of generalised least squares in b."""
    both = nn.Parameter(tensor([1.0, 0.0]))
    a, b = both.detach()
    u = np.random.randn(12, 2)
    z = u @ [2, -1] + 0.3 * np.random.randn(12)
    f, unknowns = lambda x, u: 0 * x + (both * u).sum(-1, True), {"a": pf.Unknown(a, P0=4)}
    model = pf.StateSpaceModel(f, 1, **PLAIN, unknowns=unknowns)
    history = pf.fit(model, z, u, learn=["f", "Q"], optimiser=optimiser)
    cov = 4 * np.outer(u[:, 0], u[:, 0]) + (0.1 + model.Q.item()) * np.eye(12)
    weighted = np.linalg.solve(cov, u[:, 1])
    close(b, weighted @ (z - u[:, 0]) / (weighted @ u[:, 1]), 1e-3)
    close(history.max(), multivariate_normal(u @ [1, b.item()], cov).logpdf(z))
    assert a.item() == 1
    with pytest.raises(ValueError, match="other than the model's unknowns"):
        pf.fit(scaled(nn.Parameter(tensor(1.0))), z, u[:, 0], learn="f")


def test_copies_and_conversions_keep_them():
    A = tensor([[0.5]])
    net = mlp(1, 2, 1)
    held = pf.StateSpaceModel(A, net, **PLAIN, unknowns={"A": pf.Unknown(A, 0.1), "b": pf.Unknown(net[2].bias, 0.1)})
    expected = joined(pf.filter(held, readings()))
    for twin in (copy.deepcopy(held), pickle.loads(pickle.dumps(held)), held.float()):
        close(joined(pf.filter(twin, readings())), expected, 1e-5, 1e-6)
    held.unknowns = {"w": pf.Unknown(net[2].weight[:, 1:], 0.1)}
    close(*(joined(pf.filter(each, readings())) for each in (copy.deepcopy(held), held)))
    assert_agree(*(pf.filter(each, readings(), inputs()) for each in (copy.deepcopy(scaled()), scaled_by_hand())))


ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: pf.Unknown(np.ones(2), 1), TypeError, "the very tensor"),
        (lambda: pf.Unknown(torch.ones(2, dtype=int), 1), TypeError, "real numbers"),
        (lambda: pf.Unknown(ONES * np.nan, 1), ValueError, "finite"),
        (lambda: pf.Unknown(ONES[:0], 1), ValueError, "at least one value"),
        (lambda: pf.Unknown(torch.ones(1).expand(3), 1), ValueError, "repeats"),
        (lambda: pf.Unknown(nn.Tanh(), 1), ValueError, "no parameters"),
        (lambda: pf.Unknown(nn.Linear(1, 1), [1, 1]), ValueError, "scalar for a module"),
        (lambda: pf.Unknown(ONES, None), TypeError, "P0 must be a variance"),
        (lambda: pf.Unknown(ONES, -1), ValueError, "P0 has the negative variance"),
        (lambda: pf.Unknown(ONES, 1, np.inf), ValueError, "Q must be finite"),
        (lambda: pf.Unknown(ONES, [1, 1]), ValueError, r"shape \(2, 3\) or \(6,\) or \(6, 6\), got \(2,\)"),
        (lambda: pf.Unknown(ONES[:, 0], [[1, 2], [2, 1]]), ValueError, "positive semi-definite"),
        (lambda: scaled(unknowns=[pf.Unknown(ONES, 1)]), TypeError, "a dict"),
        (lambda: scaled(unknowns={"a": ONES}), TypeError, "must be a pf.Unknown"),
        (lambda: scaled(unknowns={0: pf.Unknown(ONES, 1)}), ValueError, "strings"),
        (lambda: scaled(unknowns={"a": pf.Unknown(ONES, 1), "b": pf.Unknown(ONES[1], 1)}), ValueError, "'a' and 'b'"),
    ],
)
def test_a_bad_unknown_is_refused(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_what_cannot_follow_an_unknown_is_refused_by_name(tmp_path):
    gain, unit = tensor(0.5), pf.elementwise(nn.PReLU().double())
    early, closure = gain.exp(), pf.elementwise(lambda z: gain * z.tanh())
    for f, Q, unknown, words in [
        (lambda x: early * x, 0.01, gain, "neither f nor h uses the unknown 'k'"),
        (lambda x: (x, gain * x)[0], lambda x: gain**2, gain, "neither f nor h uses the unknown 'k'"),
        (lambda x: float(gain) * x, 0.01, gain, "f has the unknown 'k' .* reads values"),
        (lambda x: gain * x if x > 0 else x, 0.01, gain, "f has the unknown 'k' .* reads values"),
        (unit, 0.01, unit.weight, "f has the unknown 'k' .* declared elementwise"),
        (lambda x: gain * closure(x), 0.01, gain, "f has the unknown 'k' .* declared elementwise"),
    ]:
        model = pf.StateSpaceModel(f, 1, **PLAIN | {"Q": Q}, unknowns={"k": pf.Unknown(unknown, P0=1)})
        for use in (lambda m: pf.filter(m, readings()), pf.KalmanFilter, lambda m: pf.save(m, tmp_path / "model")):
            with pytest.raises(ValueError, match=words):
                use(model)
