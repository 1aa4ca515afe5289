"""The decorator that gives a network class its `--model` names. `catalog` looks them up."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from uhdm_tools.models.network import Network


class Variant(NamedTuple):
    """A named network: `network_class(config)` builds it."""

    network_class: type[Network]
    config: Any


VARIANTS: dict[str, Variant] = {}
"""By name, in order of registration. A family's name is also that of its first variant."""


def register_network[N: type[Network]](configs: Mapping[str, Any]) -> Callable[[N], N]:
    """Register a `Network` subclass whose constructor takes one config and stores it as `self.config`.

    Args:
        configs: A frozen dataclass for each name. Checkpoints store its fields, which are numbers, booleans, strings
            or tuples of them, and the first name as the `family`.
    """

    def register(network_class: N) -> N:
        for name in configs.keys() & VARIANTS.keys():
            # An edited file may register its names again.
            if (path := inspect.getfile(VARIANTS[name].network_class)) != inspect.getfile(network_class):
                raise ValueError(f"{path} has already registered the name {name!r}: choose another.")
        network_class.family = next(iter(configs))
        VARIANTS.update({name: Variant(network_class, config) for name, config in configs.items()})
        return network_class

    return register
