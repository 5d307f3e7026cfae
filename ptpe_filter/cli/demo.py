"""The command `demo`: train, fit, run and compare, on a simulated pendulum."""

import contextlib
import itertools
import os
import shlex
from pathlib import Path

import click

from .shared import Command, examples, say

_STEP = 0.05  # seconds


@click.command(
    cls=Command,
    short_help="See it all work on a simulated pendulum.",
    epilog=examples("demo", "demo --logs-only --out ."),
)
@click.option("--out", metavar="FOLDER", help="Where to write. [default: a new folder, ptpe-demo]")
@click.option("--logs-only", is_flag=True, help="Write the two logs and stop.")
@click.pass_context
def demo(ctx: click.Context, out: str | None, logs_only: bool) -> None:
    """Learn a simulated pendulum from one log, and estimate its unmeasured rate in another. Nothing is downloaded."""
    fresh = (f"ptpe-demo-{n}" if n > 1 else "ptpe-demo" for n in itertools.count(1))
    folder = Path(out or next(name for name in fresh if not os.path.lexists(name)))
    results = ["model.safetensors", "tuned.safetensors", "states.csv", "states.png"]
    made = ["bench.csv", "field.csv", *([] if logs_only else results)]
    if taken := [name for name in made if os.path.lexists(folder / name)]:
        raise ValueError(f"{folder / taken[0]} exists: give --out a folder without the demo's files")
    folder.mkdir(parents=True, exist_ok=True)
    _write_logs(folder)
    say(f"Wrote two logs of a simulated pendulum to {folder}: bench.csv has both states, field.csv a noisy angle.")
    if logs_only:
        return
    columns = "field.csv --z angle --u torque"
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        for line in (
            "train bench.csv --states angle,rate --u torque --z angle --updates 300 --out model.safetensors",
            f"fit model.safetensors {columns} --learn R --out tuned.safetensors",
            f"run tuned.safetensors {columns} --time time --out states.csv --plot states.png",
            f"compare tuned.safetensors {columns} --truth true_angle,true_rate",
        ):
            say(f"\n$ ptpe-filter {line}")
            name, *words = shlex.split(line)
            step = ctx.find_root().command.commands[name]  # type: ignore[attr-defined]
            with step.make_context(name, words, parent=ctx) as inner:
                step.invoke(inner)
    say(f"\nSee {folder / 'states.png'} for the estimates.")


def _write_logs(folder: Path) -> None:
    """θ'' = −9.81 sin θ − 0.5 θ' + torque, with a random push to the rate at each step."""
    import numpy as np

    from ..io.logs.writing import table_writer, to_table

    random = np.random.default_rng(0)
    for name, rows in (("bench.csv", 3000), ("field.csv", 300)):
        torque = np.repeat(random.uniform(-3, 3, rows // 10), 10).round(3)
        states, angle, rate = np.empty((2, rows)), 1.0, 0.0
        for row in range(rows):
            for _ in range(10):
                rate += _STEP / 10 * (torque[row] - 9.81 * np.sin(angle) - 0.5 * rate)
                angle += _STEP / 10 * rate
            rate += 0.03 * random.standard_normal()
            states[:, row] = angle, rate
        columns = {"time": _STEP * np.arange(rows), "torque": torque, "angle": states[0], "rate": states[1]}
        if name == "field.csv":
            columns["angle"] = states[0] + 0.08 * random.standard_normal(rows)
            columns["angle"][150:190] = np.nan  # the sensor drops out
            columns |= {"true_angle": states[0], "true_rate": columns.pop("rate")}
        with table_writer(folder / name) as write:
            write(to_table({key: values.round(5) for key, values in columns.items()}))
