# mypy: disable-error-code="no-untyped-def, assignment"
"""Products, Cholesky factors and triangular solves for many small matrices, each in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..fusion.dispatch import Kernel

_BLOCK = 256
_LARGEST = 64  # rows of a matrix that is held in registers
_HEIGHT = 4
# Of the products that the kernel takes: the inner size, and the work for a track. Larger ones fill cuBLAS's tiles.
_LONGEST, _MOST_MULTIPLICATIONS = 128, 2**16
_STRIDES = ["a_track", "a_row", "a_column", "b_track", "b_row", "b_column"]


@triton.jit(do_not_specialize=["tracks", *_STRIDES])
def _product(
    a, b, out, tracks, a_track, a_row, a_column, b_track, b_row, b_column,
    ROWS: tl.constexpr, INNER: tl.constexpr, COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One thread for HEIGHT entries of a column of the result, which share what it reads of `b`."""
    BANDS: tl.constexpr = (ROWS + HEIGHT - 1) // HEIGHT
    thread = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    track, row, column = thread // (BANDS * COLUMNS), thread // COLUMNS % BANDS * HEIGHT, thread % COLUMNS
    live = track < tracks
    left, right = a + track * a_track + row * a_row, b + track * b_track + column * b_column
    totals = ()
    for _ in tl.static_range(HEIGHT):
        totals += (tl.zeros([BLOCK], out.dtype.element_ty),)
    for _step in tl.range(INNER, loop_unroll_factor=4):
        shared, added, entry = tl.load(right, live, 0), (), left
        for i in tl.static_range(HEIGHT):
            added += (totals[i] + tl.load(entry, live & (row + i < ROWS), 0) * shared,)
            entry += a_row
        totals = added
        left += a_column
        right += b_row
    for i in tl.static_range(HEIGHT):
        tl.store(out + (track * ROWS + row + i) * COLUMNS + column, totals[i], live & (row + i < ROWS))


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    (tracks, rows, inner), columns = a.shape, b.shape[-1]
    out, height = a.new_empty(tracks, rows, columns), min(rows, _HEIGHT) if columns >= _HEIGHT else 1
    grid = (triton.cdiv(tracks * triton.cdiv(rows, height) * columns, _BLOCK),)
    _product[grid](a, b, out, tracks, *a.stride(), *b.stride(), rows, inner, columns, height, _BLOCK)
    return out


def _pair_up(a: Tensor, b: Tensor) -> bool:
    return a.ndim == b.ndim == 3 and b.shape[:2] == (len(a), a.shape[2])


def _product_fits(a: Tensor, b: Tensor) -> bool:
    return _pair_up(a, b) and a.shape[2] <= _LONGEST and a.shape[1] * a.shape[2] * b.shape[2] <= _MOST_MULTIPLICATIONS


@triton.jit(do_not_specialize=["tracks", *_STRIDES])
def _column_dots(
    a, b, out, tracks, a_track, a_row, a_column, b_track, b_row, b_column,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One thread for each column of each track."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    track, column = entry // COLUMNS, entry % COLUMNS
    left, right = a + track * a_track + column * a_column, b + track * b_track + column * b_column
    total = tl.zeros([BLOCK], out.dtype.element_ty)
    for _ in tl.range(ROWS, loop_unroll_factor=4):
        total += tl.load(left, track < tracks, 0) * tl.load(right, track < tracks, 0)
        left += a_row
        right += b_row
    tl.store(out + entry, total, track < tracks)


def _dot_columns(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(len(a), a.shape[2])
    _column_dots[(triton.cdiv(out.numel(), _BLOCK),)](a, b, out, len(a), *a.stride(), *b.stride(), *a.shape[1:], _BLOCK)
    return out


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.ndim == 3 and a.shape == b.shape


@triton.jit(do_not_specialize=["tracks", *_STRIDES[:3]])
def _symmetric(a, out, tracks, a_track, a_row, a_column, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """One thread for each entry."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    track, row, column = entry // (SIZE * SIZE), entry // SIZE % SIZE, entry % SIZE
    own = tl.load(a + track * a_track + row * a_row + column * a_column, track < tracks, 0)
    mirrored = tl.load(a + track * a_track + column * a_row + row * a_column, track < tracks, 0)
    tl.store(out + entry, (own + mirrored) * 0.5, track < tracks)


def _symmetrise(matrix: Tensor) -> Tensor:
    out = matrix.new_empty(matrix.shape)
    _symmetric[(triton.cdiv(out.numel(), _BLOCK),)](matrix, out, len(out), *matrix.stride(), out.shape[1], _BLOCK)
    return out


@triton.jit(do_not_specialize=["tracks"])
def _cholesky(cov, floor, lift, out, tracks, SIZE: tl.constexpr, PADDED: tl.constexpr, TRACKS: tl.constexpr):
    track = (tl.program_id(0).to(tl.int64) * TRACKS + tl.arange(0, TRACKS))[:, None, None]
    row, column = tl.arange(0, PADDED)[None, :, None], tl.arange(0, PADDED)[None, None, :]
    live = track < tracks
    at, inside = (track * SIZE + row) * SIZE + column, live & (row < SIZE) & (column < SIZE)
    # Only the lower triangle counts. Mirrored, each column can also be read as a row.
    left = tl.load(cov + (track * SIZE + tl.maximum(row, column)) * SIZE + tl.minimum(row, column), inside, 0)
    root = tl.zeros_like(left)
    for i in range(SIZE):
        down = tl.sum(tl.where(column == i, left, 0), 2, keep_dims=True)
        across = tl.sum(tl.where(row == i, left, 0), 1, keep_dims=True)
        pivot = tl.sum(tl.where(row == i, down, 0), 1, keep_dims=True)
        least = tl.load(floor + track * SIZE + i, live, 0)
        if lift is not None:
            raised = tl.where(tl.load(lift + track * SIZE + i, live, 0), 2 * least, 0)
            pivot = tl.where(pivot < raised, raised, pivot)
        keep = pivot > least
        scale = tl.where(keep, 1 / tl.sqrt(tl.where(keep, pivot, 1)), 0)
        root = tl.where((column == i) & (row >= i), tl.where(row == i, pivot, down) * scale, root)
        left -= (down * scale) * (across * scale)
    tl.store(out + at, root, inside)


def _factorise(cov: Tensor, floor: Tensor, lift: Tensor | None) -> Tensor:
    out, padded = cov.new_empty(cov.shape), triton.next_power_of_2(cov.shape[-1])
    each = max(1, _BLOCK // padded**2)
    given = (None if x is None else x.contiguous() for x in (cov, floor, lift))
    _cholesky[(triton.cdiv(len(cov), each),)](*given, out, len(cov), cov.shape[-1], padded, each)
    return out


def _cholesky_fits(cov: Tensor, floor: Tensor, lift: Tensor | None) -> bool:
    return (
        cov.ndim == 3
        and cov.shape[-1] <= _LARGEST
        and all(x is None or x.shape == cov.shape[:2] for x in (floor, lift))
    )


def _cholesky_trial(noise: Tensor, floor: Tensor, lift: Tensor | None) -> tuple[Tensor | None, ...]:
    size = noise.shape[-1]
    cov = noise @ noise.mT / size + torch.diag_embed(torch.ones_like(floor))
    cov[0, size // 2] = cov[0, :, size // 2] = 0
    return cov, torch.full_like(floor, 0.01), None if lift is None else lift > 0


@triton.jit(do_not_specialize=["tracks", *_STRIDES])
def _solve_lower(
    a, b, out, tracks, a_track, a_row, a_column, b_track, b_row, b_column,
    SIZE: tl.constexpr, COLUMNS: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Forward substitution, for a block of right-hand sides that may belong to several tracks."""
    side = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    track, column, row = side // COLUMNS, side % COLUMNS, tl.arange(0, PADDED).to(tl.int64)[None, :]
    live = track < tracks
    inside = live & (row < SIZE)
    x = tl.load(b + track * b_track + row * b_row + column * b_column, inside, 0)
    corner, entries = a + track * a_track, a + track * a_track + row * a_row
    for i in range(SIZE):
        pivot = tl.load(corner, live, 1)
        solved = tl.sum(tl.where(row == i, x, 0), 1, keep_dims=True) / tl.where(pivot == 0, 1, pivot)
        below = x - solved * tl.load(entries, inside & (row > i), 0)
        x = tl.where(row == i, tl.where(pivot == 0, solved * 0, solved), tl.where(row > i, below, x))
        corner += a_row + a_column
        entries += a_column
    tl.store(out + (track * SIZE + row) * COLUMNS + column, x, inside)


def _solve(root: Tensor, rhs: Tensor) -> Tensor:
    tracks, size, columns = rhs.shape
    out, padded = rhs.new_empty(rhs.shape), triton.next_power_of_2(size)
    block = 2 * _BLOCK // padded
    grid = (triton.cdiv(tracks * columns, block),)
    _solve_lower[grid](root, rhs, out, tracks, *root.stride(), *rhs.stride(), size, columns, padded, block)
    return out


def _solve_trial(noise: Tensor, rhs: Tensor) -> tuple[Tensor, Tensor]:
    size = noise.shape[-1]
    root = noise.tril(-1) / size + torch.diag_embed(1 + noise[:, 0].abs())
    root[0, :, size // 2] = 0
    return root, rhs


PRODUCT = Kernel(_multiply, _product_fits, lambda a, b: (a, b), with_gradients=False)
COLUMN_DOTS = Kernel(_dot_columns, _are_alike, lambda a, b: (a, b), with_gradients=False)
SYMMETRIC = Kernel(_symmetrise, lambda a: _are_alike(a, a.mT), lambda a: (a,), with_gradients=False)
CHOLESKY = Kernel(_factorise, _cholesky_fits, _cholesky_trial, with_gradients=False)
SOLVE_LOWER = Kernel(_solve, lambda a, b: _pair_up(a, b) and a.shape[1] <= _LARGEST, _solve_trial, with_gradients=False)
