"""The text of an export's files, and the memory that the filter needs."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ..errors import require_memory
from ..moments.methods import PTPE
from . import literals
from .plan import Plan, Step
from .replay import Replay

CORE = Path(__file__).parents[1] / "native" / "core"

# Upper bounds in bytes, for a Cortex-M4 at -Os with libm included. The tests hold them to a real build.
_CODE = {"float": 44_000, "double": 62_000}
_STACK = {"float": (2_600, 140), "double": (4_200, 200)}  # at least, and for each order
_BYTES_PER_WEIGHT = 200  # while writing

# A header of one of these names would hide the C library's.
_TAKEN = (
    *("assert", "complex", "ctype", "errno", "features", "fenv", "float", "inttypes", "iso646", "limits", "locale"),
    *("math", "setjmp", "signal", "stdarg", "stdbool", "stddef", "stdint", "stdio", "stdlib", "string", "strings"),
    *("tgmath", "time", "wchar", "wctype", "core", "ptpe", "own"),
)


@dataclass(frozen=True)
class Footprint:
    """Upper bounds in bytes, on a Cortex-M4 at -Os.

    Attributes:
        ram: The struct of one filter, on any 32-bit or 64-bit target.
        stack: During a call.
        constants: The weights and the program.
        flash: Those, the code and what it takes from libm.
    """

    ram: int
    stack: int
    constants: int
    flash: int

    def __str__(self) -> str:
        return (
            f"RAM:   at most {self.ram:,} bytes for each filter, and {self.stack:,} of stack on a Cortex-M4 at -Os\n"
            f"Flash: at most {self.flash:,} bytes there, of which {self.constants:,} are the model's constants"
        )


def require_name(name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,30}", name):
        raise ValueError(
            f"name must be a C identifier of at most 31 characters that starts with a letter, got {name!r}"
        )
    if name.lower() in _TAKEN:
        raise ValueError(f"name cannot be {name!r}, which C or the filter's core already uses")


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(quoted=literals.quoted, numbers=literals.numbers)
    return environment


def _define(constants: literals.Constants, label: str, step: Step) -> dict[str, Any]:
    return {
        "label": label,
        "sensor": step.stage.sensor,
        "size": step.stage.size,
        "stage": constants.structure(f"{label}_stage", step.native.struct, step.native),
        "noise": constants.array(f"{label}_noise", step.noise),
        "input_noise": constants.array(f"{label}_input_noise", step.input_noise),
        "sources": constants.array(f"{label}_sources", step.sources if len(step.sources) else None),
        "known": len(step.sources),
    }


def render(plan: Plan, replay: Replay, name: str, real: str) -> tuple[dict[str, bytes], Footprint]:
    """The files by their paths. `real` is "float" or "double"."""
    weights = sum(len(part._layout.constants) for step in plan.steps for part in step.native.parts)
    require_memory(_BYTES_PER_WEIGHT * weights, f"writing {weights:,} weights as C")
    constants, method, sensors = literals.Constants(), plan.options.method, plan.model._sensors
    steps = [_define(constants, f"own_{f'h{i - 1}' if i else 'f'}", step) for i, step in enumerate(plan.steps)]
    for step, word in zip(steps[1:], literals.identifiers(sensors) or [""], strict=True):
        step["suffix"] = word and "_" + word
    first, restart = constants.array("own_start", plan.belief.numpy()), plan.restart.native
    restart_stage = constants.structure("own_restart_stage", restart.struct, restart)
    order, known = max(3, method.order if isinstance(method, PTPE) else 0), max(1, *(step["known"] for step in steps))
    numbers = 2 * plan.belief.numel() + plan.u_size + 1 + known
    footprint = Footprint(
        ram=plan.work + 24 + -(-numbers * plan.belief.element_size() // 8) * 8,
        stack=_STACK[real][0] + order * _STACK[real][1],
        constants=constants.size + 64 * len(steps),
        flash=constants.size + 64 * len(steps) + _CODE[real] + 100 * len(sensors),
    )
    given = {
        "name": name,
        "NAME": name.upper(),
        "real": real,
        "plan": plan,
        "states": list(zip(literals.identifiers(plan.model.state_names), plan.model.state_names, strict=True)),
        "timed": plan.inputs.dt is not None,
        "order": order,
        "known": known,
        "predict": steps[0],
        "updates": steps[1:],
        "definitions": constants.definitions,
        "first": first,
        "restart": restart_stage,
        "footprint": footprint,
        "replay": replay,
        "given": np.concatenate([replay.data.inputs, *replay.data.z], 1).astype(plan.belief.numpy().dtype),
        "angles": np.array(plan.steps[0].stage.state_angles, np.uint8),
    }
    paths = {"filter.h": f"{name}.h", "filter.c": f"{name}.c", "check.c": f"{name}_check.c", "Makefile": "Makefile"}
    files = {path: _templates().get_template(f"{kind}.jinja").render(given).encode() for kind, path in paths.items()}
    core = {f"core/{path.name}": path.read_bytes() for path in sorted(CORE.glob("*.[ch]"))}
    _require_distinct(name, files[f"{name}.h"], b"\n".join(core.values()))
    return files | core, footprint


def _require_distinct(name: str, header: bytes, core: bytes) -> None:
    pattern = re.compile(rb"\b%s_\w+" % name.encode(), re.IGNORECASE)
    if shared := set(pattern.findall(header)) & set(pattern.findall(core)):
        raise ValueError(f"name cannot be {name!r}, since the filter's core already uses {min(shared).decode()}")
