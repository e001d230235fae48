# Every target makes the virtual environment first. TORCH names another torch, as in TORCH=torch==2.13.0.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
BIN := $(VENV)/bin

.PHONY: demo test lint bench gpu-check install

demo: install
	$(BIN)/etreplay traces/gpt2

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks

# Installs nothing, so that it works offline: without the environment it uses PYTHON as it is.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check --out out/gpu-check

# The stamp holds what was asked for, so that another TORCH or a changed pyproject.toml installs again.
WANTED := $(TORCH) $(shell cksum < pyproject.toml)
install:
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@test "$$(cat $(VENV)/installed 2>/dev/null)" = '$(WANTED)' || { \
		$(BIN)/python -m pip install '$(TORCH)' && \
		$(BIN)/python -m pip install -e '.[dev]' && \
		echo '$(WANTED)' > $(VENV)/installed; }
