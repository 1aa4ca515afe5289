"""Importing a class or function that an option names as `FILE.py:NAME` or `package.module:NAME`."""

import hashlib
import importlib
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from uhdm_tools.core.errors import UserError


def is_import_reference(text: str) -> bool:
    """Return whether `text` is meant as code to import, as opposed to a built-in name."""
    return ":" in text or text.endswith(".py")


def import_callable(reference: str, flag: str) -> Callable[..., Any]:
    """Import and return the callable that `reference` names. `flag` names the option in errors."""
    location, _, name = reference.rpartition(":")
    if not location or not name.isidentifier():
        raise UserError(f"{flag} cannot be {reference!r}: write FILE.py:NAME or package.module:NAME.")
    path = Path(location).expanduser() if location.endswith(".py") else None
    if path and not path.is_file():
        raise UserError(f"{flag} is {reference}, but there is no file {path}: check the path.")
    # As for a script, the code can import its neighbors. They are searched last, so they shadow no installed package.
    search_directory = str((path.parent if path else Path()).resolve())
    if search_directory not in sys.path:
        sys.path.append(search_directory)
    try:
        module = _import_file(path) if path else importlib.import_module(location)
    except (Exception, SystemExit) as error:  # The module's own code can raise anything.
        raise UserError(f"{flag} is {reference}, but {location} does not import: {describe_error(error)}") from error
    value = getattr(module, name, None)
    if not callable(value):
        defined_names = [
            key for key, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__
        ]
        hint = f"choose from {', '.join(defined_names)}" if defined_names else "define it there"
        raise UserError(f"{flag} is {reference}, but {location} has no class or function {name}: {hint}.")
    return value


def get_callable_name(source: str | Callable[..., Any]) -> str:
    """Return the NAME of a reference, the name of a class or function, or that of an instance's class."""
    return source.rpartition(":")[2] if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)


def describe_error(error: BaseException) -> str:
    """Return the type and message of `error`, with the innermost line of the user's code that led to it."""
    library_prefixes = ("<", sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(library_prefixes)
    ]
    position = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}{position}."


def _import_file(path: Path) -> ModuleType:
    """Execute `path` once per content, so that a long-lived process sees an edit."""
    path = path.resolve()
    source = path.read_bytes()
    module_name = "_uhdm_user_" + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    if module_name not in sys.modules:
        module = sys.modules[module_name] = ModuleType(module_name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]
