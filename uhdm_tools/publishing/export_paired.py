"""`uhdm export paired`: the dataset as the lq/ and gt/ directories that BasicSR's `PairedImageDataset` reads."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from uhdm_tools.core.text import quote_shell_argument
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import SPLITS, Row
from uhdm_tools.publishing.dataset_card import render_card_files
from uhdm_tools.publishing.datasheet import build_datasheet
from uhdm_tools.publishing.export import (
    CHECKSUMS_NAME,
    PUBLIC_COLUMNS,
    ExportedPair,
    ExportSummary,
    get_pair_size,
    get_public_values,
    prepare_export,
    write_export,
)
from uhdm_tools.publishing.output_directory import encode_csv
from uhdm_tools.publishing.settings import PairedExportSettings

_META_INFO_NAME = "meta_info.txt"
_LAYOUT_NOTE = (
    "Each split has the photos in lq/ and their ground truth in gt/, as lossless PNG files with matching names, and "
    f"{_META_INFO_NAME} for BasicSR. pairs.csv describes each pair."
)


def export_paired(settings: PairedExportSettings) -> ExportSummary:
    """Write SPLIT/lq/NNNN.png and SPLIT/gt/NNNN.png, losslessly."""
    settings, dataset, rows = prepare_export(settings)
    pairs = [_plan_pair(dataset, row) for row in rows]
    datasheet = build_datasheet(dataset, settings, export_notes=[_LAYOUT_NOTE])
    records = [(*pair.names, pair.row.split, *get_public_values(dataset, pair).values()) for pair in pairs]
    documents = {"pairs.csv": encode_csv([("moire", "gt", "split", *PUBLIC_COLUMNS), *records])}
    write_export(dataset, settings, pairs, documents | _encode_meta_info(pairs) | render_card_files(datasheet, {}))
    counts = Counter(row.split for row in rows)
    split_directory = settings.out / rows[0].split
    usage = (
        f"In BasicSR, use PairedImageDataset with scale 1, dataroot_lq {split_directory / 'lq'} and "
        f"dataroot_gt {split_directory / 'gt'}."
    )
    return ExportSummary(
        output_directory=settings.out,
        counts={split: counts[split] for split in SPLITS},
        too_small_count=0,
        test_digest=datasheet.test_digest,
        notes=[*datasheet.warnings, usage],
        next_command=f"cd {quote_shell_argument(settings.out)} && sha256sum -c {CHECKSUMS_NAME}",
    )


def _plan_pair(dataset: Dataset, row: Row) -> ExportedPair:
    # BasicSR's meta info mode takes the suffix of both files from the ground truth, so a JPEG photo becomes PNG too.
    names = f"{row.split}/lq/{row.number:04d}.png", f"{row.split}/gt/{row.number:04d}.png"
    return ExportedPair(row, names, get_pair_size(dataset, row))


def _encode_meta_info(pairs: Sequence[ExportedPair]) -> dict[str, bytes]:
    """Return each split's list of `NAME (height,width,channels)` lines, by relative path."""
    lines_by_split = defaultdict(list)
    for pair in pairs:
        width, height = pair.size
        lines_by_split[pair.row.split].append(f"{pair.names[1].rpartition('/')[2]} ({height},{width},3)\n")
    return {f"{split}/{_META_INFO_NAME}": "".join(lines).encode() for split, lines in lines_by_split.items()}
