"""What an exported filter consists of: its stages, laid out for the core's build without vectors."""

from ctypes import addressof
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..arrays import Kind
from ..estimation import engines
from ..model.state_space import StateSpaceModel
from ..estimation.native_engine import NativeStage
from ..filters.options import Options
from ..estimation.stages import Inputs, Stage, Stager, noises
from ..io.files.survey import Survey, noise_of, require_program
from ..moments.methods import EKF
from ..native.kernels import Kernel, core


@dataclass(frozen=True)
class Step:
    stage: Stage
    native: NativeStage
    noise: np.ndarray | None
    input_noise: np.ndarray | None
    sources: np.ndarray  # for each known input, its place among u and then dt


class Plan:
    """`steps` holds the predict and then each sensor's update."""

    def __init__(self, survey: Survey, options: Options, dtype: torch.dtype) -> None:
        if core is None:
            raise ValueError("the native engine was not compiled: install a C compiler, then reinstall ptpe_filter")
        self.model = model = survey.model
        self.options, self._kind = options, Kind(False, dtype)
        self._kernel = Kernel(core.kernels()["scalar"][dtype == torch.float32], 1, dtype)
        batched = [name for name, part in model._noise_tensors().items() if part.ndim > 2]
        batched += [name for name, axes in (("x0", 1), ("P0", 2)) if model._raw(name).ndim > axes]
        if batched:
            raise ValueError(f"{batched[0]} has leading axes, and a C filter follows one track: give the model one")
        self.inputs = _inputs(survey)
        self.u_size = 0 if self.inputs.u is None else len(self.inputs.u)
        self.stager = stager = survey.stager(self.inputs)
        self.steps = [self._step(stager.stage(*place), model, options) for place in survey.places]
        self.belief: Tensor = engines.with_hidden(
            engines.first_state(model, None, self._kind, options, "x0"), stager, "x0"
        ).packed
        # A predict of x ↦ x from a known x, with P as its noise, checks and factors P.
        still = StateSpaceModel(_same, _same, Q=0, R=0, x0=model.x0, P0=0, state_angles=model.state_angles)
        self.restart = self._step(Stager(still, self.belief[0], Inputs()).stage("f"), still, Options(EKF()))

    def _step(self, stage: Stage, model: StateSpaceModel, options: Options) -> Step:
        for function in stage.functions:
            require_program(function)
        places = {"u": range(self.u_size), "dt": [self.u_size]}
        sources = np.array([i for part in stage.parts for role in part.roles for i in places[role]], np.int32)
        covs = (None if cov is None else cov.numpy() for cov in noises(model, stage, self._kind))
        return Step(stage, NativeStage(stage, options, self._kernel), next(covs), next(covs), sources)

    @property
    def size(self) -> int:
        """Of the whole state."""
        return self.belief.shape[-1]

    @property
    def work(self) -> int:
        """Bytes of workspace. Only the size of a pointer sets another target's apart, so a 32-bit one needs less."""
        structs = [step.native.struct for step in (*self.steps, self.restart)]
        return max(core.stage_work(self._kernel.address, addressof(struct), self.size) for struct in structs)


def _same(x: Tensor) -> Tensor:
    return x


def _inputs(survey: Survey) -> Inputs:
    """Examples of the inputs that the C functions take. An optional one counts if it was given or has been used."""
    found = []
    for role, sensor in survey.places:
        found.append(survey.ways(role, sensor))
        if callable(survey.model._raw(noise_of(role), sensor)):
            found.append(survey.ways(noise_of(role), sensor, found[-1].first))
    if len(sizes := {len(ways.example.u) for ways in found if ways.example.u is not None}) > 1:
        raise ValueError(f"its functions take u of different sizes, {sorted(sizes)}: give them one u")
    u, dt = (
        next((x for x in column if x is not None), None) for column in zip(*(w.example for w in found), strict=True)
    )
    if dt is None and any(all("dt" in way for way in ways.functions) for ways in found):
        dt = Survey.some_dt()
    return Inputs(u, dt)
