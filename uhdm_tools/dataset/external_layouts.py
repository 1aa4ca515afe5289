"""Detection and listing of published paired datasets, from their file names alone."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, cast, get_args

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.protocols import BenchmarkProtocol
from uhdm_tools.dataset.manifest import Role
from uhdm_tools.imaging.discovery import find_images

log = logging.getLogger(__name__)

Layout = Literal[BenchmarkProtocol, "folders"]
"""The values of the manifest's `origin` column. "folders" is two directories with matching file names."""

UHDM_TEST_SIZE = (3840, 2160)
LAYOUT_TITLES = {
    "uhdm": "UHDM",
    "fhdmi": "FHDMi",
    "tip2018": "TIP2018",
    "lcdmoire": "LCDMoire",
    "folders": "two directories",
}


class _RoleWord(NamedTuple):
    """A word that identifies an image's role in a pair."""

    role: Role
    directory_layout: Layout | None = "folders"
    """The layout that it indicates in a directory name; None if it has no meaning there."""
    file_layout: Layout | None = None
    """The layout that it indicates in a file name; None if it has no meaning there."""
    is_prefix: bool = False
    """Whether it starts the file name's stem. Otherwise it ends it."""


# For a file name that matches several words, the first applies.
_ROLE_WORDS = {
    "moire": _RoleWord("moire", file_layout="uhdm"),
    "gt": _RoleWord("gt", file_layout="uhdm"),
    "src": _RoleWord("moire", directory_layout=None, file_layout="fhdmi", is_prefix=True),
    "tar": _RoleWord("gt", directory_layout=None, file_layout="fhdmi", is_prefix=True),
    "source": _RoleWord("moire", file_layout="tip2018"),
    "target": _RoleWord("gt", file_layout="tip2018"),
    "clear": _RoleWord("gt", directory_layout="lcdmoire"),
    **dict.fromkeys(("input", "inputs", "lq"), _RoleWord("moire")),
    **dict.fromkeys(("targets", "clean", "groundtruth", "hq"), _RoleWord("gt")),
}
_STEM_PATTERNS = [
    (re.compile(f"{word}_(.+)" if meaning.is_prefix else f"(.+)_{word}", re.IGNORECASE), meaning.role, layout)
    for word, meaning in _ROLE_WORDS.items()
    if (layout := meaning.file_layout)
]
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "traindata"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "testdata"), "test"),
}


class ExternalPair(NamedTuple):
    name: str
    """Unique in the dataset, such as train/pair_00/0007."""
    moire: Path
    gt: Path
    split: str
    """train, val or test, from the directory names; empty if they name no split."""


@dataclass(frozen=True)
class ExternalDataset:
    layout: Layout
    pairs: list[ExternalPair]
    unpaired: list[Path]
    """Images with no counterpart, or with more than one."""


class _PairMember(NamedTuple):
    """One image, with what its path says about it."""

    path: Path
    pair_name: str
    role: Role
    layout: Layout
    split: str


def get_layout_protocol(layout: str) -> BenchmarkProtocol:
    """Return the benchmark protocol for a layout or a manifest row's `origin`. The default is "uhdm"."""
    return cast(BenchmarkProtocol, layout) if layout in get_args(BenchmarkProtocol) else "uhdm"


def get_file_name_words(role: Role) -> set[str]:
    """Return the lowercase words by which the published layouts mark `role` in a file name."""
    return {word for word, meaning in _ROLE_WORDS.items() if meaning.role == role and meaning.file_layout}


def read_external_dataset(
    directory: Path, gt_directory: Path | None = None, *, exclude: Iterable[Path] = ()
) -> ExternalDataset:
    """List the pairs under `directory`, sorted by name. Raise `UserError` if there are none.

    Args:
        gt_directory: If given, it contains the ground truth, and `directory` the moiré images with matching names.
        exclude: Directories to skip.
    """
    if gt_directory is None:
        image_paths = find_images(directory, exclude=exclude).paths
        members = list(_detect_members(directory, image_paths))
    elif gt_directory.resolve() == directory.resolve():
        raise UserError(f"--gt is {directory} itself: set it to the ground truth directory, or omit it.")
    else:
        members = [
            *_list_members("moire", directory, [gt_directory, *exclude]),
            *_list_members("gt", gt_directory, [directory, *exclude]),
        ]
        image_paths = [member.path for member in members]
    members_by_name = defaultdict(list)
    for member in members:
        members_by_name[member.pair_name].append(member)
    pairs = []
    layout_counts = Counter[Layout]()
    for name, candidates in sorted(members_by_name.items()):
        if sorted(member.role for member in candidates) == ["gt", "moire"]:
            gt, moire = sorted(candidates, key=lambda member: member.role)
            pairs.append(ExternalPair(name, moire.path, gt.path, moire.split))
            layout_counts[gt.layout] += 1
    paired_paths = {path for pair in pairs for path in (pair.moire, pair.gt)}
    pairs = _omit_test_originals(pairs)
    if not pairs:
        raise UserError(
            f"There are no pairs in {directory}: it must contain UHDM, FHDMi, TIP2018 or LCDMoire as downloaded and "
            "extracted, or moire/ and gt/ directories with matching file names."
        )
    unpaired_paths = [path for path in image_paths if path not in paired_paths]
    return ExternalDataset(layout_counts.most_common(1)[0][0], pairs, unpaired_paths)


def _omit_test_originals(pairs: list[ExternalPair]) -> list[ExternalPair]:
    """Omit each `test_origin/` that is beside a `test/`: the official UHDM download has its test pairs in both."""
    test_parents = {parent for pair in pairs for parent in _list_parents_of("test", pair.name)}
    remaining_pairs = [pair for pair in pairs if test_parents.isdisjoint(_list_parents_of("test_origin", pair.name))]
    if omitted_count := len(pairs) - len(remaining_pairs):
        log.info(
            "Skipped the %d pairs in test_origin/: UHDM is scored on test/, which has the same pairs.", omitted_count
        )
    return remaining_pairs


def _list_parents_of(directory_name: str, pair_name: str) -> list[str]:
    """Return the path before each directory `directory_name` in `pair_name`. An archive can unpack to test/test/."""
    directories = pair_name.lower().split("/")[:-1]
    return ["/".join(directories[:depth]) for depth, name in enumerate(directories) if name == directory_name]


def _list_members(role: Role, root: Path, exclude: list[Path]) -> Iterator[_PairMember]:
    """Yield every image under `root` with the given `role`."""
    root_split = _infer_outer_split(root.resolve().parts[-2:])
    for path in find_images(root, exclude=exclude).paths:
        directories = path.parts[len(root.parts) : -1]
        stem, _, _ = _parse_stem(path.stem, role)
        yield _PairMember(
            path, "/".join((*directories, stem)), role, "folders", _infer_split(directories) or root_split
        )


def _detect_members(root: Path, image_paths: list[Path]) -> Iterator[_PairMember]:
    """Yield the images whose file name or directory names give a role. The file name takes precedence."""
    root_split = _infer_outer_split(root.resolve().parts[-1:])
    for path in image_paths:
        directories = path.parts[len(root.parts) : -1]
        name_parts, role, layout = _parse_directories(directories)
        stem, file_role, file_layout = _parse_stem(path.stem, role)
        if file_role:
            role, layout = file_role, file_layout
        if role:
            yield _PairMember(
                path, "/".join((*name_parts, stem)), role, layout, _infer_split(directories) or root_split
            )


def _parse_stem(stem: str, directory_role: Role | None) -> tuple[str, Role | None, Layout]:
    """Return the stem without its role affix, such as _gt, and the role and layout that the affix indicates."""
    for pattern, role, layout in _STEM_PATTERNS:
        if match := pattern.fullmatch(stem):
            # Two directories with matching file names may both contain X_moire.png.
            is_contradicted = directory_role == "gt" and role == "moire"
            return match[1], None if is_contradicted else role, layout
    return stem, None, "folders"


@cache
def _parse_directories(directories: tuple[str, ...]) -> tuple[tuple[str, ...], Role | None, Layout]:
    """Return the names without the innermost role word (train/source, ValidationClear), and its role and layout."""
    for depth in reversed(range(len(directories))):
        words = _split_words(directories[depth])
        for role_word in reversed(words):
            if (meaning := _ROLE_WORDS.get(role_word)) and meaning.directory_layout:
                remainder = "_".join(word for word in words if word != role_word)
                name_parts = (*directories[:depth], remainder, *directories[depth + 1 :])
                return tuple(filter(None, name_parts)), meaning.role, meaning.directory_layout
    return directories, None, "folders"


@cache
def _infer_split(directories: tuple[str, ...]) -> str:
    """Return the split of the innermost split word in the directory names, or an empty string."""
    words = [word for directory in directories for word in _split_words(directory) if word in _SPLIT_WORDS]
    return _SPLIT_WORDS[words[-1]] if words else ""


def _infer_outer_split(directories: tuple[str, ...]) -> str:
    """At or above the dataset's root, only a full name counts: my_test_run is not a test split."""
    return _infer_split(tuple(directory for directory in directories if directory.lower() in _SPLIT_WORDS))


def _split_words(name: str) -> list[str]:
    """Split a name at separators and camel-case boundaries into lowercase words."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    text = re.sub("é|e\u0301", "e", text)
    text = re.sub(r"ground[ _-]truth", "groundtruth", text)
    return re.findall(r"[^\W_]+", text)
