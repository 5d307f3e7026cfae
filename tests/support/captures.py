"""What must hold of any captured function, against the function itself."""

import numpy as np
import torch

import ptpe_filter as pf
from ptpe_filter.capture.calling import Target
from ptpe_filter.capture.function import Function

from .oracles import close

_STEP = 1e-6  # of central differences, whose error is then about 1e-10


def captured(fn, size):
    function = Function(Target("f", fn, lambda x, _: fn(x), size), torch.linspace(-0.7, 1.1, size))
    assert function.program, function.obstacle
    return function


def assert_exact(fn, size, truth=None):
    """Both engines give the values and the slopes of `truth` (by default `fn`), which takes one row (1, size)."""

    def plain(x):
        return torch.as_tensor((truth or fn)(torch.tensor(x[None]))).detach().flatten().numpy()

    points = 1.5 * np.random.randn(6, size)
    values = np.array([plain(x) for x in points])
    slopes = np.array([(plain(points[0] + d) - plain(points[0] - d)) / (2 * _STEP) for d in _STEP * np.eye(size)]).T
    for engine in ("auto", "torch"):
        out = pf.Transform(fn, "ekf", engine=engine)(points, 0.1)
        close(out.mean, values, 1e-7, 1e-8)
        close(out.jacobian[0], slopes, 1e-5, 1e-7)


def model_of(f, size):
    return pf.StateSpaceModel(f, np.eye(size)[:1], Q=0.01, R=0.1, x0=np.linspace(-0.7, 1.1, size), P0=0.05)


def assert_lasts(f, size, path, **inputs):
    """A model with this `f` is captured once for many calls, and gives one track on both engines and from a file."""
    model, z = model_of(f, size), np.random.randn(3, 1)
    track = pf.filter(model, z, engine="native", **inputs)
    pf.save(model, path)
    for other in (pf.filter(model, z, engine="torch", **inputs), pf.filter(pf.load(path), z, **inputs)):
        close(other.mean, track.mean, 1e-6, 1e-8)
        close(other.cov, track.cov, 1e-6, 1e-8)
    function = captured((lambda x: f(x, **inputs)) if inputs else f, size)
    assert function.is_unchanged()
    with torch.inference_mode():
        assert function.is_unchanged()
