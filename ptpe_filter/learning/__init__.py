"""Learn a model from logs: `train` from recorded states, `identify` from outputs, and `fit` through the filter."""

from .fitting import fit
from .identification import identify
from .training import train

__all__ = ["fit", "identify", "train"]
