"""Recipes: several stages in one TOML file, all validated before the first one runs."""

import difflib
import logging
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.settings import REQUIRED, Settings, get_options, option
from uhdm_tools.core.summary import Summary
from uhdm_tools.models.options import parse_config_option
from uhdm_tools.workflow.stages import GROUPS, STAGES

log = logging.getLogger(__name__)

_TABLE_NAMES = [name.replace(" ", ".") for name in STAGES if name != "run"]


@dataclass(frozen=True, kw_only=True)
class RecipeSettings(Settings):
    """Settings of `run_recipe`."""

    recipe: Path = option(REQUIRED, "A TOML file with a table for each stage, run in order.", positional=True)
    dataset: Path | None = option(None, "The dataset directory, overriding the recipe's.")
    start: str | None = option(None, "Start at this stage, skipping those before it. train-2 is the second [[train]].")
    override: tuple[str, ...] = option(
        (), "STAGE.KEY=VALUE, such as train.steps=20: a setting for every table of that stage. Repeat it for several."
    )
    check_only: bool = option(False, "Validate the recipe without running it.")


@dataclass(frozen=True)
class RecipeSummary(Summary):
    """`summaries` holds the result of each stage that ran, by name."""

    recipe: Path
    stage_names: list[str]
    summaries: dict[str, Summary]

    @property
    def exit_code(self) -> int:
        return max((summary.exit_code for summary in self.summaries.values()), default=0)

    def describe(self) -> str:
        if not self.summaries:
            return f"{self.recipe} is valid. Its stages are: {', '.join(self.stage_names)}."
        last_name, last_summary = list(self.summaries.items())[-1]
        outcome = f"Stopped at {last_name}" if self.exit_code else f"Ran {', '.join(self.summaries)}"
        return f"{last_summary}\n{outcome} from {self.recipe}."


def run_recipe(settings: RecipeSettings) -> RecipeSummary:
    """Run a recipe's stages in the file's order, stopping at the first that fails."""
    settings_by_stage = read_recipe(settings.recipe, settings.dataset, settings.override)
    stage_names = list(settings_by_stage)
    if settings.start is not None:
        first_name = settings.start.replace(".", " ")
        if f"{first_name}-1" in settings_by_stage:
            first_name += "-1"
        if first_name not in settings_by_stage:
            hint = _suggest_name(first_name, stage_names)
            raise UserError(f"{settings.recipe} has no stage {settings.start!r}: {hint}")
        stage_names = stage_names[stage_names.index(first_name) :]
    summaries: dict[str, Summary] = {}
    for name in [] if settings.check_only else stage_names:
        log.info("== %s", name)
        summary = summaries[name] = STAGES[name.partition("-")[0]].run(settings_by_stage[name])
        if summary.exit_code:
            break
        if name != stage_names[-1]:
            log.info("%s", summary.describe())
    return RecipeSummary(settings.recipe, stage_names, summaries)


def read_recipe(path: Path, dataset: Path | None = None, overrides: Sequence[str] = ()) -> dict[str, Settings]:
    """Return each stage's validated settings, by stage name. The tables of an array are NAME-1, NAME-2 and so on.

    Args:
        dataset: Overrides the recipe's.
        overrides: `STAGE.KEY=VALUE` strings. They override a table's values, which override `[defaults.STAGE]`.
    """
    document = _parse_toml(path)
    recipe_dataset = document.pop("dataset", None)
    defaults = document.pop("defaults", {})
    tables_by_stage = dict(_iter_stage_tables(document))
    defaults_by_stage = dict(_iter_stage_tables(defaults)) if isinstance(defaults, dict) else {"": defaults}
    overrides_by_stage = _parse_overrides(overrides)
    for name, tables in tables_by_stage.items():
        if name.partition(" ")[0] not in (*STAGES, *GROUPS) and not isinstance(tables, dict | list):
            raise UserError(f"{path}: {name} is a top-level key, and only dataset may be one: move it to its stage.")
        if name not in STAGES or name == "run":
            raise UserError(f"{path}: there is no stage {name!r}; {_suggest_name(name, _TABLE_NAMES)}")
    for origin, names in (("[defaults]", defaults_by_stage), ("--override", overrides_by_stage)):
        for name in names.keys() - tables_by_stage.keys():
            raise UserError(
                f"{origin} names {name!r}, which is no stage of {path}; {_suggest_name(name, tables_by_stage)}"
            )

    settings_by_stage: dict[str, Settings] = {}
    for name, tables in tables_by_stage.items():
        is_array = isinstance(tables, list)
        for number, table in enumerate(tables if is_array else [tables], 1):
            try:
                layers = (defaults_by_stage.get(name, {}), table, overrides_by_stage.get(name, {}))
                values = {key: value for layer in layers for key, value in _normalize_keys(layer).items()}
                settings = _make_stage_settings(name, values, recipe_dataset, dataset)
                _require_distinct_output(name, settings, settings_by_stage)
            except UserError as error:
                header = f"[{name.replace(' ', '.')}]"
                raise UserError(f"{path}, {f'[{header}] number {number}' if is_array else header}: {error}") from error
            settings_by_stage[f"{name}-{number}" if is_array else name] = settings
    if not settings_by_stage:
        raise UserError(f"{path} has no stage: add a table such as [align].")
    return settings_by_stage


def _parse_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        raise UserError(f"{path} is not valid TOML: {error}. Correct the line {line!r}.") from error


def _iter_stage_tables(document: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, table in document.items():
        if name in GROUPS and isinstance(table, dict):
            yield from ((f"{name} {member}", subtable) for member, subtable in table.items())
        else:
            yield name, table


def _parse_overrides(overrides: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the values of `--override`, by stage name and then by key."""
    assignments_by_stage: dict[str, list[str]] = {}
    for override in overrides:
        if not (match := re.fullmatch(r"([\w.]+)\.([\w-]+)=(.*)", override)):
            raise UserError(f"--override cannot be {override!r}: write STAGE.KEY=VALUE, such as train.steps=20.")
        name, key, value = match.groups()
        assignments_by_stage.setdefault(name.replace(".", " "), []).append(f"{key.replace('-', '_')}={value}")
    return {name: parse_config_option(items, "--override") for name, items in assignments_by_stage.items()}


def _normalize_keys(table: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UserError("a stage is a table: put its name in square brackets, on its own line.")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise UserError("a key is given twice, with - and with _: remove one.")
    return values


def _require_distinct_output(name: str, settings: Settings, settings_by_stage: dict[str, Settings]) -> None:
    """Raise `UserError` if an earlier table of the stage `name` has the same `out`."""
    output_path = getattr(settings, "out", None)
    for other_name, other in settings_by_stage.items():
        if output_path and other_name.startswith(f"{name}-") and getattr(other, "out", None) == output_path:
            raise UserError(f"out is {output_path}, as in {other_name}: give each table its own.")


def _make_stage_settings(
    name: str, values: dict[str, Any], recipe_dataset: Any, dataset_override: Path | None
) -> Settings:
    settings_class = STAGES[name].load_settings_class()
    options = {setting.name: setting for setting in get_options(settings_class)}
    for key in values:
        if key not in options:
            raise UserError(f"there is no setting {key!r}; {_suggest_name(key, options)}")
    if "dataset" in options and (dataset := dataset_override or values.get("dataset", recipe_dataset)) is not None:
        values["dataset"] = dataset
    for setting in options.values():
        if setting.required and setting.name not in values:
            raise UserError(f"{setting.name} is missing: add it.")
    for key, value in values.items():
        # TOML parses "D:\new\test" without an error, as a string with a line break and a tab.
        if any(re.search(r"[\x00-\x1f]", str(item)) for item in (value if isinstance(value, list) else [value])):
            raise UserError(
                f"a \\ in {key} was parsed as an escape sequence: use / in paths, or put the path in 'single quotes'."
            )
    return settings_class(**values)


def _suggest_name(name: str, valid_names: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name.lower(), list(valid_names), n=1)
    return f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(valid_names)}."
