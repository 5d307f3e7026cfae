"""A saved model keeps its unknowns, and its weights can be fitted while its other constants stay."""

import io

import msgspec
import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import ptpe_filter as pf
from ptpe_filter.cli import command
from ptpe_filter.io.files import container
from tests.support import FIXTURES
from tests.support.adaptive_cases import CASES, inputs, joined, readings, tensor
from tests.support.files import reloaded
from tests.support.oracles import Stepping, close, mlp

NOISES = {"Q": 0.01, "R": 0.1, "x0": [0.3, 0], "P0": 0.1}


def edited(path, edit):
    description, tensors = container.read(path)
    edit(description.model, tensors.arrays)
    path.write_bytes(container.encode(description, tensors.arrays))
    return pf.load(path)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("name", CASES)
def test_unknowns_are_saved_and_saved_again(name, path):
    model, _, data = CASES[name]()
    expected = pf.filter(model, **data)
    loaded = reloaded(reloaded(model, path), path)
    assert loaded.unknowns.shapes == model.unknowns.shapes and loaded.bounds == model.bounds
    close(joined(pf.filter(loaded, **data)), joined(expected), 1e-12, 1e-12)


def test_a_loaded_model_without_its_unknowns_is_the_plain_one(path):
    model, _, data = CASES["matrix"]()
    loaded = reloaded(model, path)
    model.unknowns = loaded.unknowns = None
    close(pf.filter(loaded, **data).mean, pf.filter(model, **data).mean)


@pytest.mark.parametrize("options", [{"lag": 2}, {"components": 2}])
def test_a_checkpoint_goes_on_with_what_it_has_learned(options, path):
    model, _, data = CASES["recurrent_f"]()
    kf = pf.KalmanFilter(model, **options)
    kf.predict(Q=0.1), kf.update(data["z"][0])
    resumed = reloaded(kf, path)
    for each in (kf, resumed):
        each.predict(), each.update(data["z"][1], delay=1 if "lag" in options else 0)
    assert np.array_equal(kf.x, resumed.x)
    assert np.array_equal(kf.unknowns["head.weight"].mean, resumed.unknowns["head.weight"].mean)


def test_the_command_line_writes_each_entry(path, tmp_path):
    model, _, data = CASES["matrix"]()
    pf.save(model, path)
    log = pd.DataFrame(data["z"], columns=["a", "b"])
    log.to_csv(tmp_path / "log.csv", index=False)
    expected = pf.filter(model, **data).to_frame()
    assert list(expected)[4:7] == ["A[0,0]", "A[0,1]", "A[1,0]"]
    for source in (str(tmp_path / "log.csv"), "-"):
        words = ["run", str(path), source, "--z", "a,b"]
        result = CliRunner().invoke(command, words, input=log.to_csv(index=False), catch_exceptions=False)
        close(pd.read_csv(io.StringIO(result.stdout))[list(expected)], expected)


class Tied(nn.Module):
    """One matrix used as it is and transposed, one gain for both states, a masked layer, and constants."""

    def __init__(self):
        super().__init__()
        self.W, self.gain = nn.Parameter(0.5 * torch.randn(3, 2)), nn.Parameter(torch.tensor(0.7))
        self.first, self.second = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))  # equal, and not tied
        self.sparse = nn.Parameter(0.1 * torch.randn(2, 2))
        self.frozen = nn.Parameter(torch.rand(2), requires_grad=False)
        self.register_buffer("mixing", torch.randn(2, 2))
        self.double()

    def forward(self, x):
        curved = torch.tanh((x + self.first) @ self.W.T) @ self.W + self.second
        return self.gain * x + 0.1 * curved @ self.mixing + (self.frozen * x) @ self.sparse.tril()


def test_fitting_a_loaded_model_moves_what_fitting_the_original_moves(path):
    model = pf.StateSpaceModel(Tied(), np.eye(2), **NOISES)
    loaded = reloaded(reloaded(model, path), path)
    assert count(loaded) == 6 + 1 + 2 + 2 + 3
    histories = [pf.fit(each, readings(2), learn="f", optimiser="adam", epochs=3) for each in (model, loaded)]
    assert histories[0][-1] > histories[0][0] + 0.1
    close(*histories, 1e-6)
    close(pf.filter(reloaded(loaded, path), readings(2)).mean, pf.filter(model, readings(2)).mean, 1e-5, 1e-7)


def test_weights_stay_tied_across_substeps_sensors_and_ways_of_calling(path):
    net = mlp(2, 3, 2).requires_grad_(False)
    f = pf.Continuous(lambda x, u=None: net(x) if u is None else net(x) + u)
    model = pf.StateSpaceModel(f, {"a": net, "b": lambda x: 2 * net(x)}, **NOISES)
    assert count(reloaded(model, path, u=[0.0])) == count(net)


def test_a_network_without_weights_says_so(path):
    loaded = reloaded(pf.StateSpaceModel(lambda x: x @ tensor([[0.9, 0.1], [0.2, 0.7]]), np.eye(2), **NOISES), path)
    with pytest.raises(ValueError, match="f has no weights to learn"):
        pf.fit(loaded, readings(2), learn="f")


def test_the_last_layer_of_a_loaded_model_can_be_unknown(path):
    net = Stepping(2, 2)
    model = pf.StateSpaceModel(pf.Recurrent(net), np.eye(2), **NOISES)
    loaded = reloaded(model, path)
    for each in (model, loaded):
        layer = list(each.f.parameters())[-2:]
        each.unknowns = {name: pf.Unknown(weight, P0=0.1) for name, weight in zip("Wb", layer, strict=True)}
    expected = joined(pf.filter(model, readings(2)))
    for each in (loaded, reloaded(loaded, path)):
        close(joined(pf.filter(each, readings(2))), expected)


def test_a_file_that_lists_no_weights_offers_its_dense_maps(path):
    W = torch.randn(3, 2).double()
    model = pf.StateSpaceModel(lambda x: x.cumsum(-1) + 0.1 * torch.tanh(x @ W.T) @ W, np.eye(2), **NOISES)
    pf.save(model, path)
    loaded = edited(path, lambda saved, _: msgspec.structs.force_setattr(saved, "weights", None))
    (weight,) = loaded.parameters()
    weight *= 2
    W *= 2
    close(loaded.f(tensor([0.3, 0.4])), model.f(tensor([0.3, 0.4])))


def test_a_file_of_version_1_is_fitted_and_saved_again(path):
    loaded = pf.load(FIXTURES / "model_v1.safetensors").model
    data = {"u": inputs(), "dt": 0.1}
    data["z"] = pf.simulate(loaded, **data, seed=0).z
    history = pf.fit(loaded, **data, learn="h", optimiser="adam", epochs=2)
    again = reloaded(loaded, path)
    assert history.max() > history[0] and count(again) == count(loaded) == 1
    close(pf.filter(again, **data).log_likelihood, history.max(), 1e-4)


@pytest.mark.parametrize("source", [-2, 10**9, 0])
def test_sources_that_do_not_fit_are_refused(source, path):
    pf.save(pf.StateSpaceModel(Tied(), np.eye(2), **NOISES), path)

    def edit(saved, arrays):
        arrays[next(each.sources for each in saved.weights if each.sources)].flat[-1] = source

    with pytest.raises(ValueError, match=r"must be fixed, free, or a copy|differs from its sources"):
        edited(path, edit)
