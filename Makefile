# Each target sets up what it needs in $(VENV): the environment, the dependencies and the engine.
PYTHON ?= python3
PYTHONS ?= $(PYTHON)
VENV ?= .venv
TORCH ?= torch==2.13.0
THIN ?= 1

BIN := $(VENV)/bin
CPP := $(shell find cpp -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
EMULATOR := $(wildcard tests/support/emulator/*.cpp tests/support/emulator/*.h)
SOURCES := $(sort $(filter %.cpp %.cu,$(CPP) $(EMULATOR)))
APART := $(filter cpp/cpu/simd/% tests/%,$(SOURCES))
FOLDERS := $(sort $(dir $(filter-out $(APART),$(SOURCES))))
EXTRAS := $(addprefix $(VENV)/.extra-,recipes examples hf export test)

# One thread for each worker; the tests that are about threads ask for more.
WORKERS := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive PYTEST_ADDOPTS='-n auto --maxprocesses 8 --dist loadfile'
ARM := $(CURDIR)/build/arm
ARM_TESTS := tests/engine/test_threads.py tests/engine/test_kernels.py tests/losses/test_torch_ctc.py \
	tests/losses/transducers/test_transducer_values.py
SANITIZED := $(abspath $(shell grep -rl --include='test_*.py' mark.sanitized tests))

.PHONY: test demo bench lint lint-python lint-cpp sanitize gpu-check setup clean
.PHONY: wheels wheel-check wheel-test arm-test toolkit-check

test: $(EXTRAS)
	$(WORKERS) $(BIN)/python -m pytest $(ARGS)

demo: $(VENV)/.extra-recipes
	$(BIN)/asrloss demo $(ARGS)

bench: $(VENV)/.built
	$(BIN)/python -m benchmarks $(ARGS)

lint: lint-python lint-cpp

lint-python: $(VENV)/.extra-recipes $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Each line that xargs reads is one unit, as in setup.py.
lint-cpp: $(VENV)/.extra-lint
	$(BIN)/clang-format --dry-run --Werror $(CPP) $(EMULATOR)
	printf '%s\n' $(foreach f,$(FOLDERS),'$(wildcard $(f)*.cpp $(f)*.cu)') $(APART) | \
		BIN=$(BIN) xargs -P 2 -L 1 bash .ci/tidy

sanitize: $(VENV)/.extra-test
	$(WORKERS) PYTHON=$(abspath $(BIN))/python bash .ci/sanitize $(SANITIZED) --thin $(THIN) $(ARGS)

wheels: build/tools/.installed
	bash .ci/wheels $(PYTHONS)

wheel-check: wheels $(VENV)/.created
	PYTHON=$(PYTHON) DEVELOPMENT=$(abspath $(VENV)) bash .ci/wheel-check $(ARGS)

wheel-test: wheels
	$(WORKERS) PYTHON=$(PYTHON) TORCH='$(TORCH)' bash .ci/wheel-test $(ARGS)

# This torch is PyPI's last for Arm without CUDA.
arm-test: $(ARM)/bin/python-qemu
	$(MAKE) wheel-test PYTHON=$< TORCH=torch==2.9.1 ARGS='--backends baseline $(or $(ARGS),$(ARM_TESTS))'

toolkit-check: $(VENV)/.built build/tools/.installed
	OMP_NUM_THREADS=1 PYTHON=$(BIN)/python bash .ci/toolkit-check $(ARGS)

# This one uses $(PYTHON) as it is, and installs nothing.
gpu-check:
	PYTHON=$(PYTHON) bash .ci/gpu-check $(ARGS)

setup: $(EXTRAS) $(VENV)/.extra-lint

clean:
	rm -rf build dist *.egg-info asrloss/engine/*.so $(VENV)/.built

build/tools/.installed:
	python3 -m venv build/tools
	build/tools/bin/python -m pip install --quiet 'auditwheel>=6.4' patchelf uv
	touch $@

$(ARM)/bin/python-qemu:
	bash .ci/arm-python $(ARM)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	touch $@

$(VENV)/.built: $(VENV)/.created pyproject.toml setup.py $(CPP)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Asking for the installed package by name adds an extra without compiling the engine again.
$(VENV)/.extra-%: $(VENV)/.built
	$(BIN)/python -m pip install --quiet 'asrloss[$*]'
	touch $@
