"""Mixing and augmentation of batch sources."""

from itertools import count, islice

import torch

from uhdm_tools.loading.mixing import AugmentedSource, MixedSource


class CountingSource:
    """Yields (label, batch index)."""

    epoch_size = 30

    def __init__(self, label):
        self.label = label
        self.fingerprints = {"0001": label}

    def iter_batches(self, crop_size, batch_size, seed, *, start=0, **options):
        yield from ((self.label, index) for index in count(start))


class ConstantSource:
    """Yields one asymmetric pair, whose ground truth is the photo plus 100."""

    epoch_size = 1

    def iter_batches(self, crop_size, batch_size, seed, *, world_size=1, **options):
        photo = torch.arange(12, dtype=torch.uint8).view(2, 2, 3)
        while True:
            yield torch.stack([photo, photo + 100]).expand(batch_size // world_size, 2, 2, 2, 3)


def take_batches(source, batch_count, **options):
    return list(islice(source.iter_batches(2, 8, 0, **options), batch_count))


def test_mixed_source_follows_the_weights_and_resumes():
    mixed = MixedSource([CountingSource(label) for label in range(3)], [1, 3, 2])
    batches = take_batches(mixed, 60)
    for label, expected_count in enumerate([10, 30, 20]):
        assert [index for source, index in batches if source == label] == list(range(expected_count))
    assert {source for source, _ in batches[:6]} == {0, 1, 2}
    assert take_batches(mixed, 43, start=17) == batches[17:]
    assert mixed.epoch_size == 180
    assert sorted(mixed.fingerprints.values()) == [0, 1, 2]


def test_augmentation_transforms_both_images_alike_in_all_eight_ways():
    augmented = AugmentedSource(ConstantSource())
    batches = torch.stack(take_batches(augmented, 8))
    photos, ground_truths = batches.flatten(0, 1).unbind(1)
    assert torch.equal(photos + 100, ground_truths)
    assert len(photos.unique(dim=0)) == 8
    assert (photos.diff(dim=-1) == 1).all()  # Channels keep their order.
    assert torch.equal(torch.stack(take_batches(augmented, 3, start=5, rank=1, world_size=2)), batches[5:, 4:])
