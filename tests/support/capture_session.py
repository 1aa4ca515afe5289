"""Small simulated capture sessions, whose annotations give the true source and geometry of each photo."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uhdm_tools import AlignSettings, Dataset, SimulateSettings, align_photos, load_geometry, simulate_photos
from uhdm_tools.capture.simulate.truth import read_truths
from uhdm_tools.documents.pages import GeneratedPage
from uhdm_tools.documents.run import write_page

SCREEN_SIZE = (960, 540)


def write_source_page(directory, kind, number, revision=0):
    """Write a generated document page at `SCREEN_SIZE`, and return its path."""
    page = GeneratedPage(kind, 5, number, SCREEN_SIZE, revision=revision)
    write_page(page, directory, SCREEN_SIZE)
    return directory / f"{page.name}.png"


@dataclass
class CaptureSession:
    """A directory that contains `dataset/` and `photos/`."""

    root: Path

    @property
    def sources_directory(self):
        return self.root / "dataset" / "sources"

    @property
    def photos_directory(self):
        return self.root / "photos"

    @property
    def dataset(self):
        return Dataset(self.root / "dataset")

    def simulate(self, **settings):
        defaults = {"scale": 0.25, "screens": ("lg-27ul650",), "hand_held": True, "workers": 1}
        directories = {"sources": self.sources_directory, "out": self.photos_directory}
        simulate_photos(SimulateSettings(**directories | defaults | settings))

    def align(self, **settings):
        defaults = {"dataset": self.root / "dataset", "captures": self.photos_directory, "workers": 1}
        return align_photos(AlignSettings(**defaults | settings))

    def read_rows(self):
        return list(self.dataset.manifest.read_rows().values())

    def read_annotated_rows(self):
        """Return (manifest row, simulator annotation) for each photo."""
        annotations = {Path(annotation.photo).name: annotation for annotation in read_truths(self.photos_directory)}
        return [(row, annotations[Path(row.capture).name]) for row in self.read_rows()]

    def measure_true_p95(self, row, annotation):
        """Return the 95th percentile of the stored geometry's true error in pixels, over the crop's interior."""
        fractions = np.linspace(0.1, 0.9, 15)
        xs, ys = fractions * row.width + row.crop_x, fractions * row.height + row.crop_y
        points = np.stack(np.meshgrid(xs, ys), axis=-1)
        estimated = load_geometry(self.dataset, row.id).source_to_photo(annotation.photo_to_source(points))
        return np.quantile(np.linalg.norm(estimated - points, axis=-1), 0.95)

    def copy_to(self, root):
        """Return a copy whose manifest already refers to the copied photos."""
        shutil.copytree(self.root, root, dirs_exist_ok=True)
        copy = CaptureSession(root)
        assert copy.align().processed_count == 0
        return copy
