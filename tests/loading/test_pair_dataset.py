import pytest
import torch
from torch.utils.data import DataLoader

from uhdm_tools import PairDataset, UserError

pytestmark = pytest.mark.usefixtures("coordinate_pairs")


def test_items_are_normalized_chw_tensors(tmp_path):
    moire, _ = PairDataset(tmp_path, "test")[2]
    assert (moire.dtype, moire.shape) == (torch.float32, (3, 19, 20))
    assert (moire[:, 4, 7] * 255).round().tolist() == [4, 7, 2]


def test_crops_are_aligned_and_follow_the_torch_seed(tmp_path):
    def load_first_batch(seed):
        torch.manual_seed(seed)
        return next(iter(DataLoader(PairDataset(tmp_path, crop=8), batch_size=6)))

    moire, gt = load_first_batch(0)
    assert moire.shape == (6, 3, 8, 8)
    assert torch.allclose(moire + gt, torch.ones(()))
    assert torch.equal(moire, load_first_batch(0)[0])
    assert not torch.equal(moire, load_first_batch(1)[0])


def test_crop_larger_than_a_pair_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"crop=20 .* from 1 to 19"):
        PairDataset(tmp_path, crop=20)


def test_transform_receives_both_crops(tmp_path):
    def load_item(**options):
        torch.manual_seed(0)
        return PairDataset(tmp_path, crop=8, **options)[1]

    transformed = load_item(transform=lambda moire, gt: (moire.flip(2), gt.flip(2)))
    assert torch.equal(torch.stack(transformed), torch.stack(load_item()).flip(3))
    with pytest.raises(UserError, match="transform returned a Tensor"):
        load_item(transform=lambda moire, gt: moire)


def test_metadata_is_collated_by_a_data_loader(tmp_path):
    moire, _, metadata = next(iter(DataLoader(PairDataset(tmp_path, return_metadata=True), batch_size=2)))
    assert moire.shape == (2, 3, 19, 20)
    assert metadata["name"] == ["0", "1"]
    assert metadata["gt_path"] == [str(tmp_path / "0_gt.png"), str(tmp_path / "1_gt.png")]
    assert metadata["realigned"].tolist() == [False, False]
