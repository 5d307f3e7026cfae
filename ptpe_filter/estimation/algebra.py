"""Predict and update on the torch engine, for a batch of packed beliefs.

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
from ..arrays import device_constant
from ..linalg import product
from ..moments.linearise import Linearisation, Lineariser, is_indefinite, wrap
from ..moments.methods import EKF, UKF, indefinite_cause, native_obstacle
from ..native.kernels import core
from ..native.linearise import NativeLineariser
from .belief import pack, unpack
from .bounds import project
from .options import Options
from .stages import Stage

# Why a step failed. The native core uses the same numbers.
BAD_OUTPUT, BAD_NOISE, OVERFLOW = 1, 2, 3
INDEFINITE = 4  # only from methods that the native core lacks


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
    outside: Tensor | None = None  # (batch,): whether the reading lies outside the gate, if there is one
    z_mean: Tensor | None = None  # (batch, m) and (batch, m, m): the prediction of the whole reading, if asked for
    z_cov: Tensor | None = None


def _finite(*tensors: Tensor | None) -> Tensor:
    return (torch.cat([t.detach().flatten(1) for t in tensors if t is not None], 1) * 0).sum(1) == 0


def _take(tensor: Tensor, rows: list[int]) -> Tensor:
    if rows == list(range(len(rows))):
        return tensor[:, : len(rows)]
    return tensor.index_select(1, device_constant(tuple(rows), torch.int64, tensor.device))


def _exactness(x: Tensor) -> float:
    """The relative size below which what a noise-free reading leaves over is rounding error."""
    return float(torch.finfo(x.dtype).eps ** 0.75)


class TorchStage:
    """A stage with today's weights."""

    def __init__(self, stage: Stage, options: Options, like: Tensor, factored: bool) -> None:
        self.stage, self.options, self.factored = stage, options, factored
        # Where the user has not asked for PyTorch alone, the core still does the costly part.
        borrow = options.engine == "auto" and not options.differentiable and like.is_cpu and stage.function.program
        lineariser = NativeLineariser if borrow and core and not native_obstacle(options.method) else Lineariser
        self.linearise = lineariser(stage.function, options.method, like, stage.angles)
        self.curved = (
            self.linearise
        )  # judges where a mixture splits. The EKF has no Ω, and a cubature rule can miss it.
        if options.components > 1 and isinstance(self.linearise.method, EKF | UKF):
            self.curved = lineariser(stage.function, UKF(), like, stage.angles)
        self._doubtful = bool(indefinite_cause(self.linearise.method))
        self._noise_constants = stage.noise.function.constants(like) if stage.noise else ()
        self._hidden = list(range(stage.hidden_start, stage.hidden_start + stage.hidden_size))
        self.inputs = list(range(stage.state_size)) + self._hidden

    def __call__(self, packed: Tensor, feed: Feed, about: Tensor | None = None) -> Outcome:
        """With `about`, a packed mean and covariance of the same state, the function is linearised there instead."""
        stage, (mean, spread) = self.stage, unpack(packed)
        size, width, noisy = mean.shape[-1], self.inputs[-1] + 1, stage.noisy_size
        noise, good_noise = self.noise(mean if about is None else about[:, 0], feed)
        # The latent: the belief's, then the noise on u.
        if self.factored or self.linearise.by_points:
            basis, metric = spread if self.factored else linalg.cholesky(spread), None
        else:
            basis, metric = linalg.identity(size, mean), spread
        own, own_metric = _take(basis, self.inputs)[..., :width], None if metric is None else metric[:, :width, :width]
        if feed.input_noise is not None and metric is None:
            own = linalg.block_diagonal(own, linalg.cholesky(feed.input_noise))
        elif feed.input_noise is not None and metric is not None and own_metric is not None:
            own = linalg.block_diagonal(own, linalg.identity(noisy, mean))
            own_metric, metric = (linalg.block_diagonal(m, feed.input_noise) for m in (own_metric, metric))
        centre = torch.cat([_take(mean, self.inputs), feed.known[:, :noisy]], -1)
        known = feed.known[:, noisy : stage.known_size]
        out = self.linearise(centre, own, own_metric, known) if about is None else self._moved(about, centre, own, feed)
        z_mean = z_cov = None
        if stage.measures and self.options.readings:
            z_mean, z_cov = (
                wrap(out.mean[:, : stage.size], stage.angles),
                noise + spread_of(out, own_metric, stage.size),
            )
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
                linalg.identity(size + noisy, mean) if metric is None else metric,
                added if out.residual is None else added + out.residual,
            )
            rows = _take(torch.cat([rows, pad(linalg.identity(outputs, mean), (0, 0, 0, size))], -1), order)

        log_likelihood, outside = mean.new_zeros(len(mean)), None
        if feed.z is None or seen is None:
            mean = centres
            spread = linalg.triangularise(rows) if metric is None else linalg.sandwich(rows, metric)
        else:
            innovation = wrap(feed.z.nan_to_num(0) - centres[:, : stage.size], stage.angles)
            cancelled = self._cancelled(noise, seen, centre, own, known) if own_metric is None else None
            if metric is None:
                scale, slope, spread = _condition_factored(rows, seen, self._floor(rows, centres, cancelled))
            else:
                scale, slope, spread = _condition(rows, metric, linalg.diagonal(noise) > 0, cancelled)
            white = linalg.solve_lower(scale, innovation[..., None])
            mean, pivots = centres[:, stage.size :] + product(slope, white)[..., 0], linalg.diagonal(scale)
            used = seen & (pivots > 0)
            log_scale = torch.where(used, pivots, 1).log() + 0.5 * math.log(2 * math.pi)
            log_likelihood = -((0.5 * white[..., 0] ** 2 + log_scale) * used).sum(-1)
            if self.options.gate is not None:
                limits = device_constant(self.options.gate_limits(stage.size), mean.dtype, mean.device)
                outside = (white[..., 0] ** 2 * used).sum(-1) > limits[used.sum(-1)]
        if stage.bounds:
            corner = spread[:, : stage.state_size]
            mean = project(mean, corner @ spread.mT if self.factored else corner, stage.bounds)
        packed = pack(wrap(mean, stage.state_angles), spread)
        failure = torch.where(good_output, torch.where(good_noise, ~_finite(packed) * OVERFLOW, BAD_NOISE), BAD_OUTPUT)
        if self._doubtful:
            failure = torch.where(is_indefinite(out, own_metric), INDEFINITE, failure)
        return Outcome(packed, log_likelihood, failure, outside, z_mean, z_cov)

    def input_of(self, packed: Tensor, feed: Feed) -> tuple[Tensor, Tensor, Tensor]:
        """The mean and covariance of the function's uncertain input, and its known input, for an unfactored belief."""
        (mean, cov), noisy = unpack(packed), self.stage.noisy_size
        cov = _take(_take(cov, self.inputs).mT, self.inputs)
        cov = cov if feed.input_noise is None else linalg.block_diagonal(cov, feed.input_noise)
        centre = torch.cat([_take(mean, self.inputs), feed.known[:, :noisy]], -1)
        return centre, cov, feed.known[:, noisy : self.stage.known_size]

    def _moved(self, about: Tensor, centre: Tensor, basis: Tensor, feed: Feed) -> Linearisation:
        """The linearisation about another Gaussian, restated for the input `centre` + `basis` ξ."""
        mean, cov, known = self.input_of(about, feed)
        out = self.linearise.with_jacobian(mean, cov, known)
        shift = out.gain @ wrap(centre - mean, self.stage.state_angles)[..., None]
        return Linearisation(out.mean + shift[..., 0], out.gain @ basis, out.residual)

    def noise(self, mean: Tensor, feed: Feed) -> tuple[Tensor, Tensor]:
        """The covariance of the added noise, and for each track whether it is valid."""
        stage, noise, good = self.stage, feed.noise, mean.new_ones(len(mean), dtype=torch.bool)
        if stage.noise:
            function, size = stage.noise.function, stage.size
            state = _take(mean, self.inputs[: function.target.uncertain_size])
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

    def _cancelled(self, noise: Tensor, seen: Tensor, centre: Tensor, basis: Tensor, known: Tensor) -> Tensor | None:
        """Where some reading is free of noise, each reading's deviation if the states were independent, else NaN.

        That measures the terms that cancel in a reading of what is already known. Only a CPU can be asked.
        """
        if noise.device.type != "cpu":
            return None
        with torch.no_grad():
            exact = (linalg.factor(noise + torch.diag_embed((~seen).to(noise)))[..., -1] == 0).all(-1, keepdim=True)
            if not exact.any():
                return None
            gain = self.linearise(centre, torch.diag_embed(basis.norm(dim=-1)), None, known).gain[:, : seen.shape[-1]]
            return torch.where(exact, gain.norm(dim=-1).nan_to_num(0) * seen, math.nan)

    def _floor(self, rows: Tensor, centres: Tensor, cancelled: Tensor | None) -> Tensor | None:
        """For noise-free readings, the pivots that are only rounding error."""
        if cancelled is None:
            return None
        count = cancelled.shape[-1]
        floor = _exactness(rows) * (rows.norm(dim=-1) + pad(cancelled, (0, rows.shape[1] - count)))
        if self.linearise.by_points:
            floor[:, :count] += linalg.rounding(rows) * centres[:, :count].abs()
        return torch.where(cancelled[:, :1].isnan(), 0, floor)


def spread_of(out: Linearisation, metric: Tensor | None, size: int) -> Tensor:
    """The covariance of the first `size` outputs."""
    gain = out.gain[:, :size]
    cov = linalg.gram(gain) if metric is None else linalg.sandwich(gain, metric)
    return cov if out.residual is None else cov + out.residual[:, :size, :size]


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


def _condition(rows: Tensor, metric: Tensor, noisy: Tensor, cancelled: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """As `_condition_factored`, with the new covariance in Joseph form."""
    count = noisy.shape[-1]
    readings, state = rows[:, :count], rows[:, count:]
    cross = product(rows, product(metric, readings.mT))
    terms = product(rows.detach() ** 2, linalg.diagonal(metric).detach()[..., None])[..., 0]
    largest = terms[:, :count] if cancelled is None else torch.fmax(terms[:, :count], cancelled**2)
    scale = linalg.cholesky(cross[:, :count], linalg.rounding(rows) / 8 * largest, noisy)
    slope = linalg.solve_lower(scale, cross[:, count:].mT).mT
    left = state - product(slope, linalg.solve_lower(scale, readings))
    cov = linalg.sandwich(left, metric)
    keep = (linalg.diagonal(cov) > _exactness(rows) ** 2 * terms[:, count:]) | noisy.all(-1, keepdim=True)
    return scale, slope, cov - (cov - _masked(cov, keep)).detach()
