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

bench-all: bench $(call needs,bench) .venv/onnx .venv/openvino
	for name in limits serving latency accuracy models sweep pictures; do $(PYTHON) -m benchmarks.$$name || exit; done
	$(PYTHON) -m benchmarks.accelerate --onnx .venv/onnx/bin/python --openvino .venv/openvino/bin/python

# The int8 back ends of sentence-transformers need older libraries. Each gets an environment that
# holds those, and takes the rest from PYTHON's. Text needs no torchvision, whose build may not fit.
onnx = "optimum-onnx[onnxruntime]==0.1.0" sentence-transformers==5.2.0 "datasets<5" "peft<0.19" "accelerate<1.13"
openvino = "sentence-transformers[openvino]"
packages = -c "import sysconfig; print(sysconfig.get_path('purelib'))"

.venv/onnx .venv/openvino: | $(call needs,bench)
	$(PYTHON) -m venv $@
	$(PYTHON) $(packages) > "$$($@/bin/python $(packages))/shared.pth"
	$@/bin/python -m pip install --quiet --constraint constraints.txt $($(@F)) || (rm -r $@; false)
	$@/bin/python -m pip uninstall --quiet --yes torchvision

.venv/%.installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
