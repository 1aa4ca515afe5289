"""Matching the images in a directory of a method's outputs to the pairs of a split."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.external_layouts import get_file_name_words
from uhdm_tools.imaging.discovery import find_images
from uhdm_tools.loading.pairs import PairFiles

NameTokens = tuple[str, ...]

_PHOTO_TOKENS = get_file_name_words("moire")
_GROUND_TRUTH_TOKENS = get_file_name_words("gt")


def match_outputs(directory: Path, pairs: Sequence[PairFiles]) -> dict[PairFiles, Path]:
    """Return exactly one file in `directory` for each pair.

    The output for `0001_moire.jpg` is `0001_moire.*`, else `0001.*`, else a name that contains one of those as complete
    tokens, such as `test_0001_esdnet.png`. Names that are marked as ground truth never match. All outputs are named
    after the photos or all after the links in `test/`, because an imported dataset has different numbers in each.

    Raises:
        UserError: An output is missing or ambiguous. A score over only the pairs that matched would mislead.
    """
    index = _OutputIndex(directory)
    stems = {pair: pair.moire.stem for pair in pairs}
    candidates = index.find_all(stems)
    link_candidates: dict[PairFiles, list[Path]] = {}
    if all(pair.number is not None for pair in pairs):
        link_stems = {pair: f"{pair.number:04d}_moire" for pair in pairs}
        link_candidates = index.find_all(link_stems)
        if len(link_candidates) > len(candidates):
            stems, candidates, link_candidates = link_stems, link_candidates, {}
    if unmatched := [pair for pair in pairs if pair not in candidates]:
        raise UserError(
            f"{directory} has no output for {len(unmatched)} of the {len(pairs)} pairs, such as {unmatched[0].moire}: "
            f"name that one {stems[unmatched[0]]}.png."
        )
    pair_by_path = _assign_paths(candidates)
    if len(link_candidates) == len(pairs) and any(
        pair_by_path.get(paths[0], pair) != pair for pair, paths in link_candidates.items()
    ):
        raise UserError(
            f"The numbers in {directory} match both the published files and this dataset's links, which are numbered "
            "differently: set --dataset to the directory that the outputs were made from."
        )
    return {pair: path for path, pair in pair_by_path.items()}


class _OutputIndex:
    """The images of a directory, by the tokens of their stems and by each contiguous run of those tokens."""

    def __init__(self, directory: Path) -> None:
        self._by_stem: defaultdict[NameTokens, list[Path]] = defaultdict(list)
        self._by_token_run: defaultdict[NameTokens, list[Path]] = defaultdict(list)
        for path in find_images(directory).paths:
            tokens = _tokenize_stem(path.stem)
            self._by_stem[tokens].append(path)
            for token_run in {tokens[start:end] for start, end in combinations(range(len(tokens) + 1), 2)}:
                self._by_token_run[token_run].append(path)

    def find_all(self, stems: dict[PairFiles, str]) -> dict[PairFiles, list[Path]]:
        """Return the candidate files of each pair that has any."""
        return {pair: paths for pair, stem in stems.items() if (paths := self._find_candidates(stem))}

    def _find_candidates(self, stem: str) -> list[Path]:
        """Return the files that the strictest successful rule matches."""
        tokens = _tokenize_stem(stem)
        tokens_without_role = tuple(token for token in tokens if token not in _PHOTO_TOKENS)
        excluded_tokens = _GROUND_TRUTH_TOKENS.difference(tokens)
        for table in (self._by_stem, self._by_token_run):
            for key in (tokens, tokens_without_role):
                paths = [path for path in table.get(key, ()) if excluded_tokens.isdisjoint(_tokenize_stem(path.stem))]
                if paths:
                    return paths
        return []


def _assign_paths(candidates: dict[PairFiles, list[Path]]) -> dict[Path, PairFiles]:
    """Return a one-to-one assignment, or raise `UserError`."""
    pair_by_path: dict[Path, PairFiles] = {}
    for pair, paths in candidates.items():
        # UHDM's numbers restart in each subdirectory, so prefer the one that is named like the photo's.
        path, *other_paths = [path for path in paths if path.parent.name == pair.moire.parent.name] or paths
        if other_paths:
            raise UserError(f"Both {path} and {other_paths[0]} could be the output of {pair.moire}: keep only one.")
        if pair_by_path.setdefault(path, pair) != pair:
            raise UserError(
                f"{path} could be the output of {pair_by_path[path].moire} or of {pair.moire}: "
                "put the outputs in subdirectories named like those of the photos."
            )
    return pair_by_path


def _tokenize_stem(stem: str) -> NameTokens:
    """Return the case-folded alphanumeric runs of `stem`."""
    return tuple(re.findall(r"[^\W_]+", stem.casefold()))
