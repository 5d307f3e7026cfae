"""Write a file completely or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a new, empty file beside `path`, which takes its place if the block succeeds and is removed otherwise."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"{os.fspath(path)} is a folder: give the name of a file")
    if target.exists() and not target.is_file():
        raise OSError(f"{os.fspath(path)} is not a plain file, so it cannot be replaced")
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(paths: Iterable[Path]) -> None:
    """Remove what processes left behind when they were killed while writing these files."""
    targets = {Path(os.path.realpath(path)) for path in paths}
    for folder in {target.parent for target in targets}:
        for draft in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):
            if folder / draft.name[1:].rsplit(".", 2)[0] in targets:
                draft.unlink(missing_ok=True)
