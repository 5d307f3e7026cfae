"""Learn a model from logs: `train` from recorded states, `identify` from outputs, and `fit` through the filter."""

from .fitting import fit
from .identification import identify
from .training import train
from .uncertainty import standard_errors

__all__ = ["fit", "identify", "standard_errors", "train"]
