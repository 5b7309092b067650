PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt

# The extra that gpu-check installs: jetpack, rtx or tensorrt. A Jetson uses the system's TensorRT.
GPU ?= $(if $(wildcard /etc/nv_tegra_release),jetpack,rtx)
SYSTEM_PACKAGES := $(if $(filter jetpack,$(GPU)),--system-site-packages)
COMMA := ,

.PHONY: demo test-fast test lint bench gpu-check

demo: .venv/base
	$(BIN)/flawd demo

# No torch, browser, daemon fixture or training: see tests/tiers.py.
test-fast: .venv/fast
	$(BIN)/pytest --fast -n 2 --dist loadfile

# Three workers on two cores, because tests spend part of their time waiting for daemons.
test: .venv/all
	$(BIN)/python -m compileall -q flawd edge calib export testkit
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

lint: .venv/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python -m bench.peers

# Check for a GPU before installing several GB of packages.
gpu-check: .venv/base
	$(BIN)/python -m bench.gpu_check --find-gpu
	$(MAKE) .venv-$(GPU)/gpu-ready
	.venv-$(GPU)/bin/python -m bench.gpu_check

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable .
	touch $@

.venv/fast: .venv/base
	$(BIN)/python $(INSTALL) hypothesis pillow pytest pytest-timeout pytest-xdist
	touch $@

.venv/all: .venv/base
	$(BIN)/python $(INSTALL) --editable ".[export,test]"
	touch $@

# Ultralytics is AGPL, so the comparison models have a separate environment.
.venv-bench/ready: pyproject.toml constraints.txt bench/peers.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(INSTALL) --editable ".[export$(if $(wildcard /dev/nvidia0),$(COMMA)rtx)]" --requirement bench/peers.txt
	touch $@

# PyCUDA has no wheel, and its build locates the CUDA toolkit through nvcc.
.venv-$(GPU)/gpu-ready: pyproject.toml constraints.txt bench/peers.txt
	$(PYTHON) -m venv $(SYSTEM_PACKAGES) $(@D)
	PATH="$$PATH:/usr/local/cuda/bin" $(@D)/bin/python $(INSTALL) --editable ".[export,$(GPU)]" \
		pytest pytest-timeout hypothesis $$(grep ^ultralytics bench/peers.txt)
	touch $@
