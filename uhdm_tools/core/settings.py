"""Settings dataclasses: one declaration serves the command line, recipes, Python callers and the reference."""

import dataclasses
import math
import os
import re
import types
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.text import quote_shell_argument

REQUIRED: Any = dataclasses.MISSING

MIN_SCREEN_PX = 64
MAX_SCREEN_PX = 16384

_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "a string", Path: "a path"}


def option(
    default: Any, help: str, *, positional: bool = False, minimum: float | None = None, maximum: float | None = None
) -> Any:
    """Declare a field of a settings dataclass.

    Args:
        default: The default value, `REQUIRED`, or a callable that is called for each instance.
        help: The text in `--help` and in the command reference.
        positional: Whether the command line takes it as an argument rather than an option.
        minimum: Inclusive lower bound of a numeric value.
        maximum: Inclusive upper bound of a numeric value.
    """
    metadata = {"help": help, "positional": positional, "minimum": minimum, "maximum": maximum}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Option:
    """One field of a settings class, with its type annotation resolved."""

    name: str
    value_type: type
    object_types: tuple[type, ...]
    """The later members of a union annotation. Values of these types, such as None, are not converted."""
    choices: tuple[Any, ...]
    is_multiple: bool
    required: bool
    default: Any
    help: str
    positional: bool
    minimum: float | None
    maximum: float | None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def convert(self, value: Any) -> Any:
        """Return `value` as the field's type. Raise `UserError` if it is invalid or out of range."""
        if isinstance(value, self.object_types):
            return value
        if not self.is_multiple:
            return self._convert_item(value)
        values = value if isinstance(value, list | tuple) else [value]
        if self.value_type is not Path and (self.choices or self.value_type is not str):
            values = [part for item in values for part in (item.split(",") if isinstance(item, str) else [item])]
        return tuple(self._convert_item(item) for item in values)

    def _convert_item(self, value: Any) -> Any:
        converted = self._cast_value(value)
        if self.choices:
            by_name = {str(choice).lower(): choice for choice in self.choices}
            converted = by_name.get(str(converted).strip().lower())
            if converted is None:
                raise UserError(f"{self.flag} cannot be {value!r}: choose from {', '.join(map(str, self.choices))}.")
        if self.minimum is not None and converted < self.minimum:
            raise UserError(f"{self.flag} is {value}, but must be at least {self.minimum}.")
        if self.maximum is not None and converted > self.maximum:
            raise UserError(f"{self.flag} is {value}, but must be at most {self.maximum}.")
        return converted

    def _cast_value(self, value: Any) -> Any:
        if self.value_type is Path and isinstance(value, str | os.PathLike) and value != "":
            return Path(os.path.expanduser(value))
        if self.value_type in (bool, str) and isinstance(value, self.value_type):
            return value
        if self.value_type in (int, float) and not isinstance(value, bool):
            try:
                number = self.value_type(value)
                if math.isfinite(number) and float(number) == float(value):
                    return number
            except (TypeError, ValueError, OverflowError):
                pass
        raise UserError(f"{self.flag} must be {_TYPE_DESCRIPTIONS[self.value_type]}, not {value!r}.")


@cache
def get_options(settings_class: type) -> tuple[Option, ...]:
    """Return one `Option` for each field of `settings_class`, in declaration order."""
    hints = get_type_hints(settings_class)
    return tuple(_make_option(field, hints[field.name]) for field in dataclasses.fields(settings_class))


def _make_option(field: dataclasses.Field, annotation: Any) -> Option:
    is_union = get_origin(annotation) in (Union, types.UnionType)  # Two distinct origins before Python 3.14.
    annotation, *object_types = get_args(annotation) if is_union else (annotation,)
    is_multiple = get_origin(annotation) is tuple
    if is_multiple:
        annotation = get_args(annotation)[0]
    choices = get_args(annotation) if get_origin(annotation) is Literal else ()
    return Option(
        name=field.name,
        value_type=type(choices[0]) if choices else annotation,
        object_types=tuple(get_origin(member) or member for member in object_types),
        choices=choices,
        is_multiple=is_multiple,
        required=field.default is REQUIRED and field.default_factory is REQUIRED,
        default=None if field.default is REQUIRED else field.default,
        **field.metadata,
    )


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of every stage's settings. Values are converted and validated on construction."""

    def __post_init__(self) -> None:
        settings_class: type = type(self)
        for setting in get_options(settings_class):
            object.__setattr__(self, setting.name, setting.convert(getattr(self, setting.name)))
        self.check()

    def check(self) -> None:
        """Raise `UserError` for settings that contradict each other."""


@dataclass(frozen=True, kw_only=True)
class DatasetSettings(Settings):
    """Base of the settings of stages that work on one dataset."""

    dataset: Path = option(
        lambda: os.environ.get("UHDM_DATASET") or "dataset",
        "The dataset directory. Default: $UHDM_DATASET, or ./dataset.",
    )

    def format_command(self, arguments: str) -> str:
        """Return the command line `uhdm ARGUMENTS`, with `--dataset` unless this dataset is the default."""
        if self.dataset == DatasetSettings().dataset:
            return f"uhdm {arguments}"
        return f"uhdm {arguments} --dataset {quote_shell_argument(self.dataset)}"


def parse_screen_size(text: str, flag: str) -> tuple[int, int]:
    """Return the (width, height) in `text`, such as 3840x2160. `flag` names the option in errors."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*[xX×*]\s*(\d{1,9})\s*", text)
    if not match or not all(MIN_SCREEN_PX <= int(length) <= MAX_SCREEN_PX for length in match.groups()):
        raise UserError(
            f"{flag} cannot be {text!r}: write it like 3840x2160, "
            f"with a width and height from {MIN_SCREEN_PX} to {MAX_SCREEN_PX} px."
        )
    return int(match[1]), int(match[2])


def require_suffix(path: Path | None, flag: str, *suffixes: str) -> None:
    """Raise `UserError` unless `path` has one of `suffixes`, since other programs infer the format from it."""
    if path is not None and path.suffix.lower() not in suffixes:
        raise UserError(f"{flag} is {path}: use the suffix {' or '.join(suffixes)}, the format that is written.")
