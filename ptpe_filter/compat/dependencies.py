"""Tell that a callback is unchanged without calling it, by watching everything that its code can read.

A call of even a small network costs more than a step of the filter. But most callbacks read only their own modules,
numbers and arrays, through names that their bytecode spells out, and those can be compared in a microsecond or two.

The search follows every global, closure variable and default of the user's functions. Each attribute name in their code
is looked up in every object, class and Python module that has been found, since the code does not say whose attribute
it is. The search gives up at anything that it does not know to be safe. Such a callback is then called at each step.
"""

import abc
import builtins
import ctypes
import dataclasses
import dis
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..capture.owners import instructions, snapshot
from ..native.kernels import core

_LIBRARIES = ("torch", "numpy", "math")  # whose functions depend on their arguments alone, but for `_UNSAFE_NAMES`
_LIBRARY_LAYERS = ("torch.nn.", "ptpe_filter.onnx.", "ptpe_filter.dynamics")
_UNSAFE_NAMES = {"random", "load", "loadtxt", "genfromtxt", "fromfile", "from_file", "memmap", "ops", "grad"}
_UNSAFE_OPERATIONS = {"IMPORT_NAME", "STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "LOAD_NAME"}
_SAFE_BUILTINS = (
    *(abs, all, any, bool, dict, enumerate, float, int, isinstance, len, list, map, max, min, pow, range, reversed),
    *(round, slice, str, sum, super, tuple, zip, AssertionError, NotImplementedError, TypeError, ValueError),
)
_IMMUTABLE = (NoneType, bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size)
_LIBRARY_CALLABLES = (BuiltinFunctionType, type, type(np.stack))
_NEVER_IN_A_CALL = {
    "__init__",
    "__post_init__",
    "__repr__",
    "__setattr__",
    "__delattr__",
    "__getstate__",
    "__setstate__",
}
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
_MOST_OBJECTS = 10_000
MOST_BYTES_COPIED = 2**14  # a copy of an array this small is quicker than asking for its address
_MOST_BYTES_COMPARED = 2**20  # a callback reads little of a larger array, as of a map, so calling it is quicker
_ABSENT = object()


class Dependencies(NamedTuple):
    """In the forms that capture/owners.py describes."""

    entries: tuple[tuple[dict[Any, object], object, object], ...]
    snapshots: tuple[tuple[Callable[[], object], object, bytes], ...]

    def are_unchanged(self) -> bool:
        return bool(core.unchanged(self.entries, self.snapshots))


def dependencies_of(roots: Iterable[object], weights: Iterable[Tensor]) -> Dependencies | None:
    """All that calling or reading `roots` can depend on, except the values of `weights`. None if that is not known."""
    if core is None:  # comparing memory needs it, and without it a step costs far more than a call
        return None
    search = _Search()
    try:
        search.run(roots, weights)
    except (_Unwatchable, RecursionError):
        return None
    return Dependencies(tuple(search.entries), tuple(search.snapshots))


class _Unwatchable(Exception):
    """Something could change out of sight."""


class _Search:
    def __init__(self) -> None:
        self.entries: list[tuple[dict[Any, object], object, object]] = []
        self.snapshots: list[tuple[Callable[[], object], object, bytes]] = []
        self._visited: dict[int, object] = {}
        self._classes: set[type] = {object, abc.ABC, SimpleNamespace}  # those searched, and those with nothing to find
        self._names = {"forward"}  # of the attributes that any code reads
        self._namespaces: list[tuple[Mapping[str, object], set[str]]] = []  # each with the names already looked up

    def run(self, roots: Iterable[object], weights: Iterable[Tensor]) -> None:
        for weight in weights:
            self._watch_layout(weight)
            self._visited[id(weight)] = weight
        for table in _HOOK_TABLES:
            self._require_empty(vars(nn.modules.module)[f"_global{table}"])
        self._visit_all(roots)
        while pending := [(space, done, name) for space, done in self._namespaces for name in self._names - done]:
            for namespace, done, name in pending:
                done.add(name)
                if name in namespace:
                    self._follow(namespace, name)

    # Watching

    def _watch(self, read: Callable[[], object]) -> None:
        """That `read()` keeps giving an equal result."""
        self.snapshots.append((read, read(), b""))

    def _watch_identity(self, read: Callable[[], object]) -> None:
        found = read()
        self._watch(lambda: read() is found)

    def _watch_layout(self, tensor: Tensor) -> None:
        """How it reads its memory, which `data = data.T` changes. Only in the CPU's dense memory is every edit seen."""
        is_plain = type(tensor) in (Tensor, nn.Parameter) and not vars(tensor)
        if not (is_plain and tensor.is_cpu and tensor.layout == torch.strided):
            raise _Unwatchable
        self._watch(tensor.numel)
        if tensor.ndim > 1:
            self._watch(tensor.stride)

    def _watch_array(self, array: np.ndarray) -> None:
        if array.nbytes > _MOST_BYTES_COMPARED:
            raise _Unwatchable
        if array.nbytes <= MOST_BYTES_COPIED or not array.flags.forc:
            self._watch(lambda: (array.shape, array.dtype, array.tobytes()))
            return
        self._watch(lambda: (array.shape, array.dtype, array.strides))  # first, since a resize frees the memory
        address = array.ctypes.data
        self.snapshots.append((lambda: array.ctypes.data, address, ctypes.string_at(address, array.nbytes)))

    def _follow(self, table: Mapping[Any, object], key: object) -> None:
        """Watch an entry, and search what it holds."""
        if isinstance(table, dict):
            self.entries.append((table, key, table[key]))
        else:
            self._watch_identity(functools.partial(table.get, key, _ABSENT))
        self._visit(table[key])

    def _require_empty(self, table: Mapping[int, object]) -> None:
        if table:
            raise _Unwatchable
        self._watch(table.__len__)

    def _add_namespace(self, namespace: Mapping[str, object], *, may_grow: bool = False) -> None:
        self._namespaces.append((namespace, set()))
        if not may_grow:  # a new attribute could hide one that was found elsewhere
            self._watch(namespace.__len__)

    # Searching

    def _visit_all(self, items: Iterable[object]) -> None:
        for item in items:
            self._visit(item)

    def _visit(self, item: Any) -> None:
        kind = type(item)
        if kind in _IMMUTABLE or isinstance(item, np.number | np.bool_ | np.dtype) or id(item) in self._visited:
            return
        self._visited[id(item)] = item
        if len(self._visited) > _MOST_OBJECTS:
            raise _Unwatchable
        if isinstance(item, Tensor):
            self._watch_layout(item)
            self.snapshots.append(snapshot(item))
        elif kind is np.ndarray and not item.dtype.hasobject:
            self._watch_array(item)
        elif kind in (tuple, list):
            if kind is list:
                held = tuple(item)
                self._watch(lambda: len(item) == len(held) and all(map(operator.is_, item, held)))
            self._visit_all(item)
        elif kind is dict:
            self._watch(lambda: list(item))
            for key in item:
                self._visit(key)
                self._follow(item, key)
        elif isinstance(item, nn.Module):
            self._visit_module(item)
        else:
            self._visit_object(item)

    def _visit_object(self, item: Any) -> None:
        """Anything but data and modules."""
        kind = type(item)
        if kind is FunctionType:
            self._visit_function(item)
        elif kind is MethodType:
            self._visit_all([item.__func__, item.__self__])
        elif kind is functools.partial:
            self._visit_all([item.func, item.args, item.keywords])
        elif kind is staticmethod:
            self._visit(item.__func__)
        elif kind is property:
            self._visit(item.fget)
        elif isinstance(item, ModuleType) and _is_library(item.__name__):
            self._add_namespace(vars(item), may_grow=True)
        elif kind is ModuleType and "__getattr__" not in vars(item):
            self._add_namespace(vars(item))
            self._watch(functools.partial(type, item))
        elif _is_library_callable(item) or any(item is safe for safe in _SAFE_BUILTINS):
            return
        elif kind.__dictoffset__ and not isinstance(item, type | ModuleType):
            self._visit_class_of(item)
            self._add_namespace(vars(item))
            self._watch_identity(functools.partial(vars, item))
        else:
            raise _Unwatchable

    def _visit_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        for table in _HOOK_TABLES:
            self._require_empty(attributes[table])
        self._add_namespace(attributes)
        for name, value in attributes.items():  # a library's layer reads its settings in code that is not searched
            if callable(value):
                self._follow(attributes, name)
            elif not name.startswith("_"):
                self.entries.append((attributes, name, value))
        for table in (attributes["_parameters"], attributes["_buffers"], attributes["_modules"]):
            self._watch(functools.partial(list, table) if len(table) > 1 else table.__len__)  # the order counts too
            for name in table:
                self._follow(table, name)
        self._visit_class_of(module)

    def _visit_class_of(self, instance: object) -> None:
        self._watch(functools.partial(type, instance))  # `__class__` can be assigned
        self._visit_class(type(instance))

    def _visit_class(self, kind: type) -> None:
        """That of an instance. Code that names a class of the user's may run its `__init__`, and is not watched."""
        if kind in self._classes:
            return
        self._classes.add(kind)
        if issubclass(kind, nn.Module) and kind.__module__.startswith(_LIBRARY_LAYERS):
            self._watch(functools.partial(getattr, kind, "forward"))
            return
        if type(kind) not in (type, abc.ABCMeta) or _is_library(kind.__module__):
            raise _Unwatchable  # as TorchScript is, which keeps its attributes out of sight
        members, skipped = vars(kind), _NEVER_IN_A_CALL
        if dataclasses.is_dataclass(kind):  # its comparisons read the fields, through `__class__`
            self._names.update(field.name for field in dataclasses.fields(kind))
            skipped = skipped | {"__eq__", "__hash__"}
        self._add_namespace(members)
        self._watch(functools.partial(getattr, kind, "__bases__"))
        # Operators call special methods without naming them. Those of a compiled class will end the search.
        self._names.update(name for name in members.keys() - skipped if name[:2] == "__" and callable(members[name]))
        for base in kind.__bases__:
            self._visit_class(base)

    def _visit_function(self, function: FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name == "__class__":  # for `super()`, which finds only what the instance's classes hold
                continue
            try:
                self._visit(cell.cell_contents)
            except ValueError:  # not assigned yet
                raise _Unwatchable from None
            self._watch_identity(functools.partial(getattr, cell, "cell_contents", _ABSENT))
        if _is_library(function.__globals__.get("__name__", "")):
            if function.__name__ in _UNSAFE_NAMES:
                raise _Unwatchable
            return
        code, defaults, keywords = function.__code__, function.__defaults__, function.__kwdefaults__
        self._watch(
            lambda: (
                function.__code__ is code and function.__defaults__ is defaults and function.__kwdefaults__ is keywords
            )
        )
        self._visit_all([defaults, keywords])
        self._add_namespace(vars(function))
        for instruction in instructions(code):
            self._visit_instruction(instruction, function)

    def _visit_instruction(self, instruction: dis.Instruction, function: FunctionType) -> None:
        operation, name, scope = instruction.opname, instruction.argval, function.__globals__
        if operation in _UNSAFE_OPERATIONS or (operation == "STORE_DEREF" and name in function.__code__.co_freevars):
            raise _Unwatchable
        if operation == "LOAD_GLOBAL":
            if name in scope:
                self._follow(scope, name)
            else:
                self._watch(functools.partial(scope.__contains__, name))
                self._visit(getattr(builtins, name, _ABSENT))
        elif instruction.opcode in dis.hasname:
            if name in _UNSAFE_NAMES or name.startswith("__"):
                raise _Unwatchable
            self._names.add(name)


def _is_library(module_name: str) -> bool:
    parts = module_name.split(".")
    return parts[0] in _LIBRARIES and _UNSAFE_NAMES.isdisjoint(parts)


def _is_library_callable(item: object) -> bool:
    if isinstance(item, np.ufunc):  # `frompyfunc` makes these from the user's code too
        return getattr(np, item.__name__, None) is item
    if not isinstance(item, _LIBRARY_CALLABLES):
        return False
    return _is_library(getattr(item, "__module__", None) or "") and getattr(item, "__name__", "") not in _UNSAFE_NAMES
