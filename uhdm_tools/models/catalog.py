"""Building a network from a registered name, a reference to the user's code, or a module."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from torch import nn

from uhdm_tools.core.errors import UserError
from uhdm_tools.models import architectures
from uhdm_tools.models.network import Network
from uhdm_tools.models.options import ModelSource
from uhdm_tools.models.registry import VARIANTS, Variant
from uhdm_tools.models.user_network import UserNetwork, as_network, copy_module
from uhdm_tools.runtime.user_code import describe_error, get_callable_name, import_callable, is_import_reference

# Importing an architecture registers it.
for _module in pkgutil.walk_packages(architectures.__path__, f"{architectures.__name__}."):
    import_module(_module.name)


def build_model(source: ModelSource, /, **overrides: Any) -> Network:
    """Return a newly initialized network, or a copy if `source` is a module instance.

    Args:
        overrides: Fields of a registered network's config, such as `dct_size=4`, or keyword arguments of the user's
            class or function.
    """
    if isinstance(source, str) and not is_import_reference(source):
        return _build_variant(source, overrides)
    factory, name = resolve_factory(source)
    if isinstance(factory, nn.Module):
        if overrides:
            raise UserError(f"--model-config {overrides} cannot change the module instance {name}: omit it.")
        return as_network(copy_module(factory), name)
    if family := _get_registered_family(factory):
        return _build_variant(family, overrides)
    module = _call_factory(name, overrides, lambda: factory(**overrides))
    if not isinstance(module, nn.Module):
        raise UserError(f"--model {name} returned a {type(module).__name__}, but must return a torch.nn.Module.")
    return as_network(module, name, overrides)


def resolve_factory(source: ModelSource) -> tuple[Callable[..., Any], str]:
    """Return the class, function or instance that `source` refers to, and its name. `source` is no registered name."""
    name = source.name if isinstance(source, UserNetwork) else get_callable_name(source)
    return import_callable(source, "--model") if isinstance(source, str) else source, name


def _get_registered_family(factory: Callable[..., Any]) -> str | None:
    """Return the family of a class that `register_network` has decorated, or else None."""
    return next((name for name, variant in VARIANTS.items() if variant.network_class is factory), None)


def make_config(name: str, overrides: Mapping[str, Any]) -> Any:
    """Return the config of the registered network `name`, with `overrides` validated and applied."""
    config = _get_variant(name).config
    return replace(config, **{key: _convert_field(name, vars(config), key, value) for key, value in overrides.items()})


def get_model_name(model: Network) -> str:
    """Return the first registered name of the model's config, "custom FAMILY" if it has none, or the user's name."""
    if isinstance(model, UserNetwork):
        return model.name
    return next(
        (name for name, variant in VARIANTS.items() if variant.config == model.config), f"custom {model.family}"
    )


def get_config_fields(model: Network) -> dict[str, Any]:
    """Return the overrides with which `build_model` builds this network from its family or the user's class."""
    return dict(model.config if isinstance(model, UserNetwork) else vars(model.config))


def _get_variant(name: str) -> Variant:
    if variant := VARIANTS.get(name) or VARIANTS.get(name.lower()):
        return variant
    raise UserError(
        f"There is no model named {name!r}: choose one of {', '.join(VARIANTS)}, or name your own as FILE.py:NAME."
    )


def _build_variant(name: str, overrides: Mapping[str, Any]) -> Network:
    config = make_config(name, overrides)
    model = _call_factory(name, overrides, lambda: _get_variant(name).network_class(config))
    if not all(parameter.numel() for parameter in model.parameters()):
        raise UserError(f"--model-config {dict(overrides)} leaves a layer of {name} without channels: increase it.")
    return model


def _convert_field(name: str, defaults: Mapping[str, Any], key: str, value: Any) -> Any:
    """Return `value` as the type of the field's default."""
    if key not in defaults:
        raise UserError(f"{name} has no config field {key!r}: choose from {', '.join(defaults)}.")
    default = defaults[key]
    if (type(default), type(value)) in ((tuple, list), (float, int)):
        value = type(default)(value)
    is_negative_count = type(value) is int and value < 0
    if is_negative_count or (default is not None and type(value) is not type(default)):
        raise UserError(f"The config field {key} of {name} cannot be {value!r}: use a value like {default!r}.")
    return value


def _call_factory(name: str, overrides: Mapping[str, Any], build: Callable[[], Any]) -> Any:
    try:
        return build()
    except Exception as error:  # A constructor can raise anything.
        arguments = ", ".join(f"{key}={value!r}" for key, value in overrides.items())
        raise UserError(
            f"{name}({arguments}) could not be built: {describe_error(error)} `uhdm train --model-config KEY=VALUE` "
            "sets its arguments."
        ) from error
