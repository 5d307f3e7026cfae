"""Convolution and pooling, in every setting, against PyTorch's own."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import ptpe_filter as pf
from tests.support.oracles import close, divergence, sampled


def same_as_pytorch(layer, shape):
    x = torch.randn(shape, dtype=torch.float64).flatten()

    def fn(x):
        return layer(x.view(shape)).flatten()

    try:
        want = fn(x)
    except RuntimeError:  # PyTorch refuses these settings
        assume(False)
    assume(want.isfinite().all())
    close(pf.propagate(fn, x.numpy(), 0, method="ekf").mean, want)


def each(data, axes, low, high):
    return data.draw(st.tuples(*[st.integers(low, high)] * axes))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=25)
@given(st.data(), st.sampled_from([2, 1]), st.sampled_from([1, 2]), st.sampled_from([(), (1,), (2,)]))
def test_convolution(data, axes, groups, batch):
    padding = data.draw(st.sampled_from([each(data, axes, 0, 2), "same", "valid"]))
    stride = 1 if padding == "same" else each(data, axes, 1, 3)
    mode = data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    size, dilation, bias = each(data, axes, 1, 3), each(data, axes, 1, 2), data.draw(st.booleans())
    layer = (nn.Conv1d, nn.Conv2d)[axes - 1](2, 4, size, stride, padding, dilation, groups, bias, mode)
    same_as_pytorch(layer.double(), (*batch, 2, *each(data, axes, 3, 5)))


@settings(max_examples=60)
@given(st.data(), st.sampled_from([2, 1]), st.sampled_from(["avg", "max"]), st.booleans())
def test_pooling(data, axes, kind, ceil_mode):
    options = {"kernel_size": each(data, axes, 2, 3), "padding": each(data, axes, 0, 1), "ceil_mode": ceil_mode}
    options |= {"stride": each(data, axes, 1, 3)} if data.draw(st.booleans()) else {}
    if kind == "max":
        options["dilation"] = each(data, axes, 1, 2)
    else:
        options["count_include_pad"] = data.draw(st.booleans())
        options |= {"divisor_override": data.draw(st.sampled_from([None, 5]))} if axes == 2 else {}
    same_as_pytorch(lambda x: getattr(F, f"{kind}_pool{axes}d")(x, **options), (2, *each(data, axes, 2, 6)))


@settings(max_examples=25)
@given(st.data(), st.sampled_from([2, 1]), st.sampled_from(["avg", "max"]))
def test_adaptive_pooling(data, axes, kind):
    pool, size = getattr(F, f"adaptive_{kind}_pool{axes}d"), each(data, axes, 1, 4)
    same_as_pytorch(lambda x: pool(x, size), (1, 2, *each(data, axes, 1, 6)))


def test_a_convolution_keeps_only_its_own_weights():
    conv = nn.Conv2d(1, 4, 3, padding=1)
    transform = pf.Transform(lambda x: conv(x.view(1, 1, 12, 12)).mean((2, 3)))
    transform(np.zeros(144), 1)
    (function,) = transform._captures.values()
    constants = function.constants(torch.empty(0))
    assert [constants[op.constants[0]].numel() for op in function.program.ops if op.kind == "dense"] == [36]


@pytest.mark.parametrize("method", ["ptpe", "ptpe-layerwise", "ptpe-full"])
def test_a_convolutional_network_against_sampling(method):
    layers = [nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.GELU(), nn.MaxPool2d(2), nn.Conv2d(3, 4, 2)]
    net = nn.Sequential(nn.Unflatten(-1, (1, 6, 6)), *layers, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(-3))
    net, mean, cov = net.double().eval(), np.random.randn(36), 0.3 * np.eye(36)
    truth, out = sampled(net, mean, cov, 2**12), pf.propagate(net, mean, cov, method=method)
    jacobian = pf.propagate(net, mean, cov, method="ekf")
    assert divergence(truth, out.mean, out.cov) < divergence(truth, jacobian.mean, jacobian.cov) / 10
