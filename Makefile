PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Python compiles the few modules that get imported, and keeps them. pip would compile them all.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
DEBIAN_PACKAGES := libvulkan1 mesa-vulkan-drivers spirv-tools gcc libc6-dev libvulkan-dev chromium

# Debian's lavapipe has no cooperative matrices, and its tools do not know them. conda-forge's do.
MAMBA := $(shell command -v micromamba)
MESA := $(abspath $(VENV))/mesa
VALIDATED := PATH="$(MESA)/bin:$$PATH" LD_LIBRARY_PATH=$(MESA)/lib CUBEPY_TEST_CLIENTS=vulkan \
	VK_ICD_FILENAMES=$(MESA)/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json \
	VK_LAYER_PATH=$(MESA)/share/vulkan/explicit_layer.d VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation \
	VK_KHRONOS_VALIDATION_VALIDATE_SYNC=true

.PHONY: demo test test-vulkan test-oldest sanitize lint dist bench extras system-packages

demo: $(VENV)/.base
	$(BIN)/python probes/elementwise.py
	$(BIN)/python probes/matvec.py
	$(BIN)/python -m benchmarks.probes

# torch is large, so its tests skip unless you ask for it: make test WITH=torch
test:
	$(MAKE) --jobs 3 --no-print-directory lint extras system-packages $(if $(MAMBA),$(MESA)/.installed)
	$(BIN)/python -m compileall -q -j 0 cubepy
	$(BIN)/python -m pytest -q -n auto --maxprocesses 12 --dist worksteal $(if $(MAMBA),--ignore tests/runtime/vulkan)
	$(if $(MAMBA),$(VALIDATED) $(BIN)/python -m pytest -q -n 2 tests/runtime/vulkan)

extras: $(VENV)/.test
	$(if $(WITH),$(BIN)/python $(INSTALL) $(WITH))

# The whole suite on the vulkan client, with Khronos's validation layer. It needs micromamba.
test-vulkan: $(VENV)/.test system-packages $(MESA)/.installed
	$(VALIDATED) $(BIN)/python -m pytest -q -n auto --maxprocesses 12 --dist worksteal -k vulkan

# The same tests, with each of cubepy's own dependencies at its lower bound.
# They go in last, since the linters, which do not run here, want newer ones.
test-oldest: system-packages
	$(PYTHON) -m venv $(VENV)-oldest
	sed -n '/^dependencies/,/^]/s/^ *"\([a-z-]*\)>=\([0-9.]*\)[^;"]*\(.*\)",/\1==\2\3/p' pyproject.toml > $(VENV)-oldest/bounds.txt
	$(VENV)-oldest/bin/python $(INSTALL) --editable '.[test]'
	$(VENV)-oldest/bin/python $(INSTALL) --no-warn-conflicts --requirement $(VENV)-oldest/bounds.txt
	$(VENV)-oldest/bin/python -m pytest -q -n auto --maxprocesses 12 --dist worksteal

# Needs an NVIDIA GPU, and compute-sanitizer from the CUDA toolkit.
# cuda-bindings probes the driver with calls that fail, which are no errors of a kernel.
sanitize: $(VENV)/.test
	for tool in memcheck racecheck; do CUBEPY_TEST_CLIENTS=cuda compute-sanitizer --tool $$tool \
		--error-exitcode 1 --report-api-errors no $(BIN)/python -m pytest -q tests/kernels tests/schedule -k cuda || exit 1; done

dist: $(VENV)/.test
	$(BIN)/python -m hatchling build

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --editable .
	touch $@

$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/python $(INSTALL) --editable '.[$*]'
	touch $@

$(MESA)/.installed: | $(VENV)/.base
	micromamba create -y -q -p $(MESA) -c conda-forge 'mesa-lavapipe>=26' 'spirv-tools>=2026' vulkan-validation-layers
	touch $@

# The tests run vulkan and wgpu on Mesa's lavapipe, and check all SPIR-V with spirv-val.
# Chromium runs WGSL, and brings SwiftShader.
system-packages:
ifeq ($(shell command -v apt-get),)
	@command -v spirv-val >/dev/null || { echo "Install SPIRV-Tools and a Vulkan driver first."; exit 1; }
else
	@test "$$(dpkg-query -W -f='$${db:Status-Status}\n' $(DEBIAN_PACKAGES) 2>/dev/null | grep -cx installed)" = $(words $(DEBIAN_PACKAGES)) \
		|| { $(SUDO) apt-get update -qq && $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $(DEBIAN_PACKAGES); }
endif
