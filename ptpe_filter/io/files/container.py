"""The file itself: tensors and a description in safetensors form, under one checksum."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from ...errors import require_memory
from .schema import VERSION, Description

_KEY = "ptpe_filter"
_DTYPES = ("F32", "F64", "I64")


class _Versioned(msgspec.Struct):
    version: int


class _Envelope(_Versioned, forbid_unknown_fields=True):
    sha256: str
    description: msgspec.Raw


class Tensors:
    """A file's tensors by name. Equal ones are held once."""

    def __init__(self, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        self.arrays = dict(arrays or {})
        self._names: dict[bytes, str] = {}
        self._wide: dict[str, Tensor] = {}

    def put(self, name: str, tensor: Tensor, *, narrow: bool = False) -> str:
        """The name under which `tensor` is held. With `narrow`, it is held as float32 where that loses nothing."""
        tensor = tensor.detach().cpu()
        if tensor.is_floating_point() and (tensor.dtype != torch.float64 or (narrow and tensor.float().equal(tensor))):
            tensor = tensor.float()
        array = np.array(tensor.numpy(), order="C")
        name = self._names.setdefault(_digest(b"", {"": array}), name)
        self.arrays.setdefault(name, array)
        return name

    def _get(self, name: str, kind: str) -> Tensor:
        if name not in self.arrays:
            raise ValueError(f"the tensor {name!r} is missing")
        if (array := self.arrays[name]).dtype.kind != kind or not array.size:
            expected = {"f": "real numbers", "i": "integers"}[kind]
            raise ValueError(f"the tensor {name!r} must hold {expected}, got {array.dtype} of shape {array.shape}")
        return torch.from_numpy(array)

    def real(self, name: str) -> Tensor:
        return self._get(name, "f")

    def wide(self, name: str) -> Tensor:
        """As float64, and the same object each time."""
        if name not in self._wide:
            self._wide[name] = self.real(name).double()
        return self._wide[name]

    def integer(self, name: str) -> Tensor:
        return self._get(name, "i")


def _digest(text: bytes, arrays: Mapping[str, np.ndarray]) -> bytes:
    total = hashlib.sha256(text)
    for name, array in sorted(arrays.items()):
        total.update(msgspec.json.encode([name, array.dtype.name, array.shape]))
        total.update(array.astype(array.dtype.newbyteorder("<"), copy=False).reshape(-1).data)
    return total.digest()


def encode(description: Any, arrays: dict[str, np.ndarray]) -> bytes:
    text = msgspec.json.encode(description)
    envelope = _Envelope(VERSION, _digest(text, arrays).hex(), msgspec.Raw(text))
    return safetensors.numpy.save(arrays, {_KEY: msgspec.json.encode(envelope).decode()})


def _unreadable(path: Path, cause: Exception) -> str:
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        return "it is empty"
    if head.startswith((b"PK", b"\x80")) and head[8:9] != b"{":
        return "it looks like a torch.save or pickle file, and only files from pf.save are read"
    if len(head) > 8 and head[8:9] != b"{":
        return "it is not a file from pf.save"
    return f"it is truncated or damaged ({cause})"


def read(path: Path) -> tuple[Description, Tensors]:
    """Raises ValueError with a reason that starts with "it"."""
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError("it is not a file")
    require_memory(4 * size, f"loading {path}")
    path.open("rb").close()  # for the usual error if it may not be read
    try:
        with safetensors.safe_open(path, "np") as file:
            if _KEY not in (metadata := file.metadata() or {}):
                raise ValueError("it is a safetensors file, but not one from pf.save: it has no model description")
            _require_version(msgspec.json.decode(metadata[_KEY], type=_Versioned).version)
            names = file.keys()
            if any(file.get_slice(name).get_dtype() not in _DTYPES for name in names):
                raise ValueError(f"it is damaged: its tensors must be of the types {', '.join(_DTYPES)}")
            arrays = {name: file.get_tensor(name) for name in names}
        envelope = msgspec.json.decode(metadata[_KEY], type=_Envelope)
    except (safetensors.SafetensorError, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(_unreadable(path, error)) from None
    if _digest(bytes(envelope.description), arrays).hex() != envelope.sha256:
        raise ValueError("it was edited or damaged after it was saved: its checksum does not match")
    try:
        return msgspec.json.decode(envelope.description, type=Description), Tensors(arrays)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"its description is invalid: {error}") from None


def _require_version(version: int) -> None:
    if version > VERSION:
        raise ValueError(
            f"it is in a newer format, version {version}, and this release reads up to {VERSION}: upgrade ptpe_filter"
        )
    if version < 1:
        raise ValueError(f"it is damaged: there is no format version {version}")
