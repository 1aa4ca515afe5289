"""A plain install must provide every import, which the dev environment's extra packages would hide."""

import ast
import configparser
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REPOSITORY_ROOT = Path(__file__).parents[2]
# Imported only by a feature that names its extra when it is missing. Triton comes with torch's CUDA build.
OPTIONAL_MODULES = {"distributed", "onnx", "onnx_ir", "onnxruntime", "tensorboard", "triton"}


def list_imported_modules():
    modules = set()
    for path in (REPOSITORY_ROOT / "uhdm_tools").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"uhdm_tools"}


def test_every_third_party_import_is_a_declared_requirement():
    config = configparser.ConfigParser()
    config.read(REPOSITORY_ROOT / "setup.cfg", encoding="utf-8")
    required = {canonicalize_name(Requirement(line).name) for line in config["options"]["install_requires"].split()}
    distributions = packages_distributions()
    modules = list_imported_modules() - OPTIONAL_MODULES
    assert "numpy" in modules
    undeclared = {module for module in modules if required.isdisjoint(map(canonicalize_name, distributions[module]))}
    assert undeclared == set()
