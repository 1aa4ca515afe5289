"""The names under which a checkpoint stores a network's weights.

Weight keys, config field names and the order of the parameters, by which the optimizer state refers to them, are part
of the file format. When a module attribute is renamed, map it here so that the stored name stays. A new config field
needs a default that builds the earlier network.
"""

from uhdm_tools.models.network import Network
from uhdm_tools.models.user_network import UserNetwork

STORED_ATTRIBUTES = {
    "esdnet": {"projection": "close"},
    "mbcnn": {"projection": "close", "downsample": "summarise", "learned_transform": "learnt_transform"},
}
"""By `Network.family`, the stored name of each module attribute whose name differs in the weight keys."""


def to_stored_key(model: Network, key: str) -> str:
    """Return the stored form of a key of `model.state_dict()`."""
    if isinstance(model, UserNetwork):
        return key.removeprefix("module.")
    stored_attributes = STORED_ATTRIBUTES.get(model.family, {})
    return ".".join(stored_attributes.get(attribute, attribute) for attribute in key.split("."))
