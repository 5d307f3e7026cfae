"""Run a job in the C core: whole tracks in one call, with threads across tracks."""

import ctypes
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import addressof

import numpy as np
import torch
from torch import Tensor

from ..errors import require_memory
from ..moments.methods import EKF
from ..native import structs
from ..native.kernels import Kernel, core, kernel_for, thread_count
from ..native.packing import address, flags, pack_function
from .bounds import project
from .job import Job, Result, blank_reports
from .options import Options
from .stages import Stage
from .torch_step import State

# In rough multiplications. Below the first, threads cost more than they save. Above the second, the work leaves the
# calling thread even on one core, so that Ctrl-C can stop it.
_WORTH_THREADS, _LONG = 3e6, 2e9


class NativeStage:
    """Owns everything that `struct` points to."""

    def __init__(self, stage: Stage, options: Options, kernel: Kernel) -> None:
        width = stage.hidden_start + stage.hidden_size if stage.hidden_size else stage.state_size
        self.parts = [pack_function(stage.function, options.method, kernel, width + stage.noisy_size, stage.angles)]
        self.parts += [pack_function(stage.noise.function, EKF(), kernel, 0)] if stage.noise else []
        gate = options.gate_limits(stage.size) if stage.measures and options.gate else None
        limits = [None if given is None else np.array(given, kernel.numpy_type) for given in (stage.bounds, gate)]
        self._arrays = [flags(stage.state_angles), *limits]
        parts = self.parts[0].struct, self.parts[1].struct if stage.noise else structs.Function()
        self.struct = structs.Stage(*parts, *map(address, self._arrays))
        for name in ("measures", "size", "state_size", "hidden_start", "hidden_size", "noisy_size", "dt_index"):
            setattr(self.struct, name, getattr(stage, name))

    @property
    def cost(self) -> int:
        function = self.struct.function
        return int(5000 + (function.latent + 64) * function.slots * 8 + function.latent * function.sources**2)


def _dense_rows(tensor: Tensor | None) -> Tensor | None:
    """The same data (batch, T, ...), with each step's entries contiguous. Broadcast axes stay broadcast."""
    if tensor is None or not tensor.numel():
        return None
    if tensor[0, 0].is_contiguous():
        return tensor
    distinct = tensor[tuple(slice(None if tensor.stride(axis) else 1) for axis in (0, 1))]
    return distinct.contiguous().expand(tensor.shape)


def _stream(tensor: Tensor | None) -> structs.Stream:
    if tensor is None:
        return structs.Stream()
    return structs.Stream(tensor.data_ptr(), *(tensor.stride(axis) * tensor.element_size() for axis in (0, 1)))


def run(job: Job) -> Result:
    kernel, count, size = kernel_for(job.start.packed.dtype), len(job.start.packed), job.stages[0].state_size
    stages = [NativeStage(stage, job.options, kernel) for stage in job.stages]
    reports = blank_reports(job)
    data = [[*map(_dense_rows, feed), *report] for feed, report in zip(job.feeds, reports, strict=True)]
    feeds = (structs.Feed * len(stages))(
        *(structs.Feed(addressof(stage.struct), *map(_stream, own)) for stage, own in zip(stages, data, strict=True))
    )
    beliefs = job.start.packed.clone(memory_format=torch.contiguous_format)
    means, covs = beliefs.new_empty(count, job.steps, size), beliefs.new_empty(count, job.steps, size, size)
    totals, lengths = np.zeros(count), None if job.lengths is None else job.lengths.numpy()
    cost = count * job.steps * sum(stage.cost for stage in stages)
    shares = max(1, min(count, thread_count())) if cost > _WORTH_THREADS else 1
    # Threads take runs of tracks of about equal total length, several each, so that a slow core holds up little.
    runs = 1 if shares == 1 else min(count, 8 * shares)
    ends = np.cumsum(np.ones(count) if lengths is None else lengths + 1)
    bounds = [0, *np.searchsorted(ends, ends[-1:] * np.arange(1, runs) / runs, side="right").tolist(), count]
    pointers = (
        addressof(feeds),
        address(lengths),
        beliefs.data_ptr(),
        means.data_ptr(),
        covs.data_ptr(),
        address(totals),
    )
    pieces = [
        structs.Job(*pointers, bounds[i], bounds[i + 1], job.steps, len(stages), beliefs.shape[-1], job.smooth)
        for i in range(runs)
    ]
    work = core.job_work(kernel.address, addressof(pieces[0]))
    require_memory(shares * work, f"{'smoothing' if job.smooth else 'filtering'} {job.steps:,} steps of this model")

    def run_piece(piece: ctypes.Structure) -> int:
        space = kernel.workspace(work)
        return int(core.run(kernel.address, addressof(piece), address(space)))

    if shares == 1 and cost < _LONG:
        failures = [run_piece(pieces[0])]
    else:
        with ThreadPoolExecutor(shares) as pool, job.progress(count * job.steps) as done:
            try:
                futures = [pool.submit(run_piece, piece) for piece in pieces]
                while wait(futures, timeout=0.1).not_done:
                    done(sum(max(0, piece.track - piece.first_track) * job.steps + piece.step for piece in pieces))
                failures = [future.result() for future in futures]
            finally:
                for piece in pieces:
                    piece.stop = 1
    for failure, piece in zip(failures, pieces, strict=True):
        if failure:
            raise job.error(failure, piece.feed, piece.step, piece.track)
    if job.smooth and job.stages[0].bounds:
        means = project(means.flatten(0, 1), covs.flatten(0, 1), job.stages[0].bounds).view_as(means)
    return Result(means, covs, torch.from_numpy(totals).to(beliefs.dtype), State(beliefs), reports)
