"""Say what was captured, what it costs, and which engine will run it."""

import re
from collections import Counter

from .arrays import ArrayLike, require_finite
from .capture.function import Function
from .estimation import arguments, engines
from .estimation.model import StateSpaceModel
from .estimation.options import Options
from .estimation.stages import Inputs, Stager
from .moments.linearise import method_for
from .moments.methods import EKF, UKF, ClosedForm, Method, MonteCarlo, PaperMethod, points_of, resolve_method
from .moments.papers import sweep_class
from .native.kernels import choose_engine


def _multiplications(function: Function, method: Method) -> int:
    """For one linearisation, roughly."""
    program, latent, outputs = function.program, function.target.uncertain_size, function.size
    assert program
    dense = sum(
        op.size * op.inputs[0].size // int(op.params[0] * op.params[1]) for op in program.ops if op.kind == "dense"
    )
    forward, units = dense + program.value_count, program.unit_count
    if isinstance(method, UKF | MonteCarlo):
        return (len(points_of(method, latent).offsets) + 1) * (forward + 20 * units + outputs * (outputs + 2 * latent))
    if isinstance(method, EKF):
        return (1 + latent) * forward + 20 * units
    if isinstance(method, PaperMethod):
        return (1 + latent) * forward + 500 * units + sweep_class(method).multiplications(program, forward, latent)
    sources = units + 2 * program.product_count
    return (1 + latent + outputs) * forward + 500 * units + sources**2 * (latent + outputs + 2 * method.order) // 2


def _describe(function: Function, wanted: Method) -> list[str]:
    target, program, method = function.target, function.program, method_for(function, wanted)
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
    lines += ["  PyTorch computes part of its known input before each step"] * function.hosted
    return [*lines, f"  cost: about {float(f'{_multiplications(function, method):.2g}'):,.0f} multiplications"]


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
    arguments.require_model(model)
    kind, options = model._kind, Options(resolve_method(method))
    given = None if u is None else require_finite(kind.take(u, "u"), "u")
    inputs = Inputs(
        given if given is None or given.ndim else given[None], None if dt is None else arguments.time_steps(dt, kind)
    )
    with engines.gradients(False):
        stager = Stager(model, kind.take(model.x0, "x0"), inputs)
        stages = [stager.stage("f"), *(stager.stage("h", sensor) for sensor in model._sensors or [None])]
    functions, hidden = [f for stage in stages for f in stage.functions], sum(stage.hidden_size for stage in stages)
    lines = [f"state: {', '.join(model.state_names)}" + (f", and {hidden} hidden values" if hidden else "")]
    for stage in stages:
        lines += _describe(stage.function, options.method)
        lines += _describe(stage.noise.function, UKF())[:2] if stage.noise else []
    chosen = choose_engine(engine, kind, options.needs_torch, functions)
    text = "\n".join([*lines, f"method: {method}", f"engine: {chosen}, {str(kind.dtype)[6:]} on {kind.device}"])
    return re.sub(r"(?<= )1 (state|value|dense map|product|hidden value)s\b", r"1 \1", text)
