"""`ptpe-filter diagnose` says what the library says, and where that is in the log."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import ptpe_filter as pf
from ptpe_filter.cli import command

ROWS = 200
LINE = "diagnose model log.csv --z both=a,b --z one=c --u push"


def call(line, code=0):
    result = CliRunner().invoke(command, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture
def model():
    h = {"one": [[0, 1.0]], "both": [[2.0, 0], [1, 0]]}
    return pf.StateSpaceModel(lambda x, u: 0.5 * x + u, h, Q=0.01, R=0.01, x0=[0, 0], P0=1, state_names=["$p_{$", "q"])


@pytest.fixture(autouse=True)
def log(model, tmp_path, monkeypatch):
    """The input's gain halves at row 120."""
    monkeypatch.chdir(tmp_path)
    u = np.random.default_rng(0).normal(size=(ROWS, 1))
    x, z = pf.simulate(model, u=u * np.where(np.arange(ROWS) < 120, 1, 0.5)[:, None], seed=0)
    frame = pd.DataFrame(np.hstack([z["both"], z["one"], u, x]), columns=["a", "b", "c", "push", "p", "q"])
    frame["t"] = 10 + np.arange(ROWS) / 4
    frame.to_csv("log.csv", index=False)
    pf.save(model, "model", u=[0.0])
    return frame


@pytest.fixture
def figures(monkeypatch):
    """Those that the command has drawn."""
    drawn, close = [], plt.close
    monkeypatch.setattr(plt, "close", lambda figure: (drawn.append(figure), close(figure)))
    return drawn


def test_the_report_is_the_librarys_with_the_columns_and_the_line_of_the_change(model, log):
    z = {"both": log[["a", "b"]].to_numpy(), "one": log[["c"]].to_numpy()}
    truth = np.column_stack([np.full(ROWS, np.nan), log["q"]])
    expected = pf.diagnose(model, z, log[["push"]].to_numpy(), truth=truth, confidence=0.99, gate=0.9999)
    step = int(expected.changed_at)
    assert abs(step - 120) <= 3
    text = call(f"{LINE} --time t --truth q=q --confidence 0.99 --gate 0.9999").stdout
    assert text.startswith(str(expected))
    assert "Columns: z['both'][0] is a, z['both'][1] is b, z['one'] is c, u is push." in text
    assert f"Step {step} is line {step + 2} of log.csv, at time {10 + step / 4:g}." in text


def test_only_strict_turns_findings_into_a_status_and_uneven_steps_get_a_note(log):
    call(f"{LINE} --strict --no-blame", 3)
    log.loc[50:, "t"] += 9
    log[:120].to_csv("log.csv", index=False)
    result = call(f"{LINE} --strict --time t")
    assert result.stdout.endswith("Nothing looks wrong.\n")
    assert "line 52: a step of 9.25 s" in result.stderr


def test_the_plots_show_each_state_with_the_reading_that_measures_it(log, figures):
    call(f"{LINE} --plot report.svg --no-blame")
    call(f"{LINE.replace('diagnose', 'run')} --plot states.svg")
    assert [len(figure.axes) for figure in figures] == [2 + 3 + 3, 2]
    for figure in figures:
        assert_allclose([ax.lines[-1].get_ydata() for ax in figure.axes[:2]], log[["b", "c"]].T)
    assert [ax.get_ylabel() for ax in figures[0].axes[-3:]] == ["a", "b", "c"]
    assert_allclose([ax.lines[-1].get_ydata() for ax in figures[0].axes[-3:]], log[["a", "b", "c"]].T)
    assert "</svg>" in Path("report.svg").read_text(encoding="utf-8")


def test_a_free_run_that_overflows_costs_only_its_panel(figures):
    pf.save(pf.StateSpaceModel(1e3, 1, Q=1, R=1, x0=[0], P0=1), "unstable")
    assert "no free run" in call("diagnose unstable log.csv --z a --no-blame --plot report.svg").stderr
    assert len(figures[0].axes[1].lines) and Path("report.svg").exists()


@pytest.mark.parametrize(
    ("extra", "code", "message"),
    [
        ("--plot report.txt", 1, "--plot must end in"),
        ("--plot log.csv", 1, "log.csv"),
        ("--plot report.png --truth p", 1, "--truth needs a column for each"),
        ("--plot report.png --time when", 1, "when"),
        ("--confidence 95", 2, "--confidence"),
    ],
)
def test_a_bad_option_is_named_and_leaves_no_file(extra, code, message):
    assert message in call(f"{LINE} {extra}", code).stderr
    assert sorted(path.name for path in Path().iterdir()) == ["log.csv", "model"]
