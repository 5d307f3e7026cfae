"""The exported C runs an encoder when it restarts, and tells of a step that is too long."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
import torch

import ptpe_filter as pf
from tests.support.oracles import close

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")


def exported(model, folder, **options):
    """The library, and a filter's struct after `kalman_init`."""
    struct = (ctypes.c_double * pf.export_c(model, folder, **options).ram)()
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["gcc", *flags, "kalman.c", "-o", "kalman.so", "-lm"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "kalman.so"))
    assert library.kalman_init(struct) == 0
    return library, struct


def one(value=0.0):
    return (ctypes.c_double * 1)(value)


def test_a_restart_runs_the_encoder(tmp_path):
    drift = pf.Recurrent(lambda x, hidden: (x + hidden, hidden), hidden=torch.log)
    library, kf = exported(pf.StateSpaceModel(drift, 1, Q=0.1, R=1, x0=[2.0], P0=1), tmp_path)
    for start in (2.0, 5.0):
        assert library.kalman_predict(kf) == 0
        library.kalman_get_x(kf, x := one())
        close(x[0], start + np.log(start))
        assert library.kalman_restart(kf, one(5.0), one(1.0)) == 0
    assert library.kalman_restart(kf, one(-1.0), one(1.0)) != 0


@pytest.mark.filterwarnings("error:.*substeps")
def test_a_predict_integrates_its_noise_and_tells_of_a_long_step(tmp_path):
    model = pf.StateSpaceModel(pf.Continuous(lambda x: -x, substeps=4), 1, Q=2, R=1, x0=[1.0], P0=0)
    library, kf = exported(model, tmp_path, dt=0.1)
    assert library.kalman_predict(kf, ctypes.c_double(1.0)) == 0 and not library.kalman_step_was_too_long(kf)
    library.kalman_get_P(kf, P := one())
    close(P[0], 1 - np.exp(-2), atol=2e-3)
    assert library.kalman_predict(kf, ctypes.c_double(20.0)) == 0 and library.kalman_update(kf, one()) == 0
    assert library.kalman_step_was_too_long(kf)
