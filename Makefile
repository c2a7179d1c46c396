PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TORCH_VERSIONS ?= torch==2.7.1 torch==2.9.0 torch==2.13.0 torch
CANNS ?= 8.5 9.0 9.1
# Each is a release of torch, for which CANN 8.5 has a torch_npu.
STACKS ?= 2.7.1 2.9.0
JOBS ?= 2
COUNT ?= 200

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# One thread for each test process, or idle OpenMP threads spin on the others' cores.
TEST_PYTHON := OMP_NUM_THREADS=1 $(BIN)/python
SIMULATE := OMP_NUM_THREADS=1 $(BIN)/ascend-backend simulate
PYTEST := pytest -q -n $(JOBS) --dist worksteal
# These run the Triton text itself. The other device tests run the same kernels as C, which is quicker.
TRITON_TESTS := $(wildcard tests/npu/kernels/test_*triton*.py) tests/simulator/test_simulated_kernels.py
DEVICE_TESTS := tests/npu tests/simulator $(addprefix --ignore=,$(TRITON_TESTS))

.PHONY: demo test test-host test-simulated test-slow test-npu test-versions test-final-ir \
	test-stacks test-on-stack conformance fuzz fuzz-triton bench bench-jobs bench-kernels \
	bench-npu lint simulator

$(VENV)/.installed: pyproject.toml
	@echo "Installing into $(VENV) ..."
	$(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)" "numpy<2.4"
	$(PIP) -e .
	touch $@

$(VENV)/.with-%: $(VENV)/.installed
	$(PIP) -e ".[$*]"
	touch $@

.PRECIOUS: $(VENV)/.with-%

demo: $(VENV)/.with-examples
	$(BIN)/python examples/demo.py

test: simulator test-host test-simulated

test-host: $(VENV)/.with-test
	$(TEST_PYTHON) -m $(PYTEST)

simulator: $(VENV)/.with-test
	for cann in $(CANNS); do $(SIMULATE) --setup --cann $$cann || exit 1; done

test-simulated: simulator
	$(SIMULATE) -m $(PYTEST) $(DEVICE_TESTS)
	$(SIMULATE) --interpret -m $(PYTEST) $(TRITON_TESTS)

# The sanitizer, Huawei's compiler on every workload, pretrained models and the longest cases.
test-slow: simulator
	$(TEST_PYTHON) -m $(PYTEST) -m slow
	$(SIMULATE) -m $(PYTEST) -m slow $(DEVICE_TESTS)
	$(SIMULATE) --interpret -m $(PYTEST) -m slow $(TRITON_TESTS)

# The operator, shape and random-program tests, from the last IR of each of Huawei's compilers.
test-final-ir: simulator
	for cann in $(CANNS); do \
		$(SIMULATE) --cann $$cann --final-ir -m $(PYTEST) $(TRITON_TESTS) $(ARGS) || exit 1; \
	done

# The device tests and the fine-tuning recipe on older releases of torch_npu.
test-stacks:
	for torch in $(STACKS); do \
		$(MAKE) test-on-stack TORCH=torch==$$torch VENV=.venv-torch$$torch CANNS=8.5 || exit 1; \
	done

test-on-stack: simulator
	$(SIMULATE) --cann 8.5 -m $(PYTEST) $(DEVICE_TESTS)
	$(SIMULATE) --cann 8.5 -m $(PYTEST) -m slow tests/npu/training/test_recipe.py \
		tests/npu/training/test_launch_counts.py

conformance: $(VENV)/.with-test
	$(BIN)/python tests/conformance/run.py -j $(JOBS)

# Fresh random programs against eager, each failure shrunk. ARGS may hold --first SEED and --quick.
fuzz: $(VENV)/.with-test
	$(TEST_PYTHON) tests/support/fuzz.py $(COUNT) $(ARGS)

fuzz-triton: simulator
	$(SIMULATE) --interpret tests/support/fuzz.py $(COUNT) --device npu $(ARGS)

test-versions:
	for torch in $(TORCH_VERSIONS); do \
		$(MAKE) test-host TORCH=$$torch VENV=.venv-$$(echo $$torch | tr -d =) || exit 1; \
	done

bench: $(VENV)/.with-bench
	$(BIN)/python benchmarks/bench.py $(ARGS)

# Counts, under the simulator: three full-size jobs in eager, patched by hand and compiled.
bench-jobs: simulator
	$(BIN)/python benchmarks/npu_jobs.py $(ARGS)

# Bytes, cores and modelled cycles from Huawei's compiler, beside Liger-Kernel's Ascend kernels.
bench-kernels: simulator
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/liger liger-kernel==0.8.7
	PYTHONPATH=$(VENV)/liger $(SIMULATE) --no-values benchmarks/bench_kernels.py $(ARGS)

lint: $(VENV)/.with-lint $(VENV)/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# These two use the Python that has the machine's own torch_npu, and replace nothing in it.
test-npu:
	$(PYTHON) -c "import torch, torch_npu; assert torch.npu.is_available(), 'no NPU was found'"
	$(PYTHON) -m pip install --quiet -e . pytest expecttest transformers peft
	$(PYTHON) -m pytest -q tests/npu

bench-npu:
	$(PYTHON) -m pip install --quiet -e ".[bench]"
	$(PYTHON) benchmarks/bench.py --device npu $(ARGS)
