"""The log-likelihood of a whole log and its gradient, in bounded memory."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays import covariance_matrix, flatten_batch
from ..errors import require_memory
from ..estimation import sequences
from ..estimation.belief import Belief, pack
from ..estimation.stages import label
from ..filters.track import Track
from ..moments.methods import Method
from .log import Log, Stretch
from .unknowns import Place, Unknowns

_GRAPH_BYTES, _RESULT_BYTES = 4e8, 5e7  # for one block

Values = dict[Place, Tensor]  # x0 and the covariances


class Pass(NamedTuple):
    """One run of the filter over the whole log."""

    total: float
    starts: list[Belief]  # for each block


class Likelihood:
    """The log is filtered block by block, and each track's belief is carried from one block to the next."""

    def __init__(self, log: Log, unknowns: Unknowns, method: Method, window: int) -> None:
        self.log, self.unknowns, self.method, self.window = log, unknowns, method, window
        self._size, self._factored = unknowns.model._size, log.kind.device.type == "cpu"
        self.blocks: list[list[Stretch]] = []

    def plan_for_differences(self) -> None:
        """Cut the log into blocks whose predicted readings fit in memory, once for each unknown."""
        readings = sum((log.shape[-1] + 1) ** 2 for log in self.log.z.values())
        each_step = 8 * (4 * (self._size + 1) ** 2 + (len(self.unknowns.origin) + 4) * readings)
        self.blocks = list(self.log.blocks(self.window, math.ceil(_RESULT_BYTES / (each_step * self.window))))

    def plan_for_gradients(self, most_windows: int) -> None:
        """Cut the log into blocks whose graphs fit in memory, going by what one more step adds to a graph."""
        longest = max(self.log.lengths)
        track, steps = self.log.lengths.index(longest), min(longest, self.window)
        one, two = (self._graph_bytes(Stretch(track, 0, min(count, longest))) for count in (1, 2))
        needed = steps * max(two - one if longest > 1 else one, 1)
        require_memory(needed, f"the gradient of a window of {steps:,} steps", self.log.kind.device)
        self.blocks = list(self.log.blocks(self.window, max(1, min(most_windows, int(_GRAPH_BYTES / needed)))))

    def _graph_bytes(self, stretch: Stretch) -> int:
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with self.unknowns.tracked():
            values = self._values(self.unknowns.origin.clone().requires_grad_())
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                self._filter(values, [stretch], self._prior(values, [stretch]), differentiable=True)
        return sum(storage.nbytes() for storage in storages.values())

    def _values(self, vector: Tensor | None) -> Values:
        """Also sets the weights. None stands for the model exactly as it was given."""
        given = self.unknowns.given
        self.unknowns.set_weights(self.unknowns.origin if vector is None else vector)
        return given | {
            place: value if place[0] == "x0" else covariance_matrix(value, given[place].shape[-1], label(*place))
            for place, value in ({} if vector is None else self.unknowns.values(vector)).items()
        }

    def _rows(self, value: Tensor, stretches: list[Stretch], axes: int) -> Tensor:
        return flatten_batch(value, self.log.batch, axes)[[stretch.track for stretch in stretches]]

    def _prior(self, values: Values, stretches: list[Stretch]) -> Belief:
        packed = pack(self._rows(values["x0", None], stretches, 1), self._rows(values["P0", None], stretches, 2))
        return Belief._of(packed, False, False)

    def _filter(self, values: Values, stretches: list[Stretch], start: Belief, **options: Any) -> Track:
        noise = {
            place: cov if cov.ndim == 2 else self._rows(cov, stretches, 2)[:, None]
            for place, cov in values.items()
            if place[0] in "QR"
        }
        R = {sensor: cov for (name, sensor), cov in noise.items() if name == "R"}
        options |= self.log.arguments(stretches) | {"Q": noise.get(("Q", None)), "R": R.get(None, R or None)}
        return sequences.filter(self.unknowns.model, method=self.method, start=start, **options)

    def tracks(self, vector: Tensor | None, **options: Any) -> Iterator[tuple[Belief, Track]]:
        """Each block's starting belief and result. Raises ValueError where the filter fails."""
        latest: dict[int, Tensor] = {}
        for block in self.blocks:
            values = self._values(vector)  # again for each block, since several runs may take turns
            if block[0].begin:
                start = Belief._of(torch.stack([latest[stretch.track] for stretch in block]), self._factored, False)
            else:
                start = self._prior(values, block)
            try:
                track = self._filter(values, block, start, **options)
            except ValueError as error:
                if len(self.blocks) == 1:
                    raise
                raise ValueError(f"{error} (counting from step {block[0].begin} of track {block[0].track})") from error
            if not track.log_likelihood.isfinite().all():
                raise ValueError("the log-likelihood is not finite: z is far outside what Q, R and P0 allow")
            for stretch, final in zip(block, track.final._as(self.log.kind.like, self._factored), strict=True):
                if stretch.end < self.log.lengths[stretch.track]:
                    latest[stretch.track] = final
            yield start, track

    def run(self, vector: Tensor | None) -> Pass:
        starts, totals = zip(*((start, float(t.log_likelihood.sum())) for start, t in self.tracks(vector)), strict=True)
        return Pass(sum(totals), list(starts))

    def rejected(self, vector: Tensor | None, log: Log, gate: float) -> dict[str | None, Tensor]:
        """For each sensor (tracks, T), where the gate turns a reading away. `log` has the shape of the fitted one."""
        other = copy.copy(self)
        other.log = log
        marks = {sensor: torch.zeros_like(z[..., 0], dtype=torch.bool) for sensor, z in log.z.items()}
        for block, (_, track) in zip(self.blocks, other.tracks(vector, gate=gate), strict=True):
            for sensor, own in marks.items():
                found = track.rejected if sensor is None else track.rejected[sensor]
                for (number, begin, end), row in zip(block, found, strict=True):
                    own[number, begin:end] = row[: end - begin]
        return marks

    def _windows(self, values: Values, block: list[Stretch], start: Belief) -> tuple[list[Stretch], Tensor]:
        """A block's windows, earliest first, and the belief before each: packed, with its covariance."""
        like, begin = self.log.kind.like, block[0].begin
        if begin:
            beliefs = start._as(like, False)
        else:  # a run of no steps adds the initial hidden state, and keeps the graph
            empty = [stretch._replace(end=0) for stretch in block]
            beliefs = self._filter(values, empty, self._prior(values, block), differentiable=True).final._as(
                like, False
            )
        # Without hidden state, one run gives every belief.
        whole = (
            self._filter(values, block, Belief._of(beliefs, False, False)) if beliefs.shape[-1] == self._size else None
        )
        windows: list[Stretch] = []
        starts: list[Tensor] = []
        rows = list(range(len(block)))
        for time in range(begin, max(stretch.end for stretch in block), self.window):
            own = [Stretch(block[row].track, time, min(time + self.window, block[row].end)) for row in rows]
            windows, starts = windows + own, [*starts, beliefs]
            if not (going := [i for i, row in enumerate(rows) if block[row].end > own[i].end]):
                break
            rows, last = [rows[i] for i in going], time - begin + self.window - 1
            if whole is not None:
                beliefs = pack(whole.mean[rows, last], whole.cov[rows, last])
            else:
                before = Belief._of(beliefs[going], False, False)
                beliefs = self._filter(values, [own[i] for i in going], before).final._as(like, False)
        return windows, torch.cat(starts)

    def block_gradient(
        self,
        vector: Tensor,
        block: list[Stretch],
        start: Belief,
        later: dict[int, Tensor],
        *,
        tolerance: float,
        sweeps: int | None = None,
    ) -> Tensor:
        """The gradient through one block, whose windows run side by side.

        The first backward sweep finds each window's gradient with its starting belief held fixed. Each further sweep
        hands the gradients of those beliefs one window back, until the sum has settled. Filters forget, so that is
        usually soon.

        `later` holds the gradient of the rest of the log against each track's belief at the end of the block. It is
        replaced by that at the block's start.
        """
        unknowns, vector = self.unknowns, vector.detach().requires_grad_()
        with unknowns.tracked():
            values = self._values(vector)
            windows, starts = self._windows(values, block, start)
            handed = torch.zeros_like(starts, requires_grad=True)  # collects the gradient against each start
            track = self._filter(values, windows, Belief._of(starts + handed, False, False), differentiable=True)
            outputs = track.log_likelihood, track.final._as(starts, False)

            rows = defaultdict(list)
            for row, window in enumerate(windows):
                rows[window.track].append(row)
            before, after = ([i for own in rows.values() for i in own[part]] for part in (slice(-1), slice(1, None)))
            seeds = [torch.ones_like(outputs[0]), torch.zeros_like(starts)]
            for number, own in rows.items():
                seeds[1][own[-1]] = later.get(number, 0)
            total, outgoing = torch.zeros_like(vector), torch.zeros_like(starts)
            for _ in range(sweeps or len(windows)):
                on_starts, direct, *on_weights = torch.autograd.grad(
                    outputs, [handed, vector, *unknowns.weights], seeds, retain_graph=True, materialize_grads=True
                )
                change = torch.cat([direct[: unknowns.first_weight], *(g.flatten().to(direct) for g in on_weights)])
                total, outgoing = (total + change).detach(), (outgoing + on_starts).detach()
                if not total.isfinite().all():
                    raise ValueError("the gradient of the log-likelihood is not finite")
                seeds = [torch.zeros_like(seed) for seed in seeds]
                seeds[1][before] = on_starts[after].detach()
                if not seeds[1].any() or (change * unknowns.scale).norm() < tolerance * (total * unknowns.scale).norm():
                    break
        later.update((number, outgoing[own[0]].clone()) for number, own in rows.items())
        return total

    def gradient(self, vector: Tensor, forward: Pass) -> Tensor:
        """Of the whole log-likelihood, from the last block back to the first."""
        later: dict[int, Tensor] = {}
        total = torch.zeros_like(vector)
        for block, start in zip(self.blocks[::-1], forward.starts[::-1], strict=True):
            total += self.block_gradient(vector, block, start, later, tolerance=1e-5)
        return total
