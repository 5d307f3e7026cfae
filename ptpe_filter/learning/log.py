"""Readings and inputs, checked once and then handed out in stretches."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays import Kind, broadcast_batches, flatten_batch
from ..estimation import arguments, sequences
from ..model.state_space import StateSpaceModel
from ..estimation.stages import Inputs, label


class Stretch(NamedTuple):
    """Steps `begin` up to `end` of one track."""

    track: int
    begin: int
    end: int


class Log:
    """The arguments of `filter`, on one flat axis of tracks, in float64 on the device of `z`."""

    def __init__(self, model: StateSpaceModel, z: Any, u: Any, dt: Any) -> None:
        if not (sensors := arguments.by_sensor(model, z, None)):
            raise ValueError("z must name at least one sensor")
        device, lengths = Kind.of(sensors[0][1], "z").device, arguments.ragged_lengths(sensors[0][1])
        self.kind = kind = Kind(False, torch.float32 if device.type == "mps" else torch.float64, device)
        logs = {sensor: sequences._log(own, label("z", sensor), kind, lengths).detach() for sensor, own, _ in sensors}
        logs = {sensor: log if log.ndim > 1 else log[:, None] for sensor, log in logs.items()}
        if len(found := {log.shape[-2] for log in logs.values()}) > 1:
            raise ValueError(f"every sensor in z must have the same number of steps (see `align`), got {sorted(found)}")
        steps = found.pop()
        inputs = sequences._inputs(u, dt, kind, steps, lengths)

        batches = {label("z", sensor): log.shape[:-2] for sensor, log in logs.items()} | {"x0": model.x0.shape[:-1]}
        batches |= {name: x.shape[:-2] for name, x in inputs._asdict().items() if x is not None}
        for name, sensor in [("P0", None), ("Q", None), *(("R", sensor) for sensor in logs)]:
            if isinstance(cov := model._raw(name, sensor), Tensor):
                batches[label(name, sensor)] = cov.shape[:-2]
        if getattr(model._raw("input_noise"), "ndim", 0) > 2:
            raise ValueError("fit needs one input_noise for all tracks")
        self.batch = broadcast_batches(batches)

        def flat(x: Tensor) -> Tensor:
            return flatten_batch(torch.atleast_2d(x.detach()), self.batch, 2).expand(-1, steps, -1)

        self.z = {sensor: flat(log) for sensor, log in logs.items()}
        self.inputs = Inputs(*(None if x is None else flat(x) for x in inputs))
        self.lengths: list[int] = flatten_batch(torch.tensor(lengths or steps), self.batch, 0).tolist()
        if not any(self.lengths) or all(log.isnan().all() for log in logs.values()):
            raise ValueError("z holds no readings to fit")

    def without(self, left_out: dict[str | None, Tensor]) -> "Log":
        """A log in which the steps marked (tracks, T) are missing."""
        log = copy.copy(self)
        log.z = self.z | {
            sensor: self.z[sensor].masked_fill(own[..., None], torch.nan) for sensor, own in left_out.items()
        }
        return log

    def arguments(self, stretches: list[Stretch]) -> dict[str, Any]:
        """`z`, `u` and `dt` for `filter`, with a track for each stretch."""

        def cut(x: Tensor) -> Any:
            if len({stretch[1:] for stretch in stretches}) == 1:
                return x[:, stretches[0].begin : stretches[0].end][[stretch.track for stretch in stretches]]
            return [x[track, begin:end] for track, begin, end in stretches]

        z, (u, dt) = {sensor: cut(log) for sensor, log in self.z.items()}, self.inputs
        return {"z": z.get(None, z), "u": None if u is None else cut(u), "dt": None if dt is None else cut(dt[..., 0])}

    def seen(self, block: list[Stretch]) -> dict[str | None, Tensor]:
        """For each sensor (tracks, T, m), whether a reading is there."""
        tracks, begins, ends = zip(*block, strict=True)
        inside = (torch.arange(begins[0], max(ends)) < torch.tensor(ends)[:, None]).to(self.kind.device)[..., None]
        return {sensor: inside & ~log[:, begins[0] : max(ends)][list(tracks)].isnan() for sensor, log in self.z.items()}

    def blocks(self, window: int, windows: int) -> Iterator[list[Stretch]]:
        """The whole log, earliest first, in blocks of at most `windows` windows. A track appears once in a block."""
        begin = 0
        while tracks := [track for track, length in enumerate(self.lengths) if length > begin]:
            end = begin + window * max(1, windows // len(tracks))
            for i in range(0, len(tracks), windows):
                yield [Stretch(track, begin, min(end, self.lengths[track])) for track in tracks[i : i + windows]]
            begin = end
