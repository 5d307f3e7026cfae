# Every target sets up what it needs: a virtual environment in .venv, pinned tools, and the native build.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard ptpe_filter/native/*.c ptpe_filter/native/core/*)

.PHONY: demo test lint setup

demo: setup
	$(BIN)/python examples/laser.py

test: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/built

.venv/installed: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@

.venv/built: .venv/installed pyproject.toml setup.py $(NATIVE)
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
