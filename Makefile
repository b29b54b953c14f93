PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARCH ?= sm_90

PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal --benchmark-disable
FOR_TESTS := $(VENV)/has-vision,text,test,cuda,distributed
HAS_DRIVER := $(shell $(PYTHON) -c 'import ctypes; ctypes.CDLL("libcuda.so.1"); print("yes")' 2>/dev/null)

# What `make gpu-check` runs on the card, and where their cubins go for a machine with no network.
CARD_TESTS := tests/cuda tests/kernels/test_cuda_*.py tests/ops/test_table_on_devices.py tests/vm/remat tests/graph \
	tests/core/test_offload.py tests/autograd/test_graph.py tests/utils/test_checkpoint.py -k "not cpu" -m "not slow"
# These want every core to themselves, and print their figures.
ALONE := tests/peers/test_resnet.py tests/peers/test_gpt2.py
KIT := build/gpu-kit

.PHONY: train test test-peers test-full lint docs bench bench-quick gpu-kit gpu-check

train: $(VENV)/has-vision $(if $(HAS_DRIVER),$(VENV)/has-cuda)
	$(BIN)/python examples/resnet50.py $(ARGS)

test: $(FOR_TESTS)
	$(PYTEST) -m "not slow" --ignore tests/peers $(ARGS)

test-peers: $(FOR_TESTS) $(VENV)/has-peers
	$(PYTEST) -m "not slow" tests/peers $(ARGS)

# The tests leave every CUDA kernel that they ran in the cache, as sm_90. Those must assemble for older cards too.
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

bench-quick: $(FOR_TESTS) $(VENV)/has-peers
	$(BIN)/pytest benchmarks/test_speed.py --benchmark-quiet --quick $(ARGS)

# Only the cubins are kept, as the rest is code for this machine's processor.
gpu-kit: $(FOR_TESTS)
	MINITENSOR_CACHE=$(KIT) $(PYTEST) $(CARD_TESTS)
	MINITENSOR_CACHE=$(KIT) $(BIN)/python -m benchmarks.gpu_kit
	MINITENSOR_CACHE=$(KIT) $(BIN)/python -m minitensor.cuda.build $(ARCH)
	$(RM) $(KIT)/cpu_* $(KIT)/cuda_emulator_* $(KIT)/cuda_launcher_*

# With a kit, this installs nothing: it runs on the machine's own Python and packages.
ifeq ($(wildcard $(KIT)),)
gpu-check: $(FOR_TESTS) $(VENV)/has-peers
gpu-check: CARD_PYTHON := $(BIN)/python
else
gpu-check: CARD_PYTHON := MINITENSOR_CACHE=$(abspath $(KIT)) PYTHONPATH=$(CURDIR):$(CURDIR)/kernels $(PYTHON)
endif
gpu-check:
	$(CARD_PYTHON) -m benchmarks.gpu_check $(or $(OUT),build)/gpu-check.txt $(CARD_TESTS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Two pips must not run at once.
$(VENV)/has-peers: | $(FOR_TESTS)

# A stamp for each list of extras, so that pip runs only when the requirements change.
$(VENV)/has-%: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
