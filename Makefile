# Each target sets up what it needs in $(VENV): the environment, the dependencies and the engine.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
CPP := $(shell find cpp -name '*.cpp' -o -name '*.h')

.PHONY: test demo bench lint wheel-check clean

test: $(VENV)/.built $(VENV)/.extra-recipes $(VENV)/.extra-test
	$(BIN)/python -m pytest $(ARGS)

demo: $(VENV)/.built $(VENV)/.extra-recipes
	$(BIN)/asrloss demo $(ARGS)

bench: $(VENV)/.built
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.extra-recipes $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	printf '%s\n' $(filter %.cpp,$(CPP)) | xargs -P 2 -I '{}' $(BIN)/clang-tidy --quiet '{}' -- \
		-std=c++17 -Wall -Wextra -Wno-deprecated-declarations -Icpp \
		$$($(BIN)/python -m pybind11 --includes | sed 's/-I/-isystem /g')

wheel-check:
	PYTHON=$(PYTHON) bash .ci/wheel-check $(ARGS)

clean:
	rm -rf build dist *.egg-info asrloss/engine/*.so $(VENV)/.built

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
