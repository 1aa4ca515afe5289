"""Progress bars, drawn only on a terminal."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def create_progress_bar(
    label: str, iterable: Iterable[Any] | None = None, *, enabled: bool = True, unit: str = "", **options: Any
) -> tqdm:
    """Create a transient bar on stderr. It prints nothing if stderr is not a TTY. `options` are passed to tqdm."""
    disable = None if enabled else True  # None makes tqdm check for a TTY.
    return tqdm(iterable, desc=label, unit=unit, leave=False, dynamic_ncols=True, disable=disable, **options)
