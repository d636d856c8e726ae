# Every target sets up .venv first. For another torch: make TORCH="torch==2.11.0" ...
PYTHON ?= python3
TORCH ?= torch==2.13.0
EXTRAS ?= benchmark,dev
VENV ?= .venv
TESTS ?= not slow and not exhaustive
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: setup lint test test-all test-gpu demo speed

setup: $(VENV)/installed-$(EXTRAS)

$(VENV)/installed-$(EXTRAS): requirements.txt pyproject.toml
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -c "import torch" 2>/dev/null || $(VENV)/bin/pip install -q "$(TORCH)"
	$(VENV)/bin/pip install -q -r requirements.txt ".[$(EXTRAS)]"
	touch $@

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

test: lint
	$(VENV)/bin/pytest -q -rs -n 2 --dist worksteal -m "$(TESTS)"

test-all:
	$(MAKE) test TESTS=

test-gpu: setup
	HF_HUB_OFFLINE=1 $(VENV)/bin/python tools/test_gpu.py

demo: setup
	$(VENV)/bin/python -m benchmark.demo --out $(or $(OUT),runs/demo)

speed: setup
	$(VENV)/bin/python -m benchmark.speed --data $(or $(DATA),$(error give DATA=folder: see docs/benchmarks.md)) --out $(or $(OUT),runs/speed) --updates 5 $(ARGS)
