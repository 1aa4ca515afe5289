"""Check that a checkpoint belongs to the requested run before it is resumed."""

import logging
from collections.abc import Mapping
from pathlib import Path

from uhdm_tools.core.errors import UserError
from uhdm_tools.training.config import TrainConfig
from uhdm_tools.training.data_selection import PairSplits
from uhdm_tools.training.schema import RunRecord, encode_fixed_options

log = logging.getLogger(__name__)

MIN_UNCHANGED_FRACTION = 0.5  # of the recorded or the current training pairs, whichever are fewer


def require_same_config(run_directory: Path, record: RunRecord, config: TrainConfig) -> None:
    """Raise `UserError`, naming the option, if `config` changes a value that is fixed for the run."""
    for name, value in encode_fixed_options(config).items():
        if (recorded_value := record.fixed_options.get(name)) != value:
            option = "--batch x --accumulate x processes" if name == "batch" else "--" + name.replace("_", "-")
            raise UserError(
                f"The run in {run_directory} has {option} {recorded_value}, not {value}: use the same settings to "
                "resume it, or another --out to start a new run."
            )


def require_compatible_data(
    run_directory: Path, record: RunRecord, splits: PairSplits, fingerprints: Mapping[str, int]
) -> None:
    """Raise `UserError` if most training pairs have changed, or if one has moved to val or test.

    Smaller changes only log a warning, because capturing and reviewing may continue during a run.

    Args:
        fingerprints: Of the current training pairs.
    """
    pair_count = len(fingerprints)
    unchanged_count = len(record.fingerprints.items() & fingerprints.items())
    if unchanged_count < MIN_UNCHANGED_FRACTION * min(len(record.fingerprints), pair_count):
        raise UserError(
            f"The run in {run_directory} was trained on other pairs ({unchanged_count} of the current {pair_count} "
            "match): use another --out, with --init to start from its weights."
        )
    if leaked := [pair for pair in (*splits.val, *splits.test) if pair.name in record.fingerprints]:
        raise UserError(
            f"The run in {run_directory} was trained on {leaked[0].moire}, which is now in val or test. This leakage "
            "would inflate its scores: use another --out to start a new run."
        )
    if pair_count != record.pair_count or unchanged_count != pair_count:
        log.warning("The training pairs have changed since the last checkpoint: continuing with %d.", pair_count)
