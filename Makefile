# Every target sets up what it needs, in .venv and build/.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

BUILD_INPUTS := pyproject.toml CMakeLists.txt \
	$(shell find include src bindings plugins/onnxruntime cmake tests/cpp tests/softgpu/CMakeLists.txt -type f -not -name '*.pyc')
CXX_FILES := $(shell find include src bindings plugins tests examples -name '*.[hc]' -o -name '*.c[cu]')
DOWNLOADS := GATHEROPS_DOWNLOAD_DIR=$(CURDIR)/build/downloads
CONFIGURE := $(BIN)/cmake -G Ninja -D$(DOWNLOADS) -DGATHEROPS_TESTS=ON -DGATHEROPS_WERROR=ON
# Compiling files in batches halves a whole build, as most of a file's time goes into its headers.
UNITY := CMAKE_UNITY_BUILD=ON CMAKE_UNITY_BUILD_BATCH_SIZE=16
SANITIZE := $(CONFIGURE) $(addprefix -D,$(UNITY)) -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1' -DGATHEROPS_SANITIZE=
CTEST := $(BIN)/ctest --output-on-failure --no-tests=error --parallel $(shell getconf _NPROCESSORS_ONLN)
# More CMake settings for the development build, such as DEFINES=GATHEROPS_WERROR=ON.
DEFINES ?=
# The same for the sanitized build.
SANITIZE_DEFINES ?=
# Development builds are for one kind of GPU, as each takes as long again: this machine's, or sm_90.
CUDAARCHS ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo native || echo 90)
# The architecture of gpu-report.
SM ?= 90
KERNELS := $(shell find src/ops -name '*.cu')
HOPPER_CUBINS := $(patsubst src/%.cu,build/sm_90a/%.cubin,$(filter %_sm90.cu,$(KERNELS)))
CUBINS := $(patsubst src/%.cu,build/sm_$(SM)/%.cubin,$(filter-out %_sm90.cu,$(KERNELS))) $(HOPPER_CUBINS)
# The sanitized and Arm builds run one conformance case in this many.
EVERY ?= 1
# Where the demo runs: auto, cpu, cuda or cuda:N.
DEVICE ?= auto
# The interpreters to build wheels for.
PYTHONS ?= $(PYTHON)
OLDEST_PYTHON ?= python3.10
# The fuzzer needs clang 16 or later, with its sanitizer runtimes.
CLANG ?= clang++
SEE_DEVELOPMENT_PACKAGES = $(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	> "$$(echo $(1)/lib/*/site-packages)/development.pth"
# vLLM sends no statistics, and its processes meet on the loopback interface.
QUIET_VLLM := VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo

.PHONY: build softgpu demo test test-cpp test-python test-cuda test-softgpu test-sanitize test-neon test-threads test-large \
	test-slow test-models test-toolboxes test-vllm bench-vllm test-install test-oldest wheel docs record-release fuzz bench gpu-report sm90-report lint format clean

build: .venv/.built

demo: build .venv/.group-demo
	$(BIN)/python examples/detect.py --device $(DEVICE)
	$(BIN)/python examples/generate.py --device $(DEVICE)
	$(BIN)/python examples/lidar_backbone.py --device $(DEVICE)
	$(BIN)/python examples/lidar_detect.py --device $(DEVICE)

test: test-cpp test-python test-cuda

test-cpp: build
	$(BIN)/cmake --build build/dev --target gatherops_tests
	$(CTEST) --test-dir build/dev

# The software GPU, and the modules that are linked against it. tests/softgpu/run calls this.
softgpu: build
	$(BIN)/cmake --build build/dev --target softgpu_modules -- --quiet

test-python: build .venv/.group-test
	$(BIN)/python -m pytest $(ARGS)

# test-cpp has the conformance cases. These are the quick tests that need torch.
test-cuda: build .venv/.group-test
	@if [ -d build/dev/tests/softgpu ]; then \
		tests/softgpu/run python -m pytest tests/ops/test_cuda_faults.py tests/ops/test_cuda_callers.py; \
	else echo 'The CUDA code was NOT TESTED: the software GPU needs nvcc and an x86-64 processor.'; fi

test-softgpu: softgpu .venv/.group-test
	tests/softgpu/sweep $(ARGS)

# Only the host's code is sanitized, so the kernels need no SASS.
test-sanitize: .venv/.group-build
	$(SANITIZE)address,undefined,float-cast-overflow -B build/sanitize -DCMAKE_CUDA_ARCHITECTURES=90-virtual \
		$(addprefix -D,$(SANITIZE_DEFINES))
	$(BIN)/cmake --build build/sanitize --target gatherops_tests
	GATHEROPS_TEST_EVERY=$(EVERY) $(CTEST) --test-dir build/sanitize

# ThreadSanitizer does not support new threads after a fork.
test-threads: .venv/.group-build
	$(SANITIZE)thread -DGATHEROPS_CUDA=OFF -B build/threads
	$(BIN)/cmake --build build/threads --target gatherops_tests
	$(CTEST) --test-dir build/threads -R 'Concurrent|ThreadPool' -E Fork

fuzz: .venv/.group-build
	$(SANITIZE)fuzzer-no-link,address,undefined -B build/fuzz -DGATHEROPS_CUDA=OFF -DCMAKE_CXX_COMPILER=$(CLANG)
	$(BIN)/cmake --build build/fuzz --target gatherops_fuzz
	mkdir -p build/fuzz/corpus
	cd build/fuzz && tests/cpp/gatherops_fuzz corpus -max_total_time=600 -timeout=20 -len_control=0 \
		-max_len=256 $(ARGS)

test-slow: build .venv/.group-test
	$(BIN)/python -m pytest -m slow $(ARGS)

test-models: build .venv/.group-test
	$(BIN)/python tests/patching/model_sweep.py $(ARGS)

# The toolboxes need older libraries. Those hide the development environment's, which has gatherops.
test-toolboxes: build .venv/.group-test
	$(BIN)/python -m venv build/toolboxes
	$(BIN)/python -m pip --python build/toolboxes install --quiet --group toolboxes
	$(BIN)/python -m pip --python build/toolboxes install --quiet --no-deps mmdet3d==1.4.0
	$(call SEE_DEVELOPMENT_PACKAGES,build/toolboxes)
	$(BIN)/python -m pytest -m toolboxes $(ARGS)

# vLLM pins its own torch, and takes 9 GB.
build/vllm/.installed: pyproject.toml plugins/vllm/pyproject.toml .venv/.created
	$(BIN)/python -m venv build/vllm
	$(BIN)/python -m pip --python build/vllm install --quiet --group vllm
	$(BIN)/python -m pip --python build/vllm install --quiet --no-deps --editable plugins/vllm
	$(call SEE_DEVELOPMENT_PACKAGES,build/vllm)
	touch $@

test-vllm: build build/vllm/.installed
	cd plugins/vllm && $(QUIET_VLLM) ../../build/vllm/bin/python -m pytest $(ARGS)

bench-vllm: build build/vllm/.installed
	$(QUIET_VLLM) build/vllm/bin/python -m benchmarks.serving $(ARGS)

test-large: build .venv/.group-test
	$(BIN)/python -m pytest -m large $(ARGS)

test-install: build wheel .venv/.group-test
	$(BIN)/python -m pytest -m install $(ARGS)

wheel: .venv/.group-build .venv/.group-wheel
	$(BIN)/python tools/build_wheels.py $(PYTHONS)

docs: build .venv/.group-docs .venv/.group-test
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

record-release: build .venv/.group-test
	PYTHONPATH=tests/support:tests/export:tests/patching $(BIN)/python tests/released/record.py

# transformers 5.17 is a version that still takes torch 2.5.
test-oldest: PYTHONS = $(OLDEST_PYTHON)
test-oldest: wheel
	$(OLDEST_PYTHON) -m venv --clear build/oldest
	$(BIN)/python -m pip --python build/oldest install --quiet --group test 'torch==2.5.*' \
		'transformers==5.17.*' cmake dist/*-cp310-*.whl
	build/oldest/bin/python -m pytest $(ARGS)

# Needs Debian's g++-aarch64-linux-gnu, qemu-user and googletest.
test-neon: .venv/.group-build
	$(CONFIGURE) $(addprefix -D,$(UNITY)) -B build/neon --toolchain cmake/aarch64-qemu.cmake \
		-DCMAKE_CXX_FLAGS_RELEASE=-O1
	$(BIN)/cmake --build build/neon --target gatherops_tests
	GATHEROPS_TEST_EVERY=$(EVERY) $(CTEST) --test-dir build/neon

bench: build .venv/.group-demo .venv/.group-peers
	$(BIN)/python -m benchmarks $(ARGS)

gpu-report: build .venv/.group-sass $(CUBINS)
	$(BIN)/cmake --build build/dev --target gatherops_cuda_tests
	@$(BIN)/python tools/gpu_report.py $(ARGS) --architecture $(SM) \
		--tests build/dev/tests/cpp/cuda/gatherops_cuda_tests --cubins $(CUBINS)

sm90-report: .venv/.group-sass $(HOPPER_CUBINS)
	@$(BIN)/python tools/sm90_report.py $(HOPPER_CUBINS)

# The folder names the architecture.
define COMPILE_CUBIN
@mkdir -p $(@D)
nvcc -cubin -arch=$(word 2,$(subst /, ,$@)) -std=c++20 -O3 -DNDEBUG --expt-relaxed-constexpr \
	--extended-lambda -Isrc -Iinclude -MMD -MP -Xptxas=-v $< -o $@ 2>$(@:.cubin=.log) || ! cat $(@:.cubin=.log)
endef
build/sm_$(SM)/%.cubin: src/%.cu
	$(COMPILE_CUBIN)
build/sm_90a/%.cubin: src/%.cu
	$(COMPILE_CUBIN)
-include $(CUBINS:.cubin=.d)

lint: build .venv/.group-lint .venv/.group-test
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/python tools/private_names.py
	$(BIN)/python -m nanobind.stubgen --quiet -m gatherops._C -o python/gatherops/_C.pyi
	$(BIN)/mypy
	$(CONFIGURE) $(addprefix -D,$(UNITY)) -DCMAKE_CUDA_ARCHITECTURES=90 -DGATHEROPS_COMPILER_CACHE=OFF \
		-B build/tidy -DGATHEROPS_PYTHON=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
		-DPython_EXECUTABLE=$(BIN)/python -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
	$(BIN)/python tools/tidy.py build/tidy $(ARGS)

format: .venv/.group-lint
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --select I --fix --quiet
	$(BIN)/ruff format

clean:
	rm -rf build .venv/.built

.venv/.created:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade 'pip>=25.1'
	touch $@

.PRECIOUS: .venv/.group-%
.venv/.group-%: pyproject.toml .venv/.created
	$(BIN)/python -m pip install --group $*
	touch $@

# One CMake tree serves the Python module and the C++ tests, so an edit recompiles only its file.
.venv/.built: $(BUILD_INPUTS) .venv/.group-build
	@echo 'Building gatherops; the first time takes a few minutes.'
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable . -Cbuild-dir=build/dev \
		$(addprefix -Ccmake.define.,GATHEROPS_TESTS=ON CMAKE_UNITY_BUILD=OFF CMAKE_EXPORT_COMPILE_COMMANDS=ON \
			CMAKE_CUDA_ARCHITECTURES=$(CUDAARCHS) $(DOWNLOADS) $(DEFINES))
	touch $@
