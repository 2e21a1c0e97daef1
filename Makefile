PYTHON ?= python3
IMAGES ?= $(or $(HVDTRAIN_IMAGENET_SAMPLE),../shared/imagenet-sample)/val
VENV := .venv
PYTEST := $(VENV)/bin/pytest --numprocesses 2 --dist loadgroup --max-worker-restart 0
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: setup demo test test-all test-fast lint docs install-check bench gpu-kit gpu-check

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml constraints.txt $(wildcard hvdtrain/install/*.py)
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(VENV)/bin/hvdtrain install-horovod
	touch $@

demo: setup
	$(VENV)/bin/horovodrun -np 2 python -m hvdtrain

test: setup
	$(PYTEST) --no-loadscope-reorder -m "not extended"

test-all: test
	$(PYTEST) --no-loadscope-reorder -m extended

test-fast: setup
	$(PYTEST) -m "not launch and not extended"

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: setup
	$(VENV)/bin/python -m hvdtrain.config.reference > docs/settings.md

install-check: setup
	PYTHON="$(PYTHON)" scripts/install-from-scratch.sh wheel
	scripts/install-on-node.sh

bench: setup
	$(VENV)/bin/python -m benchmarks.training "$(IMAGES)" $(BENCH)

gpu-kit: setup
	benchmarks/gpu-check.sh kit

gpu-check:
	PYTHON="$(PYTHON)" benchmarks/gpu-check.sh check "$(IMAGES)"
