# Each target sets up what it needs: a virtual environment in .venv.
PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint installs oldest benchmarks

demo: .venv/installed
	$(BIN)/patchloom demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

installs:
	tests/installs.sh

# An environment of its own, with each dependency at the least version that pyproject.toml allows.
oldest:
	$(PYTHON) -m venv .oldest
	.oldest/bin/python -m pip install --quiet uv
	.oldest/bin/uv pip compile --quiet --resolution lowest-direct --extra chronos --extra dask --extra mdf --extra mqtt --extra serve --extra uff --extra wfdb pyproject.toml > .oldest/pins.txt
	.oldest/bin/uv pip install --quiet --python .oldest --constraints .oldest/pins.txt --editable '.[dev]'
	OMP_NUM_THREADS=1 .oldest/bin/pytest --numprocesses 2 --dist loadfile

benchmarks: .venv/installed-dev
	$(INSTALL) '.[benchmarks]'
	$(BIN)/python -m benchmarks --data "$(DATA)"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[serve]'
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed
