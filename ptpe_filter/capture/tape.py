"""Record the operations that a callable runs. This is the one file that uses PyTorch's private interfaces."""

import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..errors import user_frame
from ..nests import leaves_of, substitute


class Unsupported(Exception):
    """The function has no Program. It can still be run at sigma points."""


class NotAFunction(Exception):
    """The callable's output is not determined by its input, so no method can filter with it."""


class HiddenShapeError(RuntimeError):
    """PyTorch's raw recurrent operations do not check this, and crash."""


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor on the tape: which one, and where in which storage it lay at the time."""

    slot: int
    storage: int
    shape: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    offset: int = 0
    dtype: torch.dtype = torch.float64


@dataclass(slots=True)
class Call:
    """One operation. `name` is ATen's, "escape" where Python read a tensor's values, "elementwise" or "program"."""

    name: str
    function: Callable[..., Any] = field(compare=False)
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Ref, ...]
    written: Ref | None = None
    where: str = field(default="", compare=False)

    def named_arguments(self) -> dict[str, Any]:
        """Every argument of an ATen operation by its name, in order, with the defaults filled in."""
        schema = self.function._schema.arguments  # type: ignore[attr-defined]
        given = dict(zip((argument.name for argument in schema), self.args, strict=False)) | self.kwargs
        return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}

    def has_tag(self, tag: torch.Tag) -> bool:
        return tag in getattr(self.function, "tags", ())


def edit_count(tensor: Tensor) -> int:
    """How often PyTorch has seen `tensor` written in place."""
    return 0 if tensor.is_inference() else tensor._version


@dataclass
class Tape:
    inputs: list[Ref] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    leaves: dict[int, Tensor] = field(default_factory=dict)  # tensors from outside: weights, buffers, literals
    storage_sizes: list[int] = field(default_factory=list)
    outputs: list[Ref] = field(default_factory=list)

    def matches(self, other: "Tape") -> bool:
        """Whether both ran the same operations on the same weights."""

        def same(a: Tensor, b: Tensor) -> bool:
            return a is b or (not (a.requires_grad or b.requires_grad) and a.device == b.device and torch.equal(a, b))

        return (self.calls, self.outputs) == (other.calls, other.outputs) and all(
            same(a, b) for a, b in zip(self.leaves.values(), other.leaves.values(), strict=True)
        )


class Observer(Protocol):
    """Follows a run, and takes a registered function or a stored Program as a single call."""

    def call_as_one(self, name: str, function: Callable[[Tensor], Tensor], z: Tensor, owner: object) -> Tensor: ...


_active = threading.local()


@contextmanager
def observed_by(observer: Observer | None) -> Iterator[None]:
    """Send this thread's uses of `call_as_one` to `observer`."""
    outer, _active.observer = getattr(_active, "observer", None), observer
    try:
        yield
    finally:
        _active.observer = outer


@contextmanager
def eager_execution() -> Iterator[None]:
    """Run without compilers, and below autograd: there `lstm` and its kin arrive whole, and give ordinary tensors."""
    with (
        torch.no_grad(),
        torch._C._AutoDispatchBelowAutograd(),
        torch.jit.optimized_execution(False),
        torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext(),
    ):
        yield


_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_TRAIN_MODE = "{} is in training mode: call .eval() on the network"


class Recorder(TorchDispatchMode):
    """Records operations, taking composite ones apart unless they are named in `whole`."""

    def __init__(self, whole: Collection[str], undo: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.tape, self._whole, self._undo = Tape(), whole, undo
        self._slots: dict[int, int] = {}
        self._storages: dict[int, int] = {}
        self._made: dict[int, Ref] = {}  # for each storage made on the tape, a tensor in it
        self._alive: list[Tensor] = []
        self.wrote_outside = False  # whether an operation wrote to a tensor from outside, such as a buffer
        self.failed_on_mixed_dtypes = False  # whether an operation that raised had floats of several precisions

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it imports the compiler, which takes seconds

    @contextmanager
    def recording(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        self.tape.inputs = [self._ref(tensor, made=True) for tensor in inputs]
        with eager_execution(), observed_by(self), _PythonGuard(self), self:
            yield

    def call_as_one(self, name: str, function: Callable[[Tensor], Tensor], z: Tensor, owner: object) -> Tensor:
        """Record `function(z)` as one call. The weights of `owner` become leaves, though no call reads them."""
        if isinstance(owner, torch.nn.Module):
            for weight in (*owner.parameters(), *owner.buffers()):
                self._ref(weight)
        result: Tensor = self.record(name, lambda z, **_: function(z.clone()), (z,), {"owner": owner})
        return result

    def finish(self, outputs: Sequence[Tensor]) -> Tape:
        self.tape.outputs = [self._ref(tensor) for tensor in outputs]
        return self.tape

    def _ref(self, tensor: Tensor, *, made: bool = False) -> Ref:
        dense = tensor.layout == torch.strided
        key = tensor.untyped_storage()._cdata if dense else id(tensor)
        storage = self._storages.setdefault(key, len(self._storages))
        if storage == len(self.tape.storage_sizes):
            self.tape.storage_sizes.append(tensor.untyped_storage().nbytes() // tensor.element_size() if dense else 0)
            fresh = made
        else:
            fresh = False
        new = made or id(tensor) not in self._slots
        if new:
            self._slots[id(tensor)] = len(self._alive)
            self._alive.append(tensor)
        layout = (tensor.stride(), int(tensor.storage_offset())) if dense else ((), 0)
        ref = Ref(self._slots[id(tensor)], storage, tuple(tensor.shape), *layout, tensor.dtype)
        if fresh:
            self._made[storage] = ref
        elif new and not made and storage in self._made:  # an alias made where the mode does not see it
            view = (self._made[storage], ref.shape, ref.stride, ref.offset)
            self.tape.calls.append(Call("as_strided", torch.as_strided, view, {}, (ref,)))
        elif new and not made:
            if tensor.is_meta:
                raise NotAFunction("it has weights on the meta device, which hold no values: load them first")
            self.tape.leaves[ref.slot] = tensor
        return ref

    def record(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, written: Any = None) -> Any:
        """Run `function`, and put it on the tape as one call."""
        arg_refs, kwarg_refs, target = substitute((args, kwargs, written), Tensor, self._ref)
        if target is not None and target.storage not in self._made:
            self._undo.append((written, written.clone()))
            self.wrote_outside = True
        result = function(*args, **kwargs)
        outputs = tuple(self._ref(tensor, made=True) for tensor in leaves_of(result, Tensor))
        frame = user_frame()[0]
        where = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
        self.tape.calls.append(Call(name, function, arg_refs, kwarg_refs, outputs, target, where))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch(func, args, kwargs or {})
        except RuntimeError:
            dtypes = {tensor.dtype for tensor in leaves_of((args, kwargs), Tensor) if tensor.is_floating_point()}
            self.failed_on_mixed_dtypes = len(dtypes) > 1
            raise

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        if name == "lift_fresh":  # a literal: copy it, so that later writes leave the tape's own as it was
            return self.record("clone", torch.ops.aten.clone.default, args, {})
        _refuse_faults(name, func, args, kwargs)
        if name.removesuffix("_") not in self._whole and _is_composite(func):
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        written = kwargs.get("out", args[0]) if func._schema.is_mutable else None
        name = "escape" if name == "_local_scalar_dense" else name
        return self.record(name, func, args, kwargs, written if isinstance(written, Tensor) else None)


@functools.cache
def _is_composite(func: Any) -> bool:
    return bool(func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def _refuse_faults(name: str, func: Any, args: Any, kwargs: Any) -> None:
    """Stop randomness and batch statistics before they run, and hidden states that would crash PyTorch."""
    if name in _RECURRENT:
        if len(args) == 9 and isinstance(args[3], bool):
            layers, dropout, train, both_ways, batch_first = args[4:]
            if train and dropout and layers > 1:
                raise NotAFunction(_TRAIN_MODE.format("dropout"))
            expected = (layers * (1 + both_ways), args[0].shape[0 if batch_first else 1])
            for hidden in leaves_of(args[1], Tensor):
                if hidden.shape[:-1] != expected:
                    raise HiddenShapeError(
                        f"expected a hidden state of shape {(*expected, -1)}, got {tuple(hidden.shape)}"
                    )
    elif "dropout" in name:
        if args[1] and args[2]:
            raise NotAFunction(_TRAIN_MODE.format("dropout"))
    elif name.startswith("rrelu"):
        if Call(name, func, args, kwargs, ()).named_arguments()["training"]:
            raise NotAFunction(_TRAIN_MODE.format("RReLU"))
    elif name == "batch_norm":
        _refuse_batch_statistics(args[5], args[3])
    elif torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
        raise NotAFunction(
            f"it draws random numbers ({name}): call .eval() on the network or return the mean, and put the noise in "
            "Q or R"
        )


def _refuse_batch_statistics(training: bool, running_mean: Tensor | None) -> None:
    if training and running_mean is None:
        raise NotAFunction("batch norm without running statistics mixes the rows of a batch, even in eval mode")
    if training:
        raise NotAFunction(_TRAIN_MODE.format("batch norm"))


class _PythonGuard(TorchFunctionMode):
    """Sees the ways out of a tensor that never reach the dispatcher."""

    _ESCAPES = frozenset({"numpy", "tolist", "__array__", "__dlpack__", "data_ptr"})

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in self._ESCAPES:
            self._recorder.record("escape", lambda _: None, args[:1], {})
            with _disable_current_modes():
                return func(*args, **kwargs)
        if func is torch.nn.functional.batch_norm:
            _refuse_batch_statistics(kwargs.get("training", False), args[1])
        if name in ("tensor", "as_tensor", "asarray", "new_tensor") and args:
            data = args[-1]
            if isinstance(data, list | tuple) and (parts := leaves_of(data, Tensor)):
                like = args[0] if name == "new_tensor" else parts[0]
                return _stack(data, like).to(dtype=kwargs.get("dtype"), device=kwargs.get("device"))
        return func(*args, **kwargs)


def _stack(data: Any, like: Tensor) -> Tensor:
    """What `torch.tensor(data)` gives for nested lists of numbers and tensors, by operations that the tape sees."""
    if isinstance(data, list | tuple):
        return torch.stack([_stack(item, like) for item in data])
    if isinstance(data, Tensor):
        return data.reshape(()).to(like)
    return torch.tensor(data, dtype=like.dtype, device=like.device)


def call_as_one(name: str, function: Callable[[Tensor], Tensor], z: Tensor, owner: Any = None) -> Tensor:
    """`function(z)`, which a tape in progress records as a single call, along with the weights of `owner`."""
    observer: Observer | None = getattr(_active, "observer", None)
    if observer is None:
        return function(z)
    with observed_by(None), _disable_current_modes(), torch._C.DisableTorchFunction():
        return observer.call_as_one(name, function, z, owner)
