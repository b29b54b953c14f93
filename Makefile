PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARCH ?= sm_90

PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal --benchmark-disable
FOR_TESTS := $(VENV)/has-vision,text,test,cuda,distributed
HAS_DRIVER := $(shell $(PYTHON) -c 'import ctypes; ctypes.CDLL("libcuda.so.1"); print("yes")' 2>/dev/null)

# These want every core to themselves, and print their figures.
ALONE := tests/peers/test_resnet.py tests/peers/test_gpt2.py
# This forks a thousand times, which crawls in a worker that has grown large.
ALONE += tests/vm/remat/test_random_programs.py
KIT := build/gpu-kit.tar.xz
GPU_COMMANDS := check bench tune
GPU_TARGETS := $(addprefix gpu-,$(GPU_COMMANDS))

.PHONY: train test test-peers test-full lint docs bench bench-quick gpu-kit gpu-rehearse $(GPU_TARGETS)

train: $(VENV)/has-vision $(if $(HAS_DRIVER),$(VENV)/has-cuda)
	$(BIN)/python examples/resnet50.py $(ARGS)

# On Linux the cuda extra is installed, so tests that were skipped for want of it would pass for a success.
test: $(FOR_TESTS)
ifeq ($(shell uname),Linux)
	@$(BIN)/python -c "import numba_cuda, cuda.bindings.driver" \
		|| { echo "The cuda extra is missing from $(VENV). Delete that folder, and run make again." >&2; exit 1; }
endif
	$(PYTEST) -m "not slow" --ignore tests/peers $(ARGS)

test-peers: $(FOR_TESTS) $(VENV)/has-peers
	$(PYTEST) -m "not slow" tests/peers $(ARGS)

# The tests leave every CUDA kernel that they ran in the cache, as sm_90. Those must assemble for older GPUs too.
test-full: $(FOR_TESTS) $(VENV)/has-peers
	$(PYTEST) $(addprefix --ignore ,$(ALONE)) $(ARGS)
	$(BIN)/pytest -rsP $(ALONE)
	printf '%s\n' sm_75 sm_80 | xargs -n 1 -P 2 $(BIN)/python -m minitensor.cuda.build

lint: $(FOR_TESTS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/has-vision
	$(BIN)/python docs/generate_api.py

bench: $(FOR_TESTS) $(VENV)/has-peers
	$(BIN)/pytest benchmarks --benchmark-quiet $(ARGS)
	$(BIN)/python -m benchmarks.ops

bench-quick: $(FOR_TESTS) $(VENV)/has-peers
	$(BIN)/pytest benchmarks/test_speed.py --benchmark-quiet --quick $(ARGS)

# The tests leave their kernels as sm_90, so another architecture has those compiled again.
gpu-kit: $(FOR_TESTS)
	for command in $(GPU_COMMANDS); do \
		$(BIN)/python -m benchmarks.gpu $$command --prebuild --architecture $(ARCH:sm_%=%) || exit; \
	done
	$(if $(filter-out sm_90,$(ARCH)),$(BIN)/python -m minitensor.cuda.build $(ARCH) --batch)
	$(BIN)/python -m benchmarks.gpu.kit $(ARCH:sm_%=%) $(KIT)

# One case of each kind. Without their names, `--rehearse` runs them all.
gpu-rehearse: $(FOR_TESTS) $(VENV)/has-peers
	$(BIN)/python -m benchmarks.gpu check --rehearse self-check-early_starts linears trains-gpt2 tests sanitizer-memcheck
	$(BIN)/python -m benchmarks.gpu bench --rehearse ceilings profile-gpt2 gemm-gpt2 attention gpt2-compiled \
		streaming-float32 budget whole-model-eager eager-64
	$(BIN)/python -m benchmarks.gpu tune --rehearse tune-squares

# With a kit, these install nothing: they run on the machine's own Python and packages.
ifeq ($(wildcard $(KIT)),)
$(GPU_TARGETS): $(FOR_TESTS) $(VENV)/has-peers
GPU_PYTHON := $(BIN)/python
else
$(GPU_TARGETS): build/gpu-cache/unpacked
GPU_PYTHON := MINITENSOR_CACHE=$(CURDIR)/build/gpu-cache PYTHONPATH=$(CURDIR):$(CURDIR)/kernels $(PYTHON)
endif
$(GPU_TARGETS): gpu-%:
	$(GPU_PYTHON) -m benchmarks.gpu $* --out $(or $(OUT),build) $(ARGS)

build/gpu-cache/unpacked: $(KIT)
	$(PYTHON) -W ignore -m tarfile --extract $(KIT) $(@D)
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Two pips must not run at once. timm asks for torchvision, which the tests do without.
$(VENV)/has-peers: setup.cfg | $(FOR_TESTS)
	$(BIN)/pip install --quiet --editable ".[peers]"
	$(BIN)/pip install --quiet --no-deps "timm==1.0.*"
	@touch $@

# A stamp for each list of extras, so that pip runs only when the requirements change.
$(VENV)/has-%: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
