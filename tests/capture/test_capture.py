"""Capture takes functions as people write them, leaves them as they were, and never gives a silently wrong answer."""

import math
import re
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import ptpe_filter as pf
from ptpe_filter.capture.calling import Target
from ptpe_filter.capture.function import Function
from tests.support.oracles import Stepping, close, mlp, random_cov, same_track

X = np.array([0.4, -0.7, 1.1])
A = np.arange(9.0).reshape(3, 3) / 10


def value(fn, *known, x=X, **settings):
    return pf.propagate(fn, x, 0, *known, **settings).mean


def stepped(kf, *args, **kwargs):
    kf.x, kf.P = X, 0
    kf.predict(*args, **kwargs)
    return kf.x


def online(f, **settings):
    return pf.KalmanFilter(pf.StateSpaceModel(f, np.eye(3), Q=0, R=1, x0=X, P0=0), **settings)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: x[:2], X[:2]),
        (lambda x: x - x.mean(0), X - X.mean()),
        (lambda x: x + 1e-4 * x.flip(0), X + 1e-4 * X[::-1]),
        (lambda x: x[:, 1], X[1:2]),
        (lambda x: x.view(len(x), -1).sum(1), [X.sum()]),
        (lambda x: x.view(1, 3) * 2, 2 * X),
        (lambda x: (x[1], x[0] * x[2], 1.0), [X[1], X[0] * X[2], 1]),
        (lambda x: [x[:, 1], x[:, 0]], X[[1, 0]]),
        (lambda x: (2 * x, x.exp()), 2 * X),
        (lambda x: {"log_var": x, "mean": -x}, -X),
        (lambda x: x.mul_(2), 2 * X),
        (lambda x: torch.tensor(A, dtype=torch.float32) @ x, A @ X),
        (lambda x: torch.ones(2), [1, 1]),
        (lambda x: x.data.sum(-1) if x.ndim > 1 else x.sum(), [X.sum()]),
    ],
)
def test_styles_of_function(fn, expected, method):
    close(value(fn, method=method), expected, 1e-7)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_and_old_weight_norm():
    net = mlp(3, 8, 3)
    expected = pf.propagate(net, X, 0.3).cov
    for compiled in (torch.jit.script(net), torch.jit.trace(net, torch.ones(1, 3).double())):
        close(pf.propagate(compiled, X, 0.3).cov, expected)
    nn.utils.weight_norm(net[0])
    close(pf.propagate(net, X, 0.3).cov, expected)
    rnn, z = Stepping(3, 4), np.random.randn(4, 3)
    hidden = torch.zeros(1, 1, 4).double(), torch.zeros(1, 1, 4).double()
    traced = pf.Recurrent(torch.jit.trace(rnn, (torch.ones(1, 3).double(), hidden)), hidden)
    same_track(*(pf.filter(online(f).model, z, Q=0.1) for f in (traced, pf.Recurrent(rnn))))


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy() @ A.T)


def only_in_plain_pytorch(x):
    if torch.overrides.has_torch_function((x,)):
        raise NotImplementedError
    return x @ torch.tensor(A).T


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x @ torch.tensor(A).T if x.sum() > -99 else x, r"reads values.*test_capture.py, line \d+"),
        (through_numpy, r"NumPy code reads values of the state.*line \d+"),
        (lambda x: torch.tensor(A @ x.tolist()), "reads values"),
        (lambda x: A.dot(x.astype(float)), "NumPy arrays"),
        (lambda x: torch.fft.ifft(torch.fft.fft(x)).real @ torch.tensor(A).T, "fft"),
        (only_in_plain_pytorch, "tracing it fails"),
        (lambda x: A @ x if x.sum() > -99 else x, "NumPy arrays"),
        (lambda x: A @ x.clone() if x.sum() > -99 else x, "reads values"),
    ],
)
def test_what_cannot_be_captured_warns_once_and_still_runs(fn, cause):
    cov = random_cov(3)
    with pytest.warns(pf.FallbackWarning, match=cause) as seen:
        kf = online(fn)
        for _ in range(2):
            kf.x, kf.P = X, cov
            kf.predict()
    assert len(seen) == 1 and seen[0].filename == __file__ and kf.engine == "torch"
    close(kf.x, A @ X)
    close(kf.P, A @ cov @ A.T)
    assert "falls back" in pf.summary(kf.model)
    with pytest.raises(ValueError, match="cannot be captured"):
        online(fn, engine="native")
    close(stepped(online(fn, method="ukf")), A @ X)  # nothing to warn of


def test_known_inputs_are_never_frozen():
    table = torch.tensor(A)

    def f(x, u, dt):
        gear = table[u[..., 0].long()] * torch.where(
            (u[..., 1:] > 0) & ~(u[..., 1:] >= 4), u[..., 1:].sqrt(), u[..., 1:].sign()
        )
        return x @ torch.linalg.matrix_exp(table * dt).T + gear + torch.where(u[..., 1:] == 4, x, 0)

    u, dt = np.array([[2, 1.44], [0, -1], [1, 4]]), np.array([0.1, 0.5, 0])
    expected, x = [], torch.tensor(X)
    for known in zip(torch.tensor(u), torch.tensor(dt), strict=True):
        expected.append(x := f(x, *known))
    for engine in ("native", "torch"):
        kf = online(f, engine=engine)
        close(pf.filter(kf.model, np.full((3, 3), np.nan), u, dt=dt, engine=engine).mean, torch.stack(expected))
        for each, step in zip(u, dt, strict=True):
            kf.predict(each, dt=step)
        close(kf.x, x)
    with pytest.warns(pf.FallbackWarning, match="known input"):
        kf = online(lambda x, dt: x * math.exp(-dt))
        close([stepped(kf, dt=dt) for dt in (1, 2)], [X / math.e, X / math.e**2])


class Tunable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain, self.offset = nn.Linear(3, 3).double(), 1.0, torch.zeros(3).double()
        self.register_buffer("order", torch.arange(3))
        self.register_buffer("flip", torch.tensor(0.0))

    def forward(self, x):
        y = self.gain * self.layer(x).tanh()[..., self.order] + self.offset
        return -y if self.flip > 0 else y


EDITS = {
    "in place": lambda net: net.layer.weight.detach().mul_(2),
    "through data": lambda net: net.layer.weight.data.mul_(2),
    "through numpy": lambda net: net.layer.bias.detach().numpy().fill(1),
    "new data": lambda net: setattr(net.layer.weight, "data", torch.eye(3).double()),
    "new parameter": lambda net: setattr(net.layer, "bias", nn.Parameter(torch.ones(3).double())),
    "new layer": lambda net: setattr(net, "layer", nn.Linear(3, 3).double()),
    "new tensor attribute": lambda net: setattr(net, "offset", torch.ones(3).double()),
    "state dict": lambda net: net.load_state_dict(Tunable().state_dict()),
    "index": lambda net: net.order.copy_(torch.tensor([2, 0, 1])),
    "branch": lambda net: net.flip.fill_(1),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("wrapped", [False, True])
def test_weights_stay_live(edit, wrapped, engine):
    holder = {"net": (net := Tunable())}
    f = (lambda x: holder["net"](x)) if wrapped else net
    kf, transform = online(f, engine=engine), pf.Transform(f, engine=engine)
    before = [stepped(kf), stepped(kf), transform(X, 0).mean][-1]
    EDITS[edit](net)
    expected = net(torch.tensor(X))
    assert not np.allclose(before, expected.detach())
    close(stepped(kf), expected)
    close(transform(X, 0).mean, expected)


def test_a_python_attribute_is_seen_by_filter_and_by_recapture():
    net = Tunable()
    kf = online(net)
    before, net.gain = stepped(kf), 1 + 1e-9
    close(pf.filter(kf.model, [X]).mean[0], before * net.gain, 1e-13, 0)
    net.gain = 3
    kf.recapture()
    close(stepped(kf), 3 * before)


def test_a_registered_module_keeps_its_parameters_live(engine):
    class Bend(nn.Module):
        def __init__(self):
            super().__init__()
            self.width = nn.Parameter(torch.tensor(1.0))

        def forward(self, z):
            return torch.sqrt(z * z + self.width**2)

    unit = pf.elementwise(Bend())
    kf = online(unit, engine=engine)
    stepped(kf)
    unit.width.data.fill_(2)
    close(stepped(kf), np.sqrt(X**2 + 4))
    pf.propagate(unit, torch.tensor(X), 0).mean.sum().backward()
    close(unit.width.grad, (2 / np.sqrt(X**2 + 4)).sum(), 1e-6)


def test_capture_leaves_the_module_as_it_was():
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.calls, self.seen, self.cache = nn.Linear(3, 3), 0, [], None
            self.register_buffer("count", torch.zeros(()))
            self.register_buffer("scratch", torch.zeros(1, 3))

        def forward(self, x):
            self.calls += 1
            self.count += 1
            self.seen.append(x)
            self.cache = 2 * self.layer.weight if self.cache is None else self.cache
            self.scratch[:] = x
            return self.scratch @ self.cache.T

    net = Caching()
    close(value(net), 2 * net.layer.weight.detach().numpy() @ X, 1e-6)
    assert (net.calls, net.seen, net.cache, net.count, net.scratch.any()) == (0, [], None, 0, False)
    net(torch.ones(1, 3)).sum().backward()
    assert net.layer.weight.grad.any() and net.layer.weight.dtype == torch.float32


class Stateful(Stepping):
    state = None

    def forward(self, x):
        y, self.state = super().forward(x, self.state)
        return y


class LearnedStart(Stepping):
    def forward(self, x, hidden=None):
        return super().forward(x, hidden or (torch.ones(1, len(x), 4).double(),) * 2)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.Sequential(nn.Linear(3, 3), nn.Dropout(1e-9)), "eval"),
        (lambda: nn.BatchNorm1d(3), "eval"),
        (lambda: nn.BatchNorm1d(3, track_running_stats=False).eval(), "running statistics"),
        (lambda: pf.Recurrent(Stepping(3, 4, num_layers=2, dropout=0.1).train()), "eval"),
        (lambda: lambda x: x + torch.randn_like(x), "random"),
        (lambda: lambda x: x + np.random.rand(), "repeated call"),
        (lambda: Stateful(3, 4), "state on self"),
        (lambda: Stepping(3, 4), "wrap it in Recurrent"),
        (lambda: pf.Recurrent(LearnedStart(3, 4)), "hidden="),
        (lambda: pf.Recurrent(lambda x, hidden: (x, hidden + 1)), "hidden="),
        (lambda: pf.Recurrent(Stepping(3, 4), (torch.zeros(2, 1, 4),) * 2), "hidden"),
        (lambda: lambda t, y: -y, "state first"),
        (lambda: lambda x, state=None: (x, state), "wrap it in Recurrent"),
        (lambda: lambda x, u, other: x, "other"),
    ],
)
def test_what_is_not_a_function_is_refused(make, words, method):
    f = make()
    with pytest.raises((ValueError, TypeError), match=words):
        stepped(online(f, method=method))
    assert not getattr(f, "num_batches_tracked", 0)


def test_a_raw_lstm_with_a_wrong_hidden_state_does_not_crash():
    weights = list(nn.LSTM(3, 3).double().parameters())

    def f(x):
        hidden = [torch.zeros(1, 1, 3).double()] * 2  # right for one row only
        return torch.lstm(x.view(1, -1, 3), hidden, weights, True, 1, 0.0, False, False, False)[0][0]

    close(value(f), f(torch.tensor(X))[0])


def test_switching_to_training_mode_is_noticed():
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout()).eval()
    kf = online(net)
    stepped(kf)
    net.train()
    with pytest.raises(ValueError, match="eval"):
        kf.predict()


def test_arguments_reach_the_right_parameters():
    with pytest.warns(UserWarning, match="u is given, and has no effect"):
        close(stepped(online(lambda x, gain=2: gain * x), [5.0]), 2 * X)
    with pytest.warns(UserWarning, match="dt is given, and has no effect"):
        pf.filter(online(lambda x, step=0.1: step * x).model, [X], dt=0.5)
    close(stepped(online(lambda x, force: x + force), [5.0]), X + 5)
    close(stepped(online(lambda x, gain=2, u=None: gain * x + u), 5), 2 * X + 5)
    close(stepped(online(lambda x, dt, a: dt * x + a), [1, 2, 3], dt=2), 2 * X + [1, 2, 3])
    close(stepped(online(lambda x, *, dt=3.0: dt * x)), 3 * X)
    for f, word in ((lambda x, u: x + u, "u"), (lambda x, dt: x * dt, "dt")):
        with pytest.raises(ValueError, match=f"f takes {word}"):
            online(f).predict()


def test_a_summary_says_what_runs():
    text = pf.summary(pf.StateSpaceModel(pf.Recurrent(Stepping(2, 5)), [[1, 0]], Q=1, R=1, x0=[0, 0], P0=1))
    for words in ("10 hidden", "15 sigmoid", "10 tanh", "15 products", "multiplications", "linear", "engine: native"):
        assert words in text


@pytest.mark.parametrize("length", [torch.norm, np.linalg.norm])
def test_a_branch_that_the_probe_missed_does_not_mix_rows(length):
    kf = online(lambda x: x * 2 / length(x) if length(x) > 2 else x, method="ukf")
    for x, expected in (([1.9, 0, 0], [1.9, 0, 0]), ([0, 8, 0], [0, 2, 0])):
        kf.x, kf.P = x, 1e-12
        kf.predict()
        close(kf.x, expected)


def test_a_network_over_sequences_steps_as_it_is():
    net = Stepping(3, 4)

    def over_sequences(x, rnn_state, action):
        out, rnn_state = net.rnn(x + action, rnn_state)
        return net.head(out[:, -1]), rnn_state

    def over_batches(x, u, hidden):
        return over_sequences(x[:, None], hidden, u[:, None])

    z, u = np.random.randn(2, 4, 3)
    same_track(*(pf.filter(online(pf.Recurrent(f)).model, z, u, Q=0.1) for f in (over_sequences, over_batches)))


def test_a_vmapped_ensemble_is_captured_and_left_whole():
    members = {"all": [mlp(3, 4, 3) for _ in range(3)]}
    weights = torch.func.stack_module_state(members["all"])

    def f(x):
        return torch.vmap(lambda *own: torch.func.functional_call(members["all"][0], own, (x,)))(*weights).mean(0)

    close(pf.propagate(f, X, 0.3).cov, pf.propagate(lambda x: sum(net(x) for net in members["all"]) / 3, X, 0.3).cov)


def test_an_unused_result_needs_no_closed_form():
    close(value(lambda x: (2 * x, torch.fft.fft(x))), 2 * X)


def test_the_length_of_an_unused_selection_is_not_frozen():
    with pytest.warns(pf.FallbackWarning):
        transform = pf.Transform(lambda x: x * len(x[x > 0]))
        close([transform(x, 0).mean for x in (X, -X)], [2 * X, -X])


class Forgetful(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.start = body, nn.Parameter(torch.ones(1, 3))
        self.lstm, self.gru, self.rnn = (kind(3, 3, batch_first=True) for kind in (nn.LSTM, nn.GRU, nn.RNN))
        self.lstm_cell, self.gru_cell, self.time_first = nn.LSTMCell(3, 3), nn.GRUCell(3, 3), nn.GRU(1, 3)

    def forward(self, x):
        return self.body(self, x)


@pytest.mark.parametrize(
    ("body", "forgets"),
    [
        (lambda self, x: self.lstm(x[:, None])[0][:, 0], True),
        (lambda self, x: self.gru(x), True),
        (lambda self, x: self.rnn(x[:, None], torch.zeros(1, len(x), 3))[0], True),
        (lambda self, x: self.gru_cell(x, self.start.expand(len(x), 3)), True),
        (lambda self, x: self.gru_cell(self.lstm_cell(x)[0]), True),
        (lambda self, x: self.gru_cell(x, torch.zeros_like(x)), True),
        (lambda self, x: self.lstm(torch.stack([x, -x], 1))[0][:, -1], False),
        (lambda self, x: self.time_first(x.T[..., None])[0][-1], False),
        (lambda self, x: self.lstm_cell(-x, self.lstm_cell(x))[0], False),
        (lambda self, x: self.gru_cell(x, x.tanh()), False),
        (lambda self, x: x + self.gru_cell(self.start), False),
    ],
)
def test_a_recurrent_layer_that_forgets_is_reported(body, forgets):
    net = Forgetful(body)
    with warnings.catch_warnings(record=True, action="always") as seen:
        Function(Target("f", net, lambda x, _: net(x), 3), torch.tensor(X)).warn_if_forgetful()
    assert len(seen) == forgets
    for warning in seen:
        assert re.match(r"f forgets at every step.*test_capture.py, line \d+.*pf.Recurrent", str(warning.message))


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (lambda cell, x, hidden: (cell(x),) * 2, "is not given the hidden state"),
        (lambda cell, x, hidden: (cell(x, hidden), hidden), "is not the new one"),
        (lambda cell, x, hidden: (x, cell(x, hidden).detach()), None),
        (lambda cell, x, hidden: (cell(x, cell(hidden)), x), None),  # unrolled over a window of two
    ],
)
def test_a_layer_that_bypasses_the_hidden_state_is_reported(body, fault):
    cell = nn.GRUCell(3, 3)
    f = pf.Recurrent(lambda x, hidden: body(cell, x, hidden), hidden=torch.zeros(1, 3))
    with warnings.catch_warnings(record=True, action="always") as seen:
        stepped(online(f))
    assert [fault in str(warning.message) for warning in seen] == [True] * bool(fault)


def test_a_model_that_forgets_warns_once_and_as_it_advises():
    net = Stepping(3, 4)
    model = online(pf.Recurrent(net)).model
    with warnings.catch_warnings(record=True, action="always") as seen:
        pf.filter(model, [X])
        value(lambda x: net(x)[0])
        assert not seen
        model = pf.StateSpaceModel(lambda x: net(x)[0], np.eye(3), Q=0, R=1, x0=X, P0=0)
        for _ in range(2):
            pf.filter(model, [X])
        warnings.filterwarnings("ignore", ".* forgets at every")
        stepped(online(lambda x: net(x)[0]))
    assert [warning.filename for warning in seen] == [__file__]


def test_a_noise_may_leave_out_the_state():
    kf = online(lambda x, u: x)
    for Q, expected in ((lambda dt: 2 * dt, 1), (lambda u, dt: u * dt, 2)):
        kf.model.Q = Q
        stepped(kf, 4, dt=0.5)
        close(kf.P, expected * np.eye(3))


def test_wrappers_do_not_hide_optional_inputs():
    class Driven(nn.Module):
        def forward(self, x, u=None):
            return x if u is None else x + u

    close(stepped(online(nn.DataParallel(Driven())), 5), X + 5)


def test_an_added_layer_is_noticed():
    kf = online(net := nn.Sequential(nn.Identity()))
    stepped(kf)
    net.append(nn.Tanh())
    close(stepped(kf), np.tanh(X))


def test_a_dict_is_not_guessed_at():
    close(value(lambda x: {"log_var": x, "mu": -x}), -X)
    with pytest.raises(ValueError, match="picks one"):
        value(lambda x: {"delta": x, "reward": -x})


@pytest.mark.parametrize(
    "rate",
    [
        lambda x: [x[1], -x[0], 0.0],
        lambda x: np.array([x[1], -x[0], 0]),
        lambda x: (x @ x.new_tensor([[0, -1, 0], [1, 0, 0], [0, 0, 0]]), x),
    ],
)
def test_a_derivative_takes_every_form_that_f_does(rate):
    model = online(pf.Continuous(rate, substeps=8), method="ukf").model
    track = pf.filter(model, np.full((2, 3), np.nan), dt=np.full((2, 1), np.pi / 4), method="ukf")
    close(track.mean[-1], [X[1], -X[0], X[2]], 1e-5)


def test_a_rebound_closure_variable_is_noticed():
    shift = 0.0
    kf = online(lambda x: x + shift)
    for shift in (1.0, 2.0, torch.tensor(3.0)):
        close(stepped(kf), X + float(shift))


def test_a_rebound_array_is_noticed():
    shift = np.zeros(3)
    kf = online(lambda x: x + torch.as_tensor(shift))
    for shift in (np.ones(3), A[1]):
        close(stepped(kf), X + shift)


def test_a_rebound_global_is_noticed_in_nested_code(monkeypatch):
    kf = online(lambda x: torch.stack([x[..., i] + float(A[0, i]) for i in range(3)], -1))
    close(stepped(kf), X + A[0])
    monkeypatch.setitem(globals(), "A", A + 1)
    close(stepped(kf), X + A[0])


def test_a_global_that_shares_its_name_with_an_attribute_causes_no_new_capture(monkeypatch):
    calls = iter(range(1000))

    def f(x):
        next(calls)
        return x.tanh()

    monkeypatch.setitem(globals(), "tanh", 1.0)
    kf = online(f)
    stepped(kf)
    before = next(calls)
    monkeypatch.setitem(globals(), "tanh", 2.0)
    close(stepped(kf), np.tanh(X))
    assert next(calls) == before + 1


def test_a_function_held_in_a_dict_keeps_its_own_weights():
    nets, other = {"a": [mlp(3, 3)]}, dict(mlp(3, 3).named_parameters())
    weight = nets["a"][0][0].weight
    value(lambda x: torch.func.functional_call(nets["a"][0], other, (x,)))
    assert nets["a"][0][0].weight is weight


def test_neither_underflow_nor_autocast_disturbs_a_capture():
    layer = nn.Linear(3, 3)
    assert 0 <= value(lambda x: torch.sigmoid(layer(x) - 200)).max() < 1e-80
    expected = pf.propagate(layer, torch.ones(3), 1).cov
    with torch.autocast("cpu"):
        close(pf.propagate(layer, torch.ones(3), 1).cov, expected)


@pytest.mark.filterwarnings("error::ptpe_filter.FallbackWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_network_is_used_at_its_rounded_weights(dtype, engine):
    net = nn.Sequential(nn.Linear(3, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 3)).to(dtype)
    found = pf.propagate(net, X, 0.1, engine=engine)
    expected = pf.propagate(net.double(), X, 0.1, engine=engine)
    close(found.mean, expected.mean)
    close(found.cov, expected.cov)
    rnn, z = Stepping(3, 4).to(dtype), np.random.randn(4, 3)
    track = pf.filter(online(pf.Recurrent(rnn)).model, z, Q=0.1, engine=engine)
    same_track(track, pf.filter(online(pf.Recurrent(rnn.double())).model, z, Q=0.1, engine=engine))


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: lambda x, held={"nets": [[net]]}: held["nets"][0][0](x)])
def test_weights_on_the_meta_device_are_refused(wrap):
    with pytest.raises(ValueError, match=r"^f cannot be filtered.*meta device"):
        stepped(online(wrap(mlp(3, 4, 3).to("meta"))))
    with pytest.raises(ValueError, match=r"^f cannot be filtered.*meta device"):
        stepped(online(pf.Recurrent(Stepping(3, 4).to("meta"))))


def test_a_failure_is_not_blamed_on_a_precision_that_was_only_tried():
    held = {"weights": [torch.ones(3, 2), torch.ones(5, 5)]}
    with pytest.raises(ValueError, match="1x2 and 5x5"):
        value(lambda x: x @ held["weights"][0] @ held["weights"][1])
