"""Model-labelled ground truth for the real photos.

Each photo in labels.csv was viewed beside its source at reduced size. Moiré, color cast, viewing-angle falloff and
clipped highlights are not faults. Within a set, sources are sorted by SHA-256 and assigned to the two parts
alternately, near-duplicates together, so all photos of one source are in one part.
"""

import csv
from dataclasses import dataclass
from pathlib import Path

UHDM_SET = "uhdm-700"
FAULT_FREE = "fault-free"
NO_SOURCE = "no-source"
PARTS = ("develop", "report")
# The photos of this set without a labelled source may have one. Only the decoy is known to be wrong.
DECOY_SOURCES = {"look-alikes": "20260706_155740.jpg"}


@dataclass(frozen=True)
class LabelledPhoto:
    set_name: str
    path: Path
    source_path: Path | None
    part: str
    label: str
    note: str

    def is_wrong_source(self, source_name: str) -> bool:
        """Return whether the labels rule out the source file `source_name` for this photo."""
        if self.source_path is None:
            return DECOY_SOURCES.get(self.set_name, source_name) == source_name
        return source_name != self.source_path.name and "pairing not certain" not in self.note


def list_sources(real_directory: Path, set_name: str) -> list[Path]:
    if set_name == UHDM_SET:
        return sorted((real_directory / UHDM_SET).glob("*_gt.jpg"))
    return sorted((real_directory / "screen-photos" / set_name / "sources").iterdir())


def read_labels(real_directory: Path, part: str | None) -> list[LabelledPhoto]:
    """Return the photos of `part`, or of both parts if it is None, with paths under `real_directory`."""
    with Path(__file__).with_name("labels.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if part in (None, row["part"])]
    photos = []
    for row in rows:
        if row["set"] == UHDM_SET:
            photo_directory = source_directory = real_directory / UHDM_SET
        else:
            set_directory = real_directory / "screen-photos" / row["set"]
            photo_directory, source_directory = set_directory / "photos", set_directory / "sources"
        source_path = source_directory / row["source"] if row["source"] else None
        path = photo_directory / row["photo"]
        photos.append(LabelledPhoto(row["set"], path, source_path, row["part"], row["label"], row["note"]))
    return photos
