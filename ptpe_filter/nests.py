"""Nests: tuples, lists and dicts within each other, such as a hidden state or a call's arguments."""

from collections.abc import Callable
from typing import Any


def substitute(tree: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """`tree`, with each leaf of type `kind` replaced."""
    if isinstance(tree, kind):
        return replace(tree)
    if isinstance(tree, dict):
        return {key: substitute(item, kind, replace) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [substitute(item, kind, replace) for item in tree]
        if hasattr(tree, "_make"):
            return tree._make(items)
        return items if isinstance(tree, list) else tuple(items)
    return tree


def leaves_of(tree: Any, kind: Any) -> list[Any]:
    """The leaves of type `kind`, in order."""
    found: list[Any] = []
    substitute(tree, kind, found.append)
    return found
