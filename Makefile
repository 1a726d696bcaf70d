# Each target sets up .venv first. To use an environment that is already there, as on a GPU
# machine, name its interpreter: make test PYTHON=python3
PYTHON ?= .venv/bin/python
export PYTHONPATH := src
needs = $(if $(filter .venv/bin/python,$(PYTHON)),.venv/$(1).installed)

.PHONY: demo test test-models test-install lint bench bench-all

demo: $(call needs,demo)
	$(PYTHON) -m examples.demo

test: $(call needs,dev)
	$(PYTHON) -m pytest

test-models: $(call needs,dev)
	$(PYTHON) -m pytest -m models

test-install: $(call needs,dev)
	$(PYTHON) -m pytest -m install

lint: $(call needs,dev)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: $(call needs,dev)
	$(PYTHON) -m benchmarks.speed

bench-all: bench $(call needs,bench)
	for name in limits serving latency accuracy models sweep pictures; do $(PYTHON) -m benchmarks.$$name || exit; done

.venv/%.installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
