"""Native and official checkpoint files."""

from pathlib import Path

import pytest
import torch

from tests.support.models import assert_reference_outputs, build_narrow_model, make_reference_weights
from uhdm_tools.core.errors import UserError
from uhdm_tools.metrics.vgg import load_vgg16
from uhdm_tools.models.catalog import build_model, get_model_name
from uhdm_tools.models.checkpoint import load_checkpoint, load_model, save_checkpoint, save_official

VERSION1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "version1"


@pytest.fixture
def official_path(tmp_path):
    save_official(tmp_path / "model.pth", build_model("esdnet-tiny"))
    return tmp_path / "model.pth"


def rewrite_in_legacy_format(path):
    torch.save(torch.load(path, weights_only=True), path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize(("name", "suffix"), [("esdnet", ".pth"), ("esdnet-l", ".tar")])
def test_official_file_reproduces_reference_outputs_and_round_trips(tmp_path, name, suffix):
    weights = make_reference_weights(name)
    content = {"state_dict": weights, "epoch": 150, "learning_rate": 1e-6} if suffix == ".tar" else weights
    torch.save(content, tmp_path / f"official{suffix}")
    model = load_model(tmp_path / f"official{suffix}")
    assert get_model_name(model) == name
    assert_reference_outputs(model, name)

    save_official(tmp_path / f"exported{suffix}", model)
    exported = torch.load(tmp_path / f"exported{suffix}", weights_only=True)
    torch.testing.assert_close(exported["state_dict"] if suffix == ".tar" else exported, weights, atol=0, rtol=0)


def test_checkpoint_round_trips_without_advancing_random_state(tmp_path):
    model = build_model("mbcnn", width=4, growth=2, dct_size=4)
    save_checkpoint(tmp_path / "last.pt", model, {"step": 7})
    random_state = torch.get_rng_state()
    checkpoint = load_checkpoint(tmp_path / "last.pt")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert checkpoint.model.config == model.config
    assert checkpoint.training == {"step": 7}
    torch.testing.assert_close(checkpoint.model.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("family", ["esdnet", "mbcnn"])
def test_version1_checkpoint_is_rewritten_with_the_same_keys_and_parameter_order(tmp_path, family):
    original_path = VERSION1_DIRECTORY / f"{family}-init.pt"
    save_checkpoint(tmp_path / "copy.pt", load_model(original_path))
    original = torch.load(original_path, weights_only=True)
    rewritten = torch.load(tmp_path / "copy.pt", weights_only=True)
    assert rewritten["config"].items() >= original["config"].items()
    assert list(rewritten["weights"]) == list(original["weights"])
    torch.testing.assert_close(rewritten["weights"], original["weights"], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "key", "stored_key"),
    [
        ("esdnet", "encoder.0.sams.0.branches.2.projection.bias", "encoder.0.sams.0.branches.2.close.bias"),
        ("mbcnn", "fine.merged_tone.downsample.bias", "fine.merged_tone.summarise.bias"),
        ("mbcnn-nddt", "fine.texture.learned_transform.weight", "fine.texture.learnt_transform.weight"),
    ],
)
def test_weights_are_stored_under_version1_keys(tmp_path, name, key, stored_key):
    model = build_narrow_model(name)
    save_checkpoint(tmp_path / "model.pt", model)
    stored_weights = torch.load(tmp_path / "model.pt", weights_only=True)["weights"]
    assert torch.equal(stored_weights[stored_key], model.state_dict()[key])
    assert torch.equal(load_model(tmp_path / "model.pt").state_dict()[key], model.state_dict()[key])


@pytest.mark.parametrize("changes", [{"format_version": 99}, {"family": "resnet"}, {"config": {"depth": 3}}])
def test_checkpoint_from_newer_release_is_rejected(tmp_path, changes):
    content = torch.load(VERSION1_DIRECTORY / "mbcnn-init.pt", weights_only=True)
    torch.save(content | changes, tmp_path / "model.pt")
    with pytest.raises(UserError, match="upgrade uhdm-tools"):
        load_model(tmp_path / "model.pt")


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_code_is_rejected_without_running(tmp_path):
    torch.save({"state_dict": CreatesFileWhenUnpickled(tmp_path / "marker")}, tmp_path / "model.tar")
    with pytest.raises(UserError, match="pickled Python objects"):
        load_model(tmp_path / "model.tar")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [
        ("decoder.preconv_2.conv.0.bias", None, "is missing"),
        ("decoder.preconv_1.conv.0.weight", None, "is missing"),  # needed to infer the config
        ("decoder.preconv_2.conv.0.bias", torch.zeros(3), r"\(3,\) instead of \(32,\)"),
        ("decoder.preconv_2.conv.0.bias", torch.full((32,), torch.nan), "not finite"),
        ("decoder.extra", torch.zeros(3), "does not belong"),
    ],
)
def test_invalid_tensor_is_named(official_path, key, value, expected_message):
    weights = torch.load(official_path, weights_only=True) | {key: value}
    if value is None:
        del weights[key]
    torch.save(weights, official_path)
    with pytest.raises(UserError, match=f"{key} .*{expected_message}"):
        load_model(official_path)


def test_data_parallel_key_prefix_is_removed(official_path):
    weights = torch.load(official_path, weights_only=True)
    torch.save({f"module.{key}": value for key, value in weights.items()}, official_path)
    assert torch.equal(load_model(official_path).heads[0].bias, weights["decoder.decoder_1.conv.conv.bias"])


@pytest.mark.parametrize("load", [load_model, load_vgg16])
def test_legacy_torch_format_is_rejected_without_unpickling(official_path, monkeypatch, load):
    rewrite_in_legacy_format(official_path)
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("torch.load was called"))
    with pytest.raises(UserError, match=r"before 1\.6"):
        load(official_path)


def test_legacy_torch_format_error_gives_a_working_conversion(official_path, tmp_path, monkeypatch):
    expected = load_model(official_path).state_dict()
    rewrite_in_legacy_format(official_path)
    with pytest.raises(UserError) as error:
        load_model(official_path)
    monkeypatch.chdir(tmp_path)
    exec(str(error.value).split("`")[1], {"torch": torch})
    torch.testing.assert_close(load_model(tmp_path / "converted.pth").state_dict(), expected)


def test_corrupt_file_is_rejected(official_path):
    for content in (official_path.read_bytes()[:5000], b"", b"<html>Quota exceeded</html>"):
        official_path.write_bytes(content)
        with pytest.raises(UserError, match="corrupt"):
            load_model(official_path)


@pytest.mark.parametrize("content", [{"weight": torch.zeros(2)}, {"state_dict": 1}, torch.zeros(2)])
def test_unsupported_network_is_rejected(tmp_path, content):
    torch.save(content, tmp_path / "model.pth")
    with pytest.raises(UserError, match="unsupported network"):
        load_model(tmp_path / "model.pth")


def test_run_directory_error_names_a_checkpoint_in_it(tmp_path):
    (tmp_path / "last.pt").touch()
    with pytest.raises(UserError, match=r"such as .*last\.pt"):
        load_model(tmp_path)


def test_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"no checkpoint file at .*absent\.pt"):
        load_model(tmp_path / "absent.pt")


def test_ablation_cannot_be_saved_in_official_format(tmp_path):
    with pytest.raises(UserError, match="no esdnet-a"):
        save_official(tmp_path / "model.pth", build_model("esdnet-a"))
