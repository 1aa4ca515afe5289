"""`uhdm export huggingface`: the dataset as an image directory for Hugging Face `datasets` and the Hub."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from uhdm_tools.core.text import quote_shell_argument
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import SPLITS, Row
from uhdm_tools.imaging.discovery import JPEG_SUFFIXES
from uhdm_tools.imaging.metadata import ImageMetadata
from uhdm_tools.imaging.read import read_metadata
from uhdm_tools.publishing.dataset_card import render_card_files
from uhdm_tools.publishing.datasheet import build_datasheet
from uhdm_tools.publishing.export import (
    PUBLIC_COLUMNS,
    ExportedPair,
    ExportSummary,
    get_pair_size,
    get_public_values,
    prepare_export,
    write_export,
)
from uhdm_tools.publishing.settings import HuggingFaceExportSettings

_HUB_SPLITS = {"train": "train", "val": "validation", "test": "test"}
_PAIRS_PER_DIRECTORY = 1000  # The Hub allows 10,000 files per directory.
_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_LAYOUT_NOTE = "datasets.load_dataset on this directory returns rows with the images moire and gt, with exact pixels."


def export_huggingface(settings: HuggingFaceExportSettings) -> ExportSummary:
    """Write the pairs losslessly, as a directory that `datasets.load_dataset` reads and that the Hub accepts."""
    settings, dataset, rows = prepare_export(settings)
    pairs = [_plan_pair(dataset, row) for row in rows]
    counts = Counter(row.split for row in rows)
    column_types = _select_columns(rows)
    datasheet = build_datasheet(dataset, settings, export_notes=[_LAYOUT_NOTE])
    card_metadata = _make_card_metadata([_HUB_SPLITS[split] for split in counts], column_types)
    documents = _encode_indexes(dataset, pairs, list(column_types)) | render_card_files(datasheet, card_metadata)
    write_export(dataset, settings, pairs, documents)
    usage = f"Load it with datasets.load_dataset({str(settings.out)!r}), or publish it with the next command."
    return ExportSummary(
        output_directory=settings.out,
        counts={split: counts[split] for split in SPLITS},
        too_small_count=0,
        test_digest=datasheet.test_digest,
        notes=[*datasheet.warnings, usage],
        next_command=f"hf upload USER/NAME {quote_shell_argument(settings.out)} --repo-type dataset",
    )


def _plan_pair(dataset: Dataset, row: Row) -> ExportedPair:
    stem = f"{_HUB_SPLITS[row.split]}/{(row.number or 0) // _PAIRS_PER_DIRECTORY:03d}/{row.number:04d}"
    moire_metadata, gt_metadata = (_read_jpeg_metadata(dataset, path) for path in (row.moire, row.gt))
    moire_name = f"{stem}_moire{_select_lossless_suffix(moire_metadata)}"
    gt_name = f"{stem}_gt{_select_lossless_suffix(gt_metadata)}"
    return ExportedPair(row, (moire_name, gt_name), get_pair_size(dataset, row), metadata=(moire_metadata, gt_metadata))


def _read_jpeg_metadata(dataset: Dataset, manifest_path: str) -> ImageMetadata | None:
    is_jpeg = os.path.splitext(manifest_path)[1].lower() in JPEG_SUFFIXES
    return read_metadata(dataset.path(manifest_path)) if is_jpeg else None


def _select_lossless_suffix(jpeg_metadata: ImageMetadata | None) -> str:
    return ".jpg" if jpeg_metadata and jpeg_metadata.is_copyable("JPEG") else ".png"


def _select_columns(rows: Sequence[Row]) -> dict[str, str]:
    """Return the columns to export, with their Arrow types.

    `datasets` infers types per split, and rejects a column that is entirely null in only some splits.
    """
    splits = {row.split for row in rows}
    return {
        name: dtype
        for name, dtype in PUBLIC_COLUMNS.items()
        if dtype != "float64" or splits == {row.split for row in rows if getattr(row, name) is not None}
    }


def _encode_indexes(dataset: Dataset, pairs: Sequence[ExportedPair], columns: Sequence[str]) -> dict[str, bytes]:
    """Return each split's `metadata.jsonl`, by relative path."""
    lines_by_split = defaultdict(list)
    for pair in pairs:
        moire_name, gt_name = (name.partition("/")[2] for name in pair.names)
        values = get_public_values(dataset, pair)
        # A screen can be named after a directory such as 2024-05-01, which Arrow would parse as a timestamp.
        if _DATE_PATTERN.match(pair.row.screen):
            values["screen"] = f"screen {pair.row.screen}"
        record = {"moire_file_name": moire_name, "gt_file_name": gt_name, **{name: values[name] for name in columns}}
        lines_by_split[_HUB_SPLITS[pair.row.split]].append(json.dumps(record) + "\n")
    return {f"{split}/metadata.jsonl": "".join(lines).encode() for split, lines in lines_by_split.items()}


def _make_card_metadata(hub_splits: Sequence[str], column_types: dict[str, str]) -> dict[str, Any]:
    data_files = [{"split": split, "path": f"{split}/**"} for split in hub_splits]
    feature_types = {"moire": "image", "gt": "image", **column_types}
    return {
        "configs": [{"config_name": "default", "data_files": data_files}],
        "dataset_info": {"features": [{"name": name, "dtype": dtype} for name, dtype in feature_types.items()]},
    }
