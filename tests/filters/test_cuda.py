"""A CUDA device against the CPU engines. `python benchmarks/gpu.py --test` runs these along with the benchmark."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ptpe_filter as pf
from ptpe_filter.fusion import dispatch
from ptpe_filter.nests import substitute
from tests.support.device_cases import CASES, METHODS, STEPS, TRACKS, case

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no CUDA device")
TOLERANCE = {torch.float32: 2e-3, torch.float64: 1e-7}


def moved(nest, dtype=torch.float64):
    return substitute(nest, torch.Tensor, lambda x: x.to("cuda", dtype))


def assert_matches(found, truth, dtype=torch.float64):
    assert (found.device.type, found.dtype) == ("cuda", dtype)
    assert_close(found.cpu().double(), truth.double(), rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype], equal_nan=True)


def assert_same_track(found, truth, dtype=torch.float64):
    for field in ("mean", "cov", "log_likelihood"):
        assert_matches(getattr(found, field), getattr(truth, field), dtype)
    assert_matches(found.final.cov, truth.final.cov, dtype)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("name", ["mlp", "lstm"])
def test_every_method_matches_the_cpu(name, method, dtype):
    model, given = case(name)
    for estimate in (pf.filter, pf.smooth):
        found = estimate(copy.deepcopy(model).to("cuda"), **moved(given, dtype), method=method)
        assert_same_track(found, estimate(model, **given, method=method), dtype)


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_model_matches_the_cpu(name):
    model, given = case(name)
    truth = pf.smooth(model, **given, method=pf.PTPE(shortcuts=False))
    assert_same_track(pf.smooth(model.to("cuda"), **moved(given)), truth)


def test_cells_match_the_cpu_in_float32():
    model, given = case("cells")
    truth = pf.filter(model, **given)
    assert_same_track(pf.filter(model.to("cuda"), **moved(given, torch.float32)), truth, torch.float32)


def test_results_follow_the_data_wherever_the_model_is():
    model, given = case("mlp")
    truth = pf.filter(model, **given)
    assert_same_track(pf.filter(model, **moved(given)), truth)
    assert_close(pf.filter(model.to("cuda"), **given).mean, truth.mean)


def test_a_large_batch_matches_the_cpu_with_kernels_and_graphs_on_or_off(monkeypatch):
    model, _ = case("mlp")
    model.f = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3))
    z = torch.randn(70_001, STEPS, 2)  # more tracks than some axes of a launch grid can hold
    truth = pf.filter(model, z[-100:].double())
    for kernels, replay in ("11", "10", "01", "00"):
        monkeypatch.setenv("PTPE_FILTER_TRITON", kernels)
        monkeypatch.setenv("PTPE_FILTER_CUDA_GRAPHS", replay)
        found = pf.filter(model, z.to("cuda"))
        assert_matches(found.mean[-100:], truth.mean, torch.float32)
        assert_matches(found.cov[-100:], truth.cov, torch.float32)


@pytest.mark.parametrize("method", ["ptpe", "ekf", "ukf"])
@pytest.mark.parametrize("name", ["mlp", "lstm", "cells", "singular"])
def test_gradients_match_the_cpu(name, method):
    def gradients(model, z):
        track = pf.smooth(model, z.requires_grad_(), method=method, differentiable=True)
        return torch.autograd.grad(track.log_likelihood.sum() + track.mean.sum(), [z, *model.parameters()])

    model, given = case(name)
    found = gradients(copy.deepcopy(model).double().to("cuda"), moved(given)["z"])
    for ours, truth in zip(found, gradients(model.double(), given["z"]), strict=True):
        assert_matches(ours, truth)


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_propagate_matches_the_cpu(method):
    net, mean = case("mlp")[0].f, torch.randn(4, 3, dtype=torch.float64)
    truth = pf.propagate(net, mean, [0.3, 0, 1], method=method)
    found = pf.propagate(net.to("cuda"), mean.to("cuda"), [0.3, 0, 1], method=method)
    for field in ("mean", "cov", "cross_cov", "jacobian", "residual_cov"):
        assert_matches(getattr(found, field), getattr(truth, field))


@pytest.mark.parametrize("name", ["mlp", "lstm"])
def test_the_online_filter_matches_the_cpu_and_sees_edited_weights(name):
    model, given = case(name)
    filters = [pf.KalmanFilter(each.double()) for each in (copy.deepcopy(model).to("cuda"), model)]
    for z in given["z"][1]:
        for kf in filters:
            kf.predict()
            kf.update(z.to(kf.x.device))
            next(kf.model.parameters()).data.mul_(0.9)
    for field in ("x", "P", "log_likelihood"):
        assert_matches(*(getattr(kf, field) for kf in filters))


@pytest.mark.parametrize("edit", ["fused Adam", "data"])
def test_edits_of_weights_on_the_card_reach_a_filter_of_numpy_readings(edit):
    model, given = case("mlp")
    kf, z = pf.KalmanFilter(model.to("cuda")), given["z"][2].numpy()
    kf.predict()
    before = pf.filter(model, z).mean
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step() if edit != "data" else weight.data.add_(1)
    on_cpu = copy.deepcopy(model).to("cpu")
    assert_close(pf.filter(model, z).mean, pf.filter(on_cpu, z).mean)
    assert abs(pf.filter(model, z).mean - before).max() > 0.01
    other = pf.KalmanFilter(on_cpu)
    other.belief = kf.belief
    kf.predict(), other.predict()
    assert_close(kf.x, other.x)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_tf32_changes_neither_a_capture_nor_a_result(precision):
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.conv, self.core = nn.Linear(3, 128), nn.Conv1d(16, 16, 3), nn.LSTM(96, 32, batch_first=True)

        def forward(self, x, hidden):
            y, hidden = self.core(self.conv(self.up(x).unflatten(-1, (16, 8))).flatten(1)[:, None], hidden)
            return y[:, 0, :3], hidden

    model, given = case("mlp")
    model.f = pf.Recurrent(Wide())
    truth = pf.filter(model, **given, method="ekf")
    torch.set_float32_matmul_precision(precision)
    try:
        found = pf.filter(copy.deepcopy(model).to("cuda"), **moved(given, torch.float32), method="ekf")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(found.mean.cpu().double(), truth.mean, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["ragged", "other units"])
def test_the_card_as_the_default_device(name):
    model, given = case(name)
    truth = pf.smooth(copy.deepcopy(model), **given)
    with torch.device("cuda"):
        assert_close(pf.smooth(model, **given).mean, truth.mean, equal_nan=True)
        assert_same_track(pf.smooth(model.to("cuda"), **moved(given)), truth)


def test_a_function_that_cannot_be_captured_runs_by_sigma_points():
    model, given = case("mlp")
    model.f = lambda x: x / 2 if x[0] > 0 else x.sin()
    with pytest.warns(pf.FallbackWarning, match="sigma points") as caught:
        assert_same_track(pf.filter(model, **moved(given)), pf.filter(model, **given))
    assert not any("CUDA graph" in str(warning.message) for warning in caught)


def test_a_failure_during_replay_names_its_step_and_track():
    model = pf.StateSpaceModel(lambda x, u: x / u, [[1.0]], Q=1, R=1, x0=[1.0], P0=1)
    u = torch.ones(TRACKS, STEPS, 1)
    u[3, 7] = 0
    with pytest.raises(ValueError, match="at step 7 in track 3"):
        pf.filter(model, *moved((u, u)))


@pytest.mark.parametrize(("replay", "check"), [("0", False), ("1", False), ("1", True)])
@pytest.mark.parametrize("name", ["mlp", "lstm"])
def test_a_step_waits_only_for_the_self_check(monkeypatch, name, replay, check):
    def waits(steps):
        z = torch.zeros(TRACKS, steps, 2, device="cuda")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                pf.smooth(model, z, method=pf.PTPE(check=check))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)

    monkeypatch.setenv("PTPE_FILTER_CUDA_GRAPHS", replay)
    model = case(name)[0].to("cuda")
    model.P0 = 0.01  # so narrow that no track is in doubt
    waits(STEPS)
    assert waits(STEPS) > 0  # the checks of the arguments and the result do wait
    assert waits(3 * STEPS) - waits(STEPS) == (2 * STEPS if check else 0)


def test_a_sequence_is_replayed(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    model, given = case("mlp")
    pf.filter(model, **moved(given))
    assert len(replays) == STEPS - 1


@pytest.mark.skipif(not dispatch.has_triton(), reason="Triton is not installed")
def test_every_kernel_is_used(monkeypatch):
    monkeypatch.setattr(dispatch, "_agreed", set())
    for model, given in map(case, ("mlp", "cells")):
        pf.filter(model, **moved(given))
    kernels = {key[0].rpartition(".")[2] for key in dispatch._agreed}
    algebra = {"PRODUCT", "COLUMN_DOTS", "SYMMETRIC", "CHOLESKY", "SOLVE_LOWER"}
    assert kernels == {"THROUGH_UNITS", "CONTRACT", "COVARIANCE", "VALUES_AT", *algebra}


def test_replay_follows_the_callers_stream():
    model, given = case("mlp")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same_track(pf.filter(model, **moved(given)), pf.filter(model, **given))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second CUDA device")
def test_a_device_other_than_the_current_one():
    model, given = case("mlp")
    assert_same_track(pf.filter(model, given["z"].to("cuda:1")), pf.filter(model, **given))


def test_a_broken_recording_falls_back_and_leaves_the_device_usable():
    code = """if True:
        import pytest, torch, ptpe_filter as pf
        from ptpe_filter.filters.graphs import replayed
        x = torch.ones(1, device="cuda")
        with torch.no_grad(), pytest.warns(pf.FallbackWarning, match="CUDA graph"):
            step = replayed(lambda x: x + x.item(), 10, x.device)
            for _ in range(10):
                x = step(x)
        assert x.item() == 1024 and torch.cuda.current_stream() == torch.cuda.default_stream()
        assert torch.rand(3, device="cuda").max() < 1
        torch.empty(2**28, device="cuda")
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() < 2**30, "the allocator takes the recording for unfinished"
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
