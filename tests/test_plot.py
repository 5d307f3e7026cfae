"""What the plots draw, read back from their artists."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ptpe_filter as pf

NAMES = [r"$\frac{$ cost", "_speed"]


@pytest.fixture(autouse=True)
def headless():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture
def model():
    return pf.StateSpaceModel([[1, 1], [0, 1]], [[1, 0]], Q=0.1, R=1, x0=[0, 0], P0=1, state_names=NAMES)


@pytest.fixture
def z():
    return np.random.default_rng(0).normal(np.arange(40.0), size=(3, 40))[..., None]


def test_bands_are_the_normal_quantiles_of_the_chosen_track(model, z):
    track = pf.filter(model, torch.tensor(z))
    (ax,) = pf.plot.states(track, states=["_speed"], index=2, t=0.5 * np.arange(40), probability=0.9).axes
    assert_allclose(ax.lines[0].get_ydata(), track.mean[2, :, 1])
    corners = ax.collections[0].get_paths()[0].vertices
    heights = corners[corners[:, 0] == 5.0, 1]
    assert_allclose(
        sorted(heights), track.mean[2, 10, 1] + torch.tensor([-1, 1]) * 1.644854 * track.std[2, 10, 1], 1e-5
    )


def test_an_ellipse_is_a_contour_of_the_gaussian(model, z):
    track = pf.filter(model, [z[0, :25], z[1]])
    (ax,) = pf.plot.ellipses(track, (1, 0), index=0, every=10).axes
    assert len(ax.patches) == 3
    angles = np.linspace(0, 6, 7)
    rim = ax.patches[0].get_patch_transform().transform(np.column_stack([np.cos(angles), np.sin(angles)]))
    offsets = rim[:, ::-1] - track.mean[0, 24]
    assert_allclose(np.sum(offsets @ np.linalg.inv(track.cov[0, 24]) * offsets, 1), -2 * np.log(0.05))


def test_innovations_outside_the_band_are_marked(model, z):
    z[0, -1] += 50
    track = pf.filter(model, z[0], readings=True)
    expected = (z[0] - track.z_mean)[:, 0] / np.sqrt(track.z_cov[:, 0, 0])
    _, inside, outside = pf.plot.innovations(pf.diagnose(model, z[0], blame=False)).axes[0].lines
    assert_allclose(inside.get_ydata(), np.where(abs(expected) < 1.96, expected, np.nan))
    assert outside.get_ydata()[-1] == pytest.approx(expected[-1])


def test_names_are_drawn_as_typed_and_layers_share_a_legend(model, z):
    figure = pf.plot.states(pf.filter(model, z[0]), label="_$x^{$", truth=np.zeros((40, 2)))
    assert pf.plot.states(pf.smooth(model, z[0]), label="smoothed", axes=figure.axes) is figure
    assert [ax.get_ylabel() for ax in figure.axes] == NAMES
    legend = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert legend == ["_$x^{$, 95% band", "truth", "smoothed, 95% band"]

    named = pf.StateSpaceModel(np.eye(1), {NAMES[0]: np.eye(1)}, Q=1, R=1, x0=[0], P0=1)
    diagnosis = pf.diagnose(named, {NAMES[0]: z[0]}, blame=False)
    for drawn in (figure, pf.plot.ellipses(pf.filter(model, z[0])), pf.plot.innovations(diagnosis)):
        drawn.savefig(io.BytesIO(), dpi=30)  # broken mathtext would raise here


def test_a_vague_start_does_not_set_the_scale_and_dates_serve_as_times(model, z):
    model.P0 = 1e12
    days = np.datetime64("2020-01-01") + np.arange(40)
    low, high = pf.plot.states(pf.filter(model, z[0] + 500), t=days).axes[0].get_ylim()
    assert 480 < low < 500 < 539 < high < 560
    assert np.ptp(pf.plot.states(pf.filter(model, z[0]), t=days).axes[1].get_ylim()) < 20


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"index": None}, r"index must choose one of the tracks, of shape \(3,\)"),
        ({"index": 3}, "index must choose"),
        ({"states": ["height"]}, "got 'height'"),
        ({"t": [1, 2]}, r"t must have shape \(40,\)"),
        ({"probability": 95}, "probability"),
        ({"truth": np.zeros((40, 3))}, "truth must have shape"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_figure(model, z, given, message):
    with pytest.raises(ValueError, match=message):
        pf.plot.states(pf.filter(model, z), **{"index": 0} | given)
    assert not plt.get_fignums()


def test_readings_are_drawn_on_the_state_that_they_measure(model, z):
    runs = [z[0, :25], z[1]]
    track = pf.filter(model, runs)
    for given in (runs, [run[:, 0] for run in runs]):
        speed, cost = pf.plot.states(track, readings={NAMES[0]: given}, states=[1, 0], index=0).axes
        assert_allclose(cost.lines[-1].get_ydata(), np.append(z[0, :25], np.full(15, np.nan)))
        assert len(speed.lines) == 1
        assert speed.get_legend().get_texts()[-1].get_text() == "readings"
    (ax,) = pf.plot.states(pf.filter(model, z), readings={0: z[..., 0]}, states=[0], index=2).axes
    assert_allclose(ax.lines[-1].get_ydata(), z[2, :, 0])
    with pytest.raises(TypeError, match="readings must say which state each measures"):
        pf.plot.states(track, readings=z, index=0)
    with pytest.raises(ValueError, match=r"readings\[0\] must have shape \(2, 40, 1\)"):
        pf.plot.states(track, readings={0: np.zeros((40, 2))}, index=0)


def test_a_free_run_sees_no_reading_after_its_lead():
    rng = np.random.default_rng(0)
    z, u = rng.normal(size=(2, 2, 30, 1))
    model = pf.StateSpaceModel(lambda x, u: 0.5 * x + u, 1, Q=1, R=0, x0=[0], P0=1, measurement_angles=[0])
    z[1, 20] = np.nan
    expected = [z[1, 4, 0]]  # an exact sensor sets the state
    for push in u[1, 5:25, 0]:
        expected.append(0.5 * expected[-1] + push)
    z[1, 10:] += 2 * np.pi
    errors = np.angle(np.exp(1j * (z[1, 5:25, 0] - expected[1:])))
    (ax,) = pf.plot.free_run(model, [z[0], z[1, :25]], [u[0], u[1, :25]], index=1).axes
    run, measured = ax.lines
    assert_allclose(run.get_xydata(), np.column_stack([np.arange(5, 25), expected[1:]]))
    assert_allclose(measured.get_ydata(), z[1, :25, 0])
    assert ax.get_title("right") == f"RMS error {np.sqrt(np.nanmean(errors**2)):.3g}"
    with pytest.raises(ValueError, match="lead"):
        pf.plot.free_run(model, z[0], u[0], lead=30)


def test_a_change_is_marked_among_the_innovations():
    z = np.random.default_rng(0).normal(size=200) + 4 * (np.arange(200) >= 120)
    diagnosis = pf.diagnose(pf.StateSpaceModel(0, 1, Q=0.5, R=0.5, x0=[0], P0=1), z, blame=False)
    (ax,) = pf.plot.innovations(diagnosis, t=np.arange(200) / 2).axes
    assert list(ax.lines[-1].get_xdata()) == [60, 60]


def test_an_unknown_is_drawn_on_request():
    gains = torch.tensor([0.5, 2.0], dtype=torch.float64)
    model = pf.StateSpaceModel(
        lambda x: gains[0] * x + gains[1], 1, Q=1, R=1, x0=0, P0=1, unknowns={"k": pf.Unknown(gains, 1)}
    )
    track = pf.filter(model, np.random.randn(3, 9, 1))
    assert len(pf.plot.states(track, index=1).axes) == 1
    _, ax = pf.plot.states(track, states=["x0", "k[1]"], truth=track.mean, index=1).axes
    assert ax.get_ylabel() == "k[1]"
    assert_allclose(ax.lines[0].get_ydata(), track.unknowns["k"].mean[1, :, 1])
