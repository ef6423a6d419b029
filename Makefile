PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: setup demo test lint bench bench-scale

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/mmbatch demo

test: $(INSTALLED)
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# WORKLOADS is a folder of NAME.yaml jobs with their data. Without it, the demo is timed.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.compare $(WORKLOADS) $(BENCH_FLAGS)
	$(BIN)/python -m benchmarks.step_budget
	$(BIN)/python -m benchmarks.replicas

bench-scale: $(INSTALLED)
	$(BIN)/python -m benchmarks.scale
