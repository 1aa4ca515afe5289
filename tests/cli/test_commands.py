"""The generated command line and reference, and the package's exports."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import uhdm_tools
from uhdm_tools.cli.reference import render_reference
from uhdm_tools.workflow.stages import STAGES

REPOSITORY_ROOT = Path(__file__).parents[2]
TORCH_PACKAGES = ("training.", "evaluation.", "inference.")


def list_imported_modules(code):
    script = f"{code}\nimport sys; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, text=True)
    return set(result.stdout.split())


def make_import_statement(stages):
    return f"from uhdm_tools import {', '.join(stage.function.rpartition('.')[2] for stage in stages)}"


def test_help_imports_no_numerical_library():
    code = "from uhdm_tools.cli.main import main, STAGES\n"
    code += "for name in ['', *STAGES]: main([*name.split(), '--help'], standalone_mode=False)"
    assert not {"numpy", "torch", "cv2"} & list_imported_modules(code)


def test_dataset_stages_do_not_import_torch():
    stages = [stage for stage in STAGES.values() if not stage.function.startswith(TORCH_PACKAGES)]
    assert "torch" not in list_imported_modules(make_import_statement(stages))


def test_torch_stages_do_not_import_raw_pdf_or_heic_libraries():
    stages = [stage for stage in STAGES.values() if stage.function.startswith(TORCH_PACKAGES)]
    modules = list_imported_modules(make_import_statement(stages))
    assert "torch" in modules
    assert not {"rawpy", "reportlab", "pillow_heif"} & modules


@pytest.mark.parametrize("name", uhdm_tools.__all__)
def test_export_has_a_docstring(name):
    # `dataclass` generates `__doc__`, so the source is checked instead.
    definition = ast.parse(inspect.getsource(getattr(uhdm_tools, name))).body[0]
    assert ast.get_docstring(definition)


def test_type_checkers_see_every_export():
    module = ast.parse(inspect.getsource(uhdm_tools))
    (type_checking_block,) = (node for node in module.body if isinstance(node, ast.If))
    imported_names = [alias.name for statement in type_checking_block.body for alias in statement.names]
    assert sorted(imported_names) == uhdm_tools.__all__


def test_reference_is_up_to_date():
    committed = (REPOSITORY_ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    assert committed == render_reference(), "run `make reference`"


def test_escape_sequences_in_file_names_do_not_reach_the_terminal(uhdm, tmp_path):
    assert "a ]0;title .toml" in uhdm("run", tmp_path / "a\x1b]0;title\x07.toml", ok=False).output


@pytest.mark.parametrize(
    "arguments",
    [("status", "--dataset", "a", "--dataset", "b"), ("documents", "--masters", "--no-masters")],
)
def test_conflicting_values_of_a_repeated_option_are_rejected(uhdm, arguments):
    assert f"{arguments[1]} takes one value" in uhdm(*arguments, ok=False).output
