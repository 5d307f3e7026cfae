"""Learn a model from logs: `fit` through the filter from readings, and `train` directly from recorded states."""

from .fitting import fit
from .training import train
from .uncertainty import standard_errors

__all__ = ["fit", "standard_errors", "train"]
