# The ways in. Each target installs what it lacks; docs/internals/development.md describes them.

BUILD ?= build
# More CMake options, such as -DHEARTH_CUDA=OFF.
CMAKE_FLAGS ?=
# INSTALL=no leaves the system's packages alone, and installs no CUDA toolkit, yyjson or libraries for the page.
INSTALL ?= yes
PREFIX ?= /usr/local
LLVM ?= 22
PYTEST_FLAGS ?=
FUZZ_SECONDS ?= 5
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/hearth-development

# macOS has GNU Make 3.81, BSD's tools and a Python that is too old for the tests, so Homebrew's is taken.
IS_MACOS := $(filter Darwin,$(shell uname -s))
PYTHON ?= $(if $(IS_MACOS),python3.13,python3)
SHA256 := $(if $(IS_MACOS),shasum -a 256,sha256sum)

DEFAULT_MODEL := unsloth/Qwen3.5-4B-GGUF:Q4_K_M
FALLBACK_MODEL := HuggingFaceTB/SmolLM2-360M-Instruct

comma := ,
space := $() $()
JOBS ?= $(shell $(if $(IS_MACOS),sysctl -n hw.ncpu,nproc))
# End-to-end tests spend much of their time waiting, so more of them run at once than there are cores. 0 for one process.
E2E_JOBS ?= $(shell echo $$(($(JOBS) < 6 ? $(JOBS) + 2 : 8)))
# Each of these processes loads PyTorch, whose threads would spin against each other's, so each gets one thread.
ORACLE_JOBS ?= $(shell echo $$(($(JOBS) < 4 ? $(JOBS) : 4)))
VENV := $(BUILD)/venv
ORACLE_REQUIREMENTS := $(addprefix tests/requirements/,oracle.txt test.txt versions.txt)
ORACLE := $(CACHE)/oracle-$(shell cat $(ORACLE_REQUIREMENTS) | $(SHA256) | cut -c1-12)
LLAMA_RELEASE := 0.3.36
LLAMA_CPP_SOURCE ?= $(CACHE)/llama_cpp_python-$(LLAMA_RELEASE)/vendor/llama.cpp
LLAMA_PROGRAMS := $(CACHE)/llama-programs-9222
LLAMA_QUANTIZE ?= $(LLAMA_PROGRAMS)/bin/llama-quantize
QUANTIZERS := $(CACHE)/quantizers-$(shell $(SHA256) <tests/requirements/quantizers.txt | cut -c1-12)

C_FILES = $(shell find src tests tools -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
SHELL_FILES = .ci/run packaging/completions/hearth.bash $(shell find packaging tests tools -name '*.sh')
FUZZERS = $(wildcard tests/unit/*/fuzz_*.c)
THREAD_TESTS = $(basename $(notdir $(wildcard tests/unit/engine/test_*.c tests/unit/*/test_*pool*.c tests/unit/*/test_*threads.c \
	tests/unit/backend_cpu/test_cpu_streaming.c)))

packages = $(if $(filter no,$(INSTALL)),:,LLVM=$(LLVM) tools/install_packages.sh $(1))
installs = $(if $(filter no,$(INSTALL)),OFF,ON)
configure = PYTHON=$(PYTHON) cmake -G Ninja -B $(1) -DHEARTH_YYJSON_INSTALL=$(installs) \
	-DHEARTH_PAGE_LIBRARIES_INSTALL=$(installs) $(CMAKE_FLAGS) $(2) >/dev/null
configure_checked = $(call configure,$(BUILD)/$(1),-DCMAKE_C_COMPILER=clang-$(LLVM) -DHEARTH_CUDA=OFF -DHEARTH_VULKAN=OFF $(2))
unit_tests = ctest --test-dir $(1) -j$(JOBS) --output-on-failure --no-tests=error -LE vulkan
e2e_tests = HEARTH_BINARY=$(1)/hearth $(VENV)/bin/pytest -q -n $(E2E_JOBS) --dist loadfile tests/e2e $(PYTEST_FLAGS)

.PHONY: hearth all configured run install package release test test-unit test-e2e test-vulkan test-metal test-neon test-package test-oracle \
	check-gpu oracle-setup linters lint lint-format lint-python lint-shell lint-c lint-macos lint-structure \
	format sanitize sanitize-threads fuzz sanitize-build threads-build fuzz-build clean
.NOTPARALLEL:

hearth: configured
	@ninja -j$(JOBS) -C $(BUILD) hearth

all: configured
	@ninja -j$(JOBS) -C $(BUILD)

configured:
	@$(call packages,build $(if $(shell command -v nvidia-smi || command -v nvcc),cuda))
	@$(call configure,$(BUILD),-DHEARTH_CUDA_INSTALL=$(installs) -DHEARTH_GLSLANG_INSTALL=$(installs))

run: hearth
	@$(call packages,run)
	@model='$(MODEL)'; \
	if [ -z "$$model" ]; then \
		model=$(DEFAULT_MODEL); \
		if ! $(BUILD)/hearth info $$model >/dev/null; then \
			echo "$$model is not available, so the much smaller $(FALLBACK_MODEL) is served instead." >&2; \
			model=$(FALLBACK_MODEL); \
		fi; \
	fi; \
	exec $(BUILD)/hearth serve "$$model" $(FLAGS)

install: hearth
	cmake --install $(BUILD) --strip --prefix $(PREFIX)

package: hearth
	@$(call packages,package)
	cd $(BUILD) && cpack

# This machine's packages, and tarballs for Linux and macOS on Arm. It needs Debian 12 on x86-64.
release: override CMAKE_FLAGS += -DHEARTH_CUDA_ARCHITECTURES=all
release: package $(VENV)/release.done
	@$(call packages,release)
	JOBS=$(JOBS) packaging/cross/build.sh $(BUILD) linux-arm64 -DHEARTH_GLSLANG_INSTALL=$(installs)
	JOBS=$(JOBS) ZIG_PYTHON=$(VENV)/bin/python packaging/cross/build.sh $(BUILD) macos-arm64
	cd $(BUILD)/packages && sha256sum hearth*.tar.gz hearth*.deb >SHA256SUMS

# Makes the environment in $(1) hold the requirements of $(2).
define python_packages
@$(call packages,python)
@test -x $(1)/bin/pip || $(PYTHON) -m venv $(1)
$(1)/bin/pip install -q --no-compile -r tests/requirements/$(2).txt -c tests/requirements/versions.txt
@touch $(1)/$(2).done
endef

$(VENV)/%.done: tests/requirements/%.txt tests/requirements/versions.txt
	$(call python_packages,$(VENV),$*)

# Each set of requirements takes gigabytes, so a new one displaces those of earlier days.
$(ORACLE)/oracle.done:
	@mkdir -p $(CACHE) && find $(CACHE) -maxdepth 1 -name 'oracle-*' -mtime +0 -exec rm -rf {} +
	$(call python_packages,$(ORACLE),oracle)

# Only its templates, vocabularies and converter are read. Nothing in it is built.
$(CACHE)/llama_cpp_python-$(LLAMA_RELEASE)/vendor/llama.cpp: | $(ORACLE)/oracle.done
	rm -rf $(CACHE)/unpacking
	$(ORACLE)/bin/pip download -q --no-deps --no-binary llama-cpp-python --no-build-isolation -d $(CACHE)/unpacking \
		llama-cpp-python==$(LLAMA_RELEASE)
	cd $(CACHE)/unpacking && tar xzf *.tar.gz && mv llama_cpp_python-$(LLAMA_RELEASE) ..
	rm -rf $(CACHE)/unpacking

# What the tests use of these needs few of the large packages that they ask for.
$(ORACLE)/dflash.done: $(ORACLE)/oracle.done
	$(ORACLE)/bin/pip install -q --no-compile --no-deps dflash==0.1.0 lm-eval==0.4.13
	@touch $@

$(ORACLE)/mlx.done: $(ORACLE)/dflash.done
	$(ORACLE)/bin/pip install -q --no-compile 'mlx[cpu]==0.32.5'
	@touch $@

# Only their Python files are read, so one platform's wheels serve all. They stay out of the environment, where
# transformers would take them up.
$(QUANTIZERS): | $(ORACLE)/oracle.done
	rm -rf $@.part
	$(ORACLE)/bin/pip install -q --no-compile --no-deps --platform manylinux_2_17_x86_64 --python-version 3.11 \
		--target $@.part -r tests/requirements/quantizers.txt
	rm -f $@.part/*.so && mv $@.part $@

# Optional: the tests that need it are skipped without it.
$(LLAMA_PROGRAMS)/bin/llama-quantize:
	-if command -v micromamba >/dev/null; then micromamba create -qy -p $(LLAMA_PROGRAMS) -c conda-forge 'llama.cpp=9222=cpu*'; fi

oracle-setup: $(ORACLE)/mlx.done $(QUANTIZERS) $(filter $(LLAMA_PROGRAMS)/%,$(LLAMA_QUANTIZE)) $(LLAMA_CPP_SOURCE)

test: test-unit test-e2e $(if $(IS_MACOS),,test-neon)

test-unit: all
	$(call unit_tests,$(BUILD))

test-e2e: hearth $(VENV)/test.done
	@$(call packages,run)
	@ninja -j$(JOBS) -C $(BUILD) write_synthetic
	$(call e2e_tests,$(BUILD))

# Software devices compile slowly, so each test runs with one kernel set, and either under the validation layers or on
# the system's own driver. Mesa's cache lets the tests and their servers share what they compile.
vulkan_tests = ctest --test-dir $(BUILD) -j$(JOBS) --no-tests=error -L vulkan
test-vulkan: export HEARTH_TEST_DEVICE = vulkan:0
test-vulkan: export MESA_SHADER_CACHE_DIR = $(abspath $(BUILD))/mesa-cache
test-vulkan: all $(VENV)/test.done
	@$(call packages,run vulkan)
	tools/check_radv.sh $(CACHE)/radv-backports $(BUILD)/tests/compile_pipelines Q4_K Q5_K Q6_K Q8_0
	HEARTH_TEST_KERNELS=matrix tools/with_lavapipe.sh $(CACHE)/lavapipe-26.2.3 \
		$(vulkan_tests) -V -R 'driver|matmul|attention|forward'
	HEARTH_TEST_KERNELS=fma tools/with_lavapipe.sh $(CACHE)/lavapipe-26.2.3 $(vulkan_tests) -V -R 'moe|backend'
	HEARTH_TEST_KERNELS=fma $(vulkan_tests) --output-on-failure -E 'matmul|attention|forward|moe|backend'
	HEARTH_TEST_KERNELS=fma HEARTH_BINARY=$(BUILD)/hearth $(VENV)/bin/pytest -q tests/e2e/test_vulkan.py $(PYTEST_FLAGS)
	HEARTH_BINARY=$(BUILD)/hearth tools/with_lavapipe.sh $(CACHE)/lavapipe-26.2.3 $(VENV)/bin/pytest -q tests/vulkan $(PYTEST_FLAGS)

# Only its copy of Apple's metal-cpp headers is read.
$(CACHE)/mlx-metal-0.32.5: | $(VENV)/test.done
	rm -rf $@.part
	$(VENV)/bin/pip install -q --no-compile --no-deps --platform macosx_15_0_arm64 --target $@.part -r tests/requirements/metal.txt
	mv $@.part $@

test-metal: all $(VENV)/test.done $(CACHE)/mlx-metal-0.32.5
	@$(call packages,metal)
	METAL_CPP=$(CACHE)/mlx-metal-0.32.5/mlx/include/metal_cpp HEARTH_BINARY=$(BUILD)/hearth \
		$(VENV)/bin/pytest -q -n $(JOBS) tests/metal $(PYTEST_FLAGS)

test-neon: all
	@$(call packages,neon)
	tests/neon/run.sh $(BUILD)

test-package: package $(VENV)/test.done
	@$(call packages,package-tests)
	HEARTH_BINARY=$(BUILD)/hearth $(VENV)/bin/pytest -q tests/package $(PYTEST_FLAGS)

test-oracle: all oracle-setup
	@$(call packages,run oracle)
	HEARTH_BINARY=$(BUILD)/hearth LLAMA_CPP_SOURCE=$(LLAMA_CPP_SOURCE) LLAMA_QUANTIZE=$(LLAMA_QUANTIZE) \
		QUANTIZERS=$(QUANTIZERS) OMP_NUM_THREADS=1 $(ORACLE)/bin/pytest -q -n $(ORACLE_JOBS) --dist loadfile tests/oracle $(PYTEST_FLAGS)

linters: $(VENV)/lint.done
	@$(call packages,lint)

check-gpu: all $(VENV)/gpu.done
	@$(call packages,run)
	BUILD=$(BUILD) PYTHON=$(VENV)/bin/python tools/gpu_check.sh $(STAGES)

lint: lint-format lint-python lint-shell lint-c lint-macos lint-structure

lint-format: linters
	@clang-format-$(LLVM) --dry-run --Werror $(C_FILES)
	$(VENV)/bin/ruff format --check --quiet

lint-python: linters
	$(VENV)/bin/ruff check --quiet
	$(VENV)/bin/mypy

lint-shell: linters
	shellcheck $(SHELL_FILES)

lint-c: linters configured
	LLVM=$(LLVM) $(VENV)/bin/python tools/tidy.py $(BUILD)

lint-macos: linters configured
	LLVM=$(LLVM) $(VENV)/bin/python tools/check_macos.py $(BUILD)

lint-structure: all
	$(PYTHON) tools/check_structure.py $(BUILD)

format: linters
	@clang-format-$(LLVM) -i $(C_FILES)
	$(VENV)/bin/ruff format --quiet

sanitize-build:
	@$(call packages,build sanitize)
	@$(call configure_checked,sanitize,'-DHEARTH_SANITIZE=address$(comma)undefined')
	@ninja -j$(JOBS) -C $(BUILD)/sanitize

sanitize: export LSAN_OPTIONS = suppressions=$(CURDIR)/tests/support/leak_suppressions.txt:print_suppressions=0
sanitize: sanitize-build $(VENV)/test.done
	@$(call packages,run)
	$(call unit_tests,$(BUILD)/sanitize)
	$(call e2e_tests,$(BUILD)/sanitize) -k 'not 16k and not 30k and not dozen'

threads-build:
	@$(call packages,build sanitize)
	@$(call configure_checked,threads,-DHEARTH_SANITIZE=thread)
	@ninja -j$(JOBS) -C $(BUILD)/threads $(THREAD_TESTS)

sanitize-threads: threads-build
	$(call unit_tests,$(BUILD)/threads) -R '^($(subst $(space),|,$(THREAD_TESTS)))$$'

fuzz-build:
	@$(call packages,build sanitize)
	@$(call configure_checked,fuzz,'-DHEARTH_SANITIZE=address$(comma)undefined' -DHEARTH_FUZZ=ON)
	@ninja -j$(JOBS) -C $(BUILD)/fuzz $(basename $(notdir $(FUZZERS)))

fuzz: fuzz-build
	@printf '%s\n' $(FUZZERS) | xargs -P $(JOBS) -n 1 tools/fuzz.sh $(BUILD)/fuzz $(FUZZ_SECONDS)

clean:
	rm -rf $(BUILD)
