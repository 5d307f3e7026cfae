import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch

torch.set_num_threads(1)
if find_spec("hypothesis"):  # the CUDA tests run without it
    from hypothesis import HealthCheck, settings

    usual = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("quick", derandomize=True, **usual)
    settings.register_profile("long", max_examples=2000, **usual)
    settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture(params=["native", "torch"])
def engine(request):
    return request.param


@pytest.fixture(params=["ptpe", "ekf", "ukf", "ckf", "monte-carlo"])
def method(request):
    return request.param
