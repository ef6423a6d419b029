PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: setup demo test test-gpu lint sweep bench bench-gpu bench-scale

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/mmbatch demo

# Two processes share the cores, so their idle threads must sleep and not spin.
test: $(INSTALLED)
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist worksteal

test-gpu: $(INSTALLED)
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU.")'
	HF_HUB_OFFLINE=1 $(BIN)/pytest tests/gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It rewrites the table of model types in docs/models.md.
sweep: $(INSTALLED)
	$(BIN)/python -m benchmarks.sweep

# WORKLOADS is a folder of NAME.yaml jobs with their data. Without it, the demo is timed.
# VLLM and FASTER_WHISPER are each the Python of an environment that has that peer.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.compare $(WORKLOADS) $(if $(VLLM),--vllm $(VLLM)) \
		$(if $(FASTER_WHISPER),--faster-whisper $(FASTER_WHISPER)) $(BENCH_FLAGS)
	$(BIN)/python -m benchmarks.step_budget
	$(BIN)/python -m benchmarks.replicas

bench-gpu: $(INSTALLED)
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu $(BENCH_FLAGS)

bench-scale: $(INSTALLED)
	$(BIN)/python -m benchmarks.scale $(BENCH_FLAGS)
