"""A real cell's state of charge, from charge counting and an LSTM voltage model, started 30 points wrong.

Counting alone keeps its starting error for ever. The LSTM is a recurrent sensor: it predicts the voltage from the
charge and the current, and its memory of the recent load joins the filter's state.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
from recordings import fetch
from reporting import COLOURS, save
from scipy.io import loadmat
from torch import nn
from training import load_or_train, parse_options

import ptpe_filter as pf

CREDIT = "Data: Kollmeyer, Panasonic 18650PF Li-ion battery data, Mendeley Data, doi:10.17632/wykht8y7tg.1 (CC BY 4.0)."
TRAINING, CALIBRATION, TEST = "Cycle_1", "Cycle_2", "US06"
STEP, CAPACITY = 5.0, 2.9 * 3600  # seconds, and ampere-seconds
WRONG = 0.3  # the starting error, and the filter's standard deviation for it
CURRENT_ERROR = 0.1  # in A for each step: an assumption, since the reference shares the current sensor
SETTLED = 60  # steps: five minutes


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


def drive_cycle(name):
    """(T, 3): the reference charge at the end of each step, and the step's mean current and voltage."""
    log = loadmat(fetch(f"battery/25degC_{name}_Pan18650PF.mat"), simplify_cells=True)["meas"]
    times = np.arange(log["Time"][-1] // STEP * 50).reshape(-1, 50) * STEP / 50
    current, voltage = (np.interp(times, log["Time"], log[key]).mean(1) for key in ("Current", "Voltage"))
    charge = 1 + np.interp(times[:, 0] + STEP, log["Time"], log["Ah"]) * 3600 / CAPACITY
    return np.column_stack([charge, current, voltage])


def white_equivalent(residuals, block=100):
    """The variance of white noise that averages away as slowly as these residuals do, over `block` steps."""
    return block * residuals.unfold(0, block, 1).mean(1).square().mean().item()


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

    # The whole test from full, then runs that join it later, each started too low and too high.
    test = drive_cycle(TEST)
    joins = [(0, -WRONG)] + [(step, error) for step in range(300, 700, 100) for error in (-WRONG, WRONG)]
    truth, u, z = ([test[step:, [column]] for step, _ in joins] for column in range(3))
    x0 = [[test[step, 0] + error] for step, error in joins]
    model = pf.StateSpaceModel(count, pf.Recurrent(net), Q=Q, R=R, x0=x0, P0=WRONG**2, state_names=["charge"])

    tracks = {method: pf.filter(model, z, u, method=method) for method in COLOURS}
    tracks["counting"] = pf.filter(model, [np.nan * run for run in z], u, method="ekf")
    print(f"\n{TEST}, in points of charge, after the first five minutes")
    print("method    RMSE from full  95% coverage  RMSE of 8 later starts  95% coverage")
    for method, track in tracks.items():
        errors = [(mean[: len(run)] - run)[SETTLED:, 0] for mean, run in zip(track.mean, truth, strict=True)]
        inside = [abs(e) < 1.96 * std[SETTLED:, 0][: len(e)] for e, std in zip(errors, track.std, strict=True)]
        rmse = [100 * np.sqrt(np.mean(np.concatenate(runs) ** 2)) for runs in (errors[:1], errors[1:])]
        covered = [np.concatenate(runs).mean() for runs in (inside[:1], inside[1:])]
        print(f"{method.upper():9} {rmse[0]:14.2f} {covered[0]:13.0%} {rmse[1]:23.2f} {covered[1]:13.0%}")
    plot(test, tracks, options.plot)


def plot(test, tracks, path):
    figure, (top, middle, bottom) = plt.subplots(3, figsize=(10, 7), sharex=True, height_ratios=(3, 3, 2))
    minutes, truth = STEP / 60 * np.arange(1, len(test) + 1), 100 * test[:, 0]
    top.plot(minutes, truth, color="black", linewidth=1, zorder=3, label="reference")
    top.plot(minutes, 100 * tracks["counting"].mean[0, :, 0], "--", color="0.5", label="counting alone")
    for (method, colour), width in zip(COLOURS.items(), (4, 2.2, 0.9), strict=True):  # nested, since they overlap
        mean, margin = 100 * tracks[method].mean[0, :, 0], 196 * tracks[method].std[0, :, 0]
        top.plot(minutes, mean, color=colour, linewidth=width, label=method.upper())
        middle.plot(minutes, mean - truth, color=colour, linewidth=width)
        if method == "ptpe":
            middle.fill_between(minutes, mean - truth - margin, mean - truth + margin, color=colour, alpha=0.2, lw=0)
    middle.axhline(0, color="black", linewidth=1)
    bottom.plot(minutes, test[:, 2], color="0.3", linewidth=0.7)
    top.set(title="State of charge", ylabel="%", xmargin=0)
    middle.set(title="Error, with PTPE's 95% band", ylabel="points", ylim=(-8, 8), xmargin=0)
    bottom.set(title="Measured voltage", ylabel="V", xlabel="time (min)", xmargin=0)
    save(figure, path, title="A cell on the US06 drive cycle, started at 70% when it is full", credit=CREDIT)


if __name__ == "__main__":
    main()
