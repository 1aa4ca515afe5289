"""The registry, users' networks and their checkpoints, and overlapping tiles."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.support.models import build_narrow_model, make_test_image
from uhdm_tools.core.errors import UserError
from uhdm_tools.models import catalog, checkpoint, registry
from uhdm_tools.models.catalog import build_model, get_model_name
from uhdm_tools.models.checkpoint import load_model, save_checkpoint, save_official, select_model_source
from uhdm_tools.models.engines.overlapping import OverlappingEngine, split_axis
from uhdm_tools.models.options import parse_config_option
from uhdm_tools.models.restorer import Restorer
from uhdm_tools.models.user_network import hash_user_code

USER_CODE = """
import torch
from torch import nn

class MyNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.Conv2d(width, 3, 1))

    def forward(self, x):
        return self.layers(x + torch.zeros(1))

class Residual(MyNet):
    def forward(self, x):
        return x + self.layers(x)

def build_wide():
    return MyNet(8)

def build_nothing():
    pass
"""
REGISTERED_CODE = """
from dataclasses import dataclass
from torch import nn
from uhdm_tools.models.network import Network
from uhdm_tools.models.registry import register_network

@dataclass(frozen=True)
class Config:
    kernel_size: int = 1

@register_network({"NAME": Config(), "NAME-3": Config(3)})
class Filter(Network):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.layer = nn.Conv2d(3, 3, config.kernel_size, padding="same")

    def forward(self, x):
        return self.layer(x)
"""


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture(autouse=True)
def use_project_directory(tmp_path, monkeypatch):
    """A working directory with mynet.py. Imports and registrations do not outlive the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    variants = dict(registry.VARIANTS)
    for module in (registry, catalog, checkpoint):
        monkeypatch.setattr(module, "VARIANTS", variants)
    Path("mynet.py").write_text(USER_CODE)


def assert_same_output(first_model, second_model):
    image = make_test_image(20, 30)
    np.testing.assert_array_equal(Restorer(first_model).predict(image), Restorer(second_model).predict(image))


def test_decorator_registers_a_network_whose_checkpoint_loads_by_name():
    Path("filter.py").write_text(REGISTERED_CODE.replace("NAME", "filter"))
    model = build_model("filter.py:Filter", kernel_size=3)
    assert get_model_name(model) == "filter-3"
    save_checkpoint(Path("model.pt"), model)
    assert_same_output(load_model("model.pt"), model)


def test_decorator_cannot_replace_a_built_in_network():
    Path("filter.py").write_text(REGISTERED_CODE.replace("NAME", "dmcnn"))
    with pytest.raises(UserError, match="already registered the name 'dmcnn'"):
        build_model("filter.py:Filter")


def test_reference_can_name_a_package_module_or_a_file_that_imports_its_neighbor():
    Path("project").mkdir()
    Path("project/neighbor_layers.py").write_text(USER_CODE)
    Path("project/main.py").write_text("from neighbor_layers import MyNet")
    for reference in ("project.neighbor_layers:MyNet", "project/main.py:MyNet"):
        assert build_model(reference, width=5).module.layers[0].out_channels == 5


@pytest.mark.parametrize(
    ("source", "overrides", "expected_message"),
    [
        ("absent.py:MyNet", {}, "there is no file absent.py"),
        ("absent_package.net:MyNet", {}, "absent_package.net does not import"),
        ("broken.py:MyNet", {}, r"broken.py does not import: ZeroDivisionError.*\(broken.py, line 2\)"),
        ("mynet.py", {}, "'mynet.py': write FILE.py:NAME"),
        ("mynet.py:MyNett", {}, "no class or function MyNett: choose from MyNet, Residual"),
        ("mynet.py:build_nothing", {}, "build_nothing returned a NoneType"),
        ("mynet.py:MyNet", {"depth": 3}, r"MyNet\(depth=3\) could not be built: TypeError"),
        ("mbcnn", {"dct_sise": 4}, "no config field 'dct_sise': choose from .*dct_size"),
        ("mbcnn", {"dct": "no"}, "dct of mbcnn cannot be 'no'"),
        ("mbcnn", {"width": -1}, "width of mbcnn cannot be -1"),
        ("fhde2net", {"global_size": 20}, "global_size is 20"),
        ("wdnet", {"dilations": [0]}, r"dilations is \[0\]"),
    ],
)
def test_invalid_model_error_names_the_value(source, overrides, expected_message):
    Path("broken.py").write_text("\n1 / 0")
    with pytest.raises(UserError, match=expected_message):
        build_model(source, **overrides)


def test_config_option_parses_toml_values():
    assignments = ["a=4", "b = False", "c=true", "d=[1, 2]", "e=gelu", "f=1e-3"]
    expected = {"a": 4, "b": False, "c": True, "d": [1, 2], "e": "gelu", "f": 0.001}
    assert parse_config_option(assignments, "--model-config") == expected
    with pytest.raises(UserError, match="--model-config cannot be 'width'"):
        parse_config_option(["width"], "--model-config")


@pytest.mark.parametrize(
    ("function", "expected_message"),
    [
        (lambda x: x[:, :1], r"returned shape \(1, 1, 32, 64\) for an input of shape \(1, 3, 32, 64\)"),
        (lambda x: [x[..., ::2]], r"returned \[shape \(1, 3, 32, 32\)\]"),
        (lambda x: {"image": x}, "returned a dict"),
        (lambda x: [], r"returned \[\]"),
        (lambda x: x.reshape(7), r"failed on an input of shape \(1, 3, 32, 64\): RuntimeError"),
    ],
)
def test_invalid_output_error_names_the_shape(function, expected_message):
    with pytest.raises(UserError, match=expected_message):
        Restorer(Function(function)).restore(make_test_image(20, 40))


@pytest.mark.parametrize("function", [lambda x: [x[..., ::2, ::2], x], lambda x: x.view(-1).view(x.shape)])
def test_restorer_accepts_scales_in_any_order_and_gives_a_contiguous_input(function):
    image = make_test_image(20, 40)
    np.testing.assert_array_equal(Restorer(Function(function)).restore(image), image)


def test_restorer_copies_a_module_that_keeps_an_activation():
    module = nn.Conv2d(3, 3, 1)
    module.last_output = module(torch.zeros(1, 3, 2, 2))
    assert Restorer(module).restore(make_test_image(20, 40)).shape == (20, 40, 3)


@pytest.mark.parametrize(
    ("attribute", "value", "expected_message"),
    [
        ("size_multiple", 0, "Identity.size_multiple is 0"),
        ("training_defaults", {"loss": "mse"}, "loss cannot be 'mse'"),
        ("training_defaults", {"crop": 64}, "use a dict of .*crop_size"),
    ],
)
def test_invalid_declaration_is_named(attribute, value, expected_message):
    module = nn.Identity()
    setattr(module, attribute, value)
    with pytest.raises(UserError, match=expected_message):
        Restorer(module)


def test_user_network_runs_in_bf16_although_it_creates_fp32_tensors():
    model, image = build_model("mynet.py:Residual"), make_test_image(20, 30)
    error = np.abs(Restorer(model, dtype=torch.bfloat16).predict(image) - Restorer(model).predict(image)).max()
    assert 0 < error < 0.02


def test_checkpoint_stores_the_arguments_and_loads_only_with_its_network():
    model = build_model("mynet.py:MyNet", width=6)
    save_checkpoint(Path("model.pt"), model)
    assert_same_output(load_model("model.pt", "mynet.py:MyNet"), model)
    assert_same_output(load_model("model.pt", type(model.module)(6)), model)
    with pytest.raises(UserError, match=r"add --model FILE\.py:MyNet"):
        load_model("model.pt")
    for source in ("mynet.py:Residual", "esdnet"):
        with pytest.raises(UserError, match=f"contains the network MyNet, not {source}"):
            load_model("model.pt", source)
    assert select_model_source(Path("model.pt"), ["mynet.py:MyNet", "mynet.py:Residual"]) == "mynet.py:MyNet"


def test_checkpoint_of_an_instance_loads_with_a_function_that_builds_its_class():
    module = build_model("mynet.py:build_wide").module
    save_checkpoint(Path("model.pt"), module)
    assert_same_output(load_model("model.pt", "mynet.py:build_wide"), module)


def test_built_in_checkpoint_rejects_another_network():
    save_checkpoint(Path("model.pt"), build_narrow_model("dmcnn"))
    assert select_model_source(Path("model.pt"), ["mynet.py:MyNet"]) is None
    for source in ("mynet.py:MyNet", "wdnet"):
        with pytest.raises(UserError, match=f"contains custom dmcnn, not {source}"):
            load_model("model.pt", source)


def test_code_digest_changes_when_forward_is_edited():
    digest = hash_user_code(build_model("mynet.py:Residual"))
    assert hash_user_code(build_model("mynet.py:Residual")) == digest
    Path("mynet.py").write_text(USER_CODE.replace("x + self", "x - self"))
    assert hash_user_code(build_model("mynet.py:Residual")) != digest


def test_checkpoint_never_causes_an_import():
    Path("marker.py").write_text("open('imported', 'w').close()")
    save_checkpoint(Path("model.pt"), build_model("mynet.py:MyNet"))
    content = torch.load("model.pt", weights_only=True)
    for key in ("family", "name", "class_name"):
        torch.save(content | {key: "marker.py:MyNet"}, "model.pt")
        with pytest.raises(UserError):
            load_model("model.pt")
    assert not Path("imported").exists()


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("key", [None, "params", "params_ema"])
def test_state_dicts_of_other_trainers_load(key, prefix):
    esdnet, module = build_narrow_model("esdnet-tiny"), build_model("mynet.py:MyNet").module
    save_official(Path("official.pth"), esdnet)
    for model, source, weights in (
        (esdnet, None, torch.load("official.pth", weights_only=True)),
        (module, "mynet.py:MyNet", module.state_dict()),
    ):
        weights = {prefix + name: value for name, value in weights.items()}
        # Where both are present, the moving average is the one to use.
        torch.save({"params": {}} | {key: weights} if key else weights, "other.pth")
        assert_same_output(load_model("other.pth", source), model)


def test_channels_last_is_not_used_on_mps():
    model = build_narrow_model("esdnet-tiny")
    assert model.get_memory_format(torch.device("mps")) == torch.contiguous_format
    assert model.get_memory_format(torch.device("cuda")) == torch.channels_last


def test_overlapping_tiles_reproduce_a_local_network_and_are_reported_as_approximate():
    model, image = build_model("mynet.py:Residual"), make_test_image(141, 203)
    untiled, tiled = Restorer(model), Restorer(model, tile=64)
    np.testing.assert_allclose(tiled.predict(image), untiled.predict(image), atol=1e-5)
    assert (untiled.approximate_count, tiled.approximate_count) == (0, 1)
    assert isinstance(untiled.select_engine(2160, 3840), OverlappingEngine)


def test_overlapping_tiles_have_no_seam_when_their_outputs_differ():
    image = np.linspace(0, 255, 256, dtype=np.uint8)[None, :, None].repeat(32, 0).repeat(3, 2)
    row = Restorer(Function(lambda x: x.mean().expand_as(x)), tile=128).predict(image)[0, :, 0]
    assert row[-1] - row[0] > 0.4
    assert np.abs(np.diff(row)).max() < 0.01


@given(st.integers(1, 200), st.integers(2, 40), st.floats(0, 1), st.sampled_from([1, 4, 32]))
def test_tiles_cover_the_axis_with_the_overlap(unit_count, tile_units, overlap_fraction, multiple):
    length, tile_size = unit_count * multiple, tile_units * multiple
    overlap = max(1, int(overlap_fraction * (tile_size // 2)))
    starts, ends = np.array(split_axis(length, tile_size, overlap, multiple)).T
    assert (starts[0], ends[-1]) == (0, length)
    assert (ends - starts <= tile_size).all()
    assert (ends[:-1] - starts[1:] >= overlap).all()
    assert not (starts % multiple).any()
