"""A captured callback is called only when it has to be, and no change to what it reads is ever missed."""

import functools
import math
import os
import random
import sys
import time
import tracemalloc
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from ptpe_filter.compat import ExtendedKalmanFilter
from ptpe_filter.compat.captured import CapturedCallback
from ptpe_filter.compat.dependencies import dependencies_of

GAIN = 2.0
CASES = {}


def case(watched):
    """A function that gives a callback of 2 x, and an edit that makes it 3 x."""
    return lambda make: CASES.setdefault(make.__name__, (make, watched))


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 2.0

    def forward(self, x):
        return x * self.gain


def layer():
    net = nn.Linear(1, 1, bias=False, dtype=torch.float64)
    nn.init.constant_(net.weight, 2)
    return net


@case(watched=True)
def weight(_):
    net = layer()
    return net, lambda: net.weight.data.fill_(3)


@case(watched=True)
def attribute(_):
    net = Scale()
    return nn.Sequential(net), lambda: setattr(net, "gain", 3.0)


@case(watched=True)
def hook_added_later(_):
    net = layer()
    return net, lambda: net.register_forward_hook(lambda module, x, y: 1.5 * y)


@case(watched=True)
def layer_added_later(_):
    net, more = nn.Sequential(layer()), Scale()
    more.gain = 1.5
    return net, lambda: net.append(more)


@case(watched=True)
def forward_of_the_instance(_):
    net = Scale()
    return net, lambda: setattr(net, "forward", lambda x: 3 * x)


@case(watched=True)
def forward_of_the_class(monkeypatch):
    return Scale(), lambda: monkeypatch.setattr(Scale, "forward", lambda self, x: 3 * x)


def with_class_attribute():
    class Net(nn.Module):
        _gain = 2.0

        @property
        def gain(self):
            return self._gain

        def forward(self, x):
            return self.scaled(x)

        def scaled(self, x):
            return x * self.gain

    return Net()


@case(watched=True)
def class_attribute(_):
    net = with_class_attribute()
    return net, lambda: setattr(type(net), "_gain", 3.0)


@case(watched=True)
def hidden_class_attribute(_):
    net = with_class_attribute()
    return net, lambda: setattr(net, "_gain", 3.0)


@case(watched=True)
def inherited_attribute(_):
    class Child(Scale):
        def forward(self, x):
            return super().forward(x)

    net = Child()
    return net, lambda: setattr(net, "gain", 3.0)


def read_gain():
    return GAIN


@case(watched=True)
def global_of_a_helper(monkeypatch):
    return lambda x: torch.clone(x) * read_gain(), lambda: monkeypatch.setattr(sys.modules[__name__], "GAIN", 3.0)


@case(watched=True)
def closure_of_a_helper(_):
    gain = 2.0

    def read():
        return gain

    def edit():
        nonlocal gain
        gain = 3.0

    return lambda x: torch.clone(x) * read(), edit


@case(watched=True)
def default_of_a_helper(_):
    def read(gain=2.0):
        return gain

    return lambda x: torch.clone(x) * read(), lambda: setattr(read, "__defaults__", (3.0,))


@case(watched=True)
def nested_containers(_):
    table = {"gains": [2.0]}
    return lambda x: torch.clone(x) * table["gains"][0], lambda: table["gains"].insert(0, 3.0)


@case(watched=True)
def array_entry(_):
    world = SimpleNamespace(gains=np.array([4.0]))
    return lambda x: torch.clone(x) * math.sqrt(world.gains[0]), lambda: world.gains.fill(9)


def reading_the_last_cell(grid):
    grid[-1, -1] = 2.0
    return lambda x: torch.clone(x) * grid[-1, -1], lambda: grid.__setitem__((-1, -1), 3.0)


@case(watched=True)
def array_compared_in_place(_):
    return reading_the_last_cell(np.zeros((300, 300)))


@case(watched=True)
def array_in_column_order(_):
    return reading_the_last_cell(np.zeros((300, 200)).T)


@case(watched=True)
def array_with_gaps(_):
    return reading_the_last_cell(np.zeros((300, 300))[::-2, ::2])


@case(watched=False)
def array_too_large_to_compare(_):
    return reading_the_last_cell(np.zeros((1000, 1000)))


@case(watched=True)
def dataclass_field(_):
    @dataclass
    class Robot:
        gain: float = 2.0

        def move(self, x):
            return torch.clone(x) * self.gain

    robot = Robot()
    return robot.move, lambda: setattr(robot, "gain", 3.0)


@case(watched=True)
def operator_of_an_object(_):
    class Gain:
        def __init__(self):
            self.value = 2.0

        def __call__(self, x):
            return torch.clone(x) * self.value

    gain = Gain()
    return functools.partial(lambda f, x: f(x), gain), lambda: setattr(gain, "value", 3.0)


@case(watched=True)
def order_of_a_module_dict(_):
    shifted = layer()
    shifted.bias = nn.Parameter(torch.tensor([-1.0], dtype=torch.float64))
    layers = nn.ModuleDict({"shifted": shifted, "plain": layer()})  # 2 (2 x − 1), and then 2 (2 x) − 1

    def fx(x):
        for each in layers.values():
            x = each(x)
        return x

    return fx, lambda: layers.update({"shifted": layers.pop("shifted")})


class Two:
    def gain(self):
        return 2.0


class Three:
    def gain(self):
        return 3.0


@case(watched=True)
def class_of_an_object(_):
    source = Two()
    return lambda x: torch.clone(x) * source.gain(), lambda: setattr(source, "__class__", Three)


@case(watched=True)
def base_of_a_class(_):
    class Child(Two):
        pass

    source = Child()
    return lambda x: torch.clone(x) * source.gain(), lambda: setattr(Child, "__bases__", (Three,))


@case(watched=True)
def class_of_a_module(_):
    class Triple(nn.Module):
        def forward(self, x):
            return 3 * x

    net = Scale()
    return net, lambda: setattr(net, "__class__", Triple)


@case(watched=False)
def computed_name(_):
    net, name = Scale(), "gain"
    return lambda x: torch.clone(x) * getattr(net, name), lambda: setattr(net, "gain", 3.0)


@case(watched=False)
def computed_attribute_of_a_python_module(_):
    settings, values = ModuleType("settings"), {"gain": 2.0}
    settings.__getattr__ = lambda name: values[name] if name in values else getattr(object(), name)
    return lambda x: torch.clone(x) * settings.gain, lambda: values.update(gain=3.0)


@case(watched=True)
def other_python_module(monkeypatch):
    module = sys.modules[__name__]
    return lambda x: torch.clone(x) * module.GAIN, lambda: monkeypatch.setattr(module, "GAIN", 3.0)


@case(watched=False)
def constructor(monkeypatch):
    class Fresh(Scale):
        def __init__(self):
            super().__init__()
            self.gain = GAIN

    return lambda x: Fresh()(torch.clone(x)), lambda: monkeypatch.setattr(sys.modules[__name__], "GAIN", 3.0)


@case(watched=False)
def subclass_of_a_list(_):
    class Gains(list):
        pass

    gains = Gains([2.0])
    return lambda x: torch.clone(x) * gains[0], lambda: gains.insert(0, 3.0)


@case(watched=False)
def slots(_):
    @dataclass(slots=True)
    class Settings:
        gain: float

    settings = Settings(2.0)
    return lambda x: torch.clone(x) * settings.gain, lambda: setattr(settings, "gain", 3.0)


@pytest.fixture
def calls(monkeypatch):
    """Every call that is made to check a capture."""
    made, reproduces = [], CapturedCallback.reproduces
    monkeypatch.setattr(CapturedCallback, "reproduces", lambda *args: (made.append(args), reproduces(*args))[1])
    return made


def moved(kf):
    kf.x = [1.0]
    kf.predict()
    return kf.x[0]


@pytest.mark.parametrize("name", CASES)
def test_a_change_takes_effect_at_the_next_step(name, calls, monkeypatch):
    make, watched = CASES[name]
    fx, edit = make(monkeypatch)
    kf = ExtendedKalmanFilter(1, 1, fx=fx)
    assert_allclose([moved(kf) for _ in range(5)], 2)
    assert len(calls) == 2 * (1 if watched else 4)  # a check is a call on each side of the mean
    edit()
    assert_allclose([moved(kf) for _ in range(3)], 3)


def mean_from_standard_normal(kf):
    kf.x, kf.P = np.zeros(kf.dim_x), np.eye(kf.dim_x)
    kf.predict()
    return kf.x


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("steps_before", [1, 2, 3, 4])
@pytest.mark.parametrize(("limit", "sign"), [("floor", 1), ("ceiling", -1)])
def test_a_limit_that_moves_to_the_mean_takes_effect_at_the_next_step(limit, sign, steps_before, watched):
    settings, names = ModuleType("settings"), ("floor", "ceiling")
    settings.floor, settings.ceiling = -100.0, 100.0

    def by_name(x):
        return x.clamp(min=settings.floor).clamp(max=settings.ceiling)

    def by_getattr(x):
        return x.clamp(min=getattr(settings, names[0])).clamp(max=getattr(settings, names[1]))

    fx = by_name if watched else by_getattr
    assert (dependencies_of([fx], []) is not None) == watched
    kf = ExtendedKalmanFilter(1, 1, fx=fx)
    for _ in range(steps_before):
        assert_allclose(mean_from_standard_normal(kf), 0, atol=1e-9)
    setattr(settings, limit, 0.0)
    assert_allclose(mean_from_standard_normal(kf), sign / math.sqrt(2 * math.pi))


@pytest.mark.parametrize("state", range(3))
@pytest.mark.parametrize("sign", [1, -1])
def test_an_unwatched_limit_in_the_tail_of_one_state_takes_effect_within_four_steps(state, sign):
    settings, name, tail = SimpleNamespace(floors=[-100.0] * 3), "floors", 2.5
    kf = ExtendedKalmanFilter(3, 1, fx=lambda x: (sign * x).clamp(min=x.new_tensor(getattr(settings, name))))
    mean_from_standard_normal(kf)
    settings.floors[state] = -tail
    means = [mean_from_standard_normal(kf) for _ in range(4)]
    expected = math.exp(-(tail**2) / 2) / math.sqrt(2 * math.pi) - tail * math.erfc(tail / math.sqrt(2)) / 2
    assert_allclose(means[-1], expected * np.eye(3)[state], atol=1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("root", [torch.sqrt, lambda x: x**0.5])
def test_a_check_outside_the_domain_of_a_callback_is_harmless(root):
    settings, name = SimpleNamespace(gain=2.0), "gain"
    kf = ExtendedKalmanFilter(1, 1, fx=lambda x: getattr(settings, name) * root(x), method="ekf")
    for settings.gain in [2.0] * 12 + [3.0] * 12:
        kf.P = np.eye(1)
        assert_allclose(moved(kf), settings.gain)


def test_a_weight_that_is_transposed_in_its_own_memory_takes_effect():
    net = nn.Linear(2, 2, bias=False)
    net.weight.data = torch.tensor([[1.0, 2], [3, 4]])
    kf = ExtendedKalmanFilter(2, 1, fx=net)
    for column in ([1, 3], [1, 2]):
        for _ in range(3):
            kf.x = [1.0, 0.0]
            kf.predict()
            assert_allclose(kf.x, column)
        net.weight.data = net.weight.data.T


@pytest.mark.parametrize("side", [300, 1000])
def test_a_step_does_not_copy_a_large_array(side):
    grid = np.full((side, side), 2.0)
    kf = ExtendedKalmanFilter(1, 1, fx=reading_the_last_cell(grid)[0])
    assert_allclose([moved(kf) for _ in range(3)], 2)
    tracemalloc.start()
    try:
        assert_allclose(moved(kf), 2)
        assert tracemalloc.get_traced_memory()[1] < grid.nbytes / 10
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [100, 400])
def test_new_lambdas_over_views_of_large_arrays_follow_their_contents(side):
    maps, kf = np.ones((2, side, side)), ExtendedKalmanFilter(1, 1)
    for gains in ([2.0, 3.0], [5.0, 7.0]):
        maps[:, 0, 0] = gains
        for index in [0, 1] * 20:
            kf.fx = (lambda grid: lambda x: torch.clone(x) * grid[0, 0])(maps[index])
            assert_allclose(moved(kf), gains[index])


def test_a_callback_that_counts_its_calls_goes_on_being_called():
    count = [0]

    def fx(x):
        count[0] += 1
        return torch.clone(x)

    kf = ExtendedKalmanFilter(1, 1, fx=fx)
    for _ in range(12):
        before = count[0]
        kf.predict()
        assert count[0] > before


def test_an_object_among_the_arguments_is_watched():
    kf, sensor = ExtendedKalmanFilter(1, 1), SimpleNamespace(offset=0.0)
    for sensor.offset in (0.0, 0.0, 0.0, 0.0, 5.0):
        kf.x = [0.0]
        kf.update(0.0, Hx=lambda x, sensor: torch.clone(x) + sensor.offset, hx_args=sensor)
        assert_allclose(kf.y, [-sensor.offset])


@pytest.mark.parametrize(
    "fn", [lambda x: x + np.random.rand(), lambda x: x + torch.load("offset"), lambda x: x + eval("GAIN"), open]
)
def test_code_that_reads_the_outside_world_is_not_watched(fn):
    assert dependencies_of([fn], []) is None


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + time.time(),
        lambda x: x + random.gauss(0, 1),
        lambda x: x + random.getrandbits(1),
        lambda x: x + os.path.getsize("offset"),
    ],
)
def test_python_modules_that_read_the_outside_world_are_not_watched(fn):
    assert dependencies_of([fn], []) is None
