# make run        build for this machine, and run a pretrained model through the kernels
# make test       lint, then test this machine's back ends, and a subset of the AMD and NVIDIA kernels
# make test-all   the same with every kernel instance and the slow tests; it takes hours on two cores

VENV := .venv/bin
PYTEST := $(VENV)/python -m pytest --numprocesses auto --dist worksteal
CXX_FILES = $(shell find csrc tests tools -regex '.*\.\(h\|hpp\|cpp\|cu\|cuh\|hip\)')

AMD_ARCHS := gfx90a gfx942 gfx950 gfx1100 gfx1201
NVIDIA_ARCHS := sm89 sm90
EMULATED_TESTS := tests/conformance tests/serving tests/low_precision tests/fused
AMD_TESTS := $(EMULATED_TESTS) $(wildcard tests/emulator/test_*budgets.py) tests/emulator/test_reported_faults.py tests/cli/test_tune.py

# The instances that `make test` builds: each kind of kernel on each architecture, in one dtype and head size.
# It fails if one of them runs in no test.
KERNELS_gfx90a := fp16_d64
KERNELS_gfx942 := bf16_(e4m3_)?d128|quantised.*d128
KERNELS_gfx950 := bf16_d128|quantised.*d128$$
KERNELS_gfx1100 := fp16_d64(_|$$)
KERNELS_gfx1201 := bf16_(e4m3_)?d128|quantised.*d128$$
KERNELS_sm89 := (ward|dq)_(fp16_d64|bf16_d128$$)|sage_d128$$|fp8_d64_general
KERNELS_sm90 := bf16_(e4m3_)?d128|quantised.*d128$$
MORE_TESTS_gfx90a := tests/wide
MORE_TESTS_gfx942 := tests/flex
TESTS_sm89 := tests/conformance/test_instances.py tests/low_precision/test_instances.py

emulate = PYTHON=$(VENV)/python FLASH_ATTN_KERNELS='$(KERNELS_$(1))' \
  tools/emulate $(1) $(PYTEST) --run-every-kernel $(PYTEST_FLAGS)

.PHONY: run build library test test-all lint test-native test-amd test-nvidia clean
.NOTPARALLEL:

run: build
	$(VENV)/python examples/run_model.py

build: .venv/installed

library: .venv/requirements-run
	PYTHON=$(VENV)/python tools/build

test: lint test-native test-amd test-nvidia

test-all:
	$(MAKE) test PYTEST_FLAGS=--slow NVIDIA_ARCHS='sm80 sm86 sm89 sm90' TESTS_sm89= \
	  EMULATED_TESTS='$(EMULATED_TESTS) tests/wide' \
	  $(foreach arch,$(AMD_ARCHS) $(NVIDIA_ARCHS),KERNELS_$(arch)=)

lint: .venv/requirements-test
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	@$(VENV)/clang-format --dry-run --Werror $(CXX_FILES)

# Under CI=true, the absence of the HIP toolchain is a failure. Elsewhere the tests that need it are skipped.
test-native: .venv/requirements-test build
	PYTHON=$(VENV)/python tools/toolchain || [ "$$CI" != true ]
	$(PYTEST) $(PYTEST_FLAGS)

test-amd: $(AMD_ARCHS:%=test-%)

test-gfx%: .venv/requirements-test build
	@if PYTHON=$(VENV)/python tools/toolchain > /dev/null; then \
	  $(call emulate,gfx$*) $(AMD_TESTS) $(MORE_TESTS_gfx$*); \
	else \
	  echo "Skipped gfx$*: there is no HIP toolchain."; [ "$$CI" != true ]; \
	fi

test-nvidia: $(NVIDIA_ARCHS:%=test-%)

# The emulator runs PTX, so the machine code is compiled as well: only that shows what ptxas refuses.
test-sm%: .venv/requirements-test build
	@if command -v nvcc > /dev/null || [ -x "$${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" ]; then \
	  PYTHON=$(VENV)/python GPU_ARCHS=sm$* FLASH_ATTN_KERNELS='$(KERNELS_sm$*)' \
	    FLASH_ATTN_BUILD_DIR=build/sm$* tools/build \
	  && $(call emulate,sm$*) $(or $(TESTS_sm$*),$(EMULATED_TESTS)); \
	else \
	  echo "Skipped sm$*: there is no nvcc."; \
	fi

clean:
	rm -rf build dist flash_attn/_ops.so flash_attn/_build_info.json

.PRECIOUS: .venv/requirements-%
.venv/requirements-%: tools/requirements/%.txt tools/requirements/run.txt
	tools/environment $<
	touch $@

# Clients look for the distribution's metadata, so the checkout is installed, in editable mode.
.venv/installed: pyproject.toml | library
	$(VENV)/python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
