"""The layer-by-layer, full and PL-DNN methods, against the papers' formulas, closed forms and sampling."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal, norm
from torch import nn

import ptpe_filter as pf
from ptpe_filter.compat import UnscentedKalmanFilter
from tests.support.oracles import Stepping, close, divergence, exact_posterior, mlp, random_cov, same_track, sampled

PUBLISHED, VARIANCE_ONLY, EXACT = (
    pf.Layerwise(as_published=True),
    pf.Layerwise(variance_only=True),
    pf.PLDNN(exact=True),
)
NAMES = ["ptpe-layerwise", "ptpe-full", "pl-dnn"]
VALID = [*NAMES, EXACT, pf.Layerwise(order=2, as_published=True)]
EVERY = [*VALID, PUBLISHED, VARIANCE_ONLY]
FIELDS = ("mean", "cov", "cross_cov", "jacobian", "residual_cov")


def affine(layer):
    return layer.weight.detach().numpy(), layer.bias.detach().numpy()


def tanh_coefficients(mean, var):
    """A_0 to A_4, from E[φ⁽ᵏ⁾] = E[φ He_k] / s^k."""
    xi, weights = np.polynomial.hermite_e.hermegauss(150)
    values = np.tanh(mean[:, None] + np.sqrt(var)[:, None] * xi) * weights / weights.sum()
    hermite = np.polynomial.hermite_e.hermevander(xi, 4).T
    return [values @ hermite[k] / var ** (k / 2) / math.factorial(k) for k in range(5)]


def lemmas(mean, cov, order):
    """The mean, the covariance by Lemma 1, and the factor by which Lemma 2 scales a cross-covariance."""
    d = np.diag(cov)
    A, both = tanh_coefficients(mean, d), np.outer(d, d)
    moments = [cov, 2 * cov**2, 6 * cov**3 + 9 * both * cov, 24 * cov**4 + 72 * both * cov**2]
    return (
        A[0],
        sum(np.outer(A[k], A[k]) * moments[k - 1] for k in range(1, order + 1)),
        A[1] + 3 * A[3] * d * (order > 2),
    )


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_as_published_is_algorithm_1_on_a_residual_block(order):
    first, second = nn.Linear(3, 4).double(), nn.Linear(4, 3).double()
    (U, b), (V, c), m, P = affine(first), affine(second), np.random.randn(3), random_cov(3, 0.8)
    skip_mean, skip_cov, skip_gain = lemmas(m, P, order)
    mean, cov, gain = lemmas(U @ skip_mean + b, U @ skip_cov @ U.T, order)
    branch = V * gain @ U
    total = V @ cov @ V.T + skip_cov + branch @ skip_cov + skip_cov @ branch.T

    def net(x):
        x = x.tanh()
        return x + second(first(x).tanh())

    out = pf.propagate(net, m, P, method=pf.Layerwise(order=order, as_published=True))
    close(out.mean, skip_mean + V @ mean + c, 0, 1e-6)
    close(out.cov, total, 0, 1e-6)
    close(out.cross_cov, P @ ((np.eye(3) + branch) * skip_gain).T, 0, 1e-6)


def test_the_printed_lemma_misses_the_cross_covariance_of_tanh():
    close(pf.propagate(nn.Tanh(), [0.0], 1.0, method=PUBLISHED).cross_cov, [[0.4239]], 0, 1e-4)
    close(pf.propagate(nn.Tanh(), [0.0], 1.0, method="ptpe-layerwise").cross_cov, [[0.6057]], 0, 1e-4)


def test_layerwise_is_one_gaussian_after_another():
    net, mean, cov = mlp(3, 6, 5, 4, 2, unit=nn.SiLU, gain=2), np.random.randn(3), random_cov(3)
    out, jacobian = pf.propagate(net, mean, cov, method="ptpe-layerwise"), np.eye(3)
    for layer in net:
        step = pf.propagate(layer, mean, cov)
        mean, cov, jacobian = step.mean, step.cov, step.jacobian @ jacobian
    close(out.mean, mean), close(out.cov, cov), close(out.jacobian, jacobian)


@pytest.mark.parametrize("method", NAMES[:2])
def test_one_hidden_layer_and_one_product_are_as_ptpe(method):
    net, mean, cov = mlp(3, 8, 3, gain=2), np.random.randn(3), random_cov(3)
    for fn in (lambda x: x + net(x), lambda x: x * (x.flip(0) + 1)):
        out, plain = pf.propagate(fn, mean, cov, method=method), pf.propagate(fn, mean, cov)
        for field in FIELDS:
            close(getattr(out, field), getattr(plain, field))


def test_variance_only_carries_each_variance_alone():
    net, m, P = mlp(3, 5, 3, gain=2), np.random.randn(3), random_cov(3)
    (U, b), (V, c) = affine(net[0]), affine(net[2])
    mean, cov, _ = lemmas(U @ m + b, np.diag(U**2 @ np.diag(P)), 3)
    mean, var = V @ mean + c - m, V**2 @ np.diag(cov) + np.diag(P)
    method = pf.Layerwise(as_published=True, variance_only=True)
    out = pf.propagate(lambda x: (net(x) - x) * x[0], m, P, method=method)
    close(out.mean, mean * m[0], 0, 1e-5)
    close(out.cov, np.diag((var + mean**2) * (P[0, 0] + m[0] ** 2) - (mean * m[0]) ** 2), 0, 1e-5)


def test_variance_only_needs_no_matrix_as_wide_as_a_layer(monkeypatch):
    monkeypatch.setenv("PTPE_FILTER_MEMORY_GB", "0.5")
    net = mlp(1, 20_000, 1)
    out = pf.propagate(net, [0.3], 1.0, method=VARIANCE_ONLY)
    close(out.mean, pf.propagate(net, [0.3], 1.0).mean)
    for method in NAMES[:2]:
        with pytest.raises(MemoryError, match="GB"):
            pf.propagate(net, [0.3], 1.0, method=method)


@pytest.mark.parametrize("method", NAMES[:2])
def test_a_residual_counts_after_a_dense_layer(method):
    """Its slope is zero, so all that the sine sees of x² is the residual."""
    weight = torch.ones(1, 1, dtype=torch.float64)
    out = pf.propagate(lambda x: (weight @ x**2).sin(), [0.0], 0.5, method=method)
    close(out.mean, [math.sin(0.5) * math.exp(-0.25)])


def test_full_is_closest_on_a_deep_network():
    net, errors = mlp(4, 32, 32, 32, 3, unit=nn.SiLU, gain=2.5), []
    for _ in range(5):
        mean, cov = np.random.randn(4), random_cov(4, 0.1)
        truth = sampled(net, mean, cov)
        outs = [pf.propagate(net, mean, cov, method=method) for method in ("ptpe-full", "ptpe", "ptpe-layerwise")]
        errors.append([(divergence(truth, o.mean, o.cov), np.linalg.norm(o.cross_cov - truth[2])) for o in outs])
    full, *others = np.median(errors, 0)
    assert (5 * full < others).all()


def test_full_gains_from_the_slopes_of_products():
    """E[d/dx₀ (x₀ x₁)²] = 2 E[x₀ x₁²], of which the mean slopes alone give only 2 E[x₀ x₁] E[x₁]."""
    weight, mean, cov = torch.ones(1, 1, dtype=torch.float64), np.array([1.0, 2.0]), np.array([[0.3, 0.1], [0.1, 0.2]])
    out = pf.propagate(lambda x: (weight @ (x[:1] * x[1:])) ** 2, mean, cov, method="ptpe-full")
    other = mean[::-1]
    close(out.jacobian, [2 * (mean * (other**2 + np.diag(cov)[::-1]) + 2 * cov[0, 1] * other)])


def relu_product(h, k, r):
    """E[relu(a) relu(b)] for unit variances (Rosenbaum, 1961)."""
    root = math.sqrt(1 - r * r)
    both = multivariate_normal.cdf([h, k], cov=[[1, r], [r, 1]], abseps=1e-12, releps=1e-12)
    edges = k * norm.pdf(h) * norm.cdf((k - r * h) / root) + h * norm.pdf(k) * norm.cdf((h - r * k) / root)
    return (h * k + r) * both + edges + root * norm.pdf(h) * norm.pdf((k - r * h) / root)


@pytest.mark.parametrize("r", [-0.9999, -0.6, 0.0, 0.3, 0.95, 0.9999])
def test_the_exact_relu_covariance(r):
    means, scale = np.array(list(itertools.product([-2, 0, 0.5, 3], [-0.45, 0, 0.52]))), np.array([0.01, 30])
    out = pf.propagate(nn.ReLU(), means * scale, np.array([[1, r], [r, 1]]) * np.outer(scale, scale), method=EXACT)
    second = (out.cov[:, 0, 1] + out.mean.prod(-1)) / scale.prod()
    close(second, [relu_product(h, k, r) for h, k in means], 0, 1e-8)


@pytest.mark.parametrize("unit", [nn.ReLU, lambda: nn.LeakyReLU(0.2)])
def test_the_series_converges_to_the_exact_relu_covariance(unit):
    net, mean, cov = mlp(4, 12, 3, unit=unit), np.random.randn(4), random_cov(4, 2)
    exact = pf.propagate(net, mean, cov, method=EXACT)
    for order, tolerance in ((3, 1e-2), (10, 1e-3), (60, 2e-5)):
        out = pf.propagate(net, mean, cov, method=pf.PTPE(order=order))
        close(out.mean, exact.mean), close(out.cross_cov, exact.cross_cov)
        close(out.cov, exact.cov, 0, tolerance * exact.cov.max())


def test_pl_dnn_has_the_exact_mean_and_the_covariance_of_a_zero_mean():
    net, mean, cov = mlp(3, 6, 2, unit=nn.ReLU), np.random.randn(3), random_cov(3)
    (U, _), (V, _) = affine(net[0]), affine(net[2])
    s = np.sqrt(np.diag(U @ cov @ U.T))
    r = (U @ cov @ U.T / np.outer(s, s)).clip(-1, 1)
    out = pf.propagate(net, mean, cov, method="pl-dnn")
    close(out.mean, pf.propagate(net, mean, cov).mean)
    close(out.cov, V @ (np.outer(s, s) * (r * np.arccos(-r) + np.sqrt(1 - r * r) - 1) / (2 * np.pi)) @ V.T)


@pytest.mark.parametrize("layer", [0, 1, -1])
def test_pl_dnn_linearises_before_and_after_its_layer(layer):
    net, mean, cov = mlp(3, 8, 8, 8, 2, unit=nn.ReLU, gain=2), np.random.randn(3), random_cov(3)
    split = 2 * (layer % 3) + 1
    before = pf.propagate(net[:split], mean, cov, method="ekf")
    middle = pf.propagate(nn.ReLU(), before.mean, before.cov, method="pl-dnn")
    after = pf.propagate(net[split + 1 :], before.mean.clip(0), middle.cov, method="ekf")
    out = pf.propagate(net, mean, cov, method=pf.PLDNN(layer=layer))
    close(out.mean, after.mean + after.jacobian @ (middle.mean - before.mean.clip(0))), close(out.cov, after.cov)


def mixed():
    net = mlp(3, 5, 4, 3, unit=nn.ReLU, gain=2)
    return lambda x, u: torch.cat([x + net(x * u).tanh() * x.flip(0), torch.atan2(x[:1], 3 + u[:1]) % 7, u[1:2].sin()])


@pytest.mark.parametrize("method", EVERY, ids=str)
def test_a_certain_input_gives_the_functions_own_value_and_slopes(method):
    fn, x, u = mixed(), torch.rand(3, dtype=torch.float64), torch.rand(3, dtype=torch.float64)
    out, slopes = pf.propagate(fn, x, 0.0, u, method=method), torch.autograd.functional.jacobian(fn, (x, u))
    close(out.mean, fn(x, u)), close(out.cov, np.zeros((5, 5)))
    close(out.jacobian, slopes[0], 1e-6), close(out.input_jacobian, slopes[1], 1e-6)


@pytest.mark.parametrize("method", EVERY, ids=str)
def test_batches_singular_beliefs_and_gradients(method):
    transform, u = pf.Transform(mixed(), method), torch.rand(3, dtype=torch.float64)
    means, roots = torch.randn(2, 3, dtype=torch.float64), torch.randn(2, 3, 2, dtype=torch.float64) / 3
    roots[1, 0] = 0
    whole, alone = transform(means, roots @ roots.mT, u), transform(means[1], roots[1] @ roots[1].T, u)
    for field in FIELDS:
        close(getattr(whole, field)[1], getattr(alone, field))
    close(transform(means.float(), (roots @ roots.mT).float(), u.float()).cov, whole.cov, 1e-3, 1e-4)
    if method in VALID:
        assert torch.linalg.eigvalsh(whole.residual_cov).min() > -1e-12

    def moments(mean, root):
        out = transform(mean, root @ root.mT, u)
        return out.mean, out.cov, out.cross_cov

    inputs = means.requires_grad_(), roots.requires_grad_()
    assert all(g.isfinite().all() for g in torch.autograd.grad(sum(x.sum() for x in moments(*inputs)), inputs))
    assert torch.autograd.gradcheck(moments, (means[0], roots[0]), fast_mode=True)


def relu_model():
    net, sensor = mlp(2, 8, 8, 2, unit=nn.ReLU), mlp(2, 6, 2, unit=nn.ReLU, gain=2)
    return pf.StateSpaceModel(lambda x: 0.8 * x + net(x), sensor, Q=0.05, R=0.1, x0=[0.3, -0.2], P0=[1, 0])


@pytest.mark.parametrize("method", VALID, ids=str)
def test_the_filter_and_the_smoother_are_those_of_the_moments(method):
    model, z = relu_model(), np.random.randn(2, 3, 2)
    f, h, mean, cov, past = pf.Transform(model.f, method), pf.Transform(model.h, method), [0.3, -0.2], [1, 0], []
    kf = pf.KalmanFilter(model, method)
    for reading in z[1]:
        ahead = f(mean, cov)
        prior = ahead.cov + 0.05 * np.eye(2)
        past.append((mean, cov, ahead.mean, ahead.cross_cov @ np.linalg.inv(prior)))
        seen = h(ahead.mean, prior)
        gain = seen.cross_cov @ np.linalg.inv(seen.cov + 0.1 * np.eye(2))
        mean, cov = ahead.mean + gain @ (reading - seen.mean), prior - gain @ seen.cross_cov.T
        kf.predict(), kf.update(reading)
    assert kf.engine == "torch"
    close(kf.x, mean), close(kf.P, cov)
    for track in (
        pf.filter(model, z, method=method),
        pf.filter(model, torch.tensor(z), method=method, differentiable=True, engine="torch"),
    ):
        close(track.mean[1, -1], mean), close(track.cov[1, -1], cov)
    earlier, _, predicted, back = past[-1]
    close(pf.smooth(model, z, method=method).mean[1, -2], earlier + back @ (mean - predicted))


@pytest.mark.parametrize("method", EVERY, ids=str)
def test_a_linear_model_is_exact(method):
    F, H, z = np.array([[1, 0.1], [0, 0.9]]), np.array([[1.0, 0]]), np.random.randn(3, 1)
    model = pf.StateSpaceModel(F, H, Q=0.1, R=0.2, x0=[0, 1], P0=1)
    same_track(pf.filter(model, z, method=method), exact_posterior(F, H, np.eye(2) / 10, 0.2, [0, 1], np.eye(2), z))


@pytest.mark.parametrize("method", NAMES[:2])
@pytest.mark.parametrize("options", [{}, {"iterations": 2}, {"components": 2}], ids=str)
def test_a_recurrent_model_with_narrow_beliefs_agrees_with_ptpe(method, options):
    model = pf.StateSpaceModel(pf.Recurrent(Stepping(2, 3)), torch.sin, Q=0.003, R=0.01, x0=[0.2, 0.1], P0=0.01)
    z = 0.1 * np.random.randn(3, 2)
    same_track(
        pf.smooth(model, z, method=method, **options),
        pf.smooth(model, z, **options),
        1e-3,
        1e-3 if "components" in options else 1e-4,
    )


@pytest.mark.parametrize(("method", "setting"), [(PUBLISHED, "as_published"), (VARIANCE_ONLY, "variance_only")])
def test_a_filter_refuses_an_indefinite_result(method, setting):
    mean, cov = np.array([0.0, 2.0]), np.array([[1, 0.9], [0.9, 1]])
    assert np.linalg.eigvalsh(pf.propagate(torch.tanh, mean, cov, method=method).residual_cov)[0] < -1e-3
    model = pf.StateSpaceModel(torch.tanh, np.eye(2), Q=1, R=1, x0=mean, P0=cov)
    kf, drop_in = pf.KalmanFilter(model, method), UnscentedKalmanFilter(2, 2, 1.0, None, nn.Tanh(), method=method)
    drop_in.x, drop_in.P = mean, cov
    for call in (kf.predict, drop_in.predict, lambda: pf.smooth(model, np.zeros((2, 2)), method=method)):
        with pytest.raises(ValueError, match=f"{setting}.*indefinite"):
            call()
    close(kf.x, mean), close(kf.P, cov)
    kf.x, kf.P = [0, 0], [1, 0]
    kf.predict()
    close(kf.P, pf.propagate(torch.tanh, [0, 0], [1, 0], method=method).cov + np.eye(2))


@pytest.mark.parametrize("method", NAMES)
def test_the_native_engine_and_the_export_refuse(method, tmp_path):
    model = relu_model()
    for call in (
        lambda: pf.propagate(model.h, [0, 0], 1, method=method, engine="native"),
        lambda: pf.filter(model, np.zeros((1, 2)), method=method, engine="native"),
        lambda: pf.KalmanFilter(model, method, "native"),
        lambda: pf.summary(model, method=method, engine="native"),
        lambda: pf.export_c(model, tmp_path / "c", method=method),
    ):
        with pytest.raises(ValueError, match=f"{method}.*only in PyTorch"):
            call()
    assert not list(tmp_path.iterdir())
    assert "engine: torch" in pf.summary(model, method=method)


@pytest.mark.parametrize("method", VALID, ids=str)
def test_checkpoints_and_the_drop_in_keep_the_method(method, tmp_path):
    model = relu_model()
    pf.save(pf.KalmanFilter(model, method), tmp_path / "kf")
    kf, drop_in = pf.load(tmp_path / "kf"), UnscentedKalmanFilter(2, 2, 1.0, model.h, model.f, method=method)
    drop_in.x, drop_in.P, drop_in.Q = kf.x.copy(), kf.P.copy(), 0.05 * np.eye(2)
    want = pf.propagate(model.f, kf.x, kf.P, method=method).cov + drop_in.Q
    kf.predict(), drop_in.predict()
    close(kf.P, want), close(drop_in.P, want)


def test_compare_reports_a_refusal_in_its_row():
    table = pf.compare(relu_model(), np.random.randn(3, 2), methods=[*NAMES, VARIANCE_ONLY])
    assert list(table.error[:3]) == [""] * 3
    assert "indefinite" in table.error.iloc[3]


def test_what_cannot_be_captured_falls_back():
    with pytest.warns(pf.FallbackWarning, match="sigma points"):
        pf.propagate(lambda x: x if x[0] > 0 else -x, [1.0], 0.1, method="ptpe-full")


def test_bad_settings():
    with pytest.raises(ValueError, match="order must be from 1 to 4"):
        pf.Layerwise(order=5, as_published=True)
    with pytest.raises(TypeError, match="as_published"):
        pf.Layerwise(as_published="no")
    with pytest.raises(ValueError, match="needs a ReLU"):
        pf.propagate(lambda x: x.abs().tanh(), [0.0], 1, method="pl-dnn")
    with pytest.raises(ValueError, match="layer must be from -1 to 0"):
        pf.propagate(nn.ReLU(), [0.0], 1, method=pf.PLDNN(layer=1))
