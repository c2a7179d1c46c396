PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TORCH_VERSIONS ?= torch==2.7.1 torch==2.9.0 torch==2.13.0 torch
# The newest release that has a torch_npu.
NEWEST_SIMULATED ?= torch==2.14.1
# Each gets the torch above, which on Linux is a CUDA build.
START_PYTHONS ?= python3.11 python3.12
CANNS ?= 8.5 9.0 9.1
# Each is a release of torch, for which CANN 8.5 has a torch_npu.
STACKS ?= 2.7.1 2.9.0
FRAMEWORKS ?= llamafactory swift trl verl
# Installed without their own requirements, which would replace torch. tests/frameworks/ lists those.
RELEASE_llamafactory := llamafactory==0.9.5
RELEASE_swift := ms-swift==4.6.0
RELEASE_trl := trl==1.20.0
RELEASE_verl := verl==0.9.1
JOBS ?= 2
COUNT ?= 200
AGAINST ?= HEAD

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# One thread for each test process, or idle OpenMP threads spin on the others' cores.
TEST_PYTHON := OMP_NUM_THREADS=1 $(BIN)/python
SIMULATE := OMP_NUM_THREADS=1 $(BIN)/ascend-backend simulate
PYTEST := pytest -q -n $(JOBS) --dist worksteal
# These run the Triton text itself. The other device tests run the same kernels as C, which is quicker.
TRITON_TESTS := $(wildcard tests/npu/kernels/test_*triton*.py) tests/simulator/test_simulated_kernels.py
DEVICE_TESTS := tests/npu tests/simulator $(addprefix --ignore=,$(TRITON_TESTS))
# Python 3.12 has no triton-ascend, and so skips those.
IF_TRITON := ! $(BIN)/python -c 'from torch_ascend_backend.simulator import installation; \
	raise SystemExit(not installation.has_compiler())' ||

.PHONY: demo test test-host test-simulated test-slow test-npu test-versions test-final-ir \
	test-frameworks test-engines test-stacks test-on-stack conformance fuzz fuzz-triton fuzz-training bench bench-jobs bench-kernels \
	bench-npu lint simulator diff-kernels test-newest test-start test-starts test-families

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
	$(IF_TRITON) $(SIMULATE) --interpret -m $(PYTEST) $(TRITON_TESTS)

# The sanitizer, Huawei's compiler on every workload, pretrained models and the longest cases.
test-slow: simulator
	$(TEST_PYTHON) -m $(PYTEST) -m slow
	$(SIMULATE) -m $(PYTEST) -m slow $(DEVICE_TESTS)
	$(IF_TRITON) $(SIMULATE) --interpret -m $(PYTEST) -m slow $(TRITON_TESTS)

# The operator, shape and random-program tests, from the final IR of each of Huawei's compilers.
test-final-ir: simulator
	for cann in $(CANNS); do \
		$(SIMULATE) --cann $$cann --final-ir -m $(PYTEST) $(TRITON_TESTS) $(ARGS) || exit 1; \
	done

# Thirty families of transformers under `optimize`, against eager. One process, which writes the table.
test-families: simulator
	FAMILIES_PAGE=docs/models.md $(SIMULATE) -m pytest -q -m slow tests/npu/training/test_families.py $(ARGS)

# Unedited commands of each framework, each in an environment of its own.
test-frameworks: $(addprefix test-framework-,$(FRAMEWORKS))

test-framework-%:
	$(MAKE) .venv-$*/.installed VENV=.venv-$*
	.venv-$*/bin/python -m pip install --quiet "$(TORCH)" pytest -r tests/frameworks/$*.txt
	.venv-$*/bin/python -m pip install --quiet --no-deps $(RELEASE_$*)
	.venv-$*/bin/ascend-backend simulate --setup
	OMP_NUM_THREADS=1 .venv-$*/bin/python -m pytest -qs -m slow tests/frameworks -k $*-

# `optimize` on DDP, FSDP and the real DeepSpeed, over the simulated HCCL.
test-engines:
	$(MAKE) simulator VENV=.venv-engines CANNS=9.1
	.venv-engines/bin/python -m pip install --quiet "$(TORCH)" deepspeed==0.20.4 trl==1.20.0
	OMP_NUM_THREADS=1 .venv-engines/bin/python -m pytest -q -m slow -k engines tests

# The device tests and the fine-tuning recipe on older releases of torch_npu.
test-stacks:
	for torch in $(STACKS); do \
		$(MAKE) test-on-stack TORCH=torch==$$torch VENV=.venv-torch$$torch CANNS=8.5 || exit 1; \
	done

test-on-stack: simulator
	$(SIMULATE) --cann 8.5 -m $(PYTEST) $(DEVICE_TESTS)
	$(SIMULATE) --cann 8.5 -m $(PYTEST) -m slow tests/npu/training/test_recipe.py \
		tests/npu/training/test_launch_counts.py

test-newest:
	$(MAKE) test TORCH=$(NEWEST_SIMULATED) VENV=.venv-newest

# The README's first commands, from a clone, a wheel and a ZIP of the last commit.
test-start: $(VENV)/.with-test
	$(SIMULATE) --setup
	$(TEST_PYTHON) -m pytest -q -m "" tests/commands/test_starts.py

test-starts: test-start
	for python in $(START_PYTHONS); do \
		$(MAKE) test-start PYTHON=$$python TORCH=$(NEWEST_SIMULATED) VENV=.venv-$$python || exit 1; \
	done

conformance: $(VENV)/.with-test
	$(BIN)/python tests/conformance/run.py -j $(JOBS)

# Fresh random programs against eager, each failure shrunk. ARGS may hold --first SEED and --quick.
fuzz: $(VENV)/.with-test
	$(TEST_PYTHON) tests/support/fuzz.py $(COUNT) $(ARGS)

fuzz-triton: simulator
	$(SIMULATE) --interpret tests/support/fuzz.py $(COUNT) --device npu $(ARGS)

# Fresh random training programs against eager, COUNT on each target. ARGS may hold --first SEED.
fuzz-training: simulator
	$(TEST_PYTHON) tests/support/fuzz_training.py $(COUNT) $(ARGS)
	$(SIMULATE) tests/support/fuzz_training.py $(COUNT) --device npu $(ARGS)

# Whether the working tree generates the same code as the commit AGAINST. ARGS may hold --only NAME.
diff-kernels: $(VENV)/.with-test
	$(TEST_PYTHON) tests/support/generated_code.py $(AGAINST) $(ARGS)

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
	$(BIN)/python tests/support/import_cycles.py
	$(BIN)/mypy

# These two use the Python that has the machine's own torch_npu, and replace nothing in it.
test-npu:
	$(PYTHON) -c "import torch, torch_npu; assert torch.npu.is_available(), 'no NPU was found'"
	$(PYTHON) -m pip install --quiet -e . "pytest>=8.4" expecttest transformers peft
	$(PYTHON) -m pytest -q tests/npu

bench-npu:
	$(PYTHON) -m pip install --quiet -e ".[bench]"
	$(PYTHON) benchmarks/bench.py --device npu $(ARGS)
