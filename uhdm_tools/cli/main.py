"""The `uhdm` command, generated from the table of stages. A stage's modules are imported only when it runs."""

import errno
import io
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.settings import Option, get_options
from uhdm_tools.core.text import replace_unprintable
from uhdm_tools.core.version import VERSION
from uhdm_tools.workflow.stages import GROUPS, STAGES, Stage

INTERRUPTED_EXIT_CODE = 130

_METAVARS = {int: "N", float: "X", str: "TEXT", Path: "PATH"}
_HINTS_BY_ERRNO: dict[int | None, str] = {
    errno.EACCES: "check its permissions, close any program that has it open",
    errno.ENOENT: "check the path",
    errno.EISDIR: "specify a file in that directory",
    errno.EEXIST: "a file exists where a directory is required, so choose another name",
    errno.ENOTDIR: "a file exists where a directory is required, so choose another name",
}


class StageGroup(click.Group):
    """The stages whose names start with `prefix`."""

    def __init__(self, prefix: str, **attributes: Any) -> None:
        super().__init__(**attributes)
        self.prefix = prefix

    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (name.removeprefix(self.prefix) for name in STAGES if name.startswith(self.prefix))
        return list(dict.fromkeys(name.split()[0] for name in names))

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if self.prefix + name in GROUPS:
            return StageGroup(f"{name} ", name=name, help=GROUPS[name])
        stage = STAGES.get(self.prefix + name)
        return _make_command(name, stage) if stage else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        # Click's own listing would load every stage to read its help.
        help_by_name = {name: stage.help for name, stage in STAGES.items()} | GROUPS
        with formatter.section("Commands"):
            formatter.write_dl([(name, help_by_name[self.prefix + name]) for name in self.list_commands(ctx)])


def _make_parameter(setting: Option) -> click.Parameter:
    """Values pass through as text: the settings class converts and checks them, as it does for every caller."""
    if setting.positional:
        return click.Argument([setting.name], required=setting.required, nargs=-1 if setting.is_multiple else 1)
    if setting.value_type is bool:
        has_opposite = setting.default is not False
        flags = f"{setting.flag}/--no-{setting.flag[2:]}" if has_opposite else setting.flag
        return click.Option([flags, setting.name], is_flag=True, multiple=True, help=format_help(setting))
    return click.Option(
        [setting.flag, setting.name],
        required=setting.required,
        multiple=True,  # Otherwise click keeps the last value of a repeated option, and ignores the others.
        metavar=format_metavar(setting),
        help=format_help(setting),
    )


def format_metavar(setting: Option) -> str:
    """Return the placeholder for the option's value in usage text."""
    return "|".join(map(str, setting.choices)) or _METAVARS[setting.value_type]


def format_help(setting: Option) -> str:
    """Return the option's help, followed by its default."""
    default = setting.default
    if default is None or default is False or default in ("", ()):
        return setting.help
    default_text = "on" if default is True else ",".join(map(str, default)) if setting.is_multiple else default
    return f"{setting.help} Default: {default_text}."


def _make_command(name: str, stage: Stage) -> click.Command:
    settings_class = stage.load_settings_class()
    settings = get_options(settings_class)
    parameters = [_make_parameter(setting) for setting in settings]
    if stage.has_json_output:
        parameters.append(click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."))

    def run_command(as_json: bool = False, **values: Any) -> None:
        try:
            given_values = _collect_given_values(settings, values)
            summary = stage.run(settings_class(**given_values))
        except KeyboardInterrupt:
            click.echo("\nInterrupted. No file is partially written: run the same command to resume.", err=True)
            sys.exit(INTERRUPTED_EXIT_CODE)
        except UserError as error:
            raise click.ClickException(_sanitize_message(error)) from error
        except OSError as error:
            raise click.ClickException(_sanitize_message(_describe_os_error(error))) from error
        # Under torchrun, only rank 0 has a result.
        if result := summary.as_json() if as_json else str(summary):
            click.echo(json.dumps(result, indent=2) if as_json else _sanitize_message(result))
        sys.exit(summary.exit_code)

    arguments = [f"{setting.name.upper()}: {setting.help}" for setting in settings if setting.positional]
    return click.Command(name, params=parameters, callback=run_command, help="\n\n".join([stage.help, *arguments]))


def _collect_given_values(settings: Sequence[Option], values: dict[str, Any]) -> dict[str, Any]:
    """Return the values that the user gave, by field. Reject conflicting values of a single-valued option."""
    given_values = {}
    for setting in settings:
        value = values[setting.name]
        if value in (None, ()):
            continue
        if not (setting.positional or setting.is_multiple):
            if len(set(value)) > 1:
                raise UserError(f"{setting.flag} takes one value, but was given {' and '.join(map(repr, value))}.")
            value = value[0]
        given_values[setting.name] = value
    return given_values


def _sanitize_message(message: object) -> str:
    """Return `message` as text that keeps its line breaks and has no terminal escape sequences."""
    return "\n".join(map(replace_unprintable, str(message).split("\n")))


def _describe_os_error(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"There is not enough disk space to write {error.filename or 'a file'}: free some and run this again."
    if error.filename is None:
        return str(error)
    hint = _HINTS_BY_ERRNO.get(error.errno, "check it")
    return f"Cannot use {error.filename} ({error.strerror}): {hint}, and run this again."


class _ProgressAwareHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(_sanitize_message(record.getMessage()), file=sys.stderr)


def _configure_output() -> None:
    logger = logging.getLogger("uhdm_tools")
    logger.handlers, logger.propagate = [_ProgressAwareHandler()], False
    logger.setLevel(logging.INFO)
    # A file name that the console cannot encode must not raise an error.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


main = click.version_option(VERSION, prog_name="uhdm")(
    StageGroup(
        "",
        name="uhdm",
        help="Make pixel-aligned demoiréing datasets from photos of screens, and train on them.",
        epilog="Start with: uhdm demo",
        callback=_configure_output,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
)
