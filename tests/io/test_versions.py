"""Files of every format version open whole, and a checkpoint that does not fit together is refused."""

import json

import msgspec
import numpy as np
import pytest
import safetensors
import torch
from numpy.testing import assert_allclose

import ptpe_filter as pf
from ptpe_filter.filters.online import checkpoint_of
from ptpe_filter.io.files import container, schema
from tests.io.checkpoint_cases import CASES, FOLDER, go_on, state_of
from tests.support import FIXTURES

every_version = pytest.mark.parametrize("version", range(1, schema.VERSION + 1))
every_case = pytest.mark.parametrize("name", CASES)


def fixture(version, name):
    return FOLDER / f"v{version}_{name}.safetensors"


def recorded(version, name):
    return json.loads((FOLDER / f"v{version}.json").read_text())[name]


def assert_close(found, expected, tolerance):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_close(found[key], value, tolerance)
    elif expected is None:
        assert found is None
    else:
        assert np.shape(found) == np.shape(expected)
        assert_allclose(np.array(found, float), np.array(expected, float), rtol=tolerance, atol=tolerance)


@every_version
@every_case
def test_a_checkpoint_opens_as_it_was_saved_and_goes_on_as_its_release_did(version, name):
    with safetensors.safe_open(fixture(version, name), "np") as file:
        assert json.loads(file.metadata()["ptpe_filter"])["version"] == version
    kf, expected = pf.load(fixture(version, name)), recorded(version, name)
    saved, options = checkpoint_of(kf), {"engine": "auto", "lag": 0} | CASES[name][1]
    assert saved.lag == options.pop("lag") and type(saved.options.method).__name__.lower() == options.pop(
        "method", "ptpe"
    )
    assert {key: getattr(saved.options, key) for key in options} == options
    tolerance = 1e-5 if saved.kind.dtype == torch.float32 else 1e-9
    assert_close(state_of(kf), expected["saved"], tolerance)
    # How mixtures split and how both of these smooth is no part of the format, and differs between releases. So their
    # later results are held only to a twentieth of a standard deviation, which is about 0.2.
    is_heuristic = "components" in options or "iterations" in options
    assert_close(go_on(kf, name), expected["later"], 0.01 if is_heuristic else tolerance)


@every_case
def test_a_first_version_checkpoint_is_saved_again_without_loss(name, tmp_path):
    kf = pf.load(fixture(1, name))
    pf.save(kf, tmp_path / "again")
    again = pf.load(tmp_path / "again")
    np.testing.assert_equal(state_of(again), state_of(kf))
    np.testing.assert_equal(go_on(again, name), go_on(kf, name))


def test_what_the_first_version_did_not_keep_is_unknown_until_the_next_update():
    kf = pf.load(fixture(1, "lag_and_gate"))
    assert kf.rejected and kf.innovation is None and kf.innovation_cov is None and np.isnan(kf.nis)
    kf.update(0.3)
    assert kf.nis == pytest.approx(kf.innovation[0] ** 2 / kf.innovation_cov[0, 0])


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_bell_in_the_spelling_of_the_first_version_regains_its_tail(engine):
    """The file holds x ↦ exp(−x²)."""
    track = pf.filter(pf.load(FIXTURES / "bell_v1.safetensors"), [[np.nan]], start=pf.Belief([8.0], 0), engine=engine)
    assert_allclose(track.mean, [[np.exp(-64)]], rtol=1e-12)


def test_each_version_is_read_by_its_own_rules(tmp_path):
    for version, other in ((1, 2), (2, 1)):
        content = fixture(version, "batch").read_bytes()
        (tmp_path / "file").write_bytes(content.replace(b'version\\":%d' % version, b'version\\":%d' % other))
        with pytest.raises(ValueError, match="its description is invalid"):
            pf.load(tmp_path / "file")


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("components", lambda f: f["belief"].pop("weights"), "a mixture exactly if there are components"),
        ("components", lambda f: f.update(components=5), "must have 5 or 15 weights"),
        ("components_split", lambda f: f["belief"].update(factored=True), "must be lower triangular"),
        ("batch", lambda f: f["past"][0]["before"].update(packed=f["u"]), r"must have shape \(3, 3, 2\)"),
        ("batch", lambda f: f.update(lag=1), "more steps than lag=1"),
        ("batch", lambda f: f.update(lag=-1), "lag must be from 0"),
        ("batch", lambda f: f["past"][1]["calls"].reverse(), "one predict and then its updates"),
        ("batch", lambda f: f["past"][1]["calls"].clear(), "description is invalid"),
        ("batch", lambda f: f["reports"].clear(), "has no report"),
        ("batch", lambda f: f["reports"][""].pop("innovation"), "go together"),
        ("batch", lambda f: f["reports"][""].update(innovation=f["u"]), "must have the shapes"),
        ("batch", lambda f: f["reports"][""].update(nis=f["u"]), "nis has the leading axes"),
        ("batch", lambda f: f.update(dt=f["u"]), "dt must not be negative"),
        ("sensors", lambda f: f["reports"].update(gps={}), "unknown sensor 'gps'"),
        ("sensors", lambda f: f["past"][0]["calls"][1].update(sensor="gps"), "unknown sensor 'gps'"),
        ("sensors", lambda f: f["past"][0]["calls"][1].update(h=f["u"]), "an h of its own"),
    ],
)
def test_an_inconsistent_checkpoint_with_a_correct_checksum_is_refused(name, edit, message, tmp_path):
    description, tensors = container.read(fixture(2, name))
    edited = json.loads(msgspec.json.encode(description))
    edit(edited["filter"])
    (tmp_path / "file").write_bytes(container.encode(edited, tensors.arrays))
    with pytest.raises(ValueError, match=f"cannot be loaded: .*{message}"):
        pf.load(tmp_path / "file")


@pytest.mark.parametrize("name", [name for name, (_, options, _) in CASES.items() if options.get("lag")])
def test_a_version_1_checkpoint_smooths_as_its_release_did_after_the_model_has_changed(name):
    kf = pf.load(fixture(1, name))
    kf.model.Q = 50.0
    tolerance = 1e-5 if checkpoint_of(kf).kind.dtype == torch.float32 else 1e-9
    assert_close(np.array(kf.smoothed().mean.tolist()), recorded(1, name)["later"]["smoothed"], tolerance)


@pytest.mark.parametrize("name", [name for name, (_, options, _) in CASES.items() if options.get("lag")])
def test_links_that_are_written_today_smooth_as_the_steps_ran(name, tmp_path):
    kf, options = pf.load(fixture(schema.VERSION, name)), CASES[name][1]
    for _ in range(options["lag"] + 1):
        go_on(kf, name)
    expected = kf.smoothed().mean.tolist()
    kf.model.Q = 50.0
    pf.save(kf, tmp_path / "kf.safetensors")
    found = pf.load(tmp_path / "kf.safetensors").smoothed().mean.tolist()
    # Links take one pass, with each mixture as one Gaussian. That stays within a twentieth of a standard deviation.
    is_heuristic = "components" in options or "iterations" in options
    rounding = 1e-5 if checkpoint_of(kf).kind.dtype == torch.float32 else 1e-9
    assert_close(found, expected, 0.01 if is_heuristic else rounding)


def test_a_stored_filter_keeps_its_unknowns_its_weights_and_its_alarm():
    """x = gain u + offset, read with a variance of 0.25 in all. It was saved after four readings of 2.5 at u = 1, and
    then eight wild ones at u = 0. The gain began as N(1, 4), and the offset is 0.5.
    """
    kf, precision = pf.load(FIXTURES / "adaptive_v2.safetensors"), 1 / 4 + 4 / 0.25
    assert_allclose(kf.unknowns["gain"].mean, [(1 / 4 + 4 * 2 / 0.25) / precision])
    assert_allclose(kf.unknowns["gain"].std, [precision**-0.5])
    assert kf.changed_at == 4
    pf.fit(kf.model, np.full((9, 1), 3.0), np.zeros((9, 1)), learn="f")
    assert_allclose(pf.forecast(kf.model, u=[[0.0]]).mean, [[3]], rtol=1e-3)
