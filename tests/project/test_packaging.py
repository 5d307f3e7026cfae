"""Installed outside the checkout, from a wheel, an sdist or a git URL, the README's first example runs natively."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S)[1]
QUICK = {"PTPE_FILTER_CFLAGS": "-O0", "PTPE_FILTER_BUILDS": "scalar"}  # the other builds are the same source


def call(*words, cwd, **environment):
    done = subprocess.run(
        [*map(str, words)], cwd=cwd, env=os.environ | QUICK | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the package's sources, with the sdist and the wheel built from that in dist/."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "ptpe_filter", folder / "ptpe_filter", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "."],
    ):
        call("git", *words, cwd=folder)
    call(sys.executable, "-m", "build", "--no-isolation", cwd=folder)
    return folder


def install_and_run(target, folder, **environment):
    site = folder / "site"
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--no-compile", "--target", site]
    call(sys.executable, "-m", "pip", "install", *options, target, cwd=folder, **environment)
    # Hide the checkout, which an editable install would otherwise offer for anything that is missing.
    alone = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]\n"
    report = f"\nassert pf.__file__.startswith({str(site)!r}); print('engine:', pf.KalmanFilter(model).engine)"
    return call(sys.executable, "-c", alone + EXAMPLE + report, cwd=folder, PYTHONPATH=str(site))


@pytest.mark.parametrize("form", ["*.whl", "*.tar.gz", "git"])
def test_an_install_runs_the_readme_natively(form, source, tmp_path):
    target = f"git+{source.as_uri()}" if form == "git" else next((source / "dist").glob(form))
    assert "engine: native" in install_and_run(target, tmp_path)
    wanted = {path.relative_to(source) for path in (source / "ptpe_filter").rglob("*") if path.is_file()}
    assert [path for path in wanted if not (tmp_path / "site" / path).exists()] == []


def test_an_install_without_a_compiler_runs_on_torch_and_says_so(source, tmp_path):
    output = install_and_run(next((source / "dist").glob("*.tar.gz")), tmp_path, CC=str(tmp_path / "no-compiler"))
    assert "engine: torch" in output and "not compiled" in output
