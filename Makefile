# Each target does its own set-up: a virtual environment with the versions in requirements.lock.
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

# Use the version in .python-version if it is installed, and otherwise python3. That is resolved outside the checkout,
# because pyenv's python3 fails here when the pinned version is missing.
PRINT_EXECUTABLE := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell python$$(cat .python-version) $(PRINT_EXECUTABLE) 2>/dev/null || (cd / && python3 $(PRINT_EXECUTABLE)))

INSTALL := $(BIN)/uv pip install -q --python $(VENV) -c requirements.lock
LOCK := $(BIN)/uv pip compile -q setup.cfg --extra dev --universal --python-version $$(cat .python-version) \
	--no-annotate --custom-compile-command "make lock" -o requirements.lock

# uv installs no bytecode, so without a cache every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint reference lock upgrade

demo: $(VENV)/.installed
	$(BIN)/uhdm demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

reference: $(VENV)/.installed
	$(BIN)/python -m uhdm_tools.cli.reference > docs/commands.md

lock: $(VENV)/.installed-uv
	$(LOCK)

upgrade: $(VENV)/.installed-uv
	$(LOCK) --upgrade

$(VENV)/pyvenv.cfg:
	"$(PYTHON)" -m venv $(VENV)

$(VENV)/.installed-uv: | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -q -c requirements.lock uv
	touch $@

$(VENV)/.installed: setup.cfg requirements.lock | $(VENV)/.installed-uv
	$(INSTALL) -e .
	touch $@

$(VENV)/.installed-dev: setup.cfg requirements.lock | $(VENV)/.installed-uv
	$(INSTALL) -e ".[dev]"
	touch $@ $(VENV)/.installed
