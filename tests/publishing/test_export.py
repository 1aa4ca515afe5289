"""`uhdm export uhdm` and `uhdm export huggingface`."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.synthetic_datasets import make_scene, update_row, with_current_digests
from uhdm_tools.dataset.external_layouts import read_external_dataset
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.imaging.write import write_image
from uhdm_tools.publishing import export

LOAD_DATASET_SCRIPT = """
import hashlib, json, sys, datasets
hash_image = lambda image: hashlib.sha256(image.tobytes()).hexdigest()
rows = {row["id"]: [split, hash_image(row["moire"]), hash_image(row["gt"]), row["moire_strength"], row["screen"]]
        for split, split_rows in datasets.load_dataset(sys.argv[1]).items() for row in split_rows}
print(json.dumps(rows))
"""


@pytest.fixture
def run_export(dataset, uhdm, tmp_path):
    """Export to `tmp_path / directory_name`, and return the command's output."""

    def run_command(layout, directory_name="out", ok=True):
        return uhdm("export", layout, "--dataset", dataset.root, "--out", tmp_path / directory_name, ok=ok).output

    return run_command


def read_visible_files(directory):
    paths = [path for path in directory.rglob("[!.]*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def load_official_pairs(directory, is_training):
    """Apply the official loader's rules: names end in gt.jpg, pairs match by 4 characters, directories set sizes."""
    pairs = {}
    for gt_path in sorted(directory.rglob("*gt.jpg")):
        train_size = (4624, 3472) if gt_path.parent.name[-5:-3] == "mi" else (4032, 3024)
        images = [Image.open(path) for path in (gt_path.with_name(gt_path.name[:4] + "_moire.jpg"), gt_path)]
        for image in images:
            assert image.size == (train_size if is_training else (3840, 2160))
            assert not image.getexif()
        pairs[gt_path.relative_to(directory).as_posix()] = images
    return pairs


def test_uhdm_export_is_compatible_with_the_official_loader(dataset, run_export, tmp_path, no_figures):
    def enlarge_pair(row, width, height):
        image = np.zeros((height, width, 3), np.uint8)
        image[height // 2 - 32 : height // 2 + 32, width // 2 - 48 : width // 2 + 48] = make_scene(0, 96, 64)
        row = row._replace(moire=f"pairs/{row.id}_moire.jpg", gt=f"pairs/{row.id}_moire.jpg")
        write_image(dataset.path(row.moire), image, quality=90)
        return update_row(dataset, with_current_digests(dataset, row), width=width, height=height)

    train_rows = dataset.kept("train")
    uncropped_row = enlarge_pair(train_rows[0]._replace(number=12345), 4032, 3024)
    portrait_row = enlarge_pair(train_rows[1], 3472, 4624)
    test_row = enlarge_pair(dataset.kept("test")[0], 4000, 2200)
    assert "7 pairs, uncropped" in run_export("uhdm")

    train_pairs = load_official_pairs(tmp_path / "out/train", is_training=True)
    assert train_pairs.keys() == {"pair_01/2345_gt.jpg", f"pair_mi_00/{portrait_row.number:04d}_gt.jpg"}
    assert np.array_equal(train_pairs["pair_01/2345_gt.jpg"][0], read_photo(dataset.path(uncropped_row.moire)))
    ((name, (moire, _)),) = load_official_pairs(tmp_path / "out/test", is_training=False).items()
    assert name == f"{test_row.number:04d}_gt.jpg"
    difference = np.asarray(moire, np.int16) - read_photo(dataset.path(test_row.moire))[20:-20, 80:-80]
    assert np.abs(difference).max() <= 4
    assert [Image.open(path).size for path in (tmp_path / "out/too_small").rglob("*.jpg")] == [(96, 64)] * 14
    assert len(read_external_dataset(tmp_path / "out").pairs) == 10


def test_colliding_four_digit_numbers_are_sharded(dataset, run_export, tmp_path, no_figures):
    for row, number in zip(dataset.kept("test"), (77, 10077), strict=True):
        update_row(dataset, row, number=number)
    assert "export huggingface" in run_export("uhdm")
    names = read_visible_files(tmp_path / "out/too_small").keys()
    assert {"test/part_00/0077_gt.jpg", "test/part_01/0077_gt.jpg"} < names


def test_huggingface_export_loads_with_exact_pixels(dataset, run_export, tmp_path, no_figures):
    for row in dataset.kept("test"):  # Arrow would infer other types for these values than in the other splits.
        update_row(dataset, row, error_px=None, screen="2024-05-01")
    update_row(dataset, dataset.kept("train")[0], moire_strength=None)
    run_export("huggingface")
    environment = os.environ | {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1", "USE_TORCH": "0"}
    command = [sys.executable, "-c", LOAD_DATASET_SCRIPT, tmp_path / "out"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        row.id: [
            row.split.replace("val", "validation"),
            *(hashlib.sha256(read_photo(dataset.path(path))).hexdigest() for path in (row.moire, row.gt)),
            row.moire_strength,
            row.screen.replace("2024", "screen 2024"),
        ]
        for row in dataset.kept()
    }


@pytest.mark.parametrize("layout", ["uhdm", "huggingface"])
def test_export_has_checksums_and_no_private_data(dataset, run_export, tmp_path, layout, no_figures):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSProcessingMethod] = "SECRET location"
    exif[ExifTags.Base.ImageDescription] = "SECRET"
    row = dataset.kept()[0]._replace(
        moire=(tmp_path / "SECRET.jpg").as_posix(), gt=(tmp_path / "SECRET.png").as_posix()
    )
    for path in (row.moire, row.gt):
        Image.fromarray(make_scene(0, 96, 64)).save(path, exif=exif)
    source_path = shutil.copy(dataset.path(row.source), tmp_path / "outside.png")
    row = with_current_digests(dataset, row)
    update_row(dataset, row, source=source_path.as_posix(), capture="/home/SECRET/1.jpg", reason="SECRET")
    run_export(layout)
    exported_bytes = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert b"SECRET" not in exported_bytes
    assert tmp_path.name.encode() not in exported_bytes
    assert b"outside.png" in exported_bytes
    files = read_visible_files(tmp_path / "out")
    checksums = dict(line.split("  ")[::-1] for line in files.pop("SHA256SUMS").decode().splitlines())
    assert checksums == {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


def test_update_rewrites_only_changed_images_and_preserves_other_files(
    dataset, run_export, tmp_path, no_figures, monkeypatch
):
    run_export("huggingface")
    (tmp_path / "out/train/notes.txt").write_text("user data")
    next((tmp_path / "out/test").rglob("*_gt.png")).write_bytes(b"corrupt")
    dataset.manifest.decide([dataset.kept("train")[0].id], "drop")
    run_export("huggingface", "reference")
    monkeypatch.setattr(export, "_copy_image", copy_image := Mock(wraps=export._copy_image))
    run_export("huggingface")
    expected_files = read_visible_files(tmp_path / "reference") | {"train/notes.txt": b"user data"}
    assert read_visible_files(tmp_path / "out") == expected_files
    assert copy_image.call_count == 1


def test_edited_card_is_not_overwritten(run_export, tmp_path, no_figures):
    run_export("huggingface")
    (tmp_path / "out/README.md").write_text("user data")
    assert "README.md was modified" in run_export("huggingface", ok=False)
    assert (tmp_path / "out/README.md").read_text() == "user data"


@pytest.mark.parametrize(
    ("directory_name", "message"), [(".", "contains other files"), ("set/sources/out", "reserved")]
)
def test_unsuitable_output_directory_is_rejected(run_export, no_figures, directory_name, message):
    assert message in run_export("huggingface", directory_name, ok=False)


def test_damaged_pair_aborts_the_export_and_leaves_no_thread(dataset, run_export, tmp_path, no_figures):
    path = dataset.path(dataset.kept()[0].moire)
    path.write_bytes(path.read_bytes()[:900])
    initial_threads = set(threading.enumerate())
    assert "is damaged" in run_export("uhdm", ok=False)
    assert not [thread for thread in set(threading.enumerate()) - initial_threads if not thread.daemon]
    assert not (tmp_path / "out/SHA256SUMS").exists()


def test_checksums_are_deleted_before_any_file_that_they_list(run_export, no_figures, monkeypatch):
    run_export("uhdm")
    deleted_names = []
    unlink = Path.unlink
    monkeypatch.setattr(
        Path, "unlink", lambda path, **options: deleted_names.append(path.name) or unlink(path, **options)
    )
    run_export("uhdm")
    assert next(name for name in deleted_names if not name.startswith(".")) == "SHA256SUMS"
