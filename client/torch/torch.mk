PYTHON ?= python3
UV := $(BUILD)/uv/bin/uv
WHEELS := $(BUILD)/local-wheel
PYTHON_SOURCES := pyproject.toml $(wildcard client/torch/*.py client/torch/*.pth client/torch/syncbn_torch/*.py client/torch/syncbn_torch/_*/*.py*)

EXIT_HOOK := $(BUILD)/lib/libsyncbn-exit-hook.so
$(EXIT_HOOK): $(BUILD)/obj/client/torch/exit_hook.o $(SHARED)
	$(call link,-shared)

# It uses only Python's stable ABI, so the headers of any release will do.
PYTHON_INCLUDES = -isystem '$(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))")'
EXTENSION := $(BUILD)/lib/libsyncbn-extension.so
$(BUILD)/obj/client/torch/extension/%.o: FILE_FLAGS = $(PYTHON_INCLUDES) -fvisibility=hidden
tidy/client/torch/extension/%: FILE_FLAGS = $(PYTHON_INCLUDES)
$(EXTENSION): $(call objects,$(wildcard client/torch/extension/*.c client/torch/extension/*/*.c))
	$(call link,-shared)

.PHONY: native wheel

# For the wheel's build, which brings patchelf.
NATIVE := $(CONTROL) $(DAEMON_WITHOUT_HTTP) $(WORKER) $(EXIT_HOOK) $(EXTENSION)
native: $(NATIVE)
	$(Q)CARRY_LIBRARIES='$(EXIT_HOOK) $(EXTENSION)' packaging/native.sh $(BUILD) $(BUILD)/native $(DAEMON_WITHOUT_HTTP) $(TOOLCHAIN)

# It installs PyTorch in a fraction of pip's time.
$(UV):
	@packaging/packages.sh install python
	$(Q)$(PYTHON) -m venv $(BUILD)/uv && $(BUILD)/uv/bin/pip install --quiet uv

# For the tests, with this system's libraries.
$(WHEELS)/built: $(PYTHON_SOURCES) packaging/native.sh $(NATIVE) | $(UV)
	@echo "  PACK  $(WHEELS)"
	$(Q)rm -rf $(WHEELS) && BUILD=$(BUILD) NVCC='$(NVCC)' $(UV) build --quiet --wheel --python $(PYTHON) --out-dir $(WHEELS) && touch $@

wheel: | $(UV) ## Build the PyTorch package for any system with glibc 2.28, in build/wheel
	$(Q)rm -rf $(BUILD)/wheel
	$(Q)SYNCBN_PORTABLE=1 BUILD=$(BUILD) $(UV) build --wheel --python $(PYTHON) --out-dir $(BUILD)/wheel

# Usage: $(PORTABLE_MAKE) TARGET..., for $(BUILD)/portable. It needs $(UV).
PORTABLE_MAKE = $(UV) run --quiet --no-project --python $(PYTHON) --with py-rattler client/torch/toolchain.py $(BUILD)

# An environment for each release of PyTorch. The simulator uses private names of the default one.
SIMULATED_TORCH := 2.16.0
OLDER_TORCHES := 2.4.0 2.11.0
TORCH ?= $(SIMULATED_TORCH)
venv_of = $(BUILD)/venv-$1
VENV := $(call venv_of,$(TORCH))
$(BUILD)/venv-%/filled: $(wildcard tests/torch/requirements*.txt) | $(UV)
	@echo "  VENV  $(@D)"
	$(Q)$(UV) venv --quiet --clear --python $(PYTHON) $(@D)
	$(Q)$(UV) pip install --quiet --python $(@D) $(if $(filter newest,$*),,torch==$*) \
	    $(addprefix -r ,$(wildcard tests/torch/requirements.txt tests/torch/requirements-$*.txt)) && touch $@

$(BUILD)/venv-%/installed: $(BUILD)/venv-%/filled $(WHEELS)/built
	$(Q)$(UV) pip install --quiet --python $(@D) --reinstall --no-deps $(WHEELS)/*.whl && touch $@
