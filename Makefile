PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test coverage lint bench bench-gpu test-gpu test-cluster test-chaos soak

demo: $(VENV)/has-clearline
	$(BIN)/clearline demo

test: $(VENV)/has-test $(VENV)/has-programs
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

coverage: export CLEARLINE_CHECKOUT = $(CURDIR)
coverage: export PYTHONPATH := $(CURDIR)/actors:$(CURDIR)/tests/support/measured
coverage: $(VENV)/has-test $(VENV)/has-programs
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report $$(find actors -name '*.py')

lint: $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

test-gpu: $(VENV)/has-test
	$(BIN)/pytest tests/gpu $(ARGS)

test-cluster: $(VENV)/has-test
	$(BIN)/pytest -m cluster tests/cluster $(ARGS)

test-chaos: $(VENV)/has-test
	$(BIN)/pytest -m long -s tests/system/test_chaos.py $(ARGS)

soak: $(VENV)/has-test $(VENV)/has-programs
	$(BIN)/pytest -m long -s tests/system/test_soak.py $(ARGS)

bench: $(VENV)/has-bench $(VENV)/has-programs
	$(BIN)/python -m tests.benchmarks $(ARGS)

bench-gpu: $(VENV)/has-bench $(VENV)/has-cuda
	$(BIN)/python -m tests.benchmarks --gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-clearline: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-programs: tests/install-programs | $(BIN)/python
	tests/install-programs $(VENV)/tools
	touch $@

# One for each extra in pyproject.toml.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
