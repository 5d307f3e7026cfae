"""The progress bar."""

from tqdm import tqdm


def progress_bar(description: str, total: int | None, unit: str, shown: bool | None) -> tqdm:
    """A bar to use as a context. With `shown` None, it is drawn only on a terminal."""
    return tqdm(desc=description, total=total, unit=f" {unit}", disable=None if shown is None else not shown)
