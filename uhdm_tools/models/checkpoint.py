"""Reading and writing checkpoints, in the native format and as bare state dicts such as the official ESDNet ones.

Loading runs no pickled code and imports only what the caller names.
"""

import io
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import write_bytes
from uhdm_tools.core.format_version import check_format_version
from uhdm_tools.models.architectures.esdnet import official_keys
from uhdm_tools.models.architectures.esdnet.network import ESDNet
from uhdm_tools.models.bundled import resolve_checkpoint_path
from uhdm_tools.models.catalog import build_model, get_config_fields, get_model_name, resolve_factory
from uhdm_tools.models.checkpoint_schema import to_stored_key
from uhdm_tools.models.network import Network
from uhdm_tools.models.options import ModelSource
from uhdm_tools.models.registry import VARIANTS
from uhdm_tools.models.user_network import UserNetwork, as_network
from uhdm_tools.runtime.serialization import reject_legacy_format
from uhdm_tools.runtime.user_code import is_import_reference

FORMAT = "uhdm-tools checkpoint"
FORMAT_VERSION = 1

# Where other trainers store a state dict, in order of preference. BasicSR validates with `params_ema` if it has one.
_STATE_DICT_KEYS = ("params_ema", "params", "state_dict", "model_state_dict", "model")
_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")  # of DataParallel and torch.compile


@dataclass(frozen=True)
class Checkpoint:
    """The content of a checkpoint file.

    Attributes:
        model: On the CPU, in fp32.
        training: The state that the training loop saved; empty for a bare state dict.
    """

    model: Network
    training: dict[str, Any] = field(default_factory=dict)


def save_checkpoint(path: Path, model: nn.Module, training: Mapping[str, Any] | None = None) -> None:
    """Write atomically. `training` may contain only tensors, numbers, strings, None, and lists and dicts of them."""
    model = as_network(model)
    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "family": model.family,
        "config": get_config_fields(model),
        "weights": _export_weights(model, partial(to_stored_key, model)),
        "training": dict(training or {}),
    }
    if isinstance(model, UserNetwork):
        content |= {"name": model.name, "class_name": type(model.module).__name__}
    if model.stages:
        content["stage"] = model.stage
    _write_torch_file(path, content)


def save_official(path: Path, model: Network) -> None:
    """Write the state dict that the official ESDNet code loads, under the key `state_dict` if `path` ends in `.tar`."""
    if not isinstance(model, ESDNet) or not official_keys.has_official_form(model.config):
        raise UserError(
            f"The official code has no {get_model_name(model)} network, only ESDNet and ESDNet-L: "
            "use `uhdm export onnx` instead."
        )
    weights = _export_weights(model, official_keys.to_official_key)
    _write_torch_file(path, {"state_dict": weights} if path.suffix.lower() == ".tar" else weights)


def load_checkpoint(
    path: Path, model: ModelSource | None = None, overrides: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Read a native checkpoint or a bare state dict; the content decides which.

    Args:
        model: Required unless the file holds a registered network in the native format, or an official ESDNet. A
            module instance is copied, not modified.
        overrides: Arguments of `build_model`. By default, a native checkpoint supplies those that it was built with.

    Raises:
        UserError: The file is not a checkpoint of `model`, or a tensor is missing, unexpected, of the wrong shape or
            not finite.
    """
    path = resolve_checkpoint_path(Path(path))
    content = _read_torch_file(path)
    load = _load_native if content.get("format") == FORMAT else _load_state_dict
    with torch.random.fork_rng(devices=[]):  # Building must not advance a training run's random number generator.
        return load(path, content, model, overrides or {})


def load_model(path: Path, model: ModelSource | None = None) -> Network:
    """Return the network of a checkpoint, on the CPU, in fp32 and in evaluation mode. See `load_checkpoint`."""
    return load_checkpoint(path, model).model.eval()


def select_model_source(path: Path, sources: Sequence[ModelSource]) -> ModelSource | None:
    """Return the one of `sources` that the checkpoint at `path` should load with, or None if it needs none."""
    if not sources:
        return None
    content = _read_torch_file(resolve_checkpoint_path(path))
    if content.get("family") in VARIANTS or official_keys.FIRST_KEY in _find_weights(content):
        return None
    for source in sources[:-1]:
        try:
            load_checkpoint(path, source)
        except UserError:
            continue
        return source
    return sources[-1]


def _export_weights(model: Network, convert_key: Callable[[str], str]) -> dict[str, Tensor]:
    return {convert_key(key): value.cpu().contiguous() for key, value in model.state_dict().items()}


def _write_torch_file(path: Path, content: Mapping[str, Any]) -> None:
    # When torch writes to a file itself, it turns the OSError of a full disk into an obscure RuntimeError.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_bytes(path, buffer.getvalue(), durable=True)


def _read_torch_file(path: Path) -> dict[str, Any]:
    if checkpoint_paths := sorted(path.glob("*.pt")):
        raise UserError(f"{path} is a directory: name a checkpoint in it, such as {checkpoint_paths[0]}.")
    if not path.is_file():
        raise UserError(f"There is no checkpoint file at {path}: name one that `uhdm train` wrote, or an official one.")
    reject_legacy_format(path)
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # The unpickler raises many exception types for corrupt files.
            if isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error):
                raise UserError(
                    f"{path} contains pickled Python objects, which could run code when loaded: "
                    "ask its author for a file with only the state dict."
                ) from None
            raise UserError(f"{path} is corrupt or is not a checkpoint: copy or download it again.") from None
    if not isinstance(content, dict):
        raise _make_unsupported_network_error(path)
    return content


def _make_unsupported_network_error(path: Path) -> UserError:
    return UserError(
        f"{path} contains an unsupported network: use a checkpoint from `uhdm train` or an official ESDNet one, or "
        "a state dict with its network as --model FILE.py:NAME."
    )


def _load_native(
    path: Path, content: dict[str, Any], source: ModelSource | None, overrides: Mapping[str, Any]
) -> Checkpoint:
    check_format_version(path, content.get("format_version"), FORMAT_VERSION)
    if content.get("family") == UserNetwork.family:
        model = _build_user_network(path, content, source, overrides)
    else:
        # Building the requested network first registers it, if it is in the user's file.
        requested = None if source is None else build_model(source, **overrides)
        model = _build_registered_network(path, content)
        _require_same_network(path, model, source, requested, overrides)
    if model.stages:
        model.stage = content["stage"]
    _load_weights(path, model, content["weights"], partial(to_stored_key, model))
    return Checkpoint(model, content["training"])


def _build_registered_network(path: Path, content: dict[str, Any]) -> Network:
    family, config = content.get("family"), content.get("config")
    # Only a registered name may reach `build_model`, which would import a reference.
    if family not in VARIANTS or not isinstance(config, dict) or config.keys() - vars(VARIANTS[family].config).keys():
        raise UserError(
            f"{path} has family={family!r} and config={config!r}, which this release does not support: "
            "upgrade uhdm-tools, or name your own network as --model FILE.py:NAME."
        )
    return build_model(family, **config)


def _build_user_network(
    path: Path, content: dict[str, Any], source: ModelSource | None, overrides: Mapping[str, Any]
) -> Network:
    name, class_name = content["name"], content["class_name"]
    if source is None:
        raise UserError(
            f"{path} contains the network {name}, whose code is never imported without being named: "
            f"add --model FILE.py:{name}."
        )
    mismatch_error = UserError(
        f"{path} contains the network {name}, not {_describe_source(source)}: use --model FILE.py:{name}."
    )
    if isinstance(source, str) and not is_import_reference(source):
        raise mismatch_error
    factory, factory_name = resolve_factory(source)
    is_same_factory = factory_name == name and not isinstance(factory, nn.Module)
    model = build_model(source, **(content["config"] if is_same_factory else {}) | dict(overrides))
    # A module instance is named after its class, so it matches any function that builds that class.
    if not isinstance(model, UserNetwork) or not (
        name in (model.name, type(model.module).__name__) or model.name == class_name
    ):
        raise mismatch_error
    model.name, model.config = name, content["config"] | overrides
    return model


def _require_same_network(
    path: Path, model: Network, source: ModelSource | None, requested: Network | None, overrides: Mapping[str, Any]
) -> None:
    """Raise `UserError` if `source` or `overrides` contradict `model`. A name also matches its customized configs."""
    name, fields = get_model_name(model), get_config_fields(model)
    for key, value in overrides.items():
        if fields.get(key) != (tuple(value) if isinstance(value, list) else value):
            raise UserError(
                f"{path} contains {name} with {key}={fields.get(key)!r}, not {value!r}: omit --model-config."
            )
    if source is not None and requested is not None:
        is_customized = name not in VARIANTS or not isinstance(source, str) or is_import_reference(source)
        is_same_config = requested.config == model.config or (is_customized and not overrides)
        if requested.family != model.family or not is_same_config:
            raise UserError(f"{path} contains {name}, not {_describe_source(source)}: omit --model.")


def _describe_source(source: ModelSource) -> str:
    return source if isinstance(source, str) else resolve_factory(source)[1]


def _find_weights(content: dict[str, Any]) -> dict[str, Any]:
    state_dict = next((content[key] for key in _STATE_DICT_KEYS if isinstance(content.get(key), dict)), content)
    return {_WRAPPER_PREFIX.sub("", str(key)): value for key, value in state_dict.items()}


def _load_state_dict(
    path: Path, content: dict[str, Any], source: ModelSource | None, overrides: Mapping[str, Any]
) -> Checkpoint:
    weights = _find_weights(content)
    requested = None if source is None else build_model(source, **overrides)
    if official_keys.FIRST_KEY in weights and not isinstance(requested, UserNetwork):
        try:
            model = ESDNet(official_keys.infer_config(weights))
        except KeyError as error:
            raise UserError(f"In {path}, the tensor {error.args[0]} is missing: use another checkpoint.") from None
        _require_same_network(path, model, source, requested, overrides)
        _load_weights(path, model, weights, official_keys.to_official_key)
        return Checkpoint(model)
    if requested is None:
        raise _make_unsupported_network_error(path)
    _load_weights(path, requested, weights, lambda key: _WRAPPER_PREFIX.sub("", key))
    return Checkpoint(requested)


def _load_weights(path: Path, model: Network, weights: Mapping[str, Any], convert_key: Callable[[str], str]) -> None:
    state_dict = model.state_dict()
    initial_values = {convert_key(key): value for key, value in state_dict.items()}
    for stored_key in sorted(initial_values.keys() | weights.keys()):
        if problem := _describe_invalid_tensor(weights.get(stored_key), initial_values.get(stored_key)):
            raise UserError(
                f"In {path}, the tensor {stored_key} {problem}: use another checkpoint of {get_model_name(model)}."
            )
    model.load_state_dict({key: weights[convert_key(key)] for key in state_dict})


def _describe_invalid_tensor(value: object, initial_value: Tensor | None) -> str | None:
    if initial_value is None:
        return "does not belong to the network"
    if not isinstance(value, Tensor):
        return "is missing"
    if value.shape != initial_value.shape:
        return f"has the shape {tuple(value.shape)} instead of {tuple(initial_value.shape)}"
    if not (value.isfinite() | (value == initial_value.cpu())).all():  # A constant attention mask contains infinities.
        return "is not finite, as after a diverged run"
    return None
