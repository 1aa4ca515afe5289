"""`uhdm verify`: report missing, damaged and mismatched files, leakage and stale links, with a fix for each."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

from uhdm_tools.auditing.settings import VerifySettings
from uhdm_tools.core.files import PARTIAL_PREFIX, hash_file
from uhdm_tools.core.prefetch import map_in_threads
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_count, replace_unprintable
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.integrity import check_file_integrity
from uhdm_tools.dataset.manifest import Row, shorten_digest
from uhdm_tools.splitting.leakage import find_leakage
from uhdm_tools.splitting.links import find_stale_links
from uhdm_tools.splitting.source_groups import describe_leak
from uhdm_tools.splitting.state import read_split_settings

_MAX_LISTED_PROBLEMS = 10  # Per hint.


class Problem(NamedTuple):
    kind: Literal["missing", "damaged", "mismatched", "leak", "link"]
    location: str
    """The manifest path, link name or row that is affected."""
    detail: str
    hint: str
    """How to fix it."""

    def describe(self) -> str:
        return f"{self.kind}: {self.location}" + (f" ({self.detail})" if self.detail else "")

    def as_json(self) -> dict[str, str]:
        return {"kind": self.kind, "where": self.location, "detail": self.detail, "remedy": self.hint}


@dataclass(frozen=True)
class VerifySummary(Summary):
    pair_count: int
    problems: list[Problem]
    notes: list[str]
    """Observations that do not affect the exit status."""
    next_command: str

    def describe(self) -> str:
        problems_by_hint = defaultdict(list)
        for problem in self.problems:
            problems_by_hint[problem.hint].append(problem)
        lines = []
        for hint, problems in problems_by_hint.items():
            lines += [problem.describe() for problem in problems[:_MAX_LISTED_PROBLEMS]]
            if len(problems) > _MAX_LISTED_PROBLEMS:
                lines.append(f"... and {len(problems) - _MAX_LISTED_PROBLEMS} more, which --json lists")
            lines += [f"  Fix: {hint}.", ""]
        kind_counts = Counter(problem.kind for problem in self.problems)
        totals = ", ".join(f"{count} {kind}" for kind, count in kind_counts.items())
        result = f"problems found: {totals}" if totals else "every file is intact, and no source is in two splits"
        lines += [f"Checked {format_count(self.pair_count, 'pair')}: {result}.", *self.notes]
        return "\n".join(map(replace_unprintable, lines))

    def get_next_command(self) -> str:
        return self.next_command

    @property
    def exit_code(self) -> int:
        return 1 if self.problems else 0

    def as_json(self) -> dict[str, Any]:
        problems = [problem.as_json() for problem in self.problems]
        return {"pairs": self.pair_count, "problems": problems, "notes": self.notes}


def verify_dataset(settings: VerifySettings) -> VerifySummary:
    """Check each kept or flagged pair and its source against the manifest, then the split. Nothing is repaired."""
    dataset = Dataset.open(settings.dataset)
    all_rows = list(dataset.manifest.read_rows().values())
    rows = [row for row in all_rows if row.status in ("keep", "review")]
    kept_rows = [row for row in rows if row.is_kept]
    row_by_source = {(row.source, row.source_hash): row for row in rows if row.source and not row.origin}
    pair_results = map_in_threads(partial(_check_pair, dataset, settings), rows, "Checking pairs")
    problems = list(chain.from_iterable(pair_results))
    source_rows = list(row_by_source.values())
    check_source = partial(_check_source, dataset, settings, dataset.manifest.history.get_content_digests())
    problems += filter(None, map_in_threads(check_source, source_rows, "Checking sources"))
    problems += _check_split(dataset, settings, kept_rows)
    notes = list(_iter_notes(dataset, all_rows, kept_rows))
    return VerifySummary(len(rows), problems, notes, settings.format_command("verify" if problems else "report"))


def _check_pair(dataset: Dataset, settings: VerifySettings, row: Row) -> list[Problem]:
    if not row.has_pair:
        if row.status != "keep":
            return []
        command = settings.format_command("review --web")
        hint = f"set its status back to {row.verdict}, or register it manually with `{command}`"
        return [
            Problem("missing", f"the pair of {row.capture or row.id}", "its status is keep, but it has no files", hint)
        ]
    problems = []
    for manifest_path, digest in zip((row.moire, row.gt), row.pair_digests, strict=True):
        if issue := check_file_integrity(dataset.path(manifest_path), digest, (row.width, row.height)):
            hint = _make_pair_hint(settings, row, manifest_path, file_exists=issue.kind != "missing")
            problems.append(Problem(issue.kind, manifest_path, issue.detail, hint))
    return problems


def _make_pair_hint(settings: VerifySettings, row: Row, manifest_path: str, *, file_exists: bool) -> str:
    if row.origin and manifest_path in (row.capture, row.source):
        return f"download it again or locate it, then run `{settings.format_command('import FOLDER')}`"
    if not row.origin:
        arguments = "align --captures PHOTOS"
    else:
        arguments = "import FOLDER --realign" if row.realigned == "yes" else "import FOLDER"
    hint = f"run `{settings.format_command(arguments)}` to regenerate the pair"
    return f"delete the file, then {hint}" if file_exists else hint


def _check_source(
    dataset: Dataset, settings: VerifySettings, content_digests: Mapping[str, str], row: Row
) -> Problem | None:
    path = dataset.path(row.source)
    if not row.source_hash and path.is_file():
        return None  # There is no digest to compare, and a source can be a page that is too large to decode.
    if issue := check_file_integrity(path, row.source_hash):
        content_digest = content_digests.get(row.source_hash) if issue.kind == "mismatched" else None
        if content_digest and content_digest == content_digests.get(shorten_digest(hash_file(path))):
            return None  # Only its metadata was edited.
        command = settings.format_command("align --captures PHOTOS")
        hint = f"restore the original source, which the pair's photo shows, or run `{command}` if it has moved"
        return Problem(issue.kind, row.source, issue.detail, hint)
    return None


def _check_split(dataset: Dataset, settings: VerifySettings, kept_rows: Sequence[Row]) -> Iterator[Problem]:
    command = settings.format_command("split")
    leakage = find_leakage(dataset)
    if leakage.current or leakage.past:
        hint = f"run `{command}`, which moves all pairs of a source into one split"
        if read_split_settings(dataset).random:
            hint = f"run `{settings.format_command('split --fresh')}`, which discards the --random split"
        if any(row.origin for leak in (*leakage.current, *leakage.past) for row in leak):
            hint += " (scores are then not comparable with published ones)"
        for leak in leakage.current:
            yield Problem("leak", describe_leak(leak), "", hint)
        for leak in leakage.past:
            yield Problem("leak", describe_leak(leak), "it, or a near-duplicate, was in train earlier", hint)
    link_hint = f"run `{command}`, which rewrites the links"
    for name in find_stale_links(dataset, kept_rows):
        yield Problem("link", name, "it does not match the manifest", link_hint)
    for row in kept_rows:
        if row.split and row.number is None:
            yield Problem("link", row.id, "it has a split but no number", link_hint)


def _iter_notes(dataset: Dataset, all_rows: Sequence[Row], kept_rows: Sequence[Row]) -> Iterator[str]:
    if unassigned_count := sum(not row.split for row in kept_rows):
        yield f"In no split: {format_count(unassigned_count, 'kept pair')}."
    names = os.listdir(dataset.pairs_dir) if dataset.pairs_dir.is_dir() else []
    if partial_count := sum(name.startswith(PARTIAL_PREFIX) for name in names):
        yield f"The next `align` or `import` will delete {format_count(partial_count, 'partial file')} in pairs/."
    row_ids = {row.id for row in all_rows}
    referenced_names = {path.rpartition("/")[2] for row in all_rows for path in (row.moire, row.gt)}
    orphan_names = [
        name
        for name in names
        if not name.startswith(".") and name not in referenced_names and name.partition(".")[0] not in row_ids
    ]
    if orphan_names:
        yield f"No row references {format_count(len(orphan_names), 'file')} in pairs/, such as {min(orphan_names)}."
