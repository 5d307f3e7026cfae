"""Run a graph.

Values that depend on the inputs or the weights are tensors. Shapes, positions and single numbers are NumPy arrays, so
the arithmetic that exporters do on them stays out of a capture.
"""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import require_memory
from .graph import Graph, Node
from .operators import DATA_INPUTS, OPERATORS
from .recurrent import LAYERS

_MOST_TURNS = 10_000
_OWN = ("Shape", "Size", "Cast", "CastLike", "ConstantOfShape", "Range", "If", "Loop", "Scan")
SUPPORTED = frozenset({*OPERATORS, *LAYERS, *_OWN})
Scope = Mapping[str, Any]


class NodeError(ValueError):
    """A node could not run."""


class Interpreter:
    """Floating-point values take the type and device of `like`.

    `rebatch` is a pair of batch sizes: the one that the exporter wrote into the graph's shapes, and the one in use.
    """

    def __init__(self, like: Tensor, rebatch: tuple[int, int] | None = None) -> None:
        self.like, self.rebatch, self.turns = like, rebatch, 0

    def tensor(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        dtype = self.like.dtype if value.dtype.kind == "f" else None
        return torch.tensor(value.copy(), dtype=dtype, device=self.like.device)

    def run(self, graph: Graph, inputs: Sequence[Any], outer: Scope) -> list[Any]:
        scope = ChainMap({"": None, **graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}, outer)  # type: ignore[arg-type]
        for node in graph.nodes:
            try:
                results = self.apply(node, [scope[name] for name in node.inputs], scope)
            except (MemoryError, NodeError):
                raise
            except Exception as error:
                raise NodeError(f"the {node.op} node that gives {node.outputs[0]!r} failed: {error}") from error
            scope.update((name, result) for name, result in zip(node.outputs, results, strict=False) if name)
        return [scope[name] for name in graph.outputs]

    def apply(self, node: Node, inputs: list[Any], scope: Scope) -> Sequence[Any]:
        op, attributes = node.op, node.attributes
        if op == "Unit":  # see units.py
            return [attributes["function"](self.tensor(inputs[0]))]
        if op in ("If", "Loop", "Scan"):
            return getattr(self, f"_{op.lower()}")(inputs, scope, **attributes)
        if op in ("Shape", "Size"):
            shape = inputs[0].shape[attributes.get("start") : attributes.get("end")]
            return [np.array(shape if op == "Shape" else math.prod(shape), np.int64)]
        if op in ("Cast", "CastLike"):
            return [self._cast(inputs[0], attributes.get("to") or _family(inputs[1]))]
        if op in ("Reshape", "Expand") and self.rebatch and self.rebatch[0] in (sizes := inputs[1].tolist()):
            sizes[sizes.index(self.rebatch[0])] = self.rebatch[1]
            inputs[1] = np.array(sizes)
        _limit_growth(op, inputs)
        if op not in OPERATORS and op not in LAYERS:
            inputs = [value.detach().cpu().numpy() if isinstance(value, Tensor) else value for value in inputs]
        if op not in LAYERS and not any(isinstance(value, Tensor) for value in inputs):
            from .reading import evaluate

            return evaluate(node, inputs)
        count = DATA_INPUTS.get(op, len(inputs))
        inputs = [v if i >= count or (op in LAYERS and i == 4) else self.tensor(v) for i, v in enumerate(inputs)]
        extras = (
            {"opset": node.opset} if op.endswith("Softmax") else {"outputs": len(node.outputs)} if op == "Split" else {}
        )
        result = (LAYERS.get(op) or OPERATORS[op])(*inputs, **attributes, **extras)
        return [result] if isinstance(result, Tensor) else result

    def _cast(self, value: Any, family: str) -> Any:
        if isinstance(value, Tensor):
            return value.to({"float": self.like.dtype, "int": torch.int64, "bool": torch.bool}[family])
        return value.astype({"float": np.float64, "int": np.int64, "bool": np.bool_}[family])

    def _turn(self, body: Graph, inputs: Sequence[Any], scope: Scope) -> list[Any]:
        self.turns += 1
        if self.turns > _MOST_TURNS:
            raise ValueError(f"its loops run for more than {_MOST_TURNS:,} turns")
        return self.run(body, inputs, scope)

    def _stack(self, parts: Sequence[Any], axis: int = 0) -> Any:
        if all(isinstance(part, np.ndarray) for part in parts):
            return np.stack(parts, axis)
        return torch.stack([self.tensor(part) for part in parts], axis)

    def _if(self, inputs: list[Any], scope: Scope, then_branch: Graph, else_branch: Graph) -> list[Any]:
        return self.run(then_branch if inputs[0].item() else else_branch, [], scope)

    def _loop(self, inputs: list[Any], scope: Scope, body: Graph) -> list[Any]:
        limit, going, *carried = inputs
        history: list[list[Any]] = []
        while (limit is None or len(history) < limit.item()) and (going is None or going.item()):
            condition, *results = self._turn(body, [np.array(len(history)), np.array(True), *carried], scope)
            going, carried = None if going is None else condition, results[: len(carried)]
            history.append(results[len(carried) :])
        return [*carried, *map(self._stack, zip(*history, strict=True))]

    def _scan(self, inputs: list[Any], scope: Scope, body: Graph, num_scan_inputs: int, **settings: Any) -> list[Any]:
        def setting(name: str, i: int) -> int:
            return int(settings[name][i]) if name in settings else 0

        carried, history = inputs[:-num_scan_inputs], []
        sequences = [
            self.tensor(part).unbind(setting("scan_input_axes", i))[:: 1 - 2 * setting("scan_input_directions", i)]
            for i, part in enumerate(inputs[-num_scan_inputs:])
        ]
        for items in zip(*sequences, strict=True):
            results = self._turn(body, [*carried, *items], scope)
            carried = results[: len(carried)]
            history.append(results[len(carried) :])
        return carried + [
            self._stack(parts[:: 1 - 2 * setting("scan_output_directions", i)], setting("scan_output_axes", i))
            for i, parts in enumerate(zip(*history, strict=True))
        ]


def _family(value: Any) -> str:
    name = str(value.dtype)
    return "float" if "float" in name else "bool" if "bool" in name else "int"


def _limit_growth(op: str, inputs: list[Any]) -> None:
    """A few bytes of a file can ask for an array of any size."""
    if op in ("ConstantOfShape", "Expand", "Tile"):
        count = math.prod(inputs[-1].tolist()) * (math.prod(inputs[0].shape) if op == "Tile" else 1)
    elif op == "Range":
        count = (inputs[1].item() - inputs[0].item()) / inputs[2].item()
    else:
        return
    require_memory(8 * count, f"its {op} node")
