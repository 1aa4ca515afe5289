"""Grouping of near-duplicate sources."""

import random
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support.synthetic_datasets import add_pairs, make_scene
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.imaging.transforms import crop_center
from uhdm_tools.imaging.write import write_image
from uhdm_tools.splitting import signature_cache, source_groups
from uhdm_tools.splitting.source_groups import group_sources

WORDS = ["the", "of", "model", "image", "screen", "camera", "pattern", "colour", "network", "filter", "signal", "scale"]
SIZE = (768, 432)


def make_slide(seed, line_count, font_size=22, has_title=True):
    """Return a slide whose words depend on `seed`, but whose banner, logo, margins and line pitch do not."""
    rng = random.Random(seed)
    image = Image.new("RGB", SIZE, "white")
    canvas = ImageDraw.Draw(image)
    canvas.rectangle((0, 0, 768, 66), fill=(20, 50, 120))
    canvas.text((610, 400), "ACME Corp 2024", font=ImageFont.load_default(18), fill="black")
    if has_title:
        canvas.text((24, 14), " ".join(rng.choices(WORDS, k=3)), font=ImageFont.load_default(32), fill="white")
    font = ImageFont.load_default(font_size)
    for line_index in range(line_count):
        text = " ".join(rng.choices(WORDS, k=200 // font_size))
        canvas.text((36, 84 + line_index * font_size * 1.5), text, font=font, fill="black")
    return np.array(image)


def make_gradient(top_color, bottom_color, size=SIZE):
    return cv2.resize(np.array([[top_color], [bottom_color]], np.uint8), size)


def find_duplicate_groups(root, images_by_name):
    """Return the sorted names in each group that has more than one image."""
    dataset = Dataset(root)
    for name, image in images_by_name.items():
        write_image(dataset.sources_dir / name, image, quality=75)
    group_ids = group_sources(dataset, [Row(name, source=f"sources/{name}") for name in images_by_name])
    groups = ([name for name in group_ids if group_ids[name] == group_id] for group_id in set(group_ids.values()))
    return sorted(sorted(names) for names in groups if len(names) > 1)


def test_near_duplicates_are_grouped_and_similar_layouts_are_not(tmp_path):
    panorama = make_scene(1, 1100, 432)
    copied, cropped, flipped, mirrored = (make_scene(seed, *SIZE) for seed in (2, 3, 4, 5))
    dense_slide = make_slide(60, 20, 10)
    duplicates = {
        "build": [make_slide(50, line_count) for line_count in range(6)],
        "copy": [copied, cv2.resize(copied, (256, 144), interpolation=cv2.INTER_AREA)],
        "crop": [cropped, cropped[40:360, 150:700]],
        "flip": [flipped, flipped[::-1], np.rot90(flipped)],
        "mirror": [mirrored, mirrored[40:360, 700:150:-1]],
        "mirrored-text": [make_slide(70, 6), make_slide(70, 6)[:, ::-1]],
        "pan": [panorama[:, left : left + 768] for left in range(0, 300, 60)],
        "sky": [make_gradient((40, 90, 200), (200, 220, 250), size) for size in (SIZE, (384, 216))],
        "text": [dense_slide, cv2.resize(dense_slide, None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA)],
    }
    images = {f"{name}{index}.jpg": image for name, group in duplicates.items() for index, image in enumerate(group)}
    images |= {f"slide{seed}.png": make_slide(seed, 1 + seed % 7) for seed in range(20)}
    images |= {f"dense{seed}.png": make_slide(100 + seed, 20, 10) for seed in range(10)}
    images |= {f"scene{seed}.png": make_scene(100 + seed) for seed in range(10)}
    images["dusk.png"] = make_gradient((30, 30, 90), (250, 140, 60))
    images["gray.png"] = make_gradient((128,) * 3, (128,) * 3)
    expected = [[f"{name}{index}.jpg" for index in range(len(group))] for name, group in duplicates.items()]
    assert find_duplicate_groups(tmp_path, images) == expected


def test_central_crops_are_grouped_at_any_aspect_ratio_and_without_texture(tmp_path):
    smooth = cv2.resize(
        np.random.default_rng(0).integers(0, 256, (9, 16, 3), np.uint8), SIZE, interpolation=cv2.INTER_CUBIC
    )
    originals = [make_scene(1, *SIZE), make_scene(2, *SIZE), make_slide(3, 10), smooth]
    crop_sizes = [(256, 144), (200, 300), (384, 216), (256, 144)]
    images = {}
    for index, (image, size) in enumerate(zip(originals, crop_sizes, strict=True)):
        images |= {f"{index}.png": image, f"{index}c.jpg": crop_center(image, *size)}
    images |= {f"slide{seed}.png": make_slide(seed, 10) for seed in range(4, 7)}
    assert find_duplicate_groups(tmp_path, images) == [[f"{index}.png", f"{index}c.jpg"] for index in range(4)]


def test_empty_template_joins_exactly_one_slide(tmp_path):
    images = {f"slide{seed}.png": make_slide(seed, 3) for seed in range(12)}
    images["empty.png"] = make_slide(0, 0, has_title=False)
    (group,) = find_duplicate_groups(tmp_path, images)
    assert len(group) == 2
    assert "empty.png" in group


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_ground_truth_substitutes_for_a_changed_source(tmp_path, change):
    dataset = add_pairs(tmp_path, [make_scene(1), cv2.resize(make_scene(1), (300, 200)), make_scene(2)])
    changed_row, duplicate_row, unrelated_row = dataset.kept()
    dataset.path(changed_row.source).unlink()
    if change == "replaced":
        write_image(dataset.path(changed_row.source), make_scene(2))
    group_ids = group_sources(dataset, dataset.kept())
    assert group_ids[changed_row.id] == group_ids[duplicate_row.id]
    assert group_ids[changed_row.id] != group_ids[unrelated_row.id]


def test_comparison_count_is_linear_and_results_are_cached(tmp_path, monkeypatch):
    source_count = 40
    measure_overlaps = Mock(wraps=source_groups.measure_overlaps)
    monkeypatch.setattr(source_groups, "measure_overlaps", measure_overlaps)
    dataset = add_pairs(tmp_path, [make_slide(seed, 6)[::2, ::2] for seed in range(source_count)])
    group_ids = group_sources(dataset, dataset.kept())
    assert 0 < measure_overlaps.call_count <= 10 * source_count
    measure_overlaps.reset_mock()
    monkeypatch.setattr(signature_cache, "read_source", Mock(side_effect=AssertionError("A source was read again.")))
    assert group_sources(dataset, dataset.kept()[::-1]) == group_ids
    measure_overlaps.assert_not_called()
