"""Predict, update and smooth on the torch engine, for a batch of packed beliefs.

A stage writes every variable as a linear map of one latent Gaussian. Beliefs come in two forms. A *factored* one holds
L with P = L Lᵀ; the latent is white, and one QR step conditions on a reading. The other holds P itself and uses the
Joseph form, which has finite gradients at singular P and never waits for the device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import linalg
from ..transforms.linearise import Linearisation, Lineariser, wrap
from ..transforms.methods import Method
from ..transforms.units import device_constant
from .belief import pack, unpack
from .stages import Stage

# Why a step failed. The native core uses the same numbers.
BAD_OUTPUT, BAD_NOISE, OVERFLOW = 1, 2, 3


class Feed(NamedTuple):
    """What a stage consumes. Sequences have the leading axes (batch, T), and one step has (batch,)."""

    known: Tensor  # (..., k)
    z: Tensor | None  # (..., m)
    noise: Tensor | None  # (..., m, m), unless the stage has a noise function
    input_noise: Tensor | None  # (..., q, q)


class Outcome(NamedTuple):
    packed: Tensor
    log_likelihood: Tensor  # (batch,)
    failure: Tensor  # (batch,): 0, or why the step failed


def _finite(*tensors: Tensor | None) -> Tensor:
    return torch.stack([(t.detach().flatten(1) * 0).sum(1) for t in tensors if t is not None]).sum(0) == 0


def _take(tensor: Tensor, rows: list[int]) -> Tensor:
    if rows == list(range(len(rows))):
        return tensor[:, : len(rows)]
    return tensor.index_select(1, device_constant(tuple(rows), torch.int64, tensor.device))


def _identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device).expand(len(like), size, size)


def _exactness(x: Tensor) -> float:
    """The relative size below which what a noise-free reading leaves over is rounding error."""
    return float(torch.finfo(x.dtype).eps ** 0.75)


class TorchStage:
    """A stage with today's weights."""

    def __init__(self, stage: Stage, method: Method, like: Tensor, factored: bool) -> None:
        self.stage, self.factored = stage, factored
        self.linearise = Lineariser(stage.function, method, like, stage.angles)
        self._noise_constants = stage.noise.function.constants(like) if stage.noise else ()
        self._hidden = list(range(stage.hidden_start, stage.hidden_start + stage.hidden_size))
        self._inputs = list(range(stage.state_size)) + self._hidden

    def __call__(self, packed: Tensor, feed: Feed) -> Outcome:
        stage, (mean, spread) = self.stage, unpack(packed)
        size, width, noisy = mean.shape[-1], self._inputs[-1] + 1, stage.noisy_size
        noise, good_noise = self._noise(mean, feed)
        # The latent: the belief's, then the noise on u.
        if self.factored or self.linearise.by_points:
            basis, metric = spread if self.factored else linalg.cholesky(spread), None
        else:
            basis, metric = _identity(size, mean), spread
        own, own_metric = _take(basis, self._inputs)[..., :width], None if metric is None else metric[:, :width, :width]
        if feed.input_noise is not None and metric is None:
            own = linalg.block_diagonal(own, linalg.cholesky(feed.input_noise))
        elif feed.input_noise is not None and metric is not None and own_metric is not None:
            own = linalg.block_diagonal(own, _identity(noisy, mean))
            own_metric, metric = (linalg.block_diagonal(m, feed.input_noise) for m in (own_metric, metric))
        centre = torch.cat([_take(mean, self._inputs), feed.known[:, :noisy]], -1)
        known = feed.known[:, noisy : stage.known_size]
        out = self.linearise(centre, own, own_metric, known)
        seen = None if feed.z is None else ~feed.z.isnan()
        if seen is not None:
            out, noise = _without_missing(out, pad(seen, (0, stage.hidden_size), value=True)), _masked(noise, seen)
        good_output = _finite(out.mean, out.gain, out.residual)

        # Rows: the readings, if any, then the state with the function's outputs in their places.
        outputs = out.mean.shape[-1]
        order = list(range(outputs, outputs + size))
        for output, row in enumerate(self._hidden, stage.size):
            order[row] = output
        order = list(range(stage.size)) + order[0 if stage.measures else stage.size :]
        gain = torch.cat([pad(out.gain[..., :width], (0, size - width)), out.gain[..., width:]], -1)
        rows, centres = torch.cat([gain, pad(basis, (0, noisy))], 1), _take(torch.cat([out.mean, mean], 1), order)
        if self.factored:
            root = linalg.factor(noise)
            columns = [pad(root, (0, 0, 0, stage.hidden_size))]
            columns += [] if out.residual is None else [linalg.factor(out.residual)]
            rows = _take(torch.cat([rows, pad(torch.cat(columns, -1), (0, 0, 0, size))], -1), order)
        else:
            added = pad(noise, (0, stage.hidden_size, 0, stage.hidden_size))
            metric = linalg.block_diagonal(
                _identity(size + noisy, mean) if metric is None else metric,
                added if out.residual is None else added + out.residual,
            )
            rows = _take(torch.cat([rows, pad(_identity(outputs, mean), (0, 0, 0, size))], -1), order)

        log_likelihood = mean.new_zeros(len(mean))
        if feed.z is None or seen is None:
            mean = centres
            spread = linalg.triangularise(rows) if metric is None else linalg.symmetric(rows @ metric @ rows.mT)
        else:
            innovation = wrap(feed.z.nan_to_num(0) - centres[:, : stage.size], stage.angles)
            if metric is None:
                floor = self._floor(rows, noise, seen, centres, centre, own, known)
                scale, slope, spread = _condition_factored(rows, seen, floor)
            else:
                scale, slope, spread = _condition(rows, metric, linalg.diagonal(noise) > 0)
            white = linalg.solve_lower(scale, innovation[..., None])
            mean, pivots = centres[:, stage.size :] + (slope @ white)[..., 0], linalg.diagonal(scale)
            used = seen & (pivots > 0)
            log_scale = torch.where(used, pivots, 1).log() + 0.5 * math.log(2 * math.pi)
            log_likelihood = -((0.5 * white[..., 0] ** 2 + log_scale) * used).sum(-1)
        packed = pack(wrap(mean, stage.state_angles), spread)
        failure = torch.where(good_output, torch.where(good_noise, ~_finite(packed) * OVERFLOW, BAD_NOISE), BAD_OUTPUT)
        return Outcome(packed, log_likelihood, failure)

    def _noise(self, mean: Tensor, feed: Feed) -> tuple[Tensor, Tensor]:
        """The covariance of the added noise, and for each track whether it is valid."""
        stage, noise, good = self.stage, feed.noise, mean.new_ones(len(mean), dtype=torch.bool)
        if stage.noise:
            function, size = stage.noise.function, stage.size
            state = _take(mean, self._inputs[: function.target.uncertain_size])
            values = function.evaluate(self._noise_constants, state, feed.known[:, stage.known_size :])
            if function.size > size:
                noise = values.unflatten(-1, (size, size))
                scale = linalg.safe_sqrt(linalg.diagonal(noise).detach())
                error = (linalg.gram(linalg.factor(noise.detach())) - noise.detach()).abs()
                good = (error <= 1e-4 * scale[:, None] * scale[..., None]).flatten(1).all(1)
                noise = linalg.symmetric(noise)
            else:
                noise, good = torch.diag_embed(values.expand(-1, size)), (values >= 0).all(1) & _finite(values)
        assert noise is not None
        return noise * feed.known[:, stage.dt_index, None, None] if stage.dt_index >= 0 else noise, good

    def _floor(
        self, rows: Tensor, noise: Tensor, seen: Tensor, centres: Tensor, centre: Tensor, own: Tensor, known: Tensor
    ) -> Tensor | None:
        """For noise-free readings, the pivots that are only rounding error, judged by the terms that cancelled."""
        count = seen.shape[-1]
        exact = (linalg.factor(noise + torch.diag_embed((~seen).to(noise)))[..., -1] == 0).all(-1, keepdim=True)
        if not exact.any():
            return None
        apart = self.linearise(centre, torch.diag_embed(own.norm(dim=-1)), None, known).gain[:, :count].norm(dim=-1)
        floor = _exactness(rows) * (rows.norm(dim=-1) + pad(apart.nan_to_num(0) * seen, (0, rows.shape[1] - count)))
        if self.linearise.by_points:
            floor[:, :count] += linalg.rounding(rows) * centres[:, :count].abs()
        return floor * exact


def _masked(cov: Tensor, keep: Tensor) -> Tensor:
    return torch.where(keep[:, None] & keep[..., None], cov, 0)


def _without_missing(out: Linearisation, keep: Tensor) -> Linearisation:
    residual = None if out.residual is None else _masked(out.residual, keep)
    return Linearisation(torch.where(keep, out.mean, 0), torch.where(keep[..., None], out.gain, 0), residual)


def _condition_factored(rows: Tensor, seen: Tensor, floor: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The factor of the readings' covariance, the state's slope against the whitened readings, and its new factor."""
    count = seen.shape[-1]
    stand_in = pad(torch.diag_embed((~seen).to(rows)), (0, 0, 0, rows.shape[1] - count))
    root = linalg.triangularise(torch.cat([rows, stand_in], -1), count, floor)
    return root[:, :count, :count], root[:, count:, :count], root[:, count:, count:]


def _condition(rows: Tensor, metric: Tensor, noisy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `_condition_factored`, with the new covariance in Joseph form."""
    count = noisy.shape[-1]
    readings, state = rows[:, :count], rows[:, count:]
    cross = rows @ (metric @ readings.mT)
    terms = (rows.detach() ** 2 @ linalg.diagonal(metric).detach()[..., None])[..., 0]
    scale = linalg.cholesky(cross[:, :count], linalg.rounding(rows) / 8 * terms[:, :count], noisy)
    slope = linalg.solve_lower(scale, cross[:, count:].mT).mT
    left = state - slope @ linalg.solve_lower(scale, readings)
    cov = linalg.symmetric(left @ metric @ left.mT)
    keep = (linalg.diagonal(cov) > _exactness(rows) ** 2 * terms[:, count:]) | noisy.all(-1, keepdim=True)
    return scale, slope, cov - (cov - _masked(cov, keep)).detach()


def with_passengers(packed: Tensor, factored: bool) -> Tensor:
    """Append a copy of the state's error (whitened, if factored), to ride along through one step for the smoother."""
    mean, spread = unpack(packed)
    size = mean.shape[-1]
    rows = torch.cat([spread, _identity(size, mean) if factored else spread], 1)
    return pack(pad(mean, (0, size)), pad(rows, (0, size)) if factored else rows.repeat(1, 1, 2))


def without_passengers(packed: Tensor) -> Tensor:
    size = packed.shape[-1] // 2
    return packed[:, : size + 1, :size]


def smooth_back(joint: Tensor, error: Tensor | None, factored: bool) -> Tensor:
    """The packed distribution of the previous step's error, from that of this step's, or None at the last step.

    `joint` is this step's filtered belief with its passengers. Factored, the errors are whitened and the filter's own
    orthogonal steps have already expressed one in terms of the next, so nothing is inverted.
    """
    mean, spread = unpack(joint)
    size = mean.shape[-1] // 2
    if error is None:
        error = pack(torch.zeros_like(mean[:, :size]), _identity(size, mean) if factored else spread[:, :size, :size])
    offset, later = unpack(error)
    if factored:
        slope = spread[:, size:, :size]
        earlier = linalg.triangularise(torch.cat([slope @ later, spread[:, size:, size:]], -1))
    else:
        inverse = linalg.inverse_lower(linalg.cholesky(spread[:, :size, :size]))
        slope = spread[:, size:, :size] @ inverse.mT @ inverse
        left = torch.cat([-slope, _identity(size, mean)], -1)
        earlier = linalg.symmetric(left @ spread @ left.mT + slope @ later @ slope.mT)
    return pack(mean[:, size:] + (slope @ offset[..., None])[..., 0], earlier)


def corrected(packed: Tensor, error: Tensor, size: int, factored: bool) -> tuple[Tensor, Tensor]:
    """The smoothed mean and covariance of the first `size` states, from a filtered belief and its error."""
    (mean, spread), (offset, later) = unpack(packed), unpack(error)
    if not factored:
        return (mean + offset)[:, :size], later[:, :size, :size]
    root = spread[:, :size, :size]
    return mean[:, :size] + (root @ offset[:, :size, None])[..., 0], linalg.gram(root @ later[:, :size, :size])
