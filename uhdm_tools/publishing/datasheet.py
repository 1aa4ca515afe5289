"""The content of a datasheet, computed from the manifest. The PDF and the Markdown dataset card both render it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.text import format_count
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.external_layouts import LAYOUT_TITLES
from uhdm_tools.dataset.manifest import SPLITS, Row
from uhdm_tools.dataset.slideshow_log import read_slideshow_log
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.metadata import ImageMetadata
from uhdm_tools.imaging.read import read_metadata
from uhdm_tools.publishing.credits import Credit, get_public_name, read_credits
from uhdm_tools.publishing.figures import FigureBlock, plot_distributions, plot_samples
from uhdm_tools.publishing.settings import CardSettings
from uhdm_tools.splitting.leakage import find_leakage, group_with_history, list_leaks
from uhdm_tools.splitting.state import read_split_settings
from uhdm_tools.splitting.versions import compute_rows_digest

_NOT_RECORDED = "not recorded"
_SIMULATOR_SOFTWARE_TAG = "uhdm simulate"
_MAX_TABLE_ROW_COUNT = 40
_INSPECTED_PHOTOS_PER_CAMERA = 5
_SAMPLE_PAIR_COUNT = 6
# Table 1 of Yu et al., "Towards Efficient and Scale-Robust Ultra-High-Definition Image Demoiréing", ECCV 2022.
_PUBLISHED_DATASETS = [
    ("TIP18", "256 × 256", "135,000", "No text scenes", "yes"),
    ("LCDMoiré", "1024 × 1024", "10,200", "Only text scenes", "no"),
    ("FHDMi", "1920 × 1080", "12,000", "Diverse scenes", "yes"),
    ("London's Buildings", "2100 × 1700", "460", "Only urban scenes", "yes"),
    ("UHDM", "4328 × 3248", "5,000", "Diverse scenes", "yes"),
]


class TableBlock(NamedTuple):
    """A table of unescaped text."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric_column_count: int = 0
    """This many trailing columns are right-aligned."""

    @property
    def text_column_count(self) -> int:
        return len(self.header) - self.numeric_column_count


Block = str | TableBlock | FigureBlock
"""An element of a section. A string is a paragraph of unescaped text."""


@dataclass(frozen=True)
class Datasheet:
    title: str
    license: str | None
    pair_count: int
    test_digest: str | None
    sections: dict[str, list[Block]]
    """By heading."""
    credits: dict[str, Credit]
    """By the public name of each source."""
    warnings: list[str]
    """Problems to fix before publishing. They are printed, and not written to the datasheet."""


def build_datasheet(dataset: Dataset, settings: CardSettings, *, export_notes: Sequence[str] = ()) -> Datasheet:
    """Describe the kept pairs. Raise `UserError` if there are none.

    Args:
        export_notes: Paragraphs on an export's layout. If any are given, only pairs that have a split are described.
    """
    all_rows = sorted(dataset.manifest.read_rows().values(), key=attrgetter("id"))
    rows = [row for row in all_rows if row.is_kept and (row.split or not export_notes)]
    if not rows:
        raise UserError(f"{settings.dataset} has no kept pairs: `{settings.format_command('status')}` shows why.")
    title = settings.name or dataset.root.name
    groups = group_with_history(dataset, rows)
    group_ids = groups.group_ids
    leakage = list_leaks(rows, groups) if all(row.split for row in rows) else find_leakage(dataset)
    leaks = [*leakage.current, *leakage.past]
    test_digest = compute_rows_digest(dataset, [row for row in rows if row.split == "test"])
    credits = read_credits(dataset, settings.credits, sorted({row.source for row in rows}))
    metadata_by_camera = _read_photo_metadata(dataset, rows)
    sections: dict[str, list[Block]] = {
        "Overview": [*_describe_overview(title, rows, group_ids, metadata_by_camera)],
        "Files": [*export_notes],
        "Capture devices": [_describe_devices(dataset, rows, metadata_by_camera)],
        "Alignment and moiré strength": [*_describe_quality(rows)],
        "Rejections": [*_describe_rejections(all_rows)],
        "Split": [*_describe_split(dataset, rows, group_ids, leaks, test_digest)],
        "Sources and licenses": [*_describe_licenses(rows, credits, settings.license)],
        "Samples": [*_describe_samples(dataset, rows, group_ids)],
    }
    warnings = []
    if leaks:
        sources = format_count(len(leaks), "source")
        warnings.append(f"Leakage: {sources} in more than one split. `{settings.format_command('verify')}` lists them.")
    if not settings.license:
        warnings.append("The dataset card states no license: set one with --license.")
    return Datasheet(
        title=title,
        license=settings.license,
        pair_count=len(rows),
        test_digest=test_digest,
        sections={heading: blocks for heading, blocks in sections.items() if blocks},
        credits={get_public_name(dataset, source): credit for source, credit in credits.items()},
        warnings=warnings,
    )


def _group_rows(rows: Iterable[Row], get_name: Callable[[Row], str]) -> dict[str, list[Row]]:
    """Group rows by name, largest group first. The groups after the first `_MAX_TABLE_ROW_COUNT` are merged."""
    groups = defaultdict(list)
    for row in rows:
        groups[get_name(row) or _NOT_RECORDED].append(row)
    names = sorted(groups, key=lambda name: (-len(groups[name]), name))
    ranked_groups = {name: groups[name] for name in names[:_MAX_TABLE_ROW_COUNT]}
    if other_names := names[_MAX_TABLE_ROW_COUNT:]:
        ranked_groups[f"{len(other_names):,} others"] = [row for name in other_names for row in groups[name]]
    return ranked_groups


def _format_fraction(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.0%})" if total else "0"


def _format_size(size: Iterable[float]) -> str:
    return " × ".join(f"{length:.0f}" for length in size)


def _get_landscape_size(width: int, height: int) -> tuple[int, int]:
    return max(width, height), min(width, height)


def _read_photo_metadata(dataset: Dataset, rows: Sequence[Row]) -> dict[str, list[ImageMetadata]]:
    """Return the metadata of a few original photos by camera, skipping photos that are no longer readable."""
    metadata_by_camera = defaultdict(list)
    for camera, camera_rows in _group_rows(rows, attrgetter("camera")).items():
        for row in camera_rows[:_INSPECTED_PHOTOS_PER_CAMERA]:
            with suppress(ImageReadError):
                metadata_by_camera[camera].append(read_metadata(dataset.path(row.capture)))
    return metadata_by_camera


def _describe_overview(
    title: str, rows: Sequence[Row], group_ids: dict[str, str], metadata_by_camera: dict[str, list[ImageMetadata]]
) -> Iterator[Block]:
    sources = format_count(len({group_ids[row.id] for row in rows}), "source")
    yield f"Photos with moiré and their ground truth: {format_count(len(rows), 'pair')} from {sources}."
    software_tags = {metadata.software for camera_photos in metadata_by_camera.values() for metadata in camera_photos}
    if _SIMULATOR_SOFTWARE_TAG in software_tags:
        real_world = "no, simulated" if len(software_tags) == 1 else "partly simulated"
        yield "Photos in this dataset were simulated, not taken with the cameras and screens that they name."
    else:
        # An imported image is known to be a real photo only if it names a camera.
        is_real = software_tags and all(row.camera or not row.origin for row in rows)
        real_world = "yes" if is_real else _NOT_RECORDED
    if realigned_count := sum(row.realigned == "yes" for row in rows):
        yield (
            f"The ground truth of {format_count(realigned_count, 'pair')} was realigned after import. "
            "Scores on this dataset are not comparable with published ones."
        )
    sizes = [_get_landscape_size(row.width, row.height) for row in rows if row.width and row.height]
    resolution = _format_size(np.mean(sizes, axis=0)) if sizes else _NOT_RECORDED
    rows_by_content = _group_rows(rows, attrgetter("content"))
    diversity = _NOT_RECORDED
    if rows_by_content.keys() != {_NOT_RECORDED}:
        diversity = ", ".join(f"{len(group) / len(rows):.0%} {content}" for content, group in rows_by_content.items())
    table_row = (f"{title} (this dataset)", resolution, f"{len(rows):,}", diversity, real_world)
    yield TableBlock(
        ("Dataset", "Avg. resolution", "Size", "Diversity", "Real-world"), [*_PUBLISHED_DATASETS, table_row]
    )
    yield "The other rows are from Table 1 of the UHDM paper (Yu et al., ECCV 2022). The longer dimension comes first."


def _describe_devices(
    dataset: Dataset, rows: Sequence[Row], metadata_by_camera: dict[str, list[ImageMetadata]]
) -> TableBlock:
    logged_resolutions = defaultdict(set)
    for interval in read_slideshow_log(dataset):
        logged_resolutions[interval.screen_label].add(_format_size(interval.resolution))
    table_rows = []
    for camera, camera_rows in _group_rows(rows, attrgetter("camera")).items():
        photo_sizes = {_get_landscape_size(metadata.width, metadata.height) for metadata in metadata_by_camera[camera]}
        capture_resolution = ", ".join(map(_format_size, sorted(photo_sizes))) or _NOT_RECORDED
        for screen, screen_rows in _group_rows(camera_rows, attrgetter("screen")).items():
            # `gt_detail` is "screen WxH" if the source was reduced to the screen's resolution.
            details = {row.gt_detail for row in screen_rows if row.gt_detail[-1:].isdigit()}
            resolutions = {detail.split()[-1].replace("x", " × ") for detail in details} or logged_resolutions[screen]
            display_resolution = ", ".join(sorted(resolutions)) or _NOT_RECORDED
            table_rows.append((camera, capture_resolution, screen, display_resolution, f"{len(screen_rows):,}"))
    return TableBlock(("Camera", "Capture resolution", "Screen", "Display resolution", "Pairs"), table_rows, 1)


def _describe_quality(rows: Sequence[Row]) -> Iterator[Block]:
    def get_values(column: str) -> np.ndarray:
        return np.array([value for value in map(attrgetter(column), rows) if value is not None])

    errors_px = get_values("error_px")
    published_errors_px = get_values("error_before_px")
    moire_strengths = get_values("moire_strength")
    yield (
        "Misalignment is measured between the two images of each pair, as the 95th percentile over textured regions, "
        f"in photo pixels. It was measurable in {len(errors_px):,} of {len(rows):,} pairs. Moiré strength is the RMS "
        "residual of the photo against its ground truth, in 8-bit levels. Color shift is the mean CIE76 difference."
    )
    measurements = {
        "Misalignment as published (px)": published_errors_px,
        "Misalignment (px)": errors_px,
        "Moiré strength": moire_strengths,
        "Color shift": get_values("colour_shift"),
    }
    table_rows = []
    for name, values in measurements.items():
        if len(values):
            percentiles = [f"{value:.2f}" for value in np.percentile(values, (5, 50, 95, 100))]
            table_rows.append((name, f"{len(values):,}", *percentiles))
    if table_rows:
        yield TableBlock(("Measurement", "Pairs", "5%", "Median", "95%", "Maximum"), table_rows, 5)
        yield plot_distributions(errors_px, published_errors_px, moire_strengths)


def _describe_rejections(all_rows: Sequence[Row]) -> Iterator[Block]:
    counts = Counter(row.status for row in all_rows)
    manual_count = sum(row.decided_by == "person" for row in all_rows)
    yield (
        f"Of {format_count(len(all_rows), 'photo')}: {counts['keep']:,} kept, {counts['drop']:,} dropped, "
        f"{counts['failed']:,} with no pair, {counts['review']:,} awaiting review. Manual decisions: {manual_count:,}."
    )
    rejected_rows = [row for row in all_rows if row.status != "keep"]
    if not rejected_rows:
        return
    contents = list(_group_rows(all_rows, attrgetter("content")))

    def count_by_content(rows: Sequence[Row]) -> list[int]:
        content_counts = Counter(row.content or _NOT_RECORDED for row in rows)
        return [*(content_counts[content] for content in contents), len(rows)]

    table_rows = [
        (reason, *(f"{count:,}" for count in count_by_content(rows)))
        for reason, rows in _group_rows(rejected_rows, _get_public_reason).items()
    ]
    totals = map(_format_fraction, count_by_content(rejected_rows), count_by_content(all_rows), strict=True)
    table_rows.append(("Total not kept (% of photos)", *totals))
    titles = ["Unknown content" if content == _NOT_RECORDED else content.capitalize() for content in contents]
    yield TableBlock(("Reason", *titles, "All"), table_rows, len(contents) + 1)


def _get_public_reason(row: Row) -> str:
    """Return why the row is not kept. The `reason` column is not used, because it can contain a local path."""
    return row.fault or ("manual decision" if row.decided_by == "person" else "")


def _describe_split(
    dataset: Dataset, rows: Sequence[Row], group_ids: dict[str, str], leaks: list[list[Row]], test_digest: str | None
) -> Iterator[Block]:
    split_sizes = Counter(row.split for row in rows)
    splits = [split for split in (*SPLITS, "") if split_sizes[split]]
    if splits == [""]:
        yield "The pairs have not been split."
        return
    source_counts = Counter(split for split, _ in {(row.split, group_ids[row.id]) for row in rows})
    table_rows = [
        ("Pairs", *(_format_fraction(split_sizes[split], len(rows)) for split in splits)),
        ("Distinct sources", *(f"{source_counts[split]:,}" for split in splits)),
    ]
    for column in ("camera", "screen", "content"):
        if (groups := _group_rows(rows, attrgetter(column))).keys() != {_NOT_RECORDED}:
            for name, group in groups.items():
                counts = Counter(row.split for row in group)
                cells = [_format_fraction(counts[split], split_sizes[split]) for split in splits]
                table_rows.append((f"{column.capitalize()}: {name}", *cells))
    yield TableBlock(("", *(split.capitalize() or "No split" for split in splits)), table_rows, len(splits))
    if test_digest:
        yield f"Test digest: {test_digest}. Scores are comparable only between test sets with the same digest."
    split_settings = read_split_settings(dataset)
    if held_out := split_settings.hold_out_camera + split_settings.hold_out_screen:
        yield f"Held out for test, and absent from training: {', '.join(held_out)}."
    if leaks:
        leaked_count = sum(row.split != "train" for leak in leaks for row in leak)
        yield (
            f"Leakage check failed: {format_count(len(leaks), 'source')} or near-duplicates in more than one split, "
            f"now or earlier. Scores on {format_count(leaked_count, 'pair')} outside train are inflated."
        )
    else:
        yield "Leakage check passed: no source, nor a near-duplicate found by content, is in more than one split."


def _describe_licenses(rows: Sequence[Row], credits: dict[str, Credit], license: str | None) -> Iterator[Block]:
    yield f"The dataset's license is {license}." if license else "No license is stated for the dataset."
    for origin, count in sorted(Counter(row.origin for row in rows if row.origin).items()):
        yield (
            f"{format_count(count, 'pair')} came from an existing dataset ({LAYOUT_TITLES.get(origin, origin)} "
            "layout), whose authors' terms still apply."
        )
    if not credits:
        yield "No credits were given for the sources."
        return
    source_count = len({row.source for row in rows})
    yield f"{len(credits):,} of {source_count:,} source files have a credit; credits.csv lists each one."
    urls_by_holder = defaultdict(list)
    for credit in credits.values():
        urls_by_holder[credit.author, credit.license].append(credit.url)
    ranked = sorted(urls_by_holder.items(), key=lambda item: (-len(item[1]), item[0]))
    table_rows = [
        (*holder, urls[0] if len(set(urls)) == 1 else "several", f"{len(urls):,}")
        for holder, urls in ranked[:_MAX_TABLE_ROW_COUNT]
    ]
    if other_counts := [len(urls) for _, urls in ranked[_MAX_TABLE_ROW_COUNT:]]:
        table_rows.append((f"{len(other_counts):,} others", "see credits.csv", "", f"{sum(other_counts):,}"))
    yield TableBlock(("Author", "License", "Link", "Sources"), table_rows, 1)


def _describe_samples(dataset: Dataset, rows: Sequence[Row], group_ids: dict[str, str]) -> Iterator[Block]:
    row_by_group = {group_ids[row.id]: row for row in rows}
    ranked_rows = sorted(row_by_group.values(), key=lambda row: -(row.moire_strength or 0))
    count = min(_SAMPLE_PAIR_COUNT, len(ranked_rows))
    sample_rows = [ranked_rows[(2 * index + 1) * len(ranked_rows) // (2 * count)] for index in range(count)]
    if figure := plot_samples(dataset, sample_rows):
        yield "Pairs at evenly spaced quantiles of moiré strength, strongest first. The marked square is enlarged."
        yield figure
