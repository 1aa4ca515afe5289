import pytest
import torch

from uhdm_tools.core.errors import UserError
from uhdm_tools.runtime.distributed import init_distributed


@pytest.mark.parametrize(("device_type", "hint"), [("cuda", "--nproc-per-node 2"), ("mps", "torchrun")])
def test_rank_without_a_dedicated_device_is_rejected(monkeypatch, device_type, hint):
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match=hint), init_distributed(torch.device(device_type)):
        pass
