"""Learn a model from logs: `fit` through the filter from readings, and `train` directly from recorded states."""

from .fitting import fit
from .training import train

__all__ = ["fit", "train"]
