"""A real cell's state of charge, from charge counting and an LSTM voltage model, started 30 points wrong.

Counting alone keeps its starting error for ever. The LSTM is a recurrent sensor: it predicts the voltage from the
charge and the current, and its memory of the recent load joins the filter's state. It has only seen a warm cell. On a
cold one it is far off, unless its last layer joins the state as well and adapts.
"""

from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from recordings import fetch
from reporting import COLOURS, save
from scipy.io import loadmat
from scipy.special import softmax
from torch import nn
from training import load_or_train, parse_options

import ptpe_filter as pf

CREDIT = "Data: Kollmeyer, Panasonic 18650PF Li-ion battery data, Mendeley Data, doi:10.17632/wykht8y7tg.1 (CC BY 4.0)."
TRAINING, CALIBRATION, TEST = "Cycle_1", "Cycle_2", "US06"
STEP, CAPACITY = 5.0, 2.9 * 3600  # seconds, and ampere-seconds
WRONG = 0.3  # the starting error, and the filter's standard deviation for it
CURRENT_ERROR = 0.1  # in A for each step: an assumption, since the reference shares the current sensor
SETTLED = 60  # steps: five minutes
# The whole cycle from full, then runs that join it later, each started too low and too high.
JOINS = [(0, -WRONG)] + [(step, error) for step in range(300, 700, 100) for error in (-WRONG, WRONG)]
SPREADS = (0.01, 0.03, 0.1, 0.3, 1.0)  # √P0 for each weight of the last layer. Their own size is about 0.4.
HEADER = "RMSE from full  95% coverage  RMSE of 8 later starts  95% coverage"


class Estimate(NamedTuple):
    """Of the charge, (runs, T, 1)."""

    mean: np.ndarray
    std: np.ndarray


class Voltage(nn.Module):
    """Charges and currents (batch, time) to voltages. The filter passes one time step per call."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 16, batch_first=True), nn.Linear(18, 1)

    def forward(self, x, u, hidden=None):
        inputs = torch.stack([4 * x - 2, u / 5], -1)
        out, hidden = self.lstm(inputs, hidden)
        return 3.6 + 0.3 * self.head(torch.cat([out, inputs], -1))[..., 0], hidden


def count(x, u):
    return x + u * STEP / CAPACITY


def drive_cycle(name, celsius=25):
    """(T, 3): the reference charge at the end of each step, and the step's mean current and voltage."""
    log = loadmat(fetch(f"battery/{celsius}degC_{name}_Pan18650PF.mat"), simplify_cells=True)["meas"]
    times = np.arange(log["Time"][-1] // STEP * 50).reshape(-1, 50) * STEP / 50
    current, voltage = (np.interp(times, log["Time"], log[key]).mean(1) for key in ("Current", "Voltage"))
    charge = 1 + np.interp(times[:, 0] + STEP, log["Time"], log["Ah"]) * 3600 / CAPACITY
    return np.column_stack([charge, current, voltage])


def white_equivalent(residuals, block=100):
    """The variance of white noise that averages away as slowly as these residuals do, over `block` steps."""
    return block * residuals.unfold(0, block, 1).mean(1).square().mean().item()


def estimate(model, cycle, method="ptpe", *, reads=True):
    """A track for each of the `JOINS`."""
    u, z = ([cycle[step:, [column]] for step, _ in JOINS] for column in (1, 2))
    model.x0 = [[cycle[step, 0] + error] for step, error in JOINS]
    return pf.filter(model, z if reads else [np.nan * run for run in z], u, method=method, readings=True)


def scores(track, cycle):
    """The RMSE in points and the 95% band's coverage once settled: of the run from full, and of the later ones."""
    truth = [cycle[step:, 0] for step, _ in JOINS]
    errors = [(mean[: len(run), 0] - run)[SETTLED:] for mean, run in zip(track.mean, truth, strict=True)]
    inside = [abs(e) < 1.96 * std[SETTLED:, 0][: len(e)] for e, std in zip(errors, track.std, strict=True)]
    return [
        (100 * np.sqrt(np.mean(np.concatenate(errors[runs]) ** 2)), np.concatenate(inside[runs]).mean())
        for runs in (slice(1), slice(1, None))
    ]


def show(name, track, cycle):
    (first, first_covered), (later, later_covered) = scores(track, cycle)
    print(f"{name:16} {first:14.2f} {first_covered:13.0%} {later:23.2f} {later_covered:13.0%}")


def blend(tracks):
    """Filters with different priors as one: at each step, each counts by the likelihood of the readings so far."""
    weights = softmax([np.nancumsum(track.step_log_likelihood, -1) for track in tracks], 0)[..., None]
    means, stds = np.array([(track.mean, track.std) for track in tracks]).swapaxes(0, 1)
    mean = (weights * means).sum(0)
    return Estimate(mean, np.sqrt((weights * (stds**2 + (means - mean) ** 2)).sum(0)))


def main():
    options = parse_options("battery", __doc__)
    torch.manual_seed(0)
    net = Voltage()

    def residuals(cycles):
        charge, current, voltage = cycles.unbind(-1)
        return voltage - net(charge, current)[0]

    # Windows may hang over the ends, so that a full and an empty cell are seen as often as the rest.
    training = torch.tensor(drive_cycle(TRAINING), dtype=torch.float32)

    def batch_loss():
        starts = torch.randint(-100, len(training) - 100, (16,)).clamp(0, len(training) - 200)
        return (residuals(training[starts[:, None] + torch.arange(200)]) / 0.3).square().mean()

    load_or_train(net, batch_loss, options, steps=5000, weight_decay=0.01)
    misfit = residuals(torch.tensor(drive_cycle(CALIBRATION), dtype=torch.float32)[None])[0]
    R, Q = white_equivalent(misfit), (CURRENT_ERROR * STEP / CAPACITY) ** 2
    print(f"Voltage error on {CALIBRATION}: {1e3 * misfit.square().mean().sqrt():.0f} mV. √R is {1e3 * R**0.5:.0f} mV.")

    warm, cold = drive_cycle(TEST), drive_cycle(TEST, celsius=0)
    model = pf.StateSpaceModel(count, pf.Recurrent(net), Q=Q, R=R, x0=[1], P0=WRONG**2, state_names=["charge"])
    tracks = {method: estimate(model, warm, method) for method in COLOURS}
    tracks["counting"] = estimate(model, warm, "ekf", reads=False)
    print(f"\n{TEST} at 25 °C, in points of charge, after the first five minutes\n{'method':16} {HEADER}")
    for method, track in tracks.items():
        show(method.upper(), track, warm)

    # Nothing tells beforehand how far the cold moves the weights. So a filter runs for each spread, and none is chosen.
    cycles, layers = {"25 °C": warm, "0 °C": cold}, {}
    for air, cycle in cycles.items():
        print(f"\n{TEST} at {air}, with PTPE\n{'last layer':16} {HEADER}")
        model.unknowns = None
        show("fixed", fixed := estimate(model, cycle), cycle)
        adapting = []
        for spread in SPREADS:
            model.unknowns = {"head": pf.Unknown(net.head, P0=spread**2)}
            adapting.append(estimate(model, cycle))
            show(f"  √P0 = {spread:g}", adapting[-1], cycle)
        layers[air] = {"fixed": fixed, "adapting": blend(adapting)}
        show("adapting", layers[air]["adapting"], cycle)
    plot(cycles, layers, options.plot)


def plot(cycles, layers, path):
    figure, axes = plt.subplots(3, 2, figsize=(10, 7), sharex="col", sharey="row", height_ratios=(3, 3, 2))
    for (air, cycle), (top, middle, bottom) in zip(cycles.items(), axes.T, strict=True):
        minutes, truth = STEP / 60 * np.arange(1, len(cycle) + 1), 100 * cycle[:, 0]
        top.plot(minutes, truth, color="black", linewidth=1, zorder=3, label="reference")
        top.plot(minutes, truth - 100 * WRONG, "--", color="0.5", label="counting alone")
        for (layer, track), colour in zip(layers[air].items(), ("#cc79a7", COLOURS["ptpe"]), strict=True):
            mean, margin = 100 * track.mean[0, :, 0], 196 * track.std[0, :, 0]
            top.plot(minutes, mean, color=colour, linewidth=2, label=f"{layer} last layer")
            middle.plot(minutes, mean - truth, color=colour, linewidth=2)
            middle.fill_between(minutes, mean - truth - margin, mean - truth + margin, color=colour, alpha=0.2, lw=0)
        middle.axhline(0, color="black", linewidth=1)
        bottom.plot(minutes, cycle[:, 2], color="0.3", linewidth=0.7)
        top.set(title=f"State of charge at {air}", xmargin=0)
        middle.set(title="Error, with the 95% band", ylim=(-25, 15), xmargin=0)
        bottom.set(title="Measured voltage", xlabel="time (min)", xmargin=0)
    for panel, unit in zip(axes[:, 0], ("%", "points", "V"), strict=True):
        panel.set_ylabel(unit)
    save(figure, path, title="A cell on the US06 drive cycle, started at 70% when it is full", credit=CREDIT)


if __name__ == "__main__":
    main()
