"""The progress bar."""

from typing import Any

from tqdm import tqdm


def progress_bar(description: str, total: int | None, unit: str, shown: bool | None) -> Any:
    """With `shown` None, it is drawn only on a terminal."""
    return tqdm(desc=description, total=total, unit=f" {unit}", disable=None if shown is None else not shown)
