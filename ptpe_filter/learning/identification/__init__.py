"""A state-space model from inputs and outputs alone."""

from .interface import identify

__all__ = ["identify"]
