PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROMPT ?= Explain in a few sentences why the sky is blue.
NATIVE := exlkit/backends/cpu/native
SOURCES := $(wildcard $(NATIVE)/*.cpp $(NATIVE)/*/*.cpp)
HEADERS := $(wildcard $(NATIVE)/*.h $(NATIVE)/*/*.h)
BUILD_INPUTS := pyproject.toml setup.py $(SOURCES) $(HEADERS)

CXXFLAGS := -std=c++17 -ffp-contract=off -Wall -Wextra -Werror
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
SANITIZED := build/sanitize/exlkit/backends/cpu/_native.so
SANITIZED_PYTHON = cd build/sanitize && PYTHONPATH=. ASAN_OPTIONS=detect_leaks=0:max_allocation_size_mb=1024 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" $(abspath $(BIN))/python
# The GPU check installs nothing. It takes the project's environment if there is one.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))

# The large packages are installed uncompiled, so Python must cache the few modules that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-cpu test-hub test-standin kernel-check kernel-check-quick lint bench sanitize sanitized-build fuzz neon-check avx-check wheel-check floors-check cuda-build-check gpu-check gpu-check-tests gpu-check-speed clean

run: $(VENV)/.installed $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),$(VENV)/.cuda)
	@$(BIN)/exlkit generate $(ARGS) "$(PROMPT)"

test: test-cpu test-standin lint

test-cpu: $(VENV)/.dev $(VENV)/.installed
	$(BIN)/pytest

# The tests that download real models, into huggingface_hub's cache.
test-hub: $(VENV)/.dev $(VENV)/.installed
	$(BIN)/pytest -m hub

# The GPU backend on two pretend devices, with quick stand-ins for the most common kernels.
test-standin: $(VENV)/.dev $(VENV)/.installed
	$(BIN)/pytest tests/gpu

# The same on exllamav2's own kernels, compiled for this CPU.
BUILD_KERNELS = $(BIN)/python tests/gpu/cuda_on_cpu/build.py build/cuda

kernel-check: $(VENV)/.dev $(VENV)/.installed
	$(BUILD_KERNELS) --variant full
	$(BIN)/pytest tests/gpu --kernels build/cuda/full.so $(ARGS)

# A smaller build and a selection of the tests, for CI.
kernel-check-quick: $(VENV)/.dev $(VENV)/.installed
	@obstacle="$$($(BUILD_KERNELS) --obstacle)"; \
	if [ -n "$$obstacle" ]; then echo "Skipping the check on exllamav2's kernels: $$obstacle."; \
	else $(BUILD_KERNELS) --variant quick --jobs 1 && \
		$(BIN)/pytest tests/gpu --kernels build/cuda/quick.so -m quick; fi

lint: $(VENV)/.dev $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(SOURCES) $(HEADERS) tests/native/*.*
	$(BIN)/mypy

bench: $(VENV)/.installed
	@$(BIN)/exlkit bench $(ARGS)

sanitize: sanitized-build
	$(SANITIZED_PYTHON) -m pytest -q --capture=sys -o pythonpath="$(CURDIR)/tests" \
		$(CURDIR)/tests/backends/test_kernels.py $(CURDIR)/tests/backends/test_attention_kernels.py \
		$(CURDIR)/tests/generation/test_native_sampler.py

fuzz: sanitized-build
	$(SANITIZED_PYTHON) $(CURDIR)/tests/fuzz.py $(ARGS)

# A copy of the package, whose extension is built with ASan and UBSan.
sanitized-build: $(VENV)/.dev
	mkdir -p build/sanitize && cp -R exlkit build/sanitize/
	rm -f build/sanitize/exlkit/backends/cpu/_native.*.so
	$(MAKE) -j2 $(SANITIZED)

$(SANITIZED): $(patsubst $(NATIVE)/%.cpp,build/sanitize/%.o,$(SOURCES))
	$(CXX) $(SANITIZERS) -shared -pthread $^ -o $@

build/sanitize/%.o: $(NATIVE)/%.cpp $(BUILD_INPUTS)
	mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) $(SANITIZERS) -O1 -g -fPIC -fvisibility=hidden $$($(BIN)/python -m pybind11 --includes) -c $< -o $@

# The kernels that this machine may be unable to run, against the portable ones. These need Debian's
# g++-aarch64-linux-gnu, qemu-user and libsimde-dev.
CHECK_SOURCES := tests/native/check_kernels.cpp $(filter-out %/bindings.cpp,$(SOURCES))
WIDE_SOURCES := $(filter $(NATIVE)/isa/avx512% $(NATIVE)/isa/avx_%,$(SOURCES))
# The instruction sets are optimised as in the extension. The rest is built as quickly as possible.
CHECK_FLAGS = $(CXXFLAGS) -I$(NATIVE) $(if $(findstring /isa/,$<),-O3,-O1)

# The second processor has no dot products.
neon-check: build/arm/check_kernels
	qemu-aarch64 -cpu neoverse-n1 $< neon
	qemu-aarch64 -cpu cortex-a53 $< portable

# qemu has neither AVX-512 nor VNNI, so those kernels are built on intrinsics written in C++.
avx-check: build/emulated/check_kernels
	$< avx512-vnni avx512 avx-vnni

build/arm/check_kernels: $(CHECK_SOURCES:%.cpp=build/arm/%.o)
	aarch64-linux-gnu-g++ -static -pthread $^ -o $@

build/emulated/check_kernels: $(CHECK_SOURCES:%.cpp=build/emulated/%.o)
	$(CXX) -pthread $^ -o $@

# Some distributions build extensions with crypto, which the kernels' own target must allow for.
build/arm/%.o: %.cpp $(HEADERS)
	@mkdir -p $(@D)
	aarch64-linux-gnu-g++ -march=armv8-a+crypto $(CHECK_FLAGS) -c $< -o $@

$(WIDE_SOURCES:%.cpp=build/emulated/%.o): EMULATION := -include tests/native/emulated_x86.h -Wno-psabi
build/emulated/%.o: %.cpp $(HEADERS) tests/native/emulated_x86.h
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -I$(NATIVE) -O1 $(EMULATION) -c $< -o $@

wheel-check:
	PYTHON=$(PYTHON) sh tests/check_wheel.sh

floors-check: $(VENV)/.installed
	PYTHON=$(BIN)/python sh tests/check_floors.sh

cuda-build-check:
	PYTHON=$(PYTHON) sh tests/check_cuda_build.sh

gpu-check:
	@$(MAKE) --no-print-directory gpu-check-tests
	@$(MAKE) --no-print-directory gpu-check-speed

gpu-check-tests:
	$(GPU_PYTHON) -m kernels_bench.gpu_check --build-only
	$(GPU_PYTHON) -m pytest tests/gpu --devices real

gpu-check-speed:
	$(GPU_PYTHON) -m kernels_bench.gpu_check $(ARGS)

clean:
	rm -rf $(VENV) build *.egg-info exlkit/backends/cpu/_native.*.so

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "exlkit needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing exlkit into $(VENV) and compiling its kernels, which takes a minute or two"
	@rm -f exlkit/backends/cpu/_native.*.so
	@$(BIN)/python -m pip install --quiet --editable .
	@$(BIN)/python -c 'import exlkit.backends.cpu._native' 2>/dev/null && touch $@ || \
		echo "The CPU kernels did not build. To see why: $(BIN)/pip install -v -e ."

# One extra's packages, without building the kernels again.
$(VENV)/.dev $(VENV)/.cuda: $(VENV)/.%: pyproject.toml | $(VENV)/.installed
	@echo "Installing the $* extra, which has torch and takes a few minutes"
	@$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(BIN)/python -m pip install --quiet --no-compile --requirement $@.txt
	@touch $@
