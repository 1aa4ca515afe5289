"""The sources that a run trains on and the test set that it scores, as its checkpoints record them."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from uhdm_tools.core.text import format_count
from uhdm_tools.splitting.overlap import (
    INIT_FINGERPRINTS_KEY,
    SOURCES_KEY,
    find_trained_pairs,
    fingerprint_images,
    fingerprint_pairs,
)
from uhdm_tools.splitting.versions import compute_test_digest, freeze_test_split
from uhdm_tools.training.data_selection import PairSplits, select_pairs
from uhdm_tools.training.schema import RunRecord
from uhdm_tools.training.settings import TrainSettings

log = logging.getLogger(__name__)


def record_sources(
    record: RunRecord, settings: TrainSettings, splits: PairSplits, synthetic_paths: Sequence[Path], *, is_resumed: bool
) -> RunRecord:
    """Return `record` with this run's sources and test digest. Warn about leakage, and freeze the test split.

    Args:
        record: Its `sources` are those of `--init`, or of the checkpoint that is resumed.
        splits: Those of the first dataset.
    """
    sources = fingerprint_images(synthetic_paths, record.sources)
    for index, directory in enumerate(settings.datasets):
        sources = fingerprint_pairs(directory, select_pairs(directory).train if index else splits.train, sources)
    if not (scored_pairs := splits.val + splits.test):
        return dataclasses.replace(record, sources=sources)
    directory = settings.datasets[0]
    inherited = {INIT_FINGERPRINTS_KEY: record.init_fingerprints, SOURCES_KEY: record.sources}
    new_sources = {key: sources[key] for key in sources if key not in record.sources}
    for subject, training in (
        ("This run has been trained" if is_resumed else f"{settings.init} was trained", inherited),
        ("This run trains", {SOURCES_KEY: new_sources}),
    ):
        if leaked_pairs := find_trained_pairs(training, directory, scored_pairs):
            log.warning(
                "%s on the sources of %d of the %s, or on near-duplicates, which inflates the scores. One is %s.",
                *(subject, len(leaked_pairs), format_count(len(scored_pairs), "val and test pair"), leaked_pairs[0].gt),
            )
    if not splits.test:
        return dataclasses.replace(record, sources=sources)
    freeze_test_split(directory)
    return dataclasses.replace(record, sources=sources, test_digest=compute_test_digest(directory, splits.test))
