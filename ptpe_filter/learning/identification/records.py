"""The logs that a model is identified from: standardised, joined end to end, and partly held out."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

_HELD_SHARE = 0.2
_STRETCHES = 8  # held out: with fewer, a short log's choice of model rests on luck
_LONGEST_LEAD = 50  # readings that may set the state before any is predicted


class Units(NamedTuple):
    """Takes a log's columns to a mean of 0 and a variance of 1, and leaves out those that never change."""

    centre: Tensor  # (columns,)
    spread: Tensor  # (columns,), which is 0 for a constant

    @classmethod
    def of(cls, rows: Tensor) -> "Units":
        """From rows (T, columns), with NaN where missing."""
        typical = rows.nanmedian(0).values  # subtracted first, so that a constant comes out as exactly 0
        centre = typical + (rows - typical).nanmean(0)
        return cls(centre, (rows - centre).square().nanmean(0).sqrt())

    @property
    def varies(self) -> Tensor:
        return self.spread > 0

    def standardised(self, rows: Tensor) -> Tensor:
        return ((rows - self.centre) / self.spread)[:, self.varies]


@dataclass(frozen=True, eq=False)
class Records:
    """Pieces of logs, one after another. The state is unknown at the start of each.

    Attributes:
        z: Outputs (T, m), NaN where missing.
        u: Inputs (T, k), all present. There may be no columns.
        starts: (T,), true at the first row of each piece.
        held: (T,), true at the rows whose outputs no weight is fitted to.
        order: The number of states, which decides how many readings it takes to set them.
    """

    z: Tensor
    u: Tensor
    starts: Tensor
    held: Tensor
    order: int

    @classmethod
    def of(cls, z: Tensor, u: Tensor, starts: Tensor, order: int) -> "Records":
        """Cut the logs where an input is missing, and hold out evenly spaced stretches of what can be predicted."""
        if not (complete := ~u.isnan().any(1)).any():
            raise ValueError("u has no row in which every input is present")
        whole = cls(z, u, starts, torch.zeros_like(starts), order).select(complete)
        usable = whole.counted.any(1)
        count = int(usable.sum())
        phase = (usable.cumsum(0) * _STRETCHES / max(count, 1)) % 1
        return cls(whole.z, whole.u, whole.starts, (phase - 0.6).abs() < _HELD_SHARE / 2, order)

    def __len__(self) -> int:
        return len(self.z)

    def select(self, kept: Tensor) -> "Records":
        """The rows that are marked (T,). A new piece starts after each that is not."""
        starts = self.starts | kept.diff(prepend=kept.new_zeros(1))
        return Records(self.z[kept], self.u[kept], starts[kept], self.held[kept], self.order)

    def excerpt(self, rows: int) -> "Records":
        """About that many rows with readings, from around the start of each held-out stretch, or all if no more."""
        place = self._is_read.cumsum(0)
        if place[-1] <= rows:
            return self
        firsts = place[self.held & ~self.held.roll(1)]
        offset = (place[:, None] - firsts) * len(firsts) / rows
        return self.select(((offset >= _HELD_SHARE - 1) & (offset < _HELD_SHARE)).any(1))

    @cached_property
    def pieces(self) -> tuple[Tensor, ...]:
        """The row numbers of each."""
        return torch.arange(len(self)).tensor_split(self.starts.nonzero()[1:, 0])

    @cached_property
    def counted(self) -> Tensor:
        """(T, m), the readings whose prediction is judged: all but the first of each piece, which set the state."""
        return ~self.z.isnan() & ~self.leads[:, None]

    @cached_property
    def leads(self) -> Tensor:
        """(T,), the rows that set the state: a twentieth of a piece, within limits."""
        read = [self._is_read[piece] for piece in self.pieces]
        sizes = [max(2 * self.order, min(int(marks.sum()) // 20, _LONGEST_LEAD)) for marks in read]
        return torch.cat([marks.cumsum(0) <= size for marks, size in zip(read, sizes, strict=True)])

    def seen_every(self, horizon: int) -> Tensor:
        """(T,), the rows that the filter gets, if it is to run free for `horizon` readings at a time."""
        place = torch.cat([(self._is_read & ~self.leads)[piece].cumsum(0) for piece in self.pieces])
        lead = max(2 * self.order, min(horizon // 4, _LONGEST_LEAD))
        return self.leads | ((place - 1) % (horizon + lead) >= horizon)

    @cached_property
    def _is_read(self) -> Tensor:
        return ~self.z.isnan().all(1)
