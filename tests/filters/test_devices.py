"""Faults that show on a GPU, each reproduced with a stand-in for the card. `test_cuda.py` has the real cases."""

import contextlib
import copy
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ptpe_filter as pf
from ptpe_filter.filters.graphs import CudaRecorder
from ptpe_filter.precision import full_precision
from tests.support.device_cases import Remote, case


def fused_adam(weight):
    weight.grad = torch.ones(weight.shape, dtype=weight.dtype)
    torch._fused_adam_(
        [weight.data], [weight.grad], [0 * weight.grad], [0 * weight.grad], [], [torch.ones(())],
        lr=1.0, beta1=0.9, beta2=0.99, weight_decay=0.0, eps=0.0, amsgrad=False, maximize=False,
    )  # fmt: skip


def rebind(weight):
    weight.data = weight.data - 1


@pytest.mark.parametrize("edit", [fused_adam, rebind, lambda weight: weight.data.sub_(1)])
def test_edits_that_pytorch_does_not_count_are_seen_in_weights_off_the_cpu(edit):
    weight = torch.full((1,), 3.0, dtype=torch.float64).as_subclass(Remote)
    model = pf.StateSpaceModel(lambda x: weight * x, [[1.0]], Q=1, R=1, x0=[1.0], P0=1)
    kf, transform, missing = pf.KalmanFilter(model), pf.Transform(model.f), np.full((1, 1), np.nan)

    def factors():
        before = kf.x[0]
        kf.predict()
        return [kf.x[0] / before, pf.filter(model, missing).mean[0, 0], transform(np.ones(1), 1.0).mean[0]]

    assert factors() == factors() == [3, 3, 3]
    edit(weight)
    assert factors() == pytest.approx([2, 2, 2])


def settings():
    backends = torch.backends
    return backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision, backends.cudnn.enabled


@pytest.fixture
def with_a_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = "none"
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


WAYS_TO_TF32 = {
    "cuDNN's default": lambda: None,
    "for all products": lambda: torch.set_float32_matmul_precision("high"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "for one backend": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "for all backends": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.mark.parametrize("way", WAYS_TO_TF32)
def test_a_network_never_runs_in_tf32_and_the_settings_come_back(with_a_card, way):
    seen = set()

    def f(x):
        seen.add((torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.enabled))
        return x.sin() if x[0] > 0 else x  # this one is called at every step, as well as by the capture

    WAYS_TO_TF32[way]()
    before = settings()
    pf.filter(pf.StateSpaceModel(f, [[1.0]], Q=1, R=1, x0=[1.0], P0=1), np.ones((2, 1)), method="ukf")
    assert seen == {(False, False)}
    assert settings() == before
    if way == "for all backends":
        torch.backends.fp32_precision = "ieee"
        assert settings() == ("ieee", "ieee", True)


def test_precision_stays_full_until_the_last_thread_is_done(with_a_card):
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with full_precision():
            entered.set()
            may_leave.wait()

    torch.set_float32_matmul_precision("high")
    thread = threading.Thread(target=other)
    with full_precision():
        thread.start()
        entered.wait()
    during = settings()
    may_leave.set()
    thread.join()
    assert (during, settings()) == (("ieee", "ieee", False), ("tf32", "tf32", True))
    assert torch.get_float32_matmul_precision() == "high"


@pytest.mark.parametrize("name", ["ragged", "other units", "components"])
def test_another_default_device_changes_no_result(name, engine):
    model, given = case(name)
    truth = pf.smooth(copy.deepcopy(model), **given, engine=engine)
    with torch.device("meta"):
        found = pf.smooth(model, **given, engine=engine)
    assert_close(found.mean, truth.mean, rtol=0, atol=0, equal_nan=True)


def test_the_tools_around_the_filter_work_with_another_default_device(tmp_path):
    net = nn.Linear(1, 1)
    z = [np.random.default_rng(length).normal(size=(length, 1)) for length in (40, 30)]

    def results():
        model = pf.StateSpaceModel(net, [[1.0]], Q=1, R=1, x0=[0.0], P0=1)
        kf = pf.KalmanFilter(model, components=2)
        kf.update(z[0][0])
        pf.save(kf, tmp_path / "filter.safetensors")
        pf.fit(model, z)
        numbers = kf.predict_reading().mean, model.Q, pf.train(z, updates=2).Q
        return str(pf.diagnose(model, z, truth=z)), [np.asarray(x).tolist() for x in numbers]

    truth = results()
    with torch.device("meta"):
        assert results() == truth


@pytest.mark.parametrize("pytorch_cleans_up", [False, True], ids=["2.11", "later"])
def test_after_a_broken_capture_the_allocator_holds_nothing_of_it(monkeypatch, pytorch_cleans_up):
    underway, released, pools = set(), [], iter(range(10))

    def end(device, pool):
        if pool not in underway:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        underway.remove(pool)

    @contextlib.contextmanager
    def graph(graph, pool=None, stream=None, capture_error_mode=None):
        underway.add(pool)
        try:
            yield
        except RuntimeError:
            if pytorch_cleans_up:
                end(0, pool)
            raise RuntimeError("operation failed due to a previous error during capture") from None
        end(0, pool)

    monkeypatch.setattr(torch, "cuda", mock.MagicMock(graph=graph, graph_pool_handle=lambda: next(pools)))
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", end, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", lambda device, pool: released.append(pool), raising=False)
    with pytest.raises(RuntimeError, match="during capture"):
        CudaRecorder(torch.device("cpu")).record(mock.Mock(side_effect=RuntimeError("a wait for the device")))
    assert not underway
    assert released == ([] if pytorch_cleans_up else [0])
