"""One track's arrays and factors in NumPy. LAPACK takes ordinary cases, and the core's `linalg` delicate ones."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg import lapack

from .. import linalg
from ..arrays import Kind, as_covariance, as_tensor, require_finite

ROUNDING = linalg.rounding(torch.empty(0, dtype=torch.float64))
_FLOAT = np.dtype(np.float64)


def as_array(value: Any, name: str) -> np.ndarray:
    """In float64. It may share the caller's memory."""
    if type(value) is np.ndarray and value.dtype is _FLOAT:
        return value
    if isinstance(value, float):
        return np.array(value)
    return as_tensor(value, name).detach().to("cpu", torch.float64).numpy()


def every(flags: np.ndarray) -> bool:
    """`flags.all()`, several times quicker on small arrays."""
    return b"\0" not in flags.tobytes()


def is_finite(array: np.ndarray) -> bool:
    return every(np.isfinite(array))


def finite(array: np.ndarray, name: str, *, missing: bool = False) -> np.ndarray:
    if not is_finite(array):
        require_finite(torch.tensor(array), name, missing=missing)
    return array


def as_vector(value: Any, name: str, size: int | None = None) -> np.ndarray:
    """A number, a row or a column, as (size,)."""
    array = as_array(value, name)
    if array.size != max(array.shape, default=1) or array.size != (size or array.size) or not array.size:
        raise ValueError(f"{name} must have shape ({size or 'm'},) or ({size or 'm'}, 1), got {array.shape}")
    return array.ravel()


def as_matrix(value: Any, name: str, rows: int, columns: int) -> np.ndarray:
    matrix = as_array(value, name)
    if matrix.shape != (rows, columns) and not (
        matrix.ndim < 2 and matrix.size == rows * columns == max(rows, columns)
    ):
        raise ValueError(f"{name} must have shape ({rows}, {columns}), got {matrix.shape}")
    return finite(matrix, name).reshape(rows, columns)


def factor(cov: np.ndarray) -> np.ndarray:
    """Some factor (n, rank) of `cov`, whatever the units of its variables."""
    root, failed = lapack.dpotrf(cov, lower=True)
    variances = cov.diagonal()
    if not failed and every(root.diagonal() ** 2 > ROUNDING**0.5 * variances):
        return root
    scale = np.sqrt(np.maximum(variances, 0))
    divisor = np.where(scale > 0, scale, np.inf)
    root, order, rank, _ = lapack.dpstrf(cov / divisor / divisor[:, None], tol=ROUNDING, lower=True)
    return (root * _lower_ones(len(cov)))[np.argsort(order), :rank] * scale[:, None]


class Covariance(NamedTuple):
    matrix: np.ndarray
    root: np.ndarray  # (n, rank)


def covariance(value: Any, name: str, size: int) -> Covariance:
    """A checked scalar, diagonal or matrix. One that was seen lately costs only a look-up."""
    array = as_array(value, name)
    return (_checked if array.size <= 4096 else _checked.__wrapped__)(array.tobytes(), array.shape, name, size)


@functools.lru_cache(maxsize=64)
def _checked(content: bytes, shape: tuple[int, ...], name: str, size: int) -> Covariance:
    if shape not in ((), (size,), (size, size)):
        raise ValueError(f"{name} must be a scalar or have shape ({size},) or ({size}, {size}), got {shape}")
    given = finite(np.frombuffer(content).reshape(shape), name)
    matrix = given if given.ndim == 2 else np.eye(size) * given
    root = factor(matrix)
    scale = np.sqrt(np.abs(matrix.diagonal()))
    if (np.abs(root @ root.T - matrix) > 1e-9 * scale * scale[:, None]).any():  # the core judges it, and says why
        matrix = as_covariance(given, size, name, Kind(True)).numpy()
        root = factor(matrix)
    return Covariance(matrix, root)


@functools.cache
def _lower_ones(size: int) -> np.ndarray:
    return np.tri(size)


def triangularise(rows: np.ndarray, readings: int = 0, floor: np.ndarray | None = None) -> np.ndarray:
    """As `linalg.triangularise`, for one matrix."""
    count = len(rows)
    if floor is None and rows.shape[1] >= count:
        root = lapack.dgeqrf(rows.T)[0][:count].T * _lower_ones(count)
        root *= np.sign(root.diagonal())
        if every(ROUNDING**0.3 * np.abs(root) < root.diagonal()[:, None]):
            return root
    least = None if floor is None else torch.tensor(floor, device="cpu")[None]
    return linalg.triangularise(torch.tensor(rows, device="cpu")[None], readings, least)[0].numpy()


def lower_factor(value: Any, name: str, size: int) -> np.ndarray:
    """The lower-triangular factor of a covariance that the user gave."""
    root = covariance(value, name, size).root
    return root if root.shape[1] == size and not np.count_nonzero(np.triu(root, 1)) else triangularise(root)


def inverse_lower(root: np.ndarray) -> np.ndarray:
    """As `linalg.inverse_lower`, for one matrix."""
    inverse, singular = lapack.dtrtri(root, lower=True)
    return linalg.inverse_lower(torch.tensor(root, device="cpu")).numpy() if singular else inverse
