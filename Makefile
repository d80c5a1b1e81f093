# Every target sets up what it needs. Only `record` and `sweep` install PyTorch, in an environment of its own.
PYTHON ?= python3
VENV ?= .venv
REFERENCE ?= .venv-reference
# Where PyTorch publishes its CPU builds. The default one for Linux brings several GB of CUDA.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
TORCH := torch==2.13.0
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

.PHONY: demo test test-opencl lint record coverage sweep check-installs clean

demo: $(VENV)/.libraries
	$(BIN)/python examples/ddim_cifar10.py
	@echo "Wrote out.png"

test: $(VENV)/.tools
	$(PYTEST) $(ARGS)

# Needs an OpenCL driver. PoCL will do where there is no GPU.
test-opencl: $(VENV)/.tools
	TORCHLESS_DEVICE=CL $(PYTEST) --device cuda $(ARGS)

lint: $(VENV)/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	TORCHLESS=0 $(BIN)/lint-imports

record: $(REFERENCE)/.extensions
	TORCHLESS=0 $(REFERENCE)/bin/python -m pytest --record $(ARGS)
	TORCHLESS=0 $(REFERENCE)/bin/python -m torchless.porting.pytorch_names

coverage: $(VENV)/.libraries
	$(BIN)/python -m torchless.porting.coverage >docs/coverage.md

# Compares hundreds of tiny models with PyTorch, which takes several minutes.
sweep: $(VENV)/.libraries $(REFERENCE)/.ready
	TORCHLESS=0 $(REFERENCE)/bin/python conformance/sweep.py record $(REFERENCE)/sweep
	$(BIN)/python conformance/sweep.py compare $(REFERENCE)/sweep >docs/libraries.md

check-installs:
	PYTHON=$(PYTHON) .ci/check-installs

clean:
	rm -rf $(VENV) $(REFERENCE) dist out.png

$(VENV)/.libraries: pyproject.toml examples/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q torchless
	$(BIN)/torchless install
	$(BIN)/pip install --quiet --requirement examples/requirements.txt
	touch $@

$(VENV)/.tools: $(VENV)/.libraries tests/requirements.txt
	$(BIN)/pip install --quiet --editable '.[cuda,dev,mpi]' --requirement tests/requirements.txt
	touch $@

# A wheel that pip finds on disk (PIP_FIND_LINKS) saves the download.
$(REFERENCE)/.ready: examples/requirements.txt
	$(PYTHON) -m venv $(REFERENCE)
	$(REFERENCE)/bin/pip install --quiet --no-deps --no-index $(TORCH) 2>/dev/null \
		|| $(REFERENCE)/bin/pip install --quiet --no-deps --index-url $(TORCH_INDEX) $(TORCH)
	$(REFERENCE)/bin/pip install --quiet $(TORCH) pytest pytest-timeout --requirement $<
	touch $@

# PyPI's builds of these are linked against CUDA.
$(REFERENCE)/.extensions: tests/requirements.txt $(REFERENCE)/.ready
	$(REFERENCE)/bin/pip install --quiet --no-deps --index-url $(TORCH_INDEX) --requirement $<
	touch $@
