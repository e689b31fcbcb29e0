PYTHON ?= python3
VENV ?= .venv
# The torch to install, such as TORCH='torch==2.13.0'. Options for pip may follow it.
TORCH ?= torch
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-gpu lint docs clean

demo: $(VENV)/installed
	@ranks=$$($(BIN)/python -c 'import torch; print(torch.cuda.device_count() or 2)'); set -x; \
	OMP_NUM_THREADS=1 perfd run -- torchrun --standalone --nproc-per-node $$ranks examples/train_gpt.py

test: $(VENV)/installed
	@sh tests/support/get-prometheus.sh $(BIN)
	$(BIN)/pytest --ignore tests/gpu

test-gpu: $(VENV)/installed
	$(BIN)/pytest tests/gpu

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the files that are generated from the code. Review their diff.
docs: $(VENV)/installed
	$(BIN)/python -m perfd.metrics.reference > docs/metrics.md
	$(BIN)/python -m tests.metrics.golden > tests/metrics/golden.prom

clean:
	rm -rf $(VENV) build dist perfd.egg-info

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable '.[dev,torch]'
	touch $@
