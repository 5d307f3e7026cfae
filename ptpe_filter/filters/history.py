"""An online filter's recent calls, for fixed-lag smoothing and for readings that come late."""

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..arrays import ArrayLike, as_tensor, gradients
from .engine import Smoothed
from .stepper import Call, Estimate, Stepper


class Moment(NamedTuple):
    """One time step: a predict and the updates after it. The very first may have no predict."""

    before: Estimate
    calls: list[Call]
    after: list[Estimate]  # each call. A filter that was loaded or copied has none for the calls before that.


class History:
    """The present moment, and up to `lag` before it."""

    def __init__(self, lag: int, moments: Iterable[Moment] = ()) -> None:
        self.lag, self.moments = lag, deque(moments, maxlen=lag + 1)

    def add(self, before: Estimate, call: Call, after: Estimate) -> None:
        """Remember a call that has succeeded. Its u and dt must be copies that nothing edits."""
        if not call.measures or not self.moments:
            self.moments.append(Moment(before, [], []))
        measures, sensor, u, dt, z, noise, h = call
        moment = self.moments[-1]
        moment.calls.append(Call(measures, sensor, u, dt, private_copy(z), private_copy(noise), private_copy(h)))
        moment.after.append(after)

    def insert(self, stepper: Stepper, late: Sequence[Call], delay: int) -> tuple[Estimate, list[Estimate]]:
        """Put updates `delay` predicts back, and run every call since then again. Gives the present estimate, and that
        after each of `late`. If any call fails, nothing changes.
        """
        then, *since = (self.moments[i] for i in range(-delay - 1, 0))
        own_calls = _with_late(then.calls, late)
        again, estimate = History(delay), then.before
        for call in [*own_calls, *(call for moment in since for call in moment.calls)]:
            before, estimate = estimate, stepper.take(estimate, call)
            again.add(before, call, estimate)
        for _ in range(delay + 1):
            self.moments.pop()
        self.moments.extend(again.moments)
        return estimate, again.moments[0].after[len(own_calls) - len(late) :] if late else []

    def smooth(self, stepper: Stepper, present: Estimate) -> Smoothed:
        """The state at the end of each moment, given all of them.

        The calls run again with the weights and noises that they had. Where those are gone, or the calls ran on
        different engines, they run with the model as it is now.
        """
        start, taken = self.moments[0].before, [estimate for moment in self.moments for estimate in moment.after]
        shown = [i == len(moment.calls) - 1 for moment in self.moments for i in range(len(moment.calls))]
        steps = [(each.step, each.data) for each in taken if each.step and each.engine is start.engine]
        with gradients(stepper.options.differentiable):
            if len(steps) < len(shown):
                start, steps = stepper.again(start, [call for moment in self.moments for call in moment.calls], present)
            return start.engine.smooth(start.belief, steps, shown)


def _with_late(calls: Sequence[Call], late: Sequence[Call]) -> list[Call]:
    """A moment's calls, and `late` ones, which see its inputs and take the place of a sensor's empty reading."""
    predict = Call(False) if calls[0].measures else calls[0]
    sensors = {(call.sensor, call.h is None) for call in late}
    kept = [call for call in calls if not ((call.sensor, call.h is None) in sensors and _is_empty_update(call))]
    return kept + [call._replace(u=predict.u if call.u is None else call.u, dt=predict.dt) for call in late]


def _is_empty_update(call: Call) -> bool:
    return call.measures and (call.z is None or bool(as_tensor(call.z, "z").isnan().all()))


def private_copy(value: ArrayLike) -> ArrayLike:
    """For later steps to see even if the caller edits theirs. A function stays as it is."""
    if type(value) is np.ndarray:
        return value.copy()
    if value is None or isinstance(value, float | int) or callable(value):
        return value
    if type(value) is list and all(type(item) is float for item in value):
        return value.copy()
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
