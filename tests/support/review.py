"""Small datasets and polling for the tests of review, status and the slideshow."""

import io
import time

import cv2
import numpy as np
import pytest
from PIL import Image

from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.imaging.write import write_image

TIMEOUT_SECONDS = 120  # Long enough for a heavily loaded machine.


def wait_until(predicate, description, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `predicate` every 10 ms until it is true. Fail the test after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        if time.monotonic() > deadline:
            pytest.fail(f"Timed out after timeout_seconds={timeout_seconds} waiting for {description}.")
        time.sleep(0.01)


def make_block_image(seed, width=320, height=240):
    """Return an RGB image of random 8 x 8 px blocks, each of level 40 or 210."""
    cells = np.random.default_rng(seed).choice(np.array([40, 210], np.uint8), (height // 8 + 1, width // 8 + 1))
    return cv2.cvtColor(cells.repeat(8, 0).repeat(8, 1)[:height, :width], cv2.COLOR_GRAY2RGB)


def make_row(name, status="review", **columns):
    pair = {} if status == "failed" else {"moire": f"pairs/{name}_moire.png", "gt": f"pairs/{name}_gt.png"}
    defaults = {"verdict": status, "capture": f"photos/{name}.png", "reason": f"Reason {name}.", "pair_hash": "h1"}
    return Row(id=name, status=status, **defaults | pair | columns)


def make_dataset(root, rows, size=(320, 240), with_images=True):
    dataset = Dataset(root)
    for seed, row in enumerate(rows if with_images else ()):
        for manifest_path in (row.moire, row.gt) if row.has_pair else (row.capture,):
            write_image(dataset.path(manifest_path), make_block_image(seed, *size))
    with dataset.manifest.edit() as manifest_rows:
        manifest_rows.update((row.id, row) for row in rows)
    return dataset


def read_column(dataset, column="status"):
    """Return one column by row ID, from the file on disk."""
    return {row.id: getattr(row, column) for row in Dataset(dataset.root).manifest.read_rows().values()}


def update_row(dataset, row_id, **columns):
    """Edit a row as another process would."""
    with Dataset(dataset.root).manifest.edit() as rows:
        rows[row_id] = rows[row_id]._replace(**columns)


def decode_image(data):
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"))
