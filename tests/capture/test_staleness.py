"""`Function.is_unchanged` sees every change to the operations, usually without recording them again."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import ptpe_filter as pf
from ptpe_filter.capture import probing
from ptpe_filter.capture.calling import Target
from ptpe_filter.capture.function import Function
from tests.support.captures import model_of
from tests.support.oracles import Stepping, close, mlp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def captured(fn):
    function = Function(Target("f", fn, lambda x, _: fn(x), 3), torch.tensor([0.4, -0.7, 1.1]))
    assert function.program, function.obstacle
    return function


class Configured(nn.Module):
    """Runs `body(self, x)`, which reads `self.setting`."""

    def __init__(self, body, setting):
        super().__init__()
        self.body, self.setting, self.net = body, setting, mlp(3, 4, 3)
        self.calls, self.log = 0, []
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.log.append(None)
        return self.body(self, self.net(x))


def clip(x: torch.Tensor, limit: float) -> torch.Tensor:
    return x.clamp(max=limit)


def clip_in_place(x: torch.Tensor) -> None:
    x.clamp_(max=1e6)


@functools.cache
def scripted(function):
    return torch.jit.script(function)


def maybe_clipped_in_place(self, x):
    if self.setting:
        scripted(clip_in_place)(x)
    return x


def maybe_counting(self, x):
    if self.setting:
        self.count += 1
    return x


def forgiving(self, x):
    try:
        return x.clamp(max=self.setting)
    except BaseException:
        return x


def with_autocast(self, x):
    with torch.autocast("cpu", enabled=self.setting):
        return (x.float() @ torch.eye(3)).double()


def with_gradients(self, x):
    with torch.set_grad_enabled(False):
        return x.clamp(max=self.setting)


class ClippedSlope(torch.autograd.Function):
    @staticmethod
    def forward(context, x, limit):
        context.limit = limit
        return x * 1

    @staticmethod
    def backward(context, grad):
        return grad.clamp(max=context.limit), None


def derivative_of(inner):
    def body(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(inner(self, x).sin().sum(), x)[0]

    return body


def maybe_hooked(self, x):
    y = x * 1
    if self.setting:
        y.register_hook(lambda grad: grad.clamp(max=1e6))
    return y


def maybe_untracked(self, x):
    with torch.set_grad_enabled(self.setting):
        y = x.clamp(min=1e6)
    return x + y


def by_backward(self, x):
    x = x.detach().requires_grad_()
    self.net(x).clamp(max=self.setting).sum().backward()
    return x.grad


REGISTERED = pf.elementwise(torch.tanh)

# For each: the body, its setting, and another that changes the operations. Most leave the output at the probe alone.
CHANGES = {
    "distant limit": (lambda self, x: x.clamp(-1e6, self.setting), 1e6, 2e6),
    "keyword": (lambda self, x: nn.functional.softplus(x, threshold=self.setting), 20, 30),
    "NumPy scalar": (lambda self, x: x.clamp(max=self.setting), np.float64(1e6), np.float64(2e6)),
    "literal": (lambda self, x: x.minimum(torch.tensor([self.setting] * 3)), 1e6, 2e6),
    "array": (lambda self, x: x.minimum(torch.as_tensor(self.setting)), np.full(3, 1e6), np.full(3, 2e6)),
    "shared array": (lambda self, x: x.minimum(torch.from_numpy(self.setting)), np.full(3, 1e6), np.full(3, 2e6)),
    "tensor in a list": (lambda self, x: x.minimum(self.setting[0]), [torch.tensor(1e6)], [torch.tensor(2e6)]),
    "slice": (lambda self, x: x[..., self.setting : self.setting + 2], 0, 1),
    "function": (lambda self, x: self.setting(x + 99), torch.relu, torch.abs),
    "one more call": (lambda self, x: x.clamp(max=1e6) if self.setting else x, False, True),
    "one call less": (lambda self, x: x.clamp(max=1e6) if self.setting else x, True, False),
    "other output": (lambda self, x: (x, x.clamp(max=1e6))[self.setting], 0, 1),
    "other operand": (lambda self, x: 2 * (x, x.clamp(max=1e6))[self.setting], 0, 1),
    "TorchScript argument": (lambda self, x: scripted(clip)(x, self.setting), 1e6, 2e6),
    "TorchScript switched on": (lambda self, x: scripted(clip)(x, 1e6) if self.setting else x, False, True),
    "TorchScript in place": (maybe_clipped_in_place, False, True),
    "write to a buffer": (maybe_counting, False, True),
    "no write to a buffer": (maybe_counting, True, False),
    "caught exception": (forgiving, 1e6, 2e6),
    "autocast": (with_autocast, False, True),
    "context manager": (with_gradients, 1e6, 2e6),
    "in a derivative": (derivative_of(lambda self, x: x.clamp(max=self.setting)), 1e6, 2e6),
    "in a custom derivative": (derivative_of(lambda self, x: ClippedSlope.apply(x, self.setting)), 1e6, 2e6),
    "custom derivative switched on": (
        derivative_of(lambda self, x: ClippedSlope.apply(x, 1e6) if self.setting else x * 1),
        False,
        True,
    ),
    "hook": (derivative_of(maybe_hooked), False, True),
    "tracking": (derivative_of(maybe_untracked), True, False),
    "backward": (by_backward, 1e6, 2e6),
    "registered": (lambda self, x: self.setting(x), REGISTERED, torch.tanh),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_attribute_is_seen_and_the_module_left_alone(name):
    body, before, after = CHANGES[name]
    function = captured(net := Configured(body, before))
    for setting, unchanged in ((before, True), (after, False), (before, True), (before, True)):
        net.setting = setting
        assert function.is_unchanged() == unchanged
        assert (net.calls, net.log, net.count) == (0, [], 0) and torch.is_grad_enabled()
        assert all(weight.grad is None for weight in net.parameters())


def test_an_attribute_inside_torchscript_is_seen():
    class Limit(nn.Module):
        def __init__(self):
            super().__init__()
            self.limit = 1e6

        def forward(self, x):
            return x.clamp(max=self.limit)

    function = captured(net := torch.jit.script(Limit()))
    assert function.is_unchanged()
    net.limit = 2e6
    assert not function.is_unchanged()


def test_a_module_that_is_called_for_the_first_time_is_left_alone():
    table = {"choice": 0, "nets": [[Configured(lambda _, x: x, None) for _ in range(2)]]}
    function = captured(lambda x: table["nets"][0][table["choice"]](x))
    table["choice"] = 1
    assert not function.is_unchanged()
    assert [(net.calls, net.log) for net in table["nets"][0]] == [(0, [])] * 2


def test_a_tensor_that_was_replaced_by_its_equal_is_still_watched():
    function = captured(net := Configured(lambda self, x: x.minimum(self.setting[0]), [torch.tensor(1e6)]))
    net.setting = [torch.tensor(1e6)]
    assert function.is_unchanged()
    net.setting[0].mul_(2)
    assert not function.is_unchanged()


def test_a_tensor_that_is_reached_through_another_is_watched():
    holder = torch.zeros(3)
    holder.grad = torch.ones(3)
    function = captured(lambda x: x * holder.grad)
    holder.grad = torch.zeros(3)
    assert not function.is_unchanged()


def written_in_place(x):
    out = torch.zeros_like(x)
    out[..., :2] = x[..., 1:].relu_()
    return out * torch.tensor([1.0, 2, 3])


@pytest.mark.parametrize(
    "make",
    [
        lambda: mlp(3, 8, 3),
        lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout(), nn.LayerNorm(4)).eval(),
        lambda: functools.partial(lambda net, x: net(x, None)[0], Stepping(3, 4)),
        lambda: written_in_place,
        lambda: REGISTERED,
        lambda: Configured(derivative_of(lambda self, x: self.net(x)), None),
    ],
)
def test_an_ordinary_function_is_not_recorded_again(make, monkeypatch):
    function = captured(fn := make())
    monkeypatch.delattr(probing, "Recorder")
    for weight in fn.parameters() if isinstance(fn, nn.Module) else ():
        weight.data.mul_(2)
    assert function.is_unchanged()
    with torch.inference_mode():
        assert function.is_unchanged()


def registered_array():
    knots, heights = np.linspace(-2, 2, 9), np.linspace(-1, 1, 9) ** 3
    return pf.elementwise(lambda z: np.interp(z, knots, heights)), lambda: heights.put(5, 0.5)


def registered_tensor():
    gain = torch.tensor(1.0)
    return pf.elementwise(lambda z: (gain * z).tanh()), lambda: gain.mul_(2)


def registered_attribute():
    class Bend(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.height = 1.0, nn.Parameter(torch.ones(()))

        def forward(self, z):
            return self.height * (self.gain * z).tanh()

    unit = pf.elementwise(Bend())
    return unit, lambda: setattr(unit, "gain", 2.0)


@pytest.mark.parametrize("engine", ["native", "torch"])
@pytest.mark.parametrize("make", [registered_array, registered_tensor, registered_attribute])
def test_a_change_inside_a_registered_function_is_seen(make, engine):
    def track(model):
        return pf.filter(model, np.zeros((3, 1)), engine=engine).mean

    unit, change = make()
    model = model_of(lambda x: unit(x), 2)
    before = track(model)
    change()
    expected = track(model_of(lambda x: unit(x), 2))
    assert np.abs(expected - before).max() > 0.01
    close(track(model), expected)


def test_new_weights_of_a_registered_module_need_no_new_capture():
    unit, change = registered_attribute()
    function = captured(unit)
    unit.height.data.mul_(2)
    assert function.is_unchanged()
    change()
    assert not function.is_unchanged()
