"""Identify the Silverbox, an electronic oscillator with a cubic spring, from its input and output alone.

The model then runs free on the benchmark's test signal, whose amplitude grows past any in the training data.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from recordings import fetch
from reporting import COLOURS, save
from training import ROOT

import ptpe_filter as pf

CREDIT = "Data: Silverbox benchmark, by Wigren and Schoukens, European Control Conference 2013."
RATE = 610.35  # samples a second
TRAINING, TEST = slice(40650, 105712), slice(100, 40575)  # the benchmark's rows
SETTLING = 50  # test samples that the benchmark allows for setting the state
WITHIN_RANGE = 32000  # test samples before the amplitude leaves that of the training data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for the networks' first weights")
    parser.add_argument("--plot", type=Path, default=ROOT / "output" / "silverbox.png", help="default: %(default)s")
    options = parser.parse_args()

    log = 1000 * pd.read_csv(fetch("silverbox/SNLS80mV.csv"), usecols=["V1", "V2"])  # mV
    model = pf.identify(log[["V2"]][TRAINING], log[["V1"]][TRAINING], order=3, seed=options.seed)
    print(f"Held-out free run (mV, and fits in per cent)\n{model.validation.round(2)}\n")

    z, u = log[["V2"]][TEST].to_numpy(), log[["V1"]][TEST].to_numpy()
    settled = pf.filter(model, z[:SETTLING], u[:SETTLING]).final
    errors = (pf.forecast(model, settled, u=u[SETTLING:]).z_mean - z[SETTLING:])[:, 0]
    print(f"Free run on the test signal: RMSE {rms(errors):.2f} mV (published neural model: 1.41)")
    print(f"Without extrapolation: {rms(errors[: WITHIN_RANGE - SETTLING]):.2f} mV (published: 0.32)")
    nis = pf.filter(model, z, u, readings=True).nis[SETTLING:]
    print(f"Filtering it: mean NIS {nis.mean():.2f}, and {np.mean(nis < 1.96**2):.1%} of readings in the 95% band\n")
    plot(z[SETTLING:, 0], errors, options.plot)


def rms(errors):
    return np.sqrt(np.mean(errors**2))


def plot(z, errors, path):
    figure, (whole, error, detail) = plt.subplots(3, figsize=(10, 7))
    seconds, colour, last = (SETTLING + np.arange(len(z))) / RATE, COLOURS["ptpe"], slice(-150, None)
    whole.plot(seconds, z, color="black", linewidth=0.3, label="measured")
    whole.plot([], [], color=colour, label="free run, and its error")
    error.plot(seconds, errors, color=colour, linewidth=0.5)
    for ax in (whole, error):
        ax.axvspan(WITHIN_RANGE / RATE, seconds[-1], color="0.92", zorder=0, label="larger than in training")
        ax.set(xlim=(0, seconds[-1]), ylabel="mV")
    detail.plot(seconds[last], z[last], ".", color="black", markersize=4, zorder=3)
    detail.plot(seconds[last], (z + errors)[last], color=colour, linewidth=1.4)
    whole.set(title="Output")
    error.set(title=f"Error of the free run: RMSE {rms(errors):.2f} mV")
    detail.set(title="The last quarter of a second", xlabel="time (s)", ylabel="mV")
    save(figure, path, title="Silverbox: a free run on the test signal", credit=CREDIT)


if __name__ == "__main__":
    main()
