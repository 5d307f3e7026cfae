"""A radar follows several turning boats among false echoes, with learned motion, gating and assignment.

One filter holds every boat of every scene as a batch. Each scan's echoes come unlabelled: those inside a boat's gate
are shared out by SciPy's assignment solver, and a boat that gets none is updated with NaN.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
from reporting import save
from scipy.optimize import linear_sum_assignment
from scipy.stats import chi2
from torch import nn
from training import load_or_train, mlp, parse_options, second_moment

import ptpe_filter as pf

CREDIT = "Data: simulated boats, radar noise, missed detections and false echoes."
SCENES, BOATS, SCANS = 40, 5, 80  # a scan takes one second
NOISE = np.array([3.0, 0.015])  # standard deviations of range in m and bearing in rad
DETECTED, FALSE_ECHOES, REACH = 0.9, 20, 1000.0  # the chance of an echo, false ones in a scan, and their range in m
START_ERROR = np.array([5.0, 5.0, 2.0, 2.0, 0.1])  # standard deviations of the first estimate
GATE = chi2.ppf(0.999, 2)
HELD = 50.0  # a track is held if it ends within this many metres of its boat


class Boat(nn.Module):
    """Position (m), velocity (m/s) and rate of turn (rad/s), one scan later."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor([1.0, 1.0, 2.0, 2.0, 0.05]))
        self.register_buffer("spread", torch.tensor([10.0, 10.0, 0.2]))
        self.net = mlp(3, 32, 5)

    def forward(self, x):
        coasted = torch.cat([x[..., :2] + x[..., 2:4], x[..., 2:]], -1)
        return coasted + self.scale * self.net(x[..., 2:] / self.spread)


def radar(x):
    return torch.stack([torch.hypot(x[..., 0], x[..., 1]), torch.atan2(x[..., 1], x[..., 0])], -1)


def sail(scenes, rng):
    """True states (scenes, boats, scans + 1, 5). Now and then a boat picks a new rate of turn, and eases into it."""
    shape = scenes, BOATS
    place = rng.normal(-400, 80, shape) + 1j * rng.normal(0, 80, shape)
    speed, heading = rng.uniform(6, 12, shape), rng.uniform(-np.pi, np.pi, shape)
    turn = wanted = rng.uniform(-0.25, 0.25, shape)
    states = []
    for _ in range(SCANS + 1):
        states.append(np.stack([place.real, place.imag, speed * np.cos(heading), speed * np.sin(heading), turn], -1))
        wanted = np.where(rng.random(shape) < 0.08, rng.uniform(-0.25, 0.25, shape), wanted)
        turn, speed = turn + 0.3 * (wanted - turn), speed + 0.02 * (9 - speed) + rng.normal(0, 0.2, shape)
        place, heading = place + speed * np.exp(1j * (heading + turn / 2)), heading + turn
    return np.stack(states, -2)


def scenario(rng):
    """The truth, the first estimates, and echoes (scenes, echoes, scans, 2): the boats', NaN if missed, then false."""
    truth = sail(SCENES, rng)
    real = rng.normal(radar(torch.tensor(truth[..., 1:, :])).numpy(), NOISE)
    real[rng.random(real.shape[:-1]) > DETECTED] = np.nan
    false = rng.uniform([0, -np.pi], [REACH, np.pi], (SCENES, FALSE_ECHOES, SCANS, 2))
    return truth[..., 1:, :], rng.normal(truth[..., 0, :], START_ERROR), np.concatenate([real, false], 1)


def assign(echoes, mean, cov):
    """Each boat's reading (scenes, boats, 2) among `echoes` (scenes, echoes, 2), from its predicted mean and cov."""
    error = echoes[:, None] - mean[:, :, None]
    error[..., 1] = (error[..., 1] + np.pi) % (2 * np.pi) - np.pi
    distance = np.einsum("sbei,sbij,sbej->sbe", error, np.linalg.inv(cov), error)
    # Extra columns, at the cost of the gate's edge, let any boat go without.
    cost = np.concatenate([np.where(distance < GATE, distance, np.inf), np.full((*mean.shape[:2], BOATS), GATE)], -1)
    padded = np.concatenate([echoes, np.full_like(mean, np.nan)], 1)
    return np.stack([own[linear_sum_assignment(table)[1]] for own, table in zip(padded, cost, strict=True)])


def follow(f, Q, method, start, echoes):
    """The estimated positions (scenes, boats, scans, 2), and the readings that each boat was given."""
    model = pf.StateSpaceModel(f, radar, Q=Q, R=NOISE**2, x0=start, P0=START_ERROR**2, measurement_angles=[1])
    kf, positions, readings = pf.KalmanFilter(model, method), [], []
    for scan in range(SCANS):
        ahead = pf.forecast(model, kf.belief, 1, method=method)
        readings.append(assign(echoes[:, :, scan], ahead.z_mean[:, :, 0], ahead.z_cov[:, :, 0]))
        kf.predict()
        kf.update(readings[-1])
        positions.append(kf.x[..., :2])
    return np.stack(positions, -2), np.stack(readings, -2)


def misses(positions, truth):
    return np.linalg.norm(positions - truth[..., :2], axis=-1)


def calibrate(f, truth, start, echoes):
    """Q from one-step residuals, and the factor on it that suits the EKF best: manoeuvres last, so it is too small."""
    Q = second_moment(truth[..., 1:, :] - f(torch.tensor(truth[..., :-1, :])).numpy())
    return Q, min((4, 8, 16, 32), key=lambda k: misses(follow(f, k * Q, "ekf", start, echoes)[0], truth).mean())


def main():
    options = parse_options("targets", __doc__)
    torch.manual_seed(0)
    training_rng, calibration_rng, test_rng = np.random.default_rng(0).spawn(3)
    voyages = torch.tensor(sail(100, training_rng), dtype=torch.float32).flatten(0, 1)
    net = Boat()

    def batch_loss():
        some = voyages[torch.randint(len(voyages), (8,))]
        return ((net(some[:, :-1]) - some[:, 1:]) / net.scale).square().mean()

    load_or_train(net, batch_loss, options, steps=5000)

    coast = torch.eye(5, dtype=torch.float64) + torch.diag(torch.tensor([1.0, 1.0, 0.0]), 2)
    motions, calibration = (
        {"learned": net.double(), "constant velocity": lambda x: x @ coast.T},
        scenario(calibration_rng),
    )
    noises = {name: calibrate(f, *calibration) for name, f in motions.items()}

    truth, start, echoes = scenario(test_rng)
    print(f"\n{SCENES} held-out scenes of {BOATS} boats and {SCANS} scans")
    print("method  motion             Q factor  tracks held  right echoes  median error (m)")
    paths = {}
    for method, name in [("ptpe", "learned"), ("ekf", "learned"), ("ukf", "learned"), ("ptpe", "constant velocity")]:
        Q, factor = noises[name]
        paths[method, name], readings = follow(motions[name], factor * Q, method, start, echoes)
        error, own = misses(paths[method, name], truth), echoes[:, :BOATS, :, 0]
        held, right = np.mean(error[..., -1] < HELD), np.sum(readings[..., 0] == own) / np.isfinite(own).sum()
        print(f"{method.upper():7} {name:18} {factor:8} {held:12.1%} {right:13.1%} {np.median(error):17.2f}")
    plot(
        truth[0], echoes[0], {name: path[0] for (method, name), path in paths.items() if method == "ptpe"}, options.plot
    )


def plot(truth, echoes, paths, path):
    figure, axes = plt.subplots(1, 2, figsize=(10, 5.6), sharex=True, sharey=True)
    points = (echoes[..., 0] * np.exp(1j * echoes[..., 1])).ravel()
    low, high = truth[..., :2].min((0, 1)) - 40, truth[..., :2].max((0, 1)) + 40
    for ax, (name, positions) in zip(axes, paths.items(), strict=True):
        ax.plot(points.real, points.imag, ".", color="0.65", markersize=3, label="echoes of all scans")
        for boat, (true, estimate) in enumerate(zip(truth, positions, strict=True)):
            ax.plot(*true[:, :2].T, color="black", linewidth=0.7, zorder=3, label=None if boat else "truth")
            ax.plot(*estimate.T, "o-", markevery=[0], linewidth=1.8, label=None if boat else "a track, from its dot")
        ax.set(title=f"Motion: {name}", xlabel="east (m)", xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    axes[0].set_ylabel("north (m)")
    save(figure, path, title="Five boats seen by a radar at the origin: the first scene", credit=CREDIT)


if __name__ == "__main__":
    main()
