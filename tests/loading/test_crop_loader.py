from collections import Counter
from itertools import islice
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from uhdm_tools.loading import crop_loader
from uhdm_tools.loading.crop_loader import CropLoader
from uhdm_tools.loading.pairs import PairFiles, read_pair


def stack_batches(batches, count):
    return torch.stack(list(islice(batches, count)))


@pytest.mark.parametrize("crops_per_decode", [1, 5])
def test_crops_have_exact_pixels_and_uniform_positions(coordinate_pairs, crops_per_decode):
    batches = CropLoader(coordinate_pairs, crops_per_decode=crops_per_decode).iter_batches(16, 3, seed=1)
    crops = stack_batches(batches, 300).flatten(0, 1).numpy()
    photos = [read_pair(pair)[0] for pair in coordinate_pairs]
    for moire, gt in crops:
        top, left, pair_index = moire[0, 0]
        assert np.array_equal(moire, photos[pair_index][top : top + 16, left : left + 16])
        assert np.array_equal(gt, 255 - moire)
    position_counts = Counter(map(tuple, crops[:, 0, 0, 0, :2]))
    assert len(position_counts) == 4 * 5
    assert chisquare(list(position_counts.values())).pvalue > 0.001


@pytest.mark.parametrize("start", [1, 7, 16])
def test_batches_do_not_depend_on_start_or_world_size(coordinate_pairs, start):
    loader = CropLoader(coordinate_pairs, crops_per_decode=4, thread_count=3)
    expected = stack_batches(loader.iter_batches(8, 2, seed=3), 30)[start:]
    shards = [
        stack_batches(loader.iter_batches(8, 2, seed=3, start=start, rank=rank, world_size=2), 30 - start)
        for rank in (0, 1)
    ]
    assert torch.equal(torch.cat(shards, dim=1), expected)


@pytest.mark.parametrize(
    ("pair_count", "size", "epoch_count", "expected"),
    [
        pytest.param(4500, (4032, 3024), 150, 16, id="large-pairs"),
        pytest.param(4500, (4032, 3024), 3, 3, id="short-run"),
        pytest.param(4500, (1024, 1024), 150, 1, id="small-pairs"),
        pytest.param(10, (4032, 3024), 150, 1, id="fits-in-memory"),
    ],
)
def test_default_crops_per_decode(pair_count, size, epoch_count, expected):
    loader = CropLoader([PairFiles("", Path(), Path(), size=size)] * pair_count)
    assert loader.select_crops_per_decode(768, epoch_count) == expected


def test_each_decode_group_reads_its_pair_once(coordinate_pairs, monkeypatch):
    read_spy = Mock(wraps=read_pair)
    monkeypatch.setattr(crop_loader, "MEMORY_BUDGET_BYTES", 10_000)
    monkeypatch.setattr(crop_loader, "read_pair", read_spy)
    stack_batches(CropLoader(coordinate_pairs, crops_per_decode=10, thread_count=1).iter_batches(8, 2, seed=0), 100)
    assert 20 <= read_spy.call_count <= 28
