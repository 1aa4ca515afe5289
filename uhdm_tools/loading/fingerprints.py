"""Fingerprints that identify training pairs between runs."""

from collections.abc import Sequence

from uhdm_tools.core.errors import UserError
from uhdm_tools.loading.pairs import PairFiles


def compute_fingerprints(pairs: Sequence[PairFiles]) -> dict[str, int]:
    """Map each pair's name to the total size of its two files in bytes, which is the same if the dataset is moved."""
    try:
        return {pair.name: pair.moire.stat().st_size + pair.gt.stat().st_size for pair in pairs}
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing: run `uhdm verify` for how to fix it.") from None
