"""Learn two cascaded water tanks from the pump's voltage and the lower level alone, then run the model free.

The upper level is never measured. The model knows that water flows from one tank to the next and that both can
overflow; small networks learn how each outflow depends on its level. Only the training record is fitted.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
from recordings import fetch
from reporting import COLOURS, save
from torch import nn
from training import parse_options

import ptpe_filter as pf

CREDIT = "Data: cascaded tanks benchmark, by Schoukens, Mattsson, Wigren and Noël, doi:10.4121/12960104."
STEP, RIM = 4.0, 10.0  # seconds, and the level sensor's volts when a tank is full
SETTLING = 50  # test samples that the benchmark allows for setting the state
SEEDS = (0, 1, 2)


class Outflow(nn.Module):
    """A level to the volts that it drains in one step: at first nearly a straight line."""

    def __init__(self):
        super().__init__()
        self.units, self.head, self.line = nn.Linear(1, 3), nn.Linear(3, 1, bias=False), nn.Linear(1, 1)
        with torch.no_grad():
            self.head.weight *= 0.1
            self.line.weight.fill_(1)
            self.line.bias.zero_()

    def forward(self, level):
        scaled = (level - 5) / 3
        return 0.1 * (self.line(scaled) + self.head(self.units(scaled).tanh()))


class Tanks(nn.Module):
    """Flows are measured from those at the usual pump voltage, so that the untrained tanks rest half full."""

    def __init__(self):
        super().__init__()
        self.upper, self.lower = Outflow(), Outflow()
        self.gains = nn.Parameter(torch.tensor([0.1, 1.0, 0.5]))  # of the pump, the upper outflow and the spill

    def forward(self, x, u):
        upper, lower = x.split(1, -1)
        flow = self.upper(upper)
        upper = upper + self.gains[0] * (u - 2.8) - flow
        spill = (upper - RIM).relu()
        lower = lower + self.gains[1] * flow + self.gains[2] * spill - self.lower(lower)
        return torch.cat([upper - spill, lower.clamp(max=RIM)], -1)


def records():
    """The training record and the test record, each as pump voltages (T, 1) and lower levels (T, 1)."""
    columns = np.loadtxt(fetch("cascaded_tanks/dataBenchmark.csv"), delimiter=",", skiprows=1, usecols=range(4))
    u_training, u_test, z_training, z_test = columns.T[..., None]
    return (u_training, z_training), (u_test, z_test)


def untrained(seed):
    torch.manual_seed(seed)
    names = ["upper", "lower"]
    return pf.StateSpaceModel(Tanks().double(), [[0, 1]], Q=1e-3, R=0.01, x0=[5, 5], P0=4, state_names=names)


def learn(model, u, z):
    # With process noise, each reading corrects the state. That is an easy start, but rewards only short predictions.
    model.x0 = [5, z[0, 0]]
    pf.fit(model, z, u, learn=["f", "x0"], method="ekf", epochs=4)
    # Without it nothing is corrected, so the likelihood measures the error of a free run.
    model.Q = model.P0 = 0
    pf.fit(model, z, u, learn=["f", "x0"], method="ekf", epochs=10)
    # The noise that explains longer forecasts: eight copies of the record, each keeping one reading in 64.
    model.Q, model.x0, model.P0 = [1e-4, 1e-4], [5, 5], 9
    kept = np.arange(len(z))[:, None] % 64 == np.arange(0, 64, 8)[:, None, None]
    pf.fit(model, np.where(kept, z, np.nan), u, learn="Q")


def free_run(model, u, z):
    """The forecast after the first readings have set the state, and its RMSE and coverage."""
    settled = pf.filter(model, z[:SETTLING], u[:SETTLING]).final
    run = pf.forecast(model, settled, u=u[SETTLING:])
    errors = (run.z_mean - z[SETTLING:])[:, 0]
    return run, np.sqrt(np.mean(errors**2)), np.mean(errors**2 < 1.96**2 * run.z_cov[:, 0, 0])


def main():
    options = parse_options("tanks", __doc__)
    training, test = records()
    models = nn.ModuleList(map(untrained, SEEDS))
    if options.weights.exists() and not options.train:
        with np.load(options.weights) as saved:
            models.load_state_dict({name: torch.from_numpy(saved[name]) for name in saved})
        print(f"Loaded {options.weights} (--train trains it again)")
    else:
        for model in models:
            learn(model, *training)
        options.weights.parent.mkdir(parents=True, exist_ok=True)
        with options.weights.open("wb") as file:
            np.savez(file, **{name: value.numpy() for name, value in models.state_dict().items()})
        print(f"Saved {options.weights}")

    print(f"\nFree runs, after {SETTLING} samples have set the state")
    print("seed   training RMSE (V)   test RMSE (V)   test 95% coverage")
    results = [free_run(model, *test) for model in models]
    for seed, model, (_, error, covered) in zip(SEEDS, models, results, strict=True):
        print(f"{seed:4} {free_run(model, *training)[1]:19.3f} {error:15.3f} {covered:19.0%}")
    run, error, _ = sorted(results, key=lambda result: result[1])[len(SEEDS) // 2]
    print(f"Median test RMSE: {error:.3f} V\nPublished: linear 0.75 V, neural state space 0.33 V, grey box 0.18 V\n")
    plot(*test, run, error, options.plot)


def plot(u, z, run, error, path):
    figure, (lower, upper, pump) = plt.subplots(3, figsize=(10, 7), sharex=True, height_ratios=(5, 3, 2))
    minutes, colour = STEP / 60 * np.arange(len(z)), COLOURS["ptpe"]
    lower.plot(minutes, z, color="black", linewidth=1, zorder=3, label="measured")
    lower.axvspan(0, minutes[SETTLING], color="0.92", label="sets the state")
    ahead, mean, margin = minutes[SETTLING:], run.z_mean[:, 0], 1.96 * np.sqrt(run.z_cov[:, 0, 0])
    lower.plot(ahead, mean, color=colour, linewidth=1.6, label="free run")
    lower.fill_between(ahead, mean - margin, mean + margin, color=colour, alpha=0.25, linewidth=0, label="95% band")
    upper.plot(ahead, run.mean[:, 0], color=colour, linewidth=1.6)
    pump.plot(minutes, u, color="0.3", linewidth=1)
    lower.set(title="Lower tank", ylabel="level (V)", xlim=(0, minutes[-1]))
    lower.set_title(f"the median of three seeds: RMSE {error:.2f} V", loc="right", fontsize=10, color="0.3")
    upper.set(title="Upper tank, never measured", ylabel="level (model's units)")
    pump.set(title="Pump", ylabel="V", xlabel="time (min)")
    save(figure, path, title="Cascaded tanks: a free run on the test record", credit=CREDIT)


if __name__ == "__main__":
    main()
