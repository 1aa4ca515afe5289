"""`uhdm export onnx` and `uhdm export weights`."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from tests.support.models import build_narrow_model, write_offset_checkpoint
from tests.support.synthetic_datasets import make_scene
from uhdm_tools.core.errors import UserError
from uhdm_tools.inference import model_export
from uhdm_tools.inference.settings import OnnxSettings
from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.checkpoint import load_model, save_checkpoint
from uhdm_tools.models.restorer import Restorer


def skip_without_onnx():
    # Importing onnxruntime here would enable its telemetry.
    if not (find_spec("onnxscript") and find_spec("onnxruntime")):
        pytest.skip("onnxscript or onnxruntime is not installed")


@pytest.fixture(scope="module", params=["esdnet", "mbcnn"])
def export_settings(request, tmp_path_factory):
    """The settings of a completed ONNX export."""
    skip_without_onnx()
    torch.manual_seed(0)
    model = build_narrow_model(request.param).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        else:
            parameter.fill_(0.2)
    directory = tmp_path_factory.mktemp("onnx")
    settings = OnnxSettings(checkpoint=directory / "model.pt", out=directory / "model.onnx")
    save_checkpoint(settings.checkpoint, model)
    model_export.export_onnx(settings)
    return settings


def test_onnx_model_accepts_untraced_sizes(export_settings):
    import onnxruntime  # after the export, which disables its telemetry

    session = onnxruntime.InferenceSession(export_settings.out)
    restorer = Restorer(load_model(export_settings.checkpoint))
    assert session.get_outputs()[0].shape == ["batch", 3, "height", "width"]
    for image in (make_scene(1, 131, 29), make_scene(2, 34, 66)):
        (restored,) = session.run(["restored"], {"moire": image.transpose(2, 0, 1)[None] / np.float32(255)})
        assert restored.std() > 0.01
        np.testing.assert_allclose(restored[0].transpose(1, 2, 0), restorer.predict(image), atol=1e-4)


def test_onnx_file_contains_no_local_paths(export_settings):
    assert b"uhdm_tools" not in export_settings.out.read_bytes()


def test_onnx_export_replaces_only_an_earlier_export_and_only_after_validation(export_settings, tmp_path, monkeypatch):
    checkpoint = write_offset_checkpoint(tmp_path / "model.pt", 0.04)
    with pytest.raises(UserError, match="already exists"):
        model_export.export_onnx(OnnxSettings(checkpoint=checkpoint, out=checkpoint))
    earlier_export = export_settings.out.read_bytes()
    monkeypatch.setattr(model_export, "_serialize_model", lambda proto: earlier_export)
    monkeypatch.setattr(model_export, "_export_with_dynamo", lambda graph, images: None)
    with pytest.raises(UserError, match="differs from torch"):
        model_export.export_onnx(OnnxSettings(checkpoint=checkpoint, out=export_settings.out))
    assert export_settings.out.read_bytes() == earlier_export


def test_user_network_is_exported_by_the_second_exporter_if_the_first_fails(tmp_path, monkeypatch):
    skip_without_onnx()
    monkeypatch.setattr(model_export, "_export_with_torchscript", lambda graph, images: 1 / 0)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 3, padding=1), torch.nn.BatchNorm2d(3))
    save_checkpoint(tmp_path / "model.pt", module)
    settings = OnnxSettings(checkpoint=tmp_path / "model.pt", model=module, out=tmp_path / "model.onnx")
    assert model_export.export_onnx(settings).max_difference < 1e-5
    assert b"uhdm_tools" not in settings.out.read_bytes()


def test_weights_export_uses_official_keys_and_does_not_overwrite(uhdm, tmp_path):
    model = build_model("esdnet-tiny")
    save_checkpoint(tmp_path / "model.pt", model)
    command = ("export", "weights", "--checkpoint", tmp_path / "model.pt", "--out")
    uhdm(*command, tmp_path / "model.pth")
    assert "encoder.conv_first.0.weight" in torch.load(tmp_path / "model.pth", weights_only=True)
    torch.testing.assert_close(load_model(tmp_path / "model.pth").state_dict(), model.state_dict())
    assert "already exists" in uhdm(*command, tmp_path / "model.pth", ok=False).output
    assert ".pth" in uhdm(*command, tmp_path / "model.safetensors", ok=False).output
