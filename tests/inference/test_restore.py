"""`uhdm restore`."""

import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.models import write_offset_checkpoint
from tests.support.synthetic_datasets import make_scene
from uhdm_tools.core.errors import UserError
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.imaging.write import write_image
from uhdm_tools.inference.restore import restore_photos
from uhdm_tools.inference.settings import RestoreSettings
from uhdm_tools.models.checkpoint import load_model, save_checkpoint

IMAGE = make_scene(0, 50, 37) // 2
OFFSET_LEVELS = 10


@pytest.fixture
def checkpoint(tmp_path):
    return write_offset_checkpoint(tmp_path / "model.pt", OFFSET_LEVELS / 255)


@pytest.fixture
def run_restore(tmp_path, checkpoint):
    def run_with_defaults(*inputs, **options):
        defaults = {"checkpoint": checkpoint, "out": tmp_path / "out", "precision": "fp32"}
        return restore_photos(RestoreSettings(inputs=inputs, **defaults | options))

    return run_with_defaults


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_restore_keeps_subdirectories_applies_orientation_and_continues_after_failure(uhdm, tmp_path, checkpoint):
    photo_directory = tmp_path / "photos"
    write_image(photo_directory / "day [1]/é.PNG", IMAGE)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(IMAGE).save(photo_directory / "rotated.JPG", exif=exif)
    (photo_directory / "broken.jpg").write_bytes((photo_directory / "rotated.JPG").read_bytes()[:900])
    (photo_directory / "live.mov").touch()
    options = ("--checkpoint", checkpoint, "--out", tmp_path / "out", "--precision", "fp32")
    text = uhdm("restore", photo_directory, *options, ok=False).output
    for expected_text in ("Restored 2 photos", "broken.jpg: ", "truncated", "Skipped: videos 1"):
        assert expected_text in text
    assert set(read_files(tmp_path / "out")) == {"day [1]/é.png", "rotated.png"}
    np.testing.assert_array_equal(read_photo(tmp_path / "out/day [1]/é.png"), IMAGE + OFFSET_LEVELS)
    stored_pixels = np.asarray(Image.open(photo_directory / "rotated.JPG"))
    np.testing.assert_array_equal(read_photo(tmp_path / "out/rotated.png"), np.rot90(stored_pixels, -1) + OFFSET_LEVELS)


def test_inputs_and_unrelated_files_are_not_overwritten(run_restore, tmp_path):
    directory = tmp_path / "photos"
    write_image(directory / "a.png", IMAGE)
    write_image(directory / "A.jpg", IMAGE + 1)
    (directory / "a-restored.png").mkdir()
    write_image(directory / "b.jpg", IMAGE + 2)
    (directory / "b.png").write_text("notes", encoding="utf-8")
    original_files = read_files(directory)
    summary = run_restore(directory / "a.png", directory / "A.jpg", directory / "b.jpg", out=directory)
    assert len({path.name.casefold() for path in summary.restored}) == 3
    assert original_files.items() < read_files(directory).items()
    np.testing.assert_array_equal(read_photo(summary.restored[0]), IMAGE + OFFSET_LEVELS)


def test_different_photos_with_one_name_get_separate_outputs_across_runs(run_restore, tmp_path):
    for index in (0, 1):
        write_image(tmp_path / f"phone{index}/IMG_0001.png", IMAGE + index)
    output_paths = [run_restore(tmp_path / f"phone{index}").restored[0] for index in (0, 1)]
    for index, output_path in enumerate(output_paths):
        np.testing.assert_array_equal(read_photo(output_path), IMAGE + index + OFFSET_LEVELS)


@pytest.mark.parametrize("output_format", ["png", "jpg"])
def test_rerun_skips_earlier_outputs_and_replaces_outdated_ones(run_restore, tmp_path, output_format):
    directory = tmp_path / "photos"
    write_image(directory / "a.png", IMAGE)
    (output_path,) = run_restore(directory, out=directory, format=output_format).restored
    rerun = run_restore(directory, out=directory, format=output_format)
    assert rerun.restored == []
    assert rerun.up_to_date == [output_path]
    new_checkpoint = write_offset_checkpoint(tmp_path / "new.pt", 40 / 255)
    summary = run_restore(directory, out=directory, format=output_format, checkpoint=new_checkpoint)
    assert summary.restored == [output_path]
    assert np.abs(read_photo(output_path) - (IMAGE + 40.0)).mean() < 2


@pytest.mark.parametrize("output_format", ["png", "jpg"])
def test_icc_profile_is_attached_only_if_the_network_keeps_colors(run_restore, tmp_path, checkpoint, output_format):
    profile = imagecodecs.cms_profile("adobergb")
    profile += bytes(70_000)  # spans two JPEG segments
    Image.fromarray(IMAGE).save(tmp_path / "a.jpg", icc_profile=profile)
    (output_path,) = run_restore(tmp_path / "a.jpg", format=output_format).restored
    with Image.open(output_path) as restored:
        assert "icc_profile" not in restored.info
    save_checkpoint(checkpoint, load_model(checkpoint), {"output_color_space": "input"})
    assert run_restore(tmp_path / "a.jpg", format=output_format).restored == [output_path]
    with Image.open(output_path) as restored:
        assert restored.info["icc_profile"] == profile
    assert run_restore(tmp_path / "a.jpg", format=output_format).up_to_date == [output_path]


def test_outputs_go_beside_the_photos_by_default_and_are_not_restored_again(run_restore, tmp_path):
    directory = tmp_path / "photos"
    write_image(directory / "a.jpg", IMAGE)
    write_image(directory / "day 2/b.png", IMAGE + 1)
    expected_paths = [directory / "a-restored.png", directory / "day 2/b-restored.png"]
    assert run_restore(directory, out=None).restored == expected_paths
    files = read_files(directory)
    for inputs in ([directory], sorted(directory.rglob("*.*"))):
        rerun = run_restore(*inputs, out=None)
        assert (rerun.restored, rerun.up_to_date, rerun.skipped) == ([], expected_paths, {"earlier outputs": 2})
    assert read_files(directory) == files


@pytest.mark.parametrize(("name", "expected_format"), [("clean.PNG", "PNG"), ("new/clean.jpeg", "JPEG")])
def test_out_names_one_file_and_its_suffix_selects_the_format(run_restore, tmp_path, name, expected_format):
    for index in (0, 1):
        write_image(tmp_path / f"{index}.png", IMAGE + 50 * index)
        assert str(tmp_path / name) in run_restore(tmp_path / f"{index}.png", out=tmp_path / name).describe()
        with Image.open(tmp_path / name) as restored:
            assert restored.format == expected_format
            assert np.mean(restored) == pytest.approx(IMAGE.mean() + 50 * index + OFFSET_LEVELS, abs=1)


def test_png16_keeps_fractions_of_an_8_bit_level(run_restore, tmp_path):
    write_image(tmp_path / "a.png", IMAGE)
    checkpoint = write_offset_checkpoint(tmp_path / "fraction.pt", 100 / 65535)
    (output_path,) = run_restore(tmp_path / "a.png", format="png16", checkpoint=checkpoint).restored
    np.testing.assert_array_equal(imagecodecs.png_decode(output_path.read_bytes()), IMAGE.astype(int) * 257 + 100)


def test_invalid_arguments_are_reported_and_write_nothing(run_restore, tmp_path):
    write_image(tmp_path / "a.png", IMAGE)
    write_image(tmp_path / "b.png", IMAGE)
    (tmp_path / "empty").mkdir()
    overflowing_checkpoint = write_offset_checkpoint(tmp_path / "overflow.pt", 1e7)
    for input_name, options, expected_message in (
        ("absent.jpg", {}, "does not exist"),
        ("empty", {}, "no photos"),
        ("a.png", {"out": tmp_path / "a.png"}, "would be overwritten"),
        ("a.png", {"out": tmp_path / "b.png"}, "would be overwritten"),
        ("a.png", {"out": overflowing_checkpoint}, "name a directory"),
        (".", {"out": tmp_path / "clean.png"}, "there are 2 photos"),
        ("a.png", {"out": tmp_path / "clean.tif"}, "use the suffix .png"),
        ("a.png", {"out": tmp_path / "clean.jpg", "format": "png16"}, "use the suffix .png"),
        ("a.png", {"checkpoint": overflowing_checkpoint, "precision": "fp16"}, "overflowed in fp16"),
    ):
        with pytest.raises(UserError, match=expected_message):
            run_restore(tmp_path / input_name, **options)
    assert read_files(tmp_path / "out") == {}


def test_inference_imports_without_raw_pdf_heic_and_onnx_libraries():
    script = (
        "import sys; sys.modules.update(rawpy=None, reportlab=None, pillow_heif=None, onnxruntime=None); "
        "import uhdm_tools.evaluation.run, uhdm_tools.inference.restore, uhdm_tools.inference.model_export"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
