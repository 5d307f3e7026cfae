"""The tutorial's commands, as printed, lead to a C program that tracks the pendulum."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import ptpe_filter as pf
from ptpe_filter.cli import command
from tests.support import ROOT

PAGE = ROOT / "docs" / "tutorial.md"


@pytest.mark.skipif(not (shutil.which("make") and shutil.which("cc")), reason="needs make and a C compiler")
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.S):
        if language == "c":
            Path("main.c").write_text(block)
        for line in block.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line)
            if program == "ptpe-filter":
                result = CliRunner().invoke(command, words)
                assert result.exit_code == 0, f"{line}: {result.output}"
            else:
                subprocess.run(line, shell=True, check=True)

    truth, python, c = map(pd.read_csv, ("field.csv", "states.csv", "from_c.csv"))
    np.testing.assert_allclose(c, python[list(c)], atol=1e-7)
    assert pf.load("tuned.safetensors").R.item() ** 0.5 == pytest.approx(0.08, rel=0.15)  # as simulated
    assert (c["rate"] - truth["true_rate"])[10:].std() < 0.2 * truth["true_rate"].std()
    assert python["angle_std"][189] > 1.2 * python["angle_std"][149]
