"""The examples run as a user runs them, and their readers, downloads and scores are right."""

import hashlib
import importlib
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.io import savemat

from tests.support import ROOT

needs_recordings = pytest.mark.skipif(
    not os.environ.get("PTPE_FILTER_DATA"), reason="PTPE_FILTER_DATA does not name a folder of recordings"
)


@pytest.fixture
def example_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.fixture
def recordings(example_module):
    return example_module("recordings")


def run_example(name, folder):
    """Run an example from `folder` on a copy of its saved weights, and return its table's rows by method."""
    weights = shutil.copy(ROOT / "data" / f"{name}.npz", folder)
    command = [sys.executable, ROOT / "examples" / f"{name}.py", "--weights", weights, "--plot", "plots/plot.png"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    assert all(word in result.stdout for word in ("Loaded", "engine", "Data:"))
    assert (folder / "plots" / "plot.png").read_bytes().startswith(b"\x89PNG")

    rows = [line.split() for line in result.stdout.splitlines() if line.startswith(("PTPE ", "EKF ", "UKF "))]
    return [SimpleNamespace(rmse=float(row[1]), coverage=float(row[-2].rstrip("%"))) for row in rows]


def test_laser_nearly_halves_the_noise_and_beats_both_rivals(tmp_path):
    ptpe, ekf, ukf = run_example("laser", tmp_path)
    assert ptpe.rmse < min(14, ekf.rmse, ukf.rmse)
    assert 92 < ptpe.coverage < 98


def test_lorenz_stays_on_track_where_the_ekf_is_overconfident(tmp_path):
    ptpe, ekf, ukf = run_example("lorenz", tmp_path)
    assert ptpe.rmse < min(0.5 * ekf.rmse, 1.25 * ukf.rmse)
    assert ptpe.coverage > 78
    assert ekf.coverage < 30


@needs_recordings
def test_double_pendulum_is_tracked_with_honest_bands(tmp_path):
    ptpe, ekf, _ = run_example("double_pendulum", tmp_path)
    assert ptpe.rmse < min(0.35, ekf.rmse)
    assert 92 < ptpe.coverage < 99


@needs_recordings
def test_bluetooth_tracks_within_two_metres(tmp_path):
    ptpe, _, _ = run_example("bluetooth", tmp_path)
    assert ptpe.rmse < 2
    assert ptpe.coverage > 82


def test_weights_are_trained_when_absent_or_asked_for_and_otherwise_loaded(example_module, tmp_path):
    training = example_module("training")

    def fitted_bias(target, train):
        net = torch.nn.Linear(1, 1)
        options = SimpleNamespace(weights=tmp_path / "new" / "weights", train=train)
        training.load_or_train(net, lambda: (net.bias - target).square().sum(), options, steps=200, rate=0.1)
        return net.bias.item()

    first = fitted_bias(1.0, train=False)
    assert first == pytest.approx(1.0, abs=0.01)
    assert fitted_bias(-1.0, train=False) == first
    assert fitted_bias(-1.0, train=True) == pytest.approx(-1.0, abs=0.01)


def test_scores_skip_unknown_truth_and_use_the_whole_ellipsoid(example_module):
    reporting = example_module("reporting")
    cov = np.array([[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]])
    track = SimpleNamespace(mean=np.zeros((1, 3, 3)), cov=np.broadcast_to(cov, (1, 3, 3, 3)))
    truth = np.array([[[1, 1], [1, -1], [np.nan, np.nan]]])  # along the correlation, across it, unknown
    assert reporting.coverage(track, truth) == 0.5
    assert reporting.rmse(track, truth, [0, 1]) == (1, 1)


@pytest.fixture
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PTPE_FILTER_DATA", str(tmp_path))
    (tmp_path / "bluetooth").mkdir()
    (tmp_path / "double_pendulum").mkdir()
    return tmp_path


def test_pendulum_pieces_come_in_order_with_angles_from_hanging(recordings, data_folder):
    cells = np.empty((3, 1), object)
    for i in range(3):
        cells[i, 0] = np.tile([[np.pi + i], [np.pi - i], [5.0], [6.0]], 7 + i)
    path = data_folder / "double_pendulum" / "DoublePendulumDataForParameterEstimation.mat"
    savemat(path, {"Y_id": cells[:2], "Y_vad": cells[2:]})

    pieces = recordings.pendulum_pieces()
    assert [piece.shape for piece in pieces] == [(7, 4), (8, 4), (9, 4)]
    np.testing.assert_allclose(pieces[2][-1], [2, -2, 5, 6])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_bluetooth_packets_are_binned_with_gaps_as_nan_and_impossible_ones_dropped(recordings, data_folder, newline):
    devices = 'Dongles:{"00000000000b": [[1, 2, 3], 0, "b"], "000000000007": [[4, 5, 6], 0, "a"]}\nBeacons:{}\n'
    (data_folder / "bluetooth" / "tetam.dev").write_text(devices, newline=newline)
    packets = [
        "100.2,00000000000b,beacon,-70,0.2,9,1.8,0",
        "100.0,00000000000b,beacon,-60,0.0,9,1.8,0",  # out of order
        "100.4,000000000007,beacon,42,0.4,9,1.8,0",  # impossible
        "102.9,000000000007,beacon,-80,2.9,9,1.8,0",
    ]
    (data_folder / "bluetooth" / "walk_all_sensors.mbd").write_text("\n".join(packets), newline=newline)

    receivers = recordings.bluetooth_receivers()
    positions, rssi = recordings.bluetooth_walk("walk", receivers, step=1.0)
    assert receivers == {"00000000000b": [1, 2], "000000000007": [4, 5]}
    np.testing.assert_allclose(positions, [[0.5, 9], [1.5, 9], [2.5, 9]])
    np.testing.assert_array_equal(rssi, [[-65, np.nan], [np.nan, np.nan], [np.nan, -80]])


def test_a_file_missing_from_the_data_folder_is_named_with_its_address(recordings, data_folder):
    with pytest.raises(SystemExit, match=r"https://\S+/cnf/tetam\.dev") as stop:
        recordings.fetch("bluetooth/tetam.dev")
    assert str(data_folder / "bluetooth" / "tetam.dev") in str(stop.value)


@pytest.fixture
def mirror(recordings, tmp_path, monkeypatch):
    """A loopback server in place of the real host, with one file, and an empty cache."""
    served = tmp_path / "host" / recordings.BLUETOOTH / "cnf" / "tetam.dev"
    served.parent.mkdir(parents=True)
    served.write_bytes(b"genuine")
    checksums = tmp_path / "checksums"
    checksums.write_text(f"{hashlib.sha256(b'genuine').hexdigest()}  bluetooth/tetam.dev\n")

    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "host")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.delenv("PTPE_FILTER_DATA", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(recordings, "HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(recordings, "CHECKSUMS", checksums)
        monkeypatch.setattr(recordings.pooch, "os_cache", lambda _: tmp_path / "cache")
        yield SimpleNamespace(server=server, served=served, cached=tmp_path / "cache" / "bluetooth" / "tetam.dev")
        server.shutdown()


def test_a_recording_is_downloaded_once(recordings, mirror):
    assert recordings.fetch("bluetooth/tetam.dev").read_bytes() == b"genuine"
    mirror.served.unlink()
    assert recordings.fetch("bluetooth/tetam.dev").read_bytes() == b"genuine"


@pytest.mark.parametrize("fault", ["missing", "altered", "offline"])
def test_a_failed_download_says_which_file_to_put_where(recordings, mirror, fault):
    if fault == "missing":
        mirror.served.unlink()
    elif fault == "altered":
        mirror.served.write_bytes(b"altered")
    else:
        mirror.server.shutdown()
        mirror.server.server_close()

    with pytest.raises(SystemExit, match=r"Save\s+http://\S+/cnf/tetam\.dev\s+as") as stop:
        recordings.fetch("bluetooth/tetam.dev")
    assert str(mirror.cached) in str(stop.value)
    assert not mirror.cached.exists()

    mirror.cached.write_bytes(b"genuine")  # doing as the message says is enough
    assert recordings.fetch("bluetooth/tetam.dev") == mirror.cached


def test_every_walk_of_the_bluetooth_example_is_pinned_and_used_once(recordings, example_module):
    example = example_module("bluetooth")
    used = [f"bluetooth/{walk}_all_sensors.mbd" for walk in example.TRAINING + example.CALIBRATION + example.TEST]
    assert sorted(used) == sorted(word for word in recordings.CHECKSUMS.read_text().split() if word.endswith(".mbd"))
