"""Count which content stage of the retrieval cascade finds each photo's source.

    python -m benchmarks.alignment.retrieval_stages DIRECTORY [DIRECTORY ...] [--workers N]

Each DIRECTORY contains `photos/` and `sources/`, like the output of `benchmarks.alignment.capture_session`. Photos are
searched for by content alone, without the slideshow log or neighboring photos that `uhdm align` may also use.
"""

import argparse
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import print_table
from uhdm_tools.core.files import hash_file
from uhdm_tools.core.process_pool import WorkerCrash, WorkerPool
from uhdm_tools.imaging.discovery import find_images, find_sources
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.retrieval.cascade import CONTENT_STAGES, RetrievalCascade
from uhdm_tools.retrieval.index import build_index, get_entry_path, open_index, write_index_entry

NO_MATCH = "(no match)"


class SearchResult(NamedTuple):
    photo: str
    stage: str = NO_MATCH
    source: str = ""
    match_score: float = 0.0


def search_photos(directory: Path, worker_count: int | None = None) -> list[SearchResult]:
    """Index `directory`/sources in a temporary directory, and search it for each of `directory`/photos."""
    sources = {hash_file(path): str(path.resolve()) for path in find_sources(directory / "sources")}
    with tempfile.TemporaryDirectory() as temporary_directory, WorkerPool(worker_count) as pool:
        index_root = Path(temporary_directory)
        for (_, path), error in pool.run(partial(_index_source, index_root), list(sources.items()), "Indexing"):
            if error is not None:
                raise RuntimeError(f"Could not index {path}: {error}")
        search = partial(_search_photo, build_index(index_root, sources))
        results = []
        for path, result in pool.run(search, find_images(directory / "photos").paths, "Searching"):
            if isinstance(result, WorkerCrash):
                raise RuntimeError(f"Could not search for {path}: {result.reason}")
            results.append(result)
    return sorted(results)


def _index_source(index_root: Path, hash_and_path: tuple[str, str]) -> str | None:
    source_hash, path = hash_and_path
    return write_index_entry(Path(path), get_entry_path(index_root, source_hash))


def _search_photo(index_directory: Path, path: Path) -> SearchResult:
    index = open_index(index_directory)
    match = RetrievalCascade(MultiscaleImage(read_photo(path)), index).search_by_content()
    if match is None:
        return SearchResult(path.name)
    return SearchResult(path.name, match.stage, Path(index.paths[match.source]).name, round(match.match_score, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIRECTORY")
    parser.add_argument("--workers", type=int, metavar="N", help="default: one per core")
    options = parser.parse_args()
    counters: list[Counter[str]] = []
    for directory in options.directories:
        results = search_photos(directory, options.workers)
        counters.append(Counter(result.stage for result in results))
        print(f"## {directory}: photos that the first stage did not decide\n")
        print_table(SearchResult._fields, [result for result in results if result.stage != CONTENT_STAGES[0].name])
    counters.append(sum(counters, Counter()))
    stage_names = [*(stage.name for stage in CONTENT_STAGES), NO_MATCH]
    print_table(
        ("stage", *(directory.name for directory in options.directories), "total"),
        [(name, *(counter[name] for counter in counters)) for name in stage_names],
    )


if __name__ == "__main__":
    main()
