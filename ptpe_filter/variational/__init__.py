"""Deterministic variational inference: networks with Gaussian weights, which know where they are in doubt."""

from .network import Network
from .training import train

__all__ = ["Network", "train"]
