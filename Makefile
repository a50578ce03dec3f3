PYTHON ?= python3
BIN := .venv/bin
ARGS ?= quant=int8_per_channel sparsity=asp
DEVICE ?= cpu
QUICK := $(addprefix tests/,formats kernels methods calibration tasks sparsity/test_prune.py test_checkpoint.py test_spec.py)
# Modules are compiled when they are first imported, and not all when they are installed, which takes minutes.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test quick format lint bench gpu installed

run: .venv/.run
	$(BIN)/python train.py $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal

quick: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal $(QUICK)

format: .venv/.dev
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The main job from a wheel, outside the checkout, on the minimum version of each dependency and with no extras.
installed:
	PYTHON=$(PYTHON) scripts/try_installed.sh

# In the Python at hand, with nothing installed: see docs/limits.md.
gpu:
	$(PYTHON) -m benchmarks.gpu

bench: .venv/.bench
	$(BIN)/python benchmarks/step.py --device $(DEVICE)
	for each in calibration deployed harness integer language_step memory permutation sweep; do $(BIN)/python benchmarks/$$each.py || exit; done
	$(if $(IMAGES),for each in onnxruntime openvino executorch; do $(BIN)/python benchmarks/pretrained.py $(IMAGES) --target $$each || exit; done)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/.run

.venv/.bench: pyproject.toml | $(BIN)/python
	$(INSTALL) '.[bench]'
	touch $@ .venv/.run
