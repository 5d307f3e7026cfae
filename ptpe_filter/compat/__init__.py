"""Classes that take the place of filterpy's, and run PTPE on PyTorch callbacks. They do not need filterpy."""

from .extended import ExtendedKalmanFilter
from .unscented import UnscentedKalmanFilter

__all__ = ["ExtendedKalmanFilter", "UnscentedKalmanFilter"]
