"""A Kalman filter for learned models: closed-form moments through your own PyTorch network."""

import importlib
from typing import Any

from .capture.elementwise import elementwise
from .errors import FallbackWarning
from .estimation.belief import Belief
from .estimation.dynamics import NARX, Continuous, Recurrent
from .estimation.model import StateSpaceModel
from .estimation.online import KalmanFilter
from .estimation.sequences import filter, smooth
from .estimation.timeline import align
from .estimation.track import Track
from .propagation import Moments, Transform, propagate
from .summary import summary
from .transforms.methods import PTPE, UKF, MonteCarlo

__all__ = [
    "NARX",
    "PTPE",
    "UKF",
    "Belief",
    "Continuous",
    "FallbackWarning",
    "KalmanFilter",
    "Moments",
    "MonteCarlo",
    "Recurrent",
    "StateSpaceModel",
    "Track",
    "Transform",
    "align",
    "elementwise",
    "filter",
    "propagate",
    "smooth",
    "summary",
]

# Imported at first use, since they need heavier libraries.
_LATE = {
    "from_onnx": "onnx",
    "fit": "learning",
    "train": "learning",
    "forecast": "diagnostics",
    "simulate": "diagnostics",
    "diagnose": "diagnostics",
    "compare": "diagnostics",
    "save": "files",
    "load": "files",
    "export_c": "export",
    "run_logs": "fleet",
}


def __getattr__(name: str) -> Any:
    if name in ("compat", "plot"):
        return importlib.import_module(f".{name}", __name__)
    if name in _LATE:
        return getattr(importlib.import_module(f".{_LATE[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
