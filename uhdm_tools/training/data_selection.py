"""Select the train, val and test pairs of a run."""

import hashlib
import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.loading.pairs import UNASSIGNED_SPLIT, PairFiles, is_external_dataset, list_splits
from uhdm_tools.splitting.run import ensure_split
from uhdm_tools.splitting.source_groups import group_sources

log = logging.getLogger(__name__)

HOLDOUT_FRACTION = 0.05
# Bounds on the target size. The holdout can exceed it, because source groups are never divided.
MIN_HOLDOUT_PAIRS = 2
MAX_HOLDOUT_PAIRS = 50


@dataclass(frozen=True)
class PairSplits:
    train: list[PairFiles]
    val: list[PairFiles]
    test: list[PairFiles]


def split_unassigned_pairs(directory: Path) -> None:
    """Run `uhdm split` if `directory` is a native dataset with kept pairs that have no split."""
    if not is_external_dataset(directory) and Dataset.open(directory).kept():
        ensure_split(directory)


def select_pairs(directory: Path) -> PairSplits:
    """List the pairs by split. In an external dataset, pairs outside any split directory are training pairs."""
    splits = list_splits(directory)
    unassigned = splits[UNASSIGNED_SPLIT]
    if not is_external_dataset(directory):
        if not splits["train"]:
            raise UserError(f"{directory} has no kept pair to train on: run `uhdm status` for the next step.")
    elif unassigned:
        log.info("%d pairs are outside any train, val or test directory, and are used for training.", len(unassigned))
        splits["train"] += unassigned
    elif not splits["train"]:
        raise UserError(
            f"{directory} has only val or test pairs: set --dataset to the directory that also has the training pairs."
        )
    return PairSplits(splits["train"], splits["val"], splits["test"])


def hold_out_validation_pairs(directory: Path, splits: PairSplits, previous_names: Collection[str] = ()) -> PairSplits:
    """Move complete source groups (a source and its near-duplicates) from train to val. The dataset is not modified.

    Args:
        previous_names: The pairs that a resumed run held out. Their groups are held out again.
    """
    group_by_name = {pair.name: pair.name for pair in splits.train}
    if not is_external_dataset(directory):
        dataset = Dataset.open(directory)
        group_by_name |= group_sources(dataset, dataset.kept("train"))
    holdout_groups = {group_by_name[pair.name] for pair in splits.train if pair.name in previous_names}
    if not holdout_groups:
        holdout_groups = _select_holdout_groups(Counter(group_by_name[pair.name] for pair in splits.train))
    val = [pair for pair in splits.train if group_by_name[pair.name] in holdout_groups]
    train = [pair for pair in splits.train if group_by_name[pair.name] not in holdout_groups]
    if not train or not val:
        raise UserError(
            "All training pairs show one source, so none can be held out for validation: add sources, or use "
            "--schedule restarts without --keep-best."
        )
    log.info("There is no val split, so %d training pairs are held out for validation, grouped by source.", len(val))
    return PairSplits(train, val, splits.test)


def _select_holdout_groups(group_sizes: Counter[str]) -> set[str]:
    """Select groups in hash order, which is pseudorandom and stable as pairs are added. The largest stays in train."""
    target_count = min(MAX_HOLDOUT_PAIRS, max(MIN_HOLDOUT_PAIRS, HOLDOUT_FRACTION * group_sizes.total()))
    candidates = [group for group, _ in group_sizes.most_common()[1:]]
    selected: Counter[str] = Counter()
    for group in sorted(candidates, key=lambda group: hashlib.sha256(group.encode()).digest()):
        if selected.total() >= target_count:
            break
        selected[group] = group_sizes[group]
    return set(selected)
