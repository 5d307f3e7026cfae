"""Look ahead, draw data from a model, and judge whether a filter can be trusted."""

from .comparison import compare
from .description import summary
from .diagnosis import Diagnosis, diagnose
from .forecasting import forecast, simulate

__all__ = ["Diagnosis", "compare", "diagnose", "forecast", "simulate", "summary"]
