"""`uhdm align` with retrieval and registration replaced by an exact stand-in, so that a run takes milliseconds.

Planning, identity, staging, merging and the history are the real ones.
"""

import csv
import io
import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
from PIL import Image, PngImagePlugin

from tests.support.capture_session import CaptureSession
from tests.support.synthetic_datasets import make_scene, with_current_digests
from uhdm_tools import Dataset
from uhdm_tools.dataset.geometry_record import GeometryRecord, write_record
from uhdm_tools.dataset.pair_files import get_staging_area
from uhdm_tools.geometry.box import Box
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.imaging.write import write_image

SIZE = (96, 64)
MAX_MATCH_DIFFERENCE = 40
HOMOGRAPHY_SHIFT_PX = 3


class StubSession(CaptureSession):
    """A session whose photos are near-copies of their sources. Call `install_stubs` before `align`."""

    def write_source(self, index, seed=None, gain=1.0):
        image = make_scene(index if seed is None else seed, *SIZE)
        write_image(self.sources_directory / f"{index}.png", (image * gain).astype(np.uint8))

    def write_photo(self, index, shot=0, artist=None):
        """Write a photo of source `index`, and return its path. `artist` changes only the file's metadata."""
        image = make_scene(index, *SIZE)
        image[0, 0] = shot
        text = PngImagePlugin.PngInfo()
        if artist:
            text.add_text("Artist", artist)
        self.photos_directory.mkdir(exist_ok=True)
        path = self.photos_directory / f"{index}-{shot}.png"
        Image.fromarray(image).save(path, pnginfo=text)
        return path

    def read_spreadsheet(self):
        """Return the manifest file's cells by column name, by row ID."""
        content = self.dataset.manifest.path.read_text(encoding="utf-8")
        return {record["id"]: record for record in csv.DictReader(io.StringIO(content))}

    def save_spreadsheet(self, records, without=()):
        """Save `records` over the manifest, as a spreadsheet would, omitting the columns in `without`."""
        names = [
            name
            for name in dict.fromkeys(name for record in records.values() for name in record)
            if name not in without
        ]
        with self.dataset.manifest.path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, names, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(records.values())

    def edit_spreadsheet(self, row_id, **cells):
        self.dataset.manifest.read_rows()
        records = self.read_spreadsheet()
        records[row_id] |= cells
        self.save_spreadsheet(records)

    def snapshot_files(self):
        """Return the content of each of the dataset's files, except caches and locks."""
        root = self.dataset.root
        paths = (path for path in root.rglob("*") if path.is_file() and path.suffix != ".lock")
        return {path.relative_to(root): path.read_bytes() for path in paths if ".cache" not in path.parts}


def install_stubs(monkeypatch):
    """Replace the worker pool, the source index and the pipeline of one photo."""
    pool = SimpleNamespace(
        run=lambda function, jobs, label: ((job, function(job)) for job in jobs), reserve_memory=lambda size: None
    )
    monkeypatch.setattr("uhdm_tools.align.run.WorkerPool", lambda *arguments, **options: nullcontext(pool))
    monkeypatch.setattr("uhdm_tools.align.run._limit_to_one_thread", lambda: None)
    monkeypatch.setattr("uhdm_tools.align.run._index_source", lambda job: None)
    monkeypatch.setattr("uhdm_tools.retrieval.index.build_index", _write_source_listing)
    monkeypatch.setattr("uhdm_tools.align.worker._run_pipeline", _align_exactly)


def _write_source_listing(directory, sources):
    path = directory / "index-stub" / "listing.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(sources))
    return path


def _align_exactly(job, row):
    dataset, task = Dataset(job.dataset_directory), job.task
    staging, options = get_staging_area(dataset), task.capture.options
    photo = read_photo(dataset.path(row.capture))
    required_hash = task.known_source_hash or task.capture.paired_source_hash
    for source_hash, source_path in json.loads(job.index_directory.read_text()).items():
        source = read_photo(dataset.path(source_path))
        if required_hash in (None, source_hash) and np.abs(source - photo.astype(int)).mean() < MAX_MATCH_DIFFERENCE:
            break
    else:
        write_record(staging, row.id, GeometryRecord())
        return row.with_failure("no-source", "No source matches the photo.")
    shift = HOMOGRAPHY_SHIFT_PX if options.method == "homography" else 0
    geometry = Geometry(SIZE, SIZE, np.array([[1.0, 0, shift], [0, 1, 0], [0, 0, 1]]), Box(0, 0, *SIZE))
    suffix = "jpg" if options.gt_format == "jpeg" else "png"
    row = row._replace(status="keep", verdict="keep", source=source_path, source_hash=source_hash, camera="Stub")
    row = row._replace(
        moire=f"pairs/{row.id}_moire.png", gt=f"pairs/{row.id}_gt.{suffix}", gt_colours=options.gt_colours
    )
    write_image(staging.path(row.moire), photo)
    write_image(staging.path(row.gt), np.roll(photo if options.gt_colours == "camera" else source, shift, axis=1))
    write_record(staging, row.id, GeometryRecord(geometry=geometry.as_json()))
    return with_current_digests(staging, row._replace(crop_x=0, crop_y=0, width=SIZE[0], height=SIZE[1]))
