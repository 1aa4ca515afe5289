"""The options that select a network, shared by the settings of several commands. This module must not import torch."""

import json
import tomllib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from uhdm_tools.core.errors import UserError

ModelSource = str | Callable[..., Any]
"""A registered name, `FILE.py:NAME`, `package.module:NAME`, or an `nn.Module` instance or class."""

MODEL_HELP = "Your own network, as FILE.py:NAME or package.module:NAME. Required for a checkpoint of one."


def parse_config_option(assignments: Sequence[str] | Mapping[str, Any], flag: str) -> dict[str, Any]:
    """Return the fields of a config option, given as a mapping or as `KEY=VALUE` strings.

    A value is a TOML value, such as `4`, `true` or `[1, 2]`, or else a string. `flag` names the option in errors.
    """
    if isinstance(assignments, Mapping):
        fields = dict(assignments)
    else:
        fields = {}
        for assignment in assignments:
            key, separator, text = (part.strip() for part in assignment.partition("="))
            if not separator or not key.isidentifier():
                raise UserError(f"{flag} cannot be {assignment!r}: write KEY=VALUE, such as width=32.")
            if key in fields:
                raise UserError(f"{flag} sets {key} twice: remove one.")
            fields[key] = _parse_value(text)
    try:
        return json.loads(json.dumps(fields))
    except TypeError:
        raise UserError(f"{flag} is {fields!r}: use only numbers, booleans, strings and lists of them.") from None


def _parse_value(text: str) -> Any:
    # Python's spellings would otherwise become strings, which are all true.
    python_constants = {"True": True, "False": False, "None": None}
    if text in python_constants:
        return python_constants[text]
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
