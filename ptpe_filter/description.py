"""Say what was captured, what it costs, and which engine will run it."""

import re
from collections import Counter

import torch

from .arrays import ArrayLike, gradients
from .capture.function import Function
from .filters.options import Options
from .model.compiled import CompiledModel
from .model.inputs import Inputs
from .model.state_space import StateSpaceModel, definition_of
from .moments.linearise import lineariser_for
from .moments.methods import UKF, ClosedForm, Method, resolve_method


def _describe(function: Function, wanted: Method) -> list[str]:
    target, program = function.target, function.program
    hidden = f", {target.hidden_size} hidden" if target.hidden_size else ""
    known = f", {sum(shape[0] if shape else 1 for shape in target.known)} known" if target.known else ""
    outputs = function.size - target.hidden_size * target.recurrent
    lines = [f"{function.name}: {target.size} states{hidden}{known} -> {outputs} values"]
    if not program:
        how = "falls back to sigma points" if isinstance(wanted, ClosedForm) else "is called as it is"
        return [*lines, f"  not captured, so it {how}: {function.obstacle}"]
    units = Counter[str]()
    for op in program.ops:
        units["piecewise linear" if op.unit == "clamp" else op.unit] += op.size * op.is_source
    units["products"] = program.product_count
    parts = [
        f"{sum(op.kind == 'dense' for op in program.ops)} dense maps",
        *(f"{n:,} {name}" for name, n in (+units).items()),
    ]
    lines.append(f"  captured: {', '.join(parts)}" + ("; linear, so every method is exact" if program.linear else ""))
    if function.hosted:
        lines.append("  PyTorch computes part of its known input before each step")
    cost = lineariser_for(function, wanted, torch.empty(0)).multiplications()
    return [*lines, f"  cost: about {float(f'{cost:.2g}'):,.0f} multiplications"]


def summary(
    model: StateSpaceModel,
    u: ArrayLike = None,
    *,
    dt: ArrayLike = None,
    method: str | Method = "ptpe",
    engine: str = "auto",
) -> str:
    """Describe how a model will run: what was captured, its cost, the engine, and the reason for any fallback.

    Args:
        model: The model.
        u: An example input (..., k), if a function takes one.
        dt: An example time step, likewise.
        method: As for `filter`.
        engine: As for `filter`.
    """
    definition, options = definition_of(model), Options(resolve_method(method), engine)
    with gradients(False):
        stages = CompiledModel(definition, Inputs.example(u, dt)).stages
    hidden, kind = sum(len(stage.hidden) for stage in stages), definition.kind
    lines = [f"state: {', '.join(model.state_names)}" + (f", and {hidden} hidden values" if hidden else "")]
    for stage in stages:
        lines += _describe(stage.function, options.method)
        lines += _describe(stage.noise_function.function, UKF())[:2] if stage.noise_function else []
    chosen = options.engine_for(kind, stages)
    text = "\n".join([*lines, f"method: {method}", f"engine: {chosen}, {str(kind.dtype)[6:]} on {kind.device}"])
    return re.sub(r"(?<= )1 (state|value|dense map|product|hidden value)s\b", r"1 \1", text)
