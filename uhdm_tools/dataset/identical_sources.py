"""The byte-identical sources that the latest `align` run found. A photo of one of them covers all of its copies."""

import json
from collections.abc import Mapping

from uhdm_tools.core.files import read_json_cache, write_text
from uhdm_tools.dataset.directory import Dataset

_FILE_NAME = "copies.json"


def write_identical_sources(dataset: Dataset, source_digests: Mapping[str, str]) -> None:
    """Store which sources are copies. `source_digests` maps the manifest path of every source to its digest."""
    first_path_by_digest: dict[str, str] = {}
    originals = {}
    for path, digest in source_digests.items():
        if (original := first_path_by_digest.setdefault(digest, path)) != path:
            originals[path] = original
    if originals != read_identical_sources(dataset):
        write_text(dataset.cache_dir / _FILE_NAME, json.dumps(originals))


def read_identical_sources(dataset: Dataset) -> dict[str, str]:
    """Return a mapping from each copy to the first source with the same content, as manifest paths."""
    return read_json_cache(dataset.cache_dir / _FILE_NAME)
