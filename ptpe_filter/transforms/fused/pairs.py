# mypy: disable-error-code="no-untyped-def, assignment"
"""T R Tᵀ over all pairs of units, as `residual.contract` defines it. R exists only in registers."""

import triton
import triton.language as tl
from torch import Tensor

from .dispatch import Kernel

_NARROW = 8  # latent variables, outputs and orders that a thread can hold for each of its columns


@triton.jit
def _rows(first, live, COUNT: tl.constexpr, SIZE: tl.constexpr):
    found = ()
    for k in tl.static_range(COUNT):
        found += (tl.load(first + k * SIZE, live, 0),)
    return found


@triton.jit
def _narrow(
    direction, dual, orders, slope, lone, out,
    SIZE: tl.constexpr, LATENT: tl.constexpr, ORDERS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One warp keeps a block of columns in registers and walks down the rows. Nothing is padded to a matrix tile."""
    program = tl.program_id(0).to(tl.int64)
    track, j = program // BLOCKS, program % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    live = j < SIZE
    direction += track * (LATENT * SIZE)
    orders += track * (ORDERS * SIZE)
    slope += track * (OUTPUTS * SIZE)
    e, a = _rows(dual + track * (LATENT * SIZE) + j, live, LATENT, SIZE), _rows(orders + j, live, ORDERS, SIZE)
    own = tl.load(lone + track * SIZE + j, live, 0)
    sums = ()
    for o in tl.static_range(OUTPUTS):
        sums += (own * tl.load(slope + o * SIZE + j, live, 0),)
    for i in tl.range(SIZE, loop_unroll_factor=4):
        rho = tl.load(direction + i) * e[0]
        for c in tl.static_range(1, LATENT):
            rho += tl.load(direction + i + c * SIZE) * e[c]
        series = tl.load(orders + i + (ORDERS - 1) * SIZE) * a[ORDERS - 1]
        for k in tl.static_range(2, ORDERS + 1):
            series = series * rho + tl.load(orders + i + (ORDERS - k) * SIZE) * a[ORDERS - k]
        series *= rho * rho
        added = ()
        for o in tl.static_range(OUTPUTS):
            added += (sums[o] + tl.load(slope + i + o * SIZE) * series,)
        sums = added
    t = _rows(slope + j, live, OUTPUTS, SIZE)
    for o in tl.static_range(OUTPUTS):
        for p in tl.static_range(OUTPUTS):
            tl.store(out + (program * OUTPUTS + o) * OUTPUTS + p, tl.sum(sums[o] * t[p], 0))


@triton.jit
def _tile(matrix, row, column, ROWS: tl.constexpr, SIZE: tl.constexpr):
    return tl.load(matrix + row * SIZE + column, (row < ROWS) & (column < SIZE), 0)


@triton.jit
def _wide(
    direction, dual, orders, slope, lone, out,
    SIZE: tl.constexpr, LATENT: tl.constexpr, ORDERS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCKS: tl.constexpr, BLOCK: tl.constexpr, HEIGHT: tl.constexpr,
):  # fmt: skip
    """One tile (HEIGHT, BLOCK) of T R, by products of tiles in full precision."""
    program = tl.program_id(0).to(tl.int64)
    track, j = program // BLOCKS, (tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK))[None, :]
    o = (tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    direction += track * (LATENT * SIZE)
    dual += track * (LATENT * SIZE)
    orders += track * (ORDERS * SIZE)
    slope += track * (OUTPUTS * SIZE)
    total = _tile(slope, o, j, OUTPUTS, SIZE) * tl.load(lone + track * SIZE + j, j < SIZE, 0)
    for start in range(0, SIZE, 32):
        i = start + tl.arange(0, 32)
        rho = tl.zeros([32, BLOCK], total.dtype)
        for first in range(0, LATENT, 16):
            c = first + tl.arange(0, 16)
            d, e = _tile(direction, c[None, :], i[:, None], LATENT, SIZE), _tile(dual, c[:, None], j, LATENT, SIZE)
            rho = tl.dot(d, e, rho, input_precision="ieee", out_dtype=total.dtype)
        series = tl.zeros_like(rho)
        for k in range(ORDERS):
            a = orders + (ORDERS - 1 - k) * SIZE
            series = series * rho + tl.load(a + i[:, None], i[:, None] < SIZE, 0) * tl.load(a + j, j < SIZE, 0)
        t = _tile(slope, o, i[None, :], OUTPUTS, SIZE)
        total = tl.dot(t, series * rho * rho, total, input_precision="ieee", out_dtype=total.dtype)
    tl.store(out + track * (OUTPUTS * SIZE) + o * SIZE + j, total, (o < OUTPUTS) & (j < SIZE))


def _launch(direction: Tensor, dual: Tensor | None, orders: Tensor, slope: Tensor, lone: Tensor) -> Tensor:
    tracks, outputs, size = slope.shape
    counts = direction.shape[1], orders.shape[1], outputs
    given = [x.contiguous() for x in (direction, direction if dual is None else dual, orders, slope, lone)]
    if max(counts) <= _NARROW:
        each = 4 if sum(counts) * slope.element_size() <= 64 else 2  # columns for a thread
        block = min(32 * each, max(32, triton.next_power_of_2(size)))
        blocks = triton.cdiv(size, block)
        out = slope.new_empty(tracks, blocks, outputs, outputs)
        _narrow[(tracks * blocks,)](*given, out, size, *counts, blocks, block, num_warps=1)
        return out.sum(1) if blocks > 1 else out.squeeze_(1)
    block, height = 256 // slope.element_size(), min(64, max(16, triton.next_power_of_2(outputs)))
    blocks, out = triton.cdiv(size, block), slope.new_empty(slope.shape)
    _wide[(tracks * blocks, triton.cdiv(outputs, height))](
        *given, out, size, *counts, blocks, block, height, num_stages=1
    )
    return out @ slope.mT


def _fits(direction: Tensor, dual: Tensor | None, orders: Tensor, slope: Tensor, lone: Tensor) -> bool:
    """Places within one track are 32-bit."""
    return max(x.shape[1] + 64 for x in (direction, orders, slope)) * slope.shape[2] < 2**31


def _trial(
    direction: Tensor, dual: Tensor | None, orders: Tensor, slope: Tensor, lone: Tensor
) -> tuple[Tensor | None, ...]:
    """Correlations near ±1, so that every order counts."""
    direction = direction + 2 * lone.sign()[:, None]
    direction = direction / direction.norm(dim=1, keepdim=True)
    return direction, None if dual is None else direction * (1 - 0.1 * dual.abs()), orders, slope, lone.abs()


CONTRACT = Kernel(_launch, _fits, _trial)
