"""An online filter's recent past, for fixed-lag smoothing and for readings that come late."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays import as_tensor
from . import smoothing
from .belief import unfactored
from .model import StateSpaceModel, angle_flags
from .steps import Call
from .torch_step import State


class Moment(NamedTuple):
    """One time step: a predict and the updates after it. The very first may have no predict."""

    before: State
    calls: tuple[Call, ...] = ()
    joint: Tensor | None = None  # the belief at its end, with the error of `before` as passengers
    log_likelihood: Any = 0.0


def with_late(moment: Moment, late: Sequence[Call]) -> list[Call]:
    """The calls of `moment`, and `late` ones, which see its inputs and take the place of a sensor's empty reading."""
    first = moment.calls[0] if moment.calls and moment.calls[0].role == "f" else Call("f")
    empty = {(call.sensor, call.h is None) for call in late}
    kept = [c for c in moment.calls if not (c.role == "h" and (c.sensor, c.h is None) in empty and _is_empty(c.z))]
    return kept + [call._replace(u=first.u if call.u is None else call.u, dt=first.dt) for call in late]


def _is_empty(z: Any) -> bool:
    return z is None or bool(as_tensor(z, "z").isnan().all())


def smoothed(moments: Sequence[Moment], model: StateSpaceModel, factored: bool) -> tuple[Tensor, Tensor]:
    """The mean (batch, T, n) and covariance of the state at the end of each moment, given all of them."""
    joints = [moment.joint.reshape(-1, *moment.joint.shape[-2:]) for moment in moments if moment.joint is not None]
    last, start = (
        unfactored(smoothing.without_passengers(joints[-1]), factored),
        smoothing.without_passengers(joints[0]),
    )
    earlier = list(smoothing.backwards(start, joints[1:], factored))
    angles = angle_flags(model.state_angles, model._size, "state_angles")
    means, covs = zip(
        *(smoothing.reported(packed, angles, model.bounds) for packed in [*earlier[::-1], last]), strict=True
    )
    return torch.stack(means, 1), torch.stack(covs, 1)
