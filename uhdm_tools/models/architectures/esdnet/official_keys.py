"""The state dict keys of the official ESDNet code (CVMI-Lab/UHDM)."""

import re
from collections.abc import Mapping

from torch import Tensor

from uhdm_tools.models.architectures.esdnet.network import ESDNetConfig

FIRST_KEY = "encoder.conv_first.0.weight"

_LEVEL_PREFIXES = {
    "encoder.0.entry": "encoder.conv_first.0",
    **{f"encoder.{level}.entry": f"encoder.encoder_{level}.down.0" for level in (1, 2)},
    **{f"decoder.{level}.entry": f"decoder.preconv_{level + 1}.conv.0" for level in range(3)},
    **{f"heads.{level}": f"decoder.decoder_{level + 1}.conv.conv" for level in range(3)},
    **{f"{part}.{level}": f"{part}.{part}_{level + 1}" for part in ("encoder", "decoder") for level in range(3)},
}
_BLOCK_REPLACEMENTS = {
    r"\.refine\.": ".rdb.",
    r"\.sams\.": ".sam_blocks.",
    r"\.branches\.0\.": ".basic_block.",
    r"\.branches\.1\.": ".basic_block_2.",
    r"\.branches\.2\.": ".basic_block_4.",
    r"\.layers\.(\d)\.": r".conv_layers.\1.conv.0.",
    r"\.projection\.": ".conv_post.conv.",
}


def to_official_key(key: str) -> str:
    """Return the official name of a key of `ESDNet.state_dict()`."""
    prefix = next(prefix for prefix in _LEVEL_PREFIXES if key.startswith(prefix))
    key = _LEVEL_PREFIXES[prefix] + key.removeprefix(prefix)
    for pattern, replacement in _BLOCK_REPLACEMENTS.items():
        key = re.sub(pattern, replacement, key)
    return key


def has_official_form(config: ESDNetConfig) -> bool:
    """Return whether the official code can build `config`: it takes any widths and SAM count, but no ablation."""
    is_modified = config.shared_branches or config.global_residual or config.sam_growth
    return config.pyramid and config.fusion and not is_modified


def infer_config(weights: Mapping[str, Tensor]) -> ESDNetConfig:
    """Infer the config from official keys and shapes. Raise `KeyError` if a key that determines it is absent."""
    return ESDNetConfig(
        encoder_width=len(weights[FIRST_KEY]),
        encoder_growth=len(weights["encoder.encoder_1.rdb.conv_layers.0.conv.0.weight"]),
        decoder_width=len(weights["decoder.preconv_1.conv.0.weight"]),
        decoder_growth=len(weights["decoder.decoder_1.rdb.conv_layers.0.conv.0.weight"]),
        sams=len({key.split(".")[3] for key in weights if key.startswith("encoder.encoder_1.sam_blocks.")}),
    )
