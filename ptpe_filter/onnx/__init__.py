"""An ONNX file as a model's `f` or `h`."""

import os
from collections.abc import Mapping

import torch
from torch import nn

from ..dynamics import Recurrent
from .network import Network
from .roles import assign_roles

__all__ = ["from_onnx"]


def from_onnx(
    path: str | os.PathLike[str],
    *,
    x: str | None = None,
    u: str | None = None,
    output: str | None = None,
    state: Mapping[str, str] | None = None,
) -> nn.Module:
    """Read a network from an ONNX file, as a module of ordinary PyTorch operations.

    The module maps `x` (..., n), then `u` (..., k) and `dt` if the graph has them, to (..., m), whatever axes the file
    declares. A graph with state inputs and outputs comes as `Recurrent`, starting from zeros. The keywords name the
    graph's inputs and outputs, and are needed only where the file leaves their roles in doubt.

    Args:
        path: The file. Any external weights must lie in its folder.
        x: The input that takes the filter's state.
        u: The input that takes the known input.
        output: The output to return.
        state: For each input of hidden state, the output that holds its next value. `{}` says that there is none.
    """
    try:
        from .reading import read
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("onnx", "google"):
            raise
        raise ImportError("from_onnx needs the onnx extra: pip install 'ptpe_filter[onnx]'") from error
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}")
    try:
        with torch.inference_mode(False):
            file = read(path)
            network = Network(file, assign_roles(file, x, u, output, state)).eval()
    except ValueError as error:
        raise type(error)(f"{os.fspath(path)}: {error}") from error.__cause__
    hidden = tuple(torch.zeros(1, size) for size in network.hidden_sizes)
    return Recurrent(network, hidden) if hidden else network
