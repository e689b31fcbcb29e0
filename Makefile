# The interpreter for the virtual environment. `lint` and `dashboards` need Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
# The torch to install, such as TORCH='torch==2.13.0'. Options for pip may follow it.
TORCH ?= torch
# Test files that run side by side. Much of their time is spent waiting.
JOBS ?= 3
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# Where `make test-trainers` keeps an environment for each trainer: about 35 GB.
TRAINERS ?= build/trainers
# The latest megatron-core needs Python 3.12 or later.
NEWER_PYTHON ?= python3.12

WEB := tests/grafana/web
CHART := deploy/helm/perfd

.PHONY: demo test test-gpu test-image test-trainers sweep bench bench-findings lint docs \
  dashboards chart-files preview screenshots clean

# A CPU has no datasheet peak, so the demo measures one. A GPU keeps the peak that perfd knows.
DEMO_SCRIPT ?= examples/train_gpt.py
DEMO := PERFD_RUN=demo perfd run --peaks build/cpu.toml -- python $(DEMO_SCRIPT)
demo: $(VENV)/demo-installed
	@printf '\n== Measuring the peak of the CPU\n'
	@mkdir -p build
	perfd calibrate --device cpu --precision fp32 > build/cpu.toml
	@printf '\n== Training a small GPT for about half a minute\n'
	$(DEMO)
	@printf '%s\n' '' \
	  '== Next: add loader workers, and compare the two runs' \
	  '  source $(VENV)/bin/activate' \
	  '  $(DEMO) --workers 2' \
	  '  perfd compare demo demo' \
	  'Then try your own script: see docs/getting-started.md.'

# Every test that needs no GPU, container engine or environment of its own. Some need a package
# index, or programs that .ci/run lists. If Prometheus is missing, apt unpacks it into $(VENV).
test: $(VENV)/installed $(if $(shell command -v npm),$(WEB)/node_modules/.package-lock.json)
	@sh tests/support/get-prometheus.sh $(BIN)
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile \
	  --ignore tests/gpu --ignore tests/image --ignore tests/trainers

test-gpu: $(VENV)/installed
	$(BIN)/pytest tests/gpu

# ENGINE is the container engine's command. By default, it is the first of docker and podman that
# answers. BASE is the base image. BUILD_FLAGS and RUN_FLAGS go to the engine's `build` and `run`.
test-image: $(VENV)/installed
	$(BIN)/pytest tests/image

ENVIRONMENTS := $(basename $(notdir $(wildcard tests/trainers/requirements/*.txt)))
test-trainers: $(VENV)/installed $(ENVIRONMENTS:%=$(TRAINERS)/%/installed)
	TRAINERS=$(abspath $(TRAINERS)) $(BIN)/pytest tests/trainers

# About half an hour. `python -m tests.sweep t5 vit` checks only those types.
sweep: $(VENV)/installed
	$(BIN)/python -m tests.sweep

# Every benchmark runs, and the status says whether any has missed a target.
# BENCHMARKS='client daemon' picks some. They need Linux, gcc and Pushgateway.
BENCHMARKS ?= training_step client daemon growth fleet flops_batch trainer_callback plain_loop \
  phases
bench: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[bench]'
	@sh tests/support/get-prometheus.sh $(BIN)
	@command -v prometheus-pushgateway >/dev/null || \
	  { echo 'make bench needs Pushgateway: apt-get install prometheus-pushgateway'; exit 1; }
	@status=0; for each in $(BENCHMARKS); do \
	  $(BIN)/python -m benchmarks.$$each || status=1; done; exit $$status

# About 55 CPU-minutes.
bench-findings: $(VENV)/installed
	$(BIN)/python -m benchmarks.findings

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the files that are generated from the code. Review their diff.
docs: $(VENV)/installed
	$(BIN)/python -m perfd.metrics.reference > docs/metrics.md
	$(BIN)/python -m tests.metrics.golden > tests/metrics/golden.prom
	$(BIN)/python -m tests.flops.published > docs/published.md

dashboards: $(VENV)/installed
	$(BIN)/python -m tools.rules > grafana/rules/perfd.yaml
	$(BIN)/python -m tools.dashboards grafana
	$(MAKE) chart-files

# The chart holds copies and not a link, so that it also works where it is copied to.
chart-files:
	rm -rf $(CHART)/grafana
	mkdir $(CHART)/grafana
	cp -R grafana/dashboards grafana/dashboards-with-rules grafana/rules $(CHART)/grafana

# The pictures of the dashboards. It needs npm and Chromium.
preview: dashboards
	@sh tests/support/get-prometheus.sh $(BIN)
	cd $(WEB) && npm install --no-audit --no-fund
	$(BIN)/python -m tests.grafana.preview build/preview
	cp build/preview/fleet.png build/preview/run.png docs/images

# The pictures of the page and of `perfd top`. It needs Chromium.
screenshots: $(VENV)/installed
	$(BIN)/python -m tests.cli.screenshots docs/images

clean:
	rm -rf $(VENV) $(WEB)/node_modules build dist perfd.egg-info

$(WEB)/node_modules/.package-lock.json: $(WEB)/package-lock.json
	cd $(WEB) && npm ci --omit=dev --ignore-scripts --no-audit --no-fund
	touch $@

$(TRAINERS)/%/installed: tests/trainers/requirements/%.txt
	$(if $(filter megatron,$*),$(NEWER_PYTHON),$(PYTHON)) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

$(VENV)/demo-installed: pyproject.toml
	@printf '== Installing PyTorch in $(VENV). With CUDA, it is several GB\n'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(TORCH)
	@printf '\n== Installing perfd\n'
	$(BIN)/pip install --editable '.[torch]'
	@touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable '.[dev,torch]'
	touch $@ $(VENV)/demo-installed
