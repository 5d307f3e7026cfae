"""Push a Gaussian through a whole Program: means and gains forward, slopes against each residual backward."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fusion.dispatch import fused
from ..linalg import product, safe_inverse_sqrt, safe_sqrt
from ..linalg.tolerances import negligible
from ..nests import map_tensors
from ..program.ir import PRODUCTS, Level, Op, Program, Span, apply_linear, bearing, known_block
from ..program.pointwise import value_and_slope
from ..program.shield import shielded
from .residual import Source, residual_covariance
from .units import expand

_UNLIKELY = 0.002  # a branch of less chance is dropped if it has no moments. A pole has none from 3 deviations away.


class Block(NamedTuple):
    mean: Tensor  # (batch, size)
    gain: Tensor | None = None  # (batch, r, size): the slope against the latent input
    extra: Tensor | None = None  # (batch, size): the variance of residuals that came by elementwise operations

    def take(self, span: Span) -> "Block":
        return self.map(span.of)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Block":
        return Block(*(None if part is None else change(part) for part in self))  # type: ignore[arg-type]

    def without(self, dropped: Tensor) -> "Block":
        """With exact zeros for the values that are `dropped` (batch, size)."""
        return self.map(lambda part: part.masked_fill(dropped if part.ndim == 2 else dropped[:, None], 0))


def _plus(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def _times(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return None if a is None or b is None else a * b


def _finite_part(x: Tensor) -> Tensor:
    """With 0 for what a dropped branch may hold. In a branch that is taken, that reaches the output's mean."""
    return x.nan_to_num(0, 0, 0)


@fused("moments.gpu.coefficients.THROUGH_UNITS")
def through_units(
    mean: Tensor,
    extra: Tensor | None,
    gain: Tensor,
    dual: Tensor | None,
    *,
    op: Op,
    order: int,
    constants: Sequence[Tensor],
) -> tuple[Any, ...]:
    """The new mean, extra and gain of a block, each unit's slope, and then the parts of their `Source`.

    `dual` is the metric times `gain`, or None for a white latent.
    """
    linear = (gain * (gain if dual is None else dual)).sum(1).clamp(min=0)
    var = linear if extra is None else linear + extra
    out = expand(op, mean, var, order, constants)
    inverse = safe_inverse_sqrt(var)[:, None]
    share = linear * inverse[:, 0] ** 2  # of the variance, that other units can see
    lone = out.residual - sum(a * a * share**k for k, a in enumerate(out.orders, 2))
    source = Source(gain * inverse, _times(dual, inverse), torch.stack(out.orders, 1), lone.clamp(min=0))
    passed = None if extra is None else extra * out.gain * out.gain  # the square alone could overflow
    return out.mean, _plus(out.residual, passed), gain * out.gain[:, None], out.gain, *source


class Sweep:
    """One pass over a Program, for the input mean + basis ξ with ξ ~ N(0, metric), or N(0, I) without a metric.

    With `order` 0 the units are linearised at the mean, which is the EKF.
    """

    def __init__(
        self,
        program: Program,
        constants: Sequence[Tensor],
        order: int,
        mean: Tensor,
        basis: Tensor,
        metric: Tensor | None,
        known: Tensor,
    ) -> None:
        self.program, self.constants, self.order, self.metric = program, constants, order, metric
        self.slopes: dict[int, Tensor] = {}  # of each unit
        self.sources: list[tuple[int, Source]] = []
        self.blocks = [Block(mean, basis.mT.contiguous())]  # a dense layer is then one product, not one for each track
        for op in program.ops[1:]:
            inputs = [self.blocks[span.block].take(span) for span in op.inputs]
            if program.has_branches:
                inputs = [x.map(shielded) for x in inputs]
            if not inputs:
                self.blocks.append(Block(known_block(op, known, constants)))
            elif op.kind == "bearing":
                self.blocks.append(Block(bearing(inputs[0].mean, inputs[1].mean)))
            elif op.kind == "mask":
                self.blocks.append(self._mask(*inputs))
            elif op.kind == "unit":
                self.blocks.append(self._unit(op, *inputs))
            elif op.kind == "product":
                self.blocks.append(self._product(*inputs))
            else:
                self.blocks.append(self._linear(op, inputs))
        out = self.blocks[program.output.block].take(program.output)
        self.mean = out.mean
        self.gain = self._gain_of(out).mT

    def _gain_of(self, x: Block) -> Tensor:
        latent = self.blocks[0].gain
        assert latent is not None
        return latent.new_zeros(*latent.shape[:2], x.mean.shape[-1]) if x.gain is None else x.gain

    def _dual(self, gain: Tensor) -> Tensor:
        return gain if self.metric is None else product(self.metric, gain)

    def _linear(self, op: Op, inputs: Sequence[Block]) -> Block:
        mean = apply_linear(op, [x.mean for x in inputs], self.constants)
        if not op.level:
            return Block(mean)
        if op.kind == "add":
            a, b = inputs
            gain = b.gain if op.params[0] == 1 or b.gain is None else -b.gain
            return Block(mean, _plus(a.gain, gain), _plus(a.extra, b.extra))
        gain = apply_linear(op, [self._gain_of(x) for x in inputs], self.constants, bias=False)
        if op.kind == "dense" or all(x.extra is None for x in inputs):
            return Block(mean, gain)
        extras = [torch.zeros_like(x.mean) if x.extra is None else x.extra for x in inputs]
        return Block(mean, gain, apply_linear(op, extras, self.constants))

    def _unit(self, op: Op, z: Block) -> Block:
        if z.gain is None or not (self.order and op.is_source):
            value, slope = value_and_slope(op, z.mean, self.constants)
            self.slopes[len(self.blocks)] = slope
            return Block(value, _times(z.gain, slope[:, None]), z.extra)
        dual, tables = None if self.metric is None else self._dual(z.gain), self.constants if op.constants else ()
        mean, extra, gain, slope, *source = through_units(
            z.mean, z.extra, z.gain, dual, op=op, order=self.order, constants=tables
        )
        self.sources.append((len(self.blocks), Source(*source)))
        self.slopes[len(self.blocks)] = slope
        return Block(mean, gain, extra)

    def _product(self, a: Block, b: Block) -> Block:
        gain = _plus(_times(a.gain, b.mean[:, None]), _times(b.gain, a.mean[:, None]))
        passed = _plus(*(x.extra * y.mean * y.mean for x, y in ((a, b), (b, a)) if x.extra is not None))
        if a.gain is None or b.gain is None or not self.order:
            return Block(a.mean * b.mean, gain, passed)
        dual_a, dual_b = self._dual(a.gain), self._dual(b.gain)
        var_a, var_b = (a.gain * dual_a).sum(1).clamp(min=0), (b.gain * dual_b).sum(1).clamp(min=0)
        cov = (a.gain * dual_b).sum(1)
        lone = _plus(torch.zeros_like(cov), _times(a.extra, var_b), _times(b.extra, var_a), _times(a.extra, b.extra))
        assert lone is not None
        # 4ab = (a + b)² − (a − b)²: the residual of a product is that of two squares.
        over_a, over_b = safe_inverse_sqrt(var_a)[:, None] / 2, safe_inverse_sqrt(var_b)[:, None] / 2
        size = math.sqrt(2) * safe_sqrt(var_a) * safe_sqrt(var_b)
        for sign in (1, -1):
            dual = None if self.metric is None else dual_a * over_a + sign * dual_b * over_b
            source = Source(a.gain * over_a + sign * b.gain * over_b, dual, sign * size[:, None], lone.clamp(min=0) / 2)
            self.sources.append((len(self.blocks), source))
        return Block(a.mean * b.mean + cov, gain, _plus(passed, var_a * var_b + cov * cov + lone))

    def _mask(self, a: Block, chance: Block) -> Block:
        dropped = (chance.mean == 0) | ((chance.mean.abs() < _UNLIKELY) & ~a.mean.isfinite())
        return self._product(a.without(dropped), chance.without(dropped))

    def dropped_share(self) -> Tensor:
        """The largest share (batch,) of residuals in the variance of a dense map's input, where units come after it.

        Those units take their inputs for more certain than they are, which need not show in Ω.
        """
        ops, largest = self.program.ops, self.mean.new_zeros(len(self.mean))
        last_source = max((block for block, _ in self.sources), default=0)
        for (span,) in (op.inputs for op in ops[:last_source] if op.kind == "dense"):
            x = self.blocks[span.block].take(span)
            if x.gain is not None and x.extra is not None:
                dropped, kept = x.extra.sum(1), (x.gain * self._dual(x.gain)).sum((1, 2))
                counts = (dropped + kept).isfinite() & (dropped > negligible(dropped))
                share = torch.where(counts, dropped, 0) / torch.where(counts, dropped + kept, 1)
                largest = torch.maximum(largest, share)
        return largest

    def adjoints(self, lowest: Level) -> dict[int, Tensor]:
        """The slope (batch, m, size) of the output against each block of level `lowest` or above that it depends on."""
        ops, found = self.program.ops, dict[int, Tensor]()

        def add(span: Span, slope: Tensor) -> None:
            if rest := ops[span.block].size - span.size:
                slope = torch.nn.functional.pad(slope, (span.start, rest - span.start))
            found[span.block] = found[span.block] + slope if span.block in found else slope

        size = self.program.output.size
        eye = torch.eye(size, dtype=self.mean.dtype, device=self.mean.device)
        add(self.program.output, eye.repeat(len(self.mean), 1, 1))
        for block in range(len(ops) - 1, 0, -1):
            op = ops[block]
            wanted = [ops[span.block].level >= lowest for span in op.inputs]
            if block in found and any(wanted) and op.kind != "bearing":
                for span, want, slope in zip(op.inputs, wanted, self._transposed(block, found[block]), strict=True):
                    if want:
                        add(span, slope)
        return found

    def local_gains(self, block: int) -> list[Tensor]:
        """The slopes (batch, size) of a block of units or products against each of its inputs."""
        op = self.program.ops[block]
        if op.kind == "unit":
            gains = [self.slopes[block]]
        else:
            gains = [span.of(self.blocks[span.block].mean) for span in reversed(op.inputs)]
        return list(map(_finite_part, gains)) if self.program.has_branches else gains

    def _transposed(self, block: int, slope: Tensor) -> Sequence[Tensor]:
        op = self.program.ops[block]
        if op.kind == "unit" or op.kind in PRODUCTS:
            return [slope * gain[:, None] for gain in self.local_gains(block)]
        if op.kind == "add":
            return [slope, slope if op.params[0] == 1 else -slope]
        sizes = [span.size for span in op.inputs]
        if op.kind == "total":
            return [slope.repeat(1, 1, sizes[0] // op.size)]
        constant = self.constants[op.constants[0]]
        if op.kind == "gather":
            return slope.new_zeros(*slope.shape[:2], sum(sizes)).index_add(-1, constant, slope).split(sizes, -1)
        if op.params == (1, 1):
            return [slope @ constant[0]]
        grouped = slope.unflatten(-1, (int(op.params[0]), int(op.params[1]), -1))
        return [torch.einsum("...gro,goi->...gri", grouped, constant).flatten(-3)]

    def residual(self, adjoints: dict[int, Tensor]) -> Tensor | None:
        """Ω (batch, m, m), or None where it is zero."""
        reaching = self.reaching(adjoints)
        return residual_covariance(*zip(*reaching, strict=True)) if reaching else None

    def reaching(self, adjoints: dict[int, Tensor]) -> list[tuple[Source, Tensor]]:
        """Each source that the output depends on, and the slope T (batch, m, size) against it."""
        found = [(source, adjoints[block]) for block, source in self.sources if block in adjoints]
        if not self.program.has_branches:
            return found
        return [(map_tensors(source, _finite_part), slope) for source, slope in found]

    def jacobian(self, adjoints: dict[int, Tensor]) -> Tensor:
        """The gain (batch, m, n + k') against the uncertain input and then the known one."""
        size, pad = self.program.ops[0].size, torch.nn.functional.pad
        width = size + self.program.known_size
        total = self.mean.new_zeros(*self.mean.shape, width)
        for block, op in enumerate(self.program.ops):
            if op.kind in ("state", "known") and block in adjoints:
                start = size + int(op.params[0]) if block else 0
                total = total + pad(adjoints[block], (start, width - start - op.size))
        return total
