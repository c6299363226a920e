PYTHON ?= python3
VENV := $(BUILD)/venv
UV := $(BUILD)/uv/bin/uv
WHEELS := $(BUILD)/wheel
PYTHON_SOURCES := pyproject.toml $(wildcard client/torch/*.py client/torch/*.pth client/torch/syncbn_torch/*.py)

EXIT_HOOK := $(BUILD)/lib/libsyncbn-exit-hook.so
$(EXIT_HOOK): $(BUILD)/obj/client/torch/exit_hook.o $(SHARED)
	$(call link,-shared)

.PHONY: native wheel

# For the wheel's build, which brings patchelf.
native:
	@$(MAKE) $(PARALLEL) $(PROGRAMS) $(EXIT_HOOK)
	$(Q)packaging/native.sh $(BUILD) $(BUILD)/native

# It installs PyTorch in a fraction of pip's time.
$(UV):
	@packaging/packages.sh install python
	$(Q)$(PYTHON) -m venv $(BUILD)/uv && $(BUILD)/uv/bin/pip install --quiet uv

$(WHEELS)/built: $(PYTHON_SOURCES) packaging/native.sh $(PROGRAMS) $(EXIT_HOOK) | $(UV)
	@echo "  PACK  $(WHEELS)"
	$(Q)rm -rf $(WHEELS) && BUILD=$(BUILD) $(UV) build --quiet --wheel --python $(PYTHON) --out-dir $(WHEELS) && touch $@

wheel: $(WHEELS)/built ## Build the PyTorch package in build/wheel

# The simulator uses private names of this release. TORCH chooses another, such as torch==2.4.0.
SIMULATED_TORCH := torch==2.16.0
TORCH ?= $(SIMULATED_TORCH)
$(VENV)/filled: tests/torch/requirements.txt client/torch/torch.mk | $(UV)
	@echo "  VENV  $(VENV)"
	$(Q)$(UV) venv --quiet --clear --python $(PYTHON) $(VENV)
	$(Q)$(UV) pip install --quiet --python $(VENV) -r $< $(TORCH) && touch $@

$(VENV)/installed: $(VENV)/filled $(WHEELS)/built
	$(Q)$(UV) pip install --quiet --python $(VENV) --reinstall --no-deps $(WHEELS)/*.whl && touch $@
