"""The tanks example: its saved models on the real test record, and its schedule on simulated tanks."""

import importlib
import os
import re
import shutil
import sys

import numpy as np
import pytest

from tests.support import ROOT


@pytest.fixture
def tanks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("tanks")


@pytest.mark.skipif(not os.environ.get("PTPE_FILTER_DATA"), reason="PTPE_FILTER_DATA names no folder of recordings")
def test_the_saved_models_beat_the_published_neural_free_run(tanks, tmp_path, monkeypatch, capsys):
    weights, plot = shutil.copy(ROOT / "data" / "tanks.npz", tmp_path), tmp_path / "plot.png"
    monkeypatch.setattr(sys, "argv", ["tanks.py", "--weights", str(weights), "--plot", str(plot)])
    tanks.main()
    assert float(re.search(r"Median test RMSE: (\S+) V", capsys.readouterr().out)[1]) < 0.33
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_schedule_learns_torricellis_law_from_the_lower_level(tanks):
    steps = np.arange(500)[:, None]
    u, z, upper, lower = 2.8 + np.sin(steps / 13) + 0.7 * np.sin(steps / 31), [], 5.0, 5.0
    for pump in u[:, 0]:
        upper, lower = upper + 0.1 * pump - 0.125 * upper**0.5, lower + 0.125 * (upper**0.5 - lower**0.5)
        z.append([lower])
    z, model = np.random.default_rng(0).normal(z, 0.02), tanks.untrained(0)
    assert tanks.free_run(model, u[250:], z[250:])[1] > 0.2
    tanks.learn(model, u[:300], z[:300])
    assert tanks.free_run(model, u[250:], z[250:])[1] < 0.05
