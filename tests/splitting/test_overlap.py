"""The sources that a checkpoint records, matched against other datasets."""

import cv2
import pytest

from tests.splitting.test_source_groups import make_slide
from tests.support.synthetic_datasets import add_pairs, make_scene
from uhdm_tools.imaging.write import write_image
from uhdm_tools.loading.fingerprints import compute_fingerprints
from uhdm_tools.loading.pairs import list_pairs
from uhdm_tools.splitting import source_fingerprints
from uhdm_tools.splitting.overlap import find_trained_pairs, fingerprint_images, fingerprint_pairs
from uhdm_tools.splitting.versions import compute_test_digest


def test_near_duplicates_match_in_another_dataset_and_shared_templates_do_not(tmp_path):
    scenes = [make_scene(seed, 576, 384) for seed in range(5)]
    trained = add_pairs(tmp_path / "a", [*scenes, *(make_slide(seed, 3) for seed in range(3))])
    training = {"sources": fingerprint_pairs(trained.root, list_pairs(trained.root, ""), {})}
    duplicates = [
        scenes[0],
        cv2.resize(scenes[1], (300, 200), interpolation=cv2.INTER_AREA),
        scenes[2][:, ::-1],
        scenes[3][128:256, 192:384],
        scenes[4][10:320, 20:480],
    ]
    other = add_pairs(tmp_path / "b", [make_scene(9), *(make_slide(seed, 3) for seed in range(3, 6)), *duplicates])
    names = {pair.name for pair in find_trained_pairs(training, other.root, list_pairs(other.root, ""))}
    assert [row.id in names for row in other.kept()] == [False] * 4 + [True] * 5


@pytest.mark.parametrize("max_total_bytes", [32, 600, 1 << 20])
def test_external_dataset_matches_source_files_at_any_fingerprint_size(tmp_path, monkeypatch, max_total_bytes):
    monkeypatch.setattr(source_fingerprints, "_MAX_TOTAL_BYTES", max_total_bytes)
    write_image(tmp_path / "source.png", make_scene(0))
    for seed in range(2):
        for role in ("moire", "gt"):
            write_image(tmp_path / f"download/test/{seed}_{role}.jpg", make_scene(seed))
    training = {"sources": fingerprint_images([tmp_path / "source.png"], {})}
    pairs = list_pairs(tmp_path / "download", "test")
    assert find_trained_pairs(training, tmp_path / "download", pairs) == pairs[:1]
    assert compute_test_digest(tmp_path / "download", pairs) != compute_test_digest(tmp_path / "download", pairs[:1])
    assert [path.name for path in (tmp_path / "download").iterdir()] == ["test"]


def test_version1_checkpoint_matches_other_photos_of_its_sources(tmp_path):
    dataset = add_pairs(tmp_path, [make_scene(seed, 96, 64) for seed in range(2)], 2)
    pairs = list_pairs(dataset.root, "")
    trained_pairs = find_trained_pairs({"pairs": compute_fingerprints(pairs[:1])}, dataset.root, pairs)
    assert trained_pairs == [pair for pair in pairs if pair.source == pairs[0].source]
