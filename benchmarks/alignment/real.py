"""`uhdm align` on real photos of screens, with model-labelled pairings and no ground-truth geometry.

    UHDM_SHARED=DIRECTORY python -m benchmarks.alignment.real [--work DIRECTORY]

Each directory in $UHDM_SHARED/real/screen-photos has `photos/`, `sources/` and `pairs.csv` (photo, source, note). A
photo with an empty source is a negative example. Faults are not labelled, so every other photo counts as fault-free.
"""

import argparse
import csv
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import Target, print_table, print_targets, run_uhdm
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row


class Pairing(NamedTuple):
    photo: str
    source: str
    note: str
    row: Row

    @property
    def is_certain(self) -> bool:
        return bool(self.source) and "not certain" not in self.note

    @property
    def is_false_match(self) -> bool:
        """A negative example was kept, although its note says that it has no source or names the match as a decoy."""
        is_decoy = "no source" in self.note or Path(self.row.source).name in self.note
        return not self.source and self.row.is_kept and is_decoy

    @property
    def is_found(self) -> bool:
        return Path(self.row.source).name == self.source


def align_photo_set(directory: Path, dataset: Path) -> list[Pairing]:
    run_uhdm("align", "--captures", directory / "photos", "--sources", directory / "sources", "--dataset", dataset)
    rows = {Path(row.capture).name: row for row in Dataset.open(dataset).manifest.read_rows().values()}
    with (directory / "pairs.csv").open(encoding="utf-8-sig", newline="") as file:
        return [
            Pairing(
                f"{directory.name}/{Path(record['photo']).name}",
                Path(record["source"]).name,
                record["note"],
                rows.get(Path(record["photo"]).name, Row("", reason="no row in the manifest")),
            )
            for record in csv.DictReader(file)
        ]


def check_targets(pairings: list[Pairing]) -> list[Target]:
    certain = [pairing for pairing in pairings if pairing.is_certain]
    negatives = [pairing for pairing in pairings if not pairing.source]
    found_count = sum(pairing.is_found for pairing in certain)
    wrong_count = sum(pairing.row.is_kept and not pairing.is_found for pairing in certain)
    false_match_count = sum(pairing.is_false_match for pairing in negatives)
    return [
        Target(
            "Certain pairings found", "all but one", f"{found_count} of {len(certain)}", found_count >= len(certain) - 1
        ),
        Target("Of those, kept with another source", "none", f"{wrong_count}", wrong_count == 0),
        Target(
            "Negative examples kept with a wrong source",
            "none",
            f"{false_match_count} of {len(negatives)}",
            false_match_count == 0,
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, help="new directory that retains the datasets")
    work_directory = parser.parse_args().work
    pairing_files = sorted(Path(os.environ.get("UHDM_SHARED", ""), "real", "screen-photos").glob("*/pairs.csv"))
    if not pairing_files:
        parser.error("set UHDM_SHARED to the directory that contains real/screen-photos")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = [path.parent for path in pairing_files]
        pairings = [
            pairing
            for directory in directories
            for pairing in align_photo_set(directory, (work_directory or Path(temporary_directory)) / directory.name)
        ]
    print_table(
        ("photo", "labelled source", "source found", "status", "reason"),
        [
            (
                pairing.photo,
                pairing.source or "(negative example)",
                "same" if pairing.is_found else Path(pairing.row.source).name,
                pairing.row.status,
                pairing.row.reason,
            )
            for pairing in pairings
            if not (pairing.row.is_kept and pairing.is_found)
        ],
    )
    sys.exit(not print_targets(check_targets(pairings)))


if __name__ == "__main__":
    main()
