import hashlib
import io
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save, save_file

from uhdm_tools.core.errors import UserError
from uhdm_tools.metrics import vgg
from uhdm_tools.metrics.vgg import Vgg16, VggFeatures, load_vgg16


def test_vgg_returns_each_block_output_and_uses_torchvision_keys():
    network = Vgg16()
    shapes = [tuple(features.shape[1:3]) for features in network(torch.zeros(1, 3, 32, 32))]
    assert shapes == [(64, 32), (128, 16), (256, 8), (512, 4), (512, 2)]
    assert list(network.state_dict())[-1] == "features.28.bias"
    assert not any(parameter.requires_grad for parameter in network.parameters())


@pytest.mark.parametrize(("name", "write"), [("weights.safetensors", save_file), ("weights.pth", torch.save)])
def test_local_file_may_have_extra_blocks_but_not_missing_ones(tmp_path, name, write):
    weights = Vgg16(2).state_dict()
    write(dict(weights), tmp_path / name)
    assert torch.equal(load_vgg16(tmp_path / name, 1).features[2].weight, weights["features.2.weight"])
    with pytest.raises(UserError, match=rf"{name}.*VGG16"):
        load_vgg16(tmp_path / name, 3)


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pth"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", None])
def test_invalid_weights_file_is_reported(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=rf"{name}.*--vgg-weights"):
        load_vgg16(tmp_path / name)


def test_named_layers_are_selected():
    network, x = Vgg16(3), torch.rand(1, 3, 8, 8)
    first, second = VggFeatures(network, ["relu1_2", "relu3_2"])(x)
    assert first.equal(network(x)[0])
    assert second.equal(torch.nn.Sequential(*list(network.features)[:14])(x))


def test_download_reads_only_the_used_blocks_verifies_them_and_is_cached(tmp_path, monkeypatch):
    weights = dict(Vgg16(2).state_dict())
    content, read_sizes = save(weights), []

    class RemoteFile(io.BytesIO):
        def read(self, size):
            read_sizes.append(size)
            return super().read(size)

    monkeypatch.setattr(vgg, "HfFileSystem", lambda: SimpleNamespace(open=lambda path, **options: RemoteFile(content)))
    monkeypatch.setattr(vgg, "try_to_load_from_cache", lambda *arguments, **options: None)
    monkeypatch.setattr(vgg, "cached_assets_path", lambda *arguments: tmp_path)
    with pytest.raises(UserError, match="corrupt"):
        load_vgg16(blocks=1)
    first_block = b"".join(tensor.numpy().tobytes() for tensor in list(weights.values())[:4])
    monkeypatch.setattr(vgg, "BLOCK_DIGESTS", [hashlib.sha256(first_block).hexdigest()])
    read_sizes.clear()
    for _ in range(2):
        assert load_vgg16(blocks=1).features[2].weight.equal(weights["features.2.weight"])
    assert len(first_block) < sum(read_sizes) < len(first_block) + 1000
