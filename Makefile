PYTHON ?= python3
BIN := .venv/bin
SERIES := $(BIN)/python -m scripts.series
# Read from the environment, so that the shell never takes a name for a command.
export CHANGE VERSION

.PHONY: dev new save diff discard check check-series export rebase rebase-continue rebase-abort
.PHONY: test test-all test-engines test-vllm test-gpu sweep lint example bench chart learning

dev: .venv/installed
	@$(SERIES) lay-out

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("error: this needs Python 3.14 or newer. Pass PYTHON=python3.14 to make.")'
	$(PYTHON) -m venv .venv

# Laying out comes first: it reports a bad pin or patch in one message, before the long install.
.venv/installed: requirements-dev.txt upstream.txt setup.py pyproject.toml | $(BIN)/python
	@$(SERIES) lay-out
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt --editable .
	@touch $@

new save export: | $(BIN)/python
	@$(SERIES) $@ -- "$$CHANGE"

rebase: | $(BIN)/python
	@$(SERIES) $@ -- "$$VERSION"

diff discard rebase-continue rebase-abort: | $(BIN)/python
	@$(SERIES) $@

check: dev
	@$(SERIES) check

check-series: check
	@$(SERIES) $(ARGS) $@ -- "$$CHANGE"

test: OPTIONS := --without-repeats
test test-all: check
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 $(OPTIONS) $(ARGS)

test-engines: check
	ALL_ENGINES=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/test_engines.py $(ARGS)

test-vllm: check
	@$(BIN)/python -c 'import sys, importlib.util as u; u.find_spec("vllm") or sys.exit("error: install vLLM into .venv first.")'
	$(BIN)/python -m pytest tests/test_real_vllm.py $(ARGS)

sweep: check
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.architectures $(ARGS)

# A machine with a GPU often has its own PyTorch and no index, so this installs nothing.
test-gpu:
	$(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $$(git ls-files --cached --others --exclude-standard '*.py' ':!tests')

example: dev
	$(BIN)/trl grpo --config examples/grpo.yaml $(ARGS)

bench: check
	$(BIN)/python -m benchmarks.compare $(ARGS)

chart: dev
	$(BIN)/python -m benchmarks.chart

learning: check
	$(BIN)/python -m benchmarks.learning $(ARGS)
