# Every target but gpu-check makes its environment first. TORCH names another torch, as in TORCH=torch==2.13.0.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
BIN := $(VENV)/bin

# The null GPU stands in for CUDA 13, so it has an environment of its own with a torch that is built for that.
CUDA_VENV ?= .venv-cuda
CUDA_TORCH ?= torch==2.14.1
NULL_GPU := NULL_GPU_COUNT=8 tests/null_gpu/run $(CUDA_VENV)/bin/python

OUT ?= out/gpu-check

.PHONY: proto docs demo test test-cuda lint bench bench-cuda gpu-check install install-cuda

demo: install
	$(BIN)/etreplay record -o out/demo --iters 20 -- $(BIN)/python examples/small_gpt.py
	$(BIN)/etreplay out/demo

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile

# The CUDA tests on the null GPU, then a part of gpu-check. bench-cuda has the other models. The tests mostly
# sleep through their kernels, so three run at once.
test-cuda: install-cuda
	$(NULL_GPU) -m pytest -n 3 --dist loadfile -m 'not real_values' tests/cuda tests/null_gpu
	$(NULL_GPU) -m benchmarks.gpu_check --out out/null-gpu-check --seconds 1500 \
		--part first/sample values/packed compiled/captured_step

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m docs.generate

proto: install
	$(BIN)/python -m pip install grpcio-tools
	$(BIN)/python -m grpc_tools.protoc -I etreplay/trace/chakra -o etreplay/trace/chakra/chakra.binpb chakra.proto

bench: install
	$(BIN)/python -m pip install -e '.[bench]'
	$(BIN)/python -m benchmarks

bench-cuda: install-cuda
	$(NULL_GPU) -m benchmarks.loops
	$(NULL_GPU) -m benchmarks.compiled
	$(NULL_GPU) -m benchmarks.compiled.watching
	NULL_GPU_KERNEL_US=5000 $(NULL_GPU) -m benchmarks.gpu_check --out out/null-gpu --part eager
	$(NULL_GPU) -m benchmarks.overhead cuda
	$(NULL_GPU) -m benchmarks.fidelity kernels
	$(NULL_GPU) -m benchmarks.speed_ups cuda-graph
	$(NULL_GPU) -m benchmarks.profiles.public
	$(NULL_GPU) -m benchmarks.timeline.what_ifs
	$(NULL_GPU) -m benchmarks.timeline.late_ranks --device cuda
	$(NULL_GPU) -m benchmarks.comparing.causes
	$(NULL_GPU) -m benchmarks.held.ranks
	$(NULL_GPU) -m benchmarks.scrubbing --device cuda
	$(NULL_GPU) -m benchmarks.resize shapes --device cuda
	$(NULL_GPU) -m benchmarks.resize step --device cuda
	$(NULL_GPU) -m benchmarks.resize fit --device cuda
	$(NULL_GPU) -m benchmarks.gpu_check --out out/null-gpu-modes --seconds 1500 --part modes

# Installs nothing, so that it works offline: without the environment it uses PYTHON as it is.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check --out '$(OUT)' $(if $(PART),--part $(PART))

install-cuda:
	@$(MAKE) --no-print-directory install VENV='$(CUDA_VENV)' TORCH='$(CUDA_TORCH)'

# The stamp holds what was asked for, so that another TORCH or a changed pyproject.toml installs again.
WANTED := $(TORCH) $(shell cksum < pyproject.toml)
install:
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@test "$$(cat $(VENV)/installed 2>/dev/null)" = '$(WANTED)' || { \
		$(BIN)/python -m pip install '$(TORCH)' && \
		$(BIN)/python -m pip install -e '.[dev]' && \
		echo '$(WANTED)' > $(VENV)/installed; }
