"""`uhdm export uhdm`: the dataset in the layout that the official UHDM data loader reads."""

from collections import Counter
from collections.abc import Iterator, Sequence

from uhdm_tools.core.text import format_count, quote_shell_argument
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.external_layouts import UHDM_TEST_SIZE
from uhdm_tools.dataset.geometry_record import load_geometry
from uhdm_tools.dataset.manifest import SPLITS, Row
from uhdm_tools.geometry.box import Size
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
from uhdm_tools.publishing.settings import UhdmExportSettings

_TOO_SMALL_DIRECTORY = "too_small"
# The official loader infers a training image's size from its directory name, and pads a smaller image with black.
_TRAIN_DIRECTORY_PREFIXES: dict[Size, str] = {(4624, 3472): "pair_mi", (4032, 3024): "pair"}
_MAX_PAIRS_PER_DIRECTORY = 10_000  # The loader matches a pair's two files by their first four characters.
_BORDER_COLUMNS = ("unrepaired_left", "unrepaired_top", "unrepaired_right", "unrepaired_bottom")
_INDEX_COLUMNS = ("moire", "gt", "split", "turned", *PUBLIC_COLUMNS, *_BORDER_COLUMNS)
_LAYOUT_NOTE = (
    "The files have the official UHDM layout. Training pairs are central crops of 4032 x 3024 (train/pair_NN) or "
    "4624 x 3472 (train/pair_mi_NN), and test pairs of 3840 x 2160. A JPEG that needed no crop was not recompressed; "
    "the others have quality 100 and no chroma subsampling. pairs.csv describes each pair."
)


def export_uhdm(settings: UhdmExportSettings) -> ExportSummary:
    """Write the official UHDM layout, in JPEG. Pairs too small for its loader go to `too_small/`, without padding."""
    settings, dataset, rows = prepare_export(settings)
    name_counts = Counter((row.split, (row.number or 0) % _MAX_PAIRS_PER_DIRECTORY) for row in rows)
    sharded_splits = {split for (split, _), count in name_counts.items() if count > 1}
    pairs = [_plan_pair(dataset, row, row.split in sharded_splits) for row in rows]
    notes = list(_iter_notes(pairs))
    datasheet = build_datasheet(dataset, settings, export_notes=[_LAYOUT_NOTE, *notes])
    documents = {"pairs.csv": _encode_index(dataset, pairs)} | render_card_files(datasheet, {})
    write_export(dataset, settings, pairs, documents)
    counts = Counter(pair.names[0].partition("/")[0] for pair in pairs)
    notes += datasheet.warnings
    if counts[_TOO_SMALL_DIRECTORY] == len(pairs):
        notes.append("The Hugging Face export accepts pairs of any size.")
        next_command = settings.format_command("export huggingface --out DIRECTORY")
    else:
        next_command = f"cd {quote_shell_argument(settings.out)} && sha256sum -c {CHECKSUMS_NAME}"
    split_counts = {split: counts[split] for split in SPLITS}
    return ExportSummary(
        settings.out, split_counts, counts[_TOO_SMALL_DIRECTORY], datasheet.test_digest, notes, next_command
    )


def _plan_pair(dataset: Dataset, row: Row, is_sharded: bool) -> ExportedPair:
    """Plan the row's export. Realignment trims a few pixels, which must not move a pair to a smaller size class."""
    trimmed_pair = _select_crop(row, get_pair_size(dataset, row), is_sharded)
    if row.realigned != "yes":
        return trimmed_pair
    published_size = load_geometry(dataset, row.id).photo_size
    extended_pair = _select_crop(row, published_size, is_sharded)
    if _is_too_small(extended_pair) or extended_pair.names == trimmed_pair.names:
        return trimmed_pair
    return extended_pair._replace(published_size=published_size)


def _select_crop(row: Row, size: Size, is_sharded: bool) -> ExportedPair:
    """Select the largest official crop that fits in `size`. `is_sharded` divides the split into subdirectories."""
    shard_index, file_number = divmod(row.number or 0, _MAX_PAIRS_PER_DIRECTORY)

    def make_names(directory: str) -> tuple[str, str]:
        return f"{directory}/{file_number:04d}_moire.jpg", f"{directory}/{file_number:04d}_gt.jpg"

    split_directory = f"{row.split}/part_{shard_index:02d}" if is_sharded else row.split
    if row.split == "train":
        directories = {crop: f"train/{prefix}_{shard_index:02d}" for crop, prefix in _TRAIN_DIRECTORY_PREFIXES.items()}
    else:
        directories = {UHDM_TEST_SIZE: split_directory}
    for crop_size, directory in directories.items():
        for is_rotated, (width, height) in ((False, size), (True, size[::-1])):
            if width >= crop_size[0] and height >= crop_size[1]:
                return ExportedPair(row, make_names(directory), crop_size, is_rotated)
    return ExportedPair(row, make_names(f"{_TOO_SMALL_DIRECTORY}/{split_directory}"), size)


def _is_too_small(pair: ExportedPair) -> bool:
    return pair.names[0].startswith(_TOO_SMALL_DIRECTORY)


def _compute_published_borders(pair: ExportedPair) -> tuple[int, ...]:
    """Return the widths in pixels of the exported left, top, right and bottom borders that were not realigned."""
    if pair.published_size is None:
        return 0, 0, 0, 0
    row = pair.row
    width, height = pair.published_size
    left, top = row.crop_x or 0, row.crop_y or 0
    right, bottom = width - left - (row.width or 0), height - top - (row.height or 0)
    borders = left, top, right, bottom
    if pair.is_rotated:
        borders = top, right, bottom, left
        width, height = height, width
    excess_x, excess_y = width - pair.size[0], height - pair.size[1]
    cropped_widths = excess_x // 2, excess_y // 2, excess_x - excess_x // 2, excess_y - excess_y // 2
    return tuple(max(0, border - cropped) for border, cropped in zip(borders, cropped_widths, strict=True))


def _encode_index(dataset: Dataset, pairs: Sequence[ExportedPair]) -> bytes:
    records: list[Sequence[object]] = [_INDEX_COLUMNS]
    for pair in pairs:
        values = get_public_values(dataset, pair).values()
        records.append((*pair.names, pair.row.split, pair.is_rotated, *values, *_compute_published_borders(pair)))
    return encode_csv(records)


def _iter_notes(pairs: Sequence[ExportedPair]) -> Iterator[str]:
    if too_small_count := sum(map(_is_too_small, pairs)):
        yield (
            "Too small for the official loader (4032 x 3024 for training, 3840 x 2160 for testing): "
            f"{format_count(too_small_count, 'pair')}, uncropped and unpadded in {_TOO_SMALL_DIRECTORY}/, "
            "which the loader ignores."
        )
    if border_widths := [max(borders) for borders in map(_compute_published_borders, pairs) if any(borders)]:
        yield (
            f"Extended to the published size for that loader: {format_count(len(border_widths), 'realigned pair')}. "
            f"In their borders (at most {max(border_widths)} px, listed in pairs.csv) the ground truth is still the "
            "published one."
        )
    if rotated_count := sum(pair.is_rotated for pair in pairs):
        yield f"Rotated 90 degrees counterclockwise for that loader: {format_count(rotated_count, 'portrait pair')}."
