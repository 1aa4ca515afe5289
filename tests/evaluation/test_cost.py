"""Parameters, MACs, latency and peak memory."""

import itertools
import time

import numpy as np
import pytest
import torch
from torch import nn

from uhdm_tools.evaluation import cost
from uhdm_tools.evaluation.cost import measure_cost
from uhdm_tools.models.restorer import Restorer

PHOTO = np.zeros((60, 96, 3), np.uint8)
ALLOCATED_BYTES = 64 * 2**20


class DataDependentConvolution(nn.Conv2d):
    def forward(self, images):
        return super().forward(images) if images.sum() >= 0 else images


class AllocatingConvolution(nn.Conv2d):
    def forward(self, images):
        buffer = images.new_ones(ALLOCATED_BYTES // 4)
        time.sleep(0.1)  # On a busy machine, the sampling thread may not run for several milliseconds.
        return super().forward(images) + buffer[0]


@pytest.mark.parametrize("module_class", [nn.Conv2d, DataDependentConvolution])
def test_macs_cover_the_padded_image(module_class):
    result = measure_cost(Restorer(module_class(3, 3, 5, padding=2)), PHOTO)
    assert (result.parameters, result.macs) == (3 * 3 * 25 + 3, 3 * 3 * 25 * 64 * 96)
    assert not result.is_tiled


def test_macs_include_the_overlap_of_a_network_that_always_runs_in_tiles():
    module = nn.Conv2d(3, 3, 1)
    module.tile_size, module.tile_overlap = 64, 32
    result = measure_cost(Restorer(module), PHOTO)
    assert (result.macs, result.is_tiled) == (2 * 3 * 3 * 64 * 64, True)


def test_latency_is_the_median_run(monkeypatch):
    times = itertools.chain([0, 5, 10, 11, 20, 22], itertools.count(30))
    monkeypatch.setattr(cost, "time", type("Clock", (), {"perf_counter": times.__next__}))
    assert measure_cost(Restorer(nn.Conv2d(3, 3, 1)), PHOTO).latency_seconds == 2


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_peak_memory_is_independent_of_earlier_networks(device):
    large, small = (
        measure_cost(Restorer(module_class(3, 3, 1), device), PHOTO).peak_bytes
        for module_class in (AllocatingConvolution, nn.Conv2d)
    )
    assert large == pytest.approx(ALLOCATED_BYTES, rel=0.5)
    assert small < 0.2 * ALLOCATED_BYTES
