"""The filters in tests/fixtures/checkpoints, and what each did after it was saved.

To record those of a format version, run this file with a release that writes it: `python checkpoint_cases.py VERSION`.
So it uses only the public interface, and no randomness.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

import ptpe_filter as pf

FOLDER = Path(__file__).parents[1] / "fixtures" / "checkpoints"
_READINGS = (0.4, np.nan, 0.5, 9.0)  # the last is an outlier


def _drift(x, u):
    return 0.9 * x + 0.2 * torch.tanh(x.flip(-1) + u)


def _remembering(x, u, hidden):
    return _drift(x, u) + 0.1 * hidden, 0.5 * hidden + torch.tanh(x)


def _curved(x):
    return x[..., :1] + 0.3 * x[..., 1:] ** 2


def _model(f=_drift, h=_curved, **given):
    return pf.StateSpaceModel(f, h, **{"Q": 0.02, "R": 0.1, "x0": [0.3, -0.2], "P0": 0.2} | given)


def _sensors():
    return _model(h={"": [[0.0, 1.0]], "curved": _curved}, R={"": 0.2, "curved": 0.1})


def _tracks():
    return _model(x0=[[0.3, -0.2], [0.1, 0.4], [4.0, 0.0]])


# For each: its model, its options, and how many calls it has taken when it is saved, a predict and an update in turn.
CASES = {
    "lag_and_gate": (_model, {"lag": 2, "gate": 0.99}, 8),
    "sensors": (_sensors, {"lag": 2, "gate": 0.99, "method": "ekf"}, 8),
    "sensors_unread": (_sensors, {"gate": 0.99}, 1),
    "iterations": (_model, {"iterations": 3, "lag": 1}, 6),
    "components": (_model, {"components": 2, "lag": 2}, 6),
    "components_split": (_model, {"components": 2, "engine": "torch"}, 7),
    "batch": (_tracks, {"gate": 0.99, "lag": 2}, 6),
    "batch_unread": (_tracks, {}, 1),
    "batch_of_mixtures": (_tracks, {"components": 2, "iterations": 2}, 6),
    "recurrent": (lambda: _model(pf.Recurrent(_remembering, hidden=[0.1, -0.1])), {"lag": 3, "engine": "torch"}, 4),
    "float32": (lambda: _model(x0=torch.tensor([0.3, -0.2])), {"engine": "native", "lag": 1}, 4),
    "differentiable": (_model, {"differentiable": True, "lag": 1}, 4),
}


def _reading(kf, value):
    return {"curved": value, "": 0.1} if hasattr(kf.model.h, "keys") else value


def _listed(value):
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def state_of(kf):
    """As plain numbers."""
    fields = ("x", "P", "log_likelihood", "rejected", "nis", "innovation", "innovation_cov")
    return {field: _listed(getattr(kf, field)) for field in fields if hasattr(kf, field)}


def go_on(kf, name):
    """Take a late reading and one more step, and give the results."""
    results = {}
    if lag := CASES[name][1].get("lag"):
        results["smoothed"] = _listed(kf.smoothed().mean)
        kf.update(_reading(kf, 0.45), delay=min(lag, 2, CASES[name][2] // 2 - 1))
    kf.update(_reading(kf, 0.35))
    kf.predict([0.3, 0.1])
    return results | {"x": _listed(kf.x), "P": _listed(kf.P)}


def record(version):
    results = {}
    for name, (make, options, count) in CASES.items():
        kf = pf.KalmanFilter(make(), **options)
        for call in range(count):
            step, is_update = divmod(call, 2)
            if is_update:
                kf.update(_reading(kf, _READINGS[step]), R=0.3 if step == 2 else None)
            else:
                kf.predict([0.1 * step, -0.2])
        pf.save(kf, FOLDER / f"v{version}_{name}.safetensors")
        results[name] = {"saved": state_of(kf), "later": go_on(kf, name)}
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in results.items())
    (FOLDER / f"v{version}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(int(sys.argv[1]))
