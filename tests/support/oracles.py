"""Independent truth, and small models, for the tests."""

import itertools

import mpmath
import numpy as np
import torch
from torch import nn


def close(got, want, rtol=1e-7, atol=1e-9):
    got, want = (x.detach().numpy() if isinstance(x, torch.Tensor) else np.asarray(x) for x in (got, want))
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)


def mlp(*sizes, unit=nn.Tanh, gain=1.0):
    layers = []
    for a, b in itertools.pairwise(sizes):
        layers += [nn.Linear(a, b), unit()]
        layers[-2].weight.data *= gain
    return nn.Sequential(*layers[:-1]).double().eval()


class Stepping(nn.Module):
    """x + head(rnn(x)), for any recurrent layer."""

    def __init__(self, size, width, kind=nn.LSTM, **settings):
        super().__init__()
        self.rnn, self.head = kind(size, width, batch_first=True, **settings), nn.Linear(width, size)
        self.double().eval()

    def forward(self, x, hidden=None):
        out, hidden = self.rnn(x[:, None], hidden)
        return 0.8 * x + self.head(out[:, 0]), hidden


def random_cov(size, spread=1.0):
    root = np.random.randn(size, size + 1)
    return spread**2 * (root @ root.T) / (size + 1)


def normal_points(size, count=2**14):
    """Antithetic Sobol points with exactly unit covariance."""
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=7).draw(count // 2, dtype=torch.float64)
    half = torch.special.ndtri(uniform.clamp(1e-10, 1 - 1e-10)).numpy()
    points = np.concatenate([half, -half])
    return np.linalg.solve(np.linalg.cholesky(points.T @ points / count), points.T).T


def sampled(fn, mean, cov, count=2**14):
    """The mean, covariance and cross-covariance of a batched function."""
    offsets = normal_points(len(mean), count) @ np.linalg.cholesky(cov).T
    with torch.no_grad():
        y = fn(torch.tensor(mean + offsets)).reshape(count, -1).numpy()
    return y.mean(0), np.atleast_2d(np.cov(y.T, bias=True)), offsets.T @ (y - y.mean(0)) / count


def divergence(truth, mean, cov, floor=1e-7):
    """KL(truth || estimate) between Gaussians."""
    a, b, d = truth[1] + floor * np.eye(len(mean)), cov + floor * np.eye(len(mean)), truth[0] - mean
    return (
        np.linalg.solve(b, a + np.outer(d, d)).trace() - len(d) + np.linalg.slogdet(b)[1] - np.linalg.slogdet(a)[1]
    ) / 2


def exact_posterior(F, H, Q, R, x0, P0, z, drive=None, *, smooth=False):
    """Means, covariances and the log-likelihood of a linear model, in 120-digit arithmetic.

    It conditions the joint Gaussian of all states and readings, and so shares no recursion with a filter. F, H, Q and R
    may have a leading time axis, and `drive` (T, n) is added to the state.
    """
    steps, (m, n) = len(z), np.shape(H)[-2:]
    with mpmath.workdps(120):

        def exact(array, *shape):
            return np.vectorize(mpmath.mpf, otypes=[object])(np.broadcast_to(np.asarray(array, float), shape))

        F, H, Q, R = exact(F, steps, n, n), exact(H, steps, m, n), exact(Q, steps, n, n), exact(R, steps, m, m)
        drive, width = exact(0 if drive is None else drive, steps, n), n + steps * (n + m)
        noise, blocks = exact(0, width, width), [exact(P0, n, n), *itertools.chain(*zip(Q, R, strict=True))]
        starts = np.cumsum([0, *map(len, blocks)])
        for start, block in zip(starts, blocks, strict=False):
            noise[start : start + len(block), start : start + len(block)] = block
        eye = exact(np.eye(width), width, width)
        x, slope, means, slopes = exact(x0, n), eye[:n], [], []
        for t in range(steps):
            x, slope = F[t] @ x + drive[t], F[t] @ slope + eye[starts[2 * t + 1] :][:n]
            means += [x, H[t] @ x]
            slopes += [slope, H[t] @ slope + eye[starts[2 * t + 2] :][:m]]
        mean, cov = np.concatenate(means), np.concatenate(slopes) @ noise @ np.concatenate(slopes).T
        total, history = 0, []
        for t, reading in enumerate(np.asarray(z, float)):
            for i, value in enumerate(reading, t * (n + m) + n):
                if not np.isnan(value) and (var := cov[i, i]) > 1e-80:
                    miss, column = value - mean[i], cov[:, i].copy()
                    total -= (miss**2 / var + mpmath.log(2 * mpmath.pi * var)) / 2
                    mean, cov = mean + column * (miss / var), cov - np.outer(column, column / var)
            history.append((mean, cov))
        found = [(history[-1 if smooth else t], slice(t * (n + m), t * (n + m) + n)) for t in range(steps)]
        return (
            np.array([mean[own] for (mean, _), own in found], float),
            np.array([cov[own, own] for (_, cov), own in found], float),
            float(total),
        )


def same_track(track, truth, rtol=1e-7, atol=1e-9):
    truth = (truth.mean, truth.cov, truth.log_likelihood) if hasattr(truth, "final") else truth
    for got, want in zip((track.mean, track.cov, track.log_likelihood), truth, strict=True):
        close(got, want, rtol, atol)


def grid_posterior(log_density, *axes):
    """The mean and covariance of a density on a grid."""
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
    log = log_density(points)
    weights = np.exp(log - log.max())
    return np.average(points, 0, weights), np.atleast_2d(np.cov(points.T, aweights=weights, bias=True))


def grid_smoother(f, log_likelihood, *, steps, Q, x0, P0):
    """The smoothed means and deviations (steps,) of one state, by the forward-backward recursion on a fine grid.

    `f(x)` and `log_likelihood(t, x)` take a tensor of the grid's points.
    """
    x = torch.linspace(-8, 8, 641, dtype=torch.float64)
    moves = (-((x - f(x)[:, None]) ** 2) / (2 * Q)).softmax(1)
    likelihoods = [log_likelihood(t, x).softmax(0) for t in range(steps)]
    filtered, later, moments = [(-((x - x0) ** 2) / (2 * P0)).softmax(0)], torch.ones_like(x), []
    for likelihood in likelihoods:
        joint = filtered[-1] @ moves * likelihood
        filtered.append(joint / joint.sum())
    for density, likelihood in zip(filtered[:0:-1], likelihoods[::-1], strict=True):
        smoothed = density * later / (density @ later)
        moments.append((smoothed @ x, (smoothed @ (x - smoothed @ x) ** 2).sqrt()))
        later = moves @ (likelihood * later / later.max())
    return np.array(moments[::-1]).T
