# Every target sets up what it needs. Those that compare with PyTorch install it in an environment of its own.
PYTHON ?= python3
VENV ?= .venv
REFERENCE ?= .venv-reference
NEWEST_PYTHON ?= python3.15
NEWEST := .venv-newest
LOWEST := .venv-lowest
# Where PyTorch publishes its CPU builds. The default one for Linux brings several GB of CUDA.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
TORCH := torch==2.13.0
SCHEMAS := torchless/core/dispatch/aten_schemas.txt
BIN := $(VENV)/bin
PICTURE := $(VENV)/picture.npy
ARM_TESTS := tests/ops/test_quantised_products.py::test_bytes_in_panels tests/ops/test_products.py::test_half_precision_in_tiles
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

.PHONY: demo test test-opencl test-variants test-newest-python lint record coverage sweep opinfo fuzz conformance-slice check-installs clean
.PHONY: test-rusticl test-intel test-amd-emulator test-lowest test-lowest-slice check-releases check-frozen
.PHONY: test-wine picture-wine test-arm
.PHONY: applications check-kernels oclgrind check-cublas gpu-figures check-ranks check-nodes benchmark-ranks

demo: $(VENV)/.libraries
	$(BIN)/python examples/ddim_cifar10.py
	@echo "Wrote out.png"

test: $(VENV)/.tools
	$(PYTEST) $(ARGS)

# The same tests of ops, with each call run as a variant.
test-variants: $(VENV)/.tools
	$(PYTEST) --variants tests/ops tests/nn tests/autograd tests/tensor $(ARGS)

# Needs an OpenCL driver. PoCL will do where there is no GPU.
test-opencl: $(VENV)/.tools
	TORCHLESS_DEVICE=CL $(PYTEST) --device cuda $(ARGS)

# The op tests and a tiny pipeline on two more OpenCL drivers, which are unpacked in .venv-opencl.
test-rusticl test-intel: test-%: $(VENV)/.tools
	.ci/with-opencl $* $(PYTEST) --device cuda tests/ops tests/engine/test_opencl.py $(ARGS)

# Needs clang, and TINYGRAD_SOURCE as docs/contributing.md describes.
test-amd-emulator: $(VENV)/.tools
	$(if $(TINYGRAD_SOURCE),,$(error Set TINYGRAD_SOURCE to the folder with tinygrad's emulator))
	$(BIN)/python -m pytest tests/engine/test_amd.py $(ARGS)

# A Windows Python under Wine, in .venv-wine. It is slow to start, so the tests get more time.
test-wine: picture-wine
	UV=$(abspath $(BIN)/uv) .ci/wine-python -m pytest --timeout 900 $(ARGS)

picture-wine: $(PICTURE)
	UV=$(abspath $(BIN)/uv) .ci/wine-python tests/executors/same_picture.py --device cpu --expect $<

# An Arm Python under qemu, in .venv-arm. QEMU_CPU is max, which has the int8 and bfloat16 instructions, or cortex-a72.
test-arm: $(PICTURE)
	UV=$(abspath $(BIN)/uv) .ci/arm-python tests/executors/same_picture.py --device cpu --expect $<
	UV=$(abspath $(BIN)/uv) .ci/arm-python -m pytest --timeout 900 $(or $(ARGS),$(ARM_TESTS))

$(PICTURE): $(VENV)/.tools tests/executors/same_picture.py
	$(BIN)/python tests/executors/same_picture.py --device cpu --save $@

# torch.compile reads bytecode, which changes with every Python.
test-newest-python: $(NEWEST)/.ready
	$(NEWEST)/bin/python -m pytest tests/capture $(ARGS)

# The lowest versions that we declare. Today's Hugging Face libraries reject them, so their tests are left out.
test-lowest: $(LOWEST)/.ready
	$(LOWEST)/bin/python -m pytest --numprocesses auto --maxprocesses 4 \
		--ignore tests/training/test_training.py --ignore tests/tools $(ARGS)

test-lowest-slice: $(LOWEST)/.ready
	$(LOWEST)/bin/python -m pytest $(patsubst %,tests/tensor/test_%.py,numpy_releases sharing serialization) \
		tests/engine/test_blas.py tests/engine/test_instruction_sets.py::test_the_installed_llvm_compiles_the_widest_kernels \
		tests/extensions $(ARGS)

check-releases: $(VENV)/.tools
	.ci/check-releases $(BIN)/python $(ARGS)

check-frozen:
	PYTHON=$(PYTHON) .ci/check-frozen

lint: $(VENV)/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	TORCHLESS=0 $(BIN)/lint-imports

record: $(VENV)/.libraries $(REFERENCE)/.extensions
	TORCHLESS=0 $(REFERENCE)/bin/python -m pytest --record $(ARGS)
	TORCHLESS=0 $(REFERENCE)/bin/python tools/list_pytorch_names.py
	TORCHLESS=0 $(REFERENCE)/bin/python tools/record_inventory.py
	$(BIN)/torchless run tools/aten_schemas.py | TORCHLESS=0 $(REFERENCE)/bin/python tools/aten_schemas.py $(SCHEMAS)

coverage: $(VENV)/.libraries
	$(BIN)/python tools/coverage_page.py >docs/coverage.md

# Compares hundreds of tiny models with PyTorch, which takes several minutes.
sweep: $(VENV)/.libraries $(REFERENCE)/.ready
	TORCHLESS=0 $(REFERENCE)/bin/python conformance/sweep.py record $(REFERENCE)/sweep
	$(BIN)/python conformance/sweep.py compare $(REFERENCE)/sweep >docs/libraries.md

# Replays PyTorch's own samples of its ops. RECORD and ARGS go to record.py and replay.py.
opinfo: $(VENV)/.libraries $(REFERENCE)/.torch
	rm -rf $(REFERENCE)/opinfo
	TORCHLESS=0 $(REFERENCE)/bin/python conformance/opinfo/record.py $(REFERENCE)/opinfo $(RECORD)
	$(BIN)/python conformance/opinfo/replay.py $(REFERENCE)/opinfo $(ARGS)

# Installs, imports and runs packages that depend on torch. A job is compared if REFERENCE has what it needs.
applications: $(VENV)/.tools $(REFERENCE)/.torch
	-$(MAKE) $(REFERENCE)/.extensions
	$(BIN)/python conformance/applications/applications.py $(REFERENCE)/bin/python $(VENV)/applications $(ARGS)

fuzz: $(VENV)/.libraries $(REFERENCE)/.torch
	$(BIN)/python conformance/fuzz/fuzz.py $(REFERENCE)/bin/python $(ARGS)

conformance-slice: $(VENV)/.libraries $(REFERENCE)/.torch
	$(MAKE) opinfo RECORD='--share 0.04 --samples 2' ARGS='--jobs 2 --modes forward,grad,errors,jvp,vmap --strict'
	$(MAKE) fuzz ARGS='--count 10'
	$(MAKE) fuzz ARGS='--count 10 --compile'

# Four ranks, the libraries, and checkpoints to and from PyTorch, which takes several minutes.
check-ranks: $(VENV)/.tools $(REFERENCE)/.ready
	REFERENCE_PYTHON=$(REFERENCE)/bin/python $(BIN)/python -m pytest tests/distributed/check_ranks.py $(ARGS)

# Two torchrun nodes, each in a network namespace. Needs Linux, unshare and iproute2.
check-nodes: $(VENV)/.tools
	tests/distributed/two-nodes $(BIN)/python

benchmark-ranks: $(VENV)/.tools $(REFERENCE)/.ready
	$(BIN)/python benchmarks/ranks.py --reference $(REFERENCE)/bin/python

# Every GPU kernel under Oclgrind's race detector, and through NVIDIA's and AMD's compilers. Needs oclgrind.
check-kernels: oclgrind compile-sm_90 compile-gfx1100

oclgrind: $(VENV)/.tools
	$(BIN)/python tests/executors/on_oclgrind.py

# The cases of attention that come closest to spilling. HEADS=head compiles them all, which takes minutes.
HEADS ?= 'k16, head 128, causal' 'k8, head 128, causal' 'ma, head 160, packed' '64x32, RDNA 3 wmma, head 128, packed'
compile-%: $(VENV)/.tools
	$(BIN)/python tests/executors/compile_only.py $*
	$(BIN)/python tests/executors/compile_only.py $* $(HEADS)

# Our calls of cuBLASLt against its header and the library, which is a large download. Needs g++.
check-cublas: $(VENV)/.tools
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/cublas nvidia-cublas nvidia-cuda-crt nvidia-cuda-cccl
	PYTHONPATH=$(VENV)/cublas $(BIN)/python tests/executors/real_cublas.py

# Static figures of the GPU's kernels at full size, against their limits. ARGS are words that choose among the figures.
CARDS ?= h100 gfx1100
gpu-figures: $(VENV)/.tools
	@status=0; for card in $(CARDS); do echo $$card; \
		$(BIN)/python benchmarks/gpu/figures.py $$card $(ARGS) || status=1; done; exit $$status

check-installs:
	PYTHON=$(PYTHON) .ci/check-installs

clean:
	rm -rf $(VENV) $(LOWEST) $(REFERENCE) $(NEWEST) .venv-wine .venv-arm dist out.png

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

$(NEWEST)/.ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --editable . pytest pytest-timeout
	touch $@

$(LOWEST)/.ready: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet --no-compile --editable '.[mpi]' pytest pytest-timeout pytest-xdist pillow \
		$$(sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\(.*\)",.*/\1==\2/p' $<)
	$(LOWEST)/bin/torchless install
	$(LOWEST)/bin/pip install --quiet --no-compile torchvision==0.16.0 torchaudio==2.1.0
	touch $@

# A wheel that pip finds on disk (PIP_FIND_LINKS) saves the download.
$(REFERENCE)/.torch:
	$(PYTHON) -m venv $(REFERENCE)
	$(REFERENCE)/bin/pip install --quiet --no-deps --no-index $(TORCH) 2>/dev/null \
		|| $(REFERENCE)/bin/pip install --quiet --no-deps --index-url $(TORCH_INDEX) $(TORCH)
	$(REFERENCE)/bin/pip install --quiet $(TORCH) numpy expecttest
	touch $@

$(REFERENCE)/.ready: examples/requirements.txt $(REFERENCE)/.torch
	$(REFERENCE)/bin/pip install --quiet $(TORCH) pytest pytest-timeout --requirement $<
	touch $@

# PyPI's torchaudio, torchcodec and torchvision are linked against CUDA. torchcodec needs FFmpeg's libraries.
$(REFERENCE)/.extensions: tests/requirements.txt $(REFERENCE)/.ready
	$(REFERENCE)/bin/pip install --quiet --no-deps --index-url $(TORCH_INDEX) $$(grep -E '^torch(audio|codec|vision)' $<)
	$(REFERENCE)/bin/pip install --quiet $(TORCH) --requirement $<
	touch $@
