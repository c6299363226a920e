# The CUDA tests. Each program is built as gpu-NAME for a real GPU, and as sim-NAME for the simulator.
CUDA_TEST_NAMES := $(patsubst tests/cuda/test_%.c,%,$(wildcard tests/cuda/test_*.c)) values
CUDA_PROGRAM_NAMES := $(CUDA_TEST_NAMES) bench probe huge
SIM_TESTS := $(CUDA_TEST_NAMES:%=$(BUILD)/tests/sim-%)
CUDA_SUPPORT_SOURCES := tests/cuda/gpu.c tests/cuda/pinned_layer.c $(wildcard tests/cuda/*.cu)
GPU_BENCH_SOURCES := $(wildcard tests/bench/gpu*.c tests/bench/gpu*.cu) $(BENCH_COMMON) \
                     $(patsubst %,tests/bench/%.c,cores imitation imitated_ranks)

# Like an application, these have a CUDA runtime of their own beside the library's.
$(BUILD)/obj/tests/cuda/%.o $(BUILD)/obj/tests/bench/gpu%.o: FILE_FLAGS = $(call headers,cmocka jansson libsodium libuv) $(CUDA_INCLUDES)
GPU_SUPPORT := $(call objects,$(CUDA_SUPPORT_SOURCES)) $(SUPPORT)
$(BUILD)/tests/gpu-%: $(BUILD)/obj/tests/cuda/test_%.o $(GPU_SUPPORT) $(PROTO) $(SHARED)
	$(call link,$(TEST_LIBS) $(CUDA_LIBS))
$(BUILD)/tests/gpu-values: $(call objects,tests/system/test_values.c tests/cuda/gpu_placements.c) $(GPU_SUPPORT) $(PROTO) $(SHARED)
	$(call link,$(TEST_LIBS) $(CUDA_LIBS))
$(BUILD)/tests/gpu-huge: $(call objects,tests/long/huge.c tests/cuda/gpu_placements.c) $(GPU_SUPPORT) $(PROTO) $(SHARED)
	$(call link,$(TEST_LIBS) $(CUDA_LIBS))
$(BUILD)/tests/gpu-bench: $(call objects,$(GPU_BENCH_SOURCES)) $(GPU_SUPPORT) $(PROTO) $(SHARED)
	$(call link,$(TEST_LIBS) $(CUDA_LIBS))
$(BUILD)/tests/gpu-probe: $(BUILD)/obj/tests/cuda/probe.o
	$(call link,$(CUDA_LIBS))

SIM_SUPPORT := $(call simulated,$(CUDA_SUPPORT_SOURCES)) $(SUPPORT) $(SIM_CUDA)
$(BUILD)/tests/sim-%: $(BUILD)/obj/sim/tests/cuda/test_%.o $(SIM_SUPPORT) $(PROTO) $(SIM_SHARED)
	$(call link,$(SIM_SHARED) $(USE_SIM) $(TEST_LIBS))
$(BUILD)/tests/sim-values: $(BUILD)/obj/tests/system/test_values.o $(call simulated,tests/cuda/gpu_placements.c) $(SIM_SUPPORT) $(PROTO) $(SIM_SHARED)
	$(call link,$(SIM_SHARED) $(USE_SIM) $(TEST_LIBS))
$(BUILD)/tests/sim-bench: $(call simulated,$(GPU_BENCH_SOURCES)) $(SIM_SUPPORT) $(PROTO) $(SIM_SHARED)
	$(call link,$(SIM_SHARED) $(USE_SIM) $(TEST_LIBS))
$(BUILD)/tests/sim-probe: $(call simulated,tests/cuda/probe.c) $(SIM_CUDA)
	$(call link,$(USE_SIM))
$(BUILD)/tests/sim-huge: $(BUILD)/obj/tests/long/huge.o $(call simulated,tests/cuda/gpu_placements.c) $(SIM_SUPPORT) $(PROTO) $(SIM_SHARED)
	$(call link,$(SIM_SHARED) $(USE_SIM) $(TEST_LIBS))

PEER_LIBRARY := $(BUILD)/tests/libpeer.so
$(PEER_LIBRARY): $(call objects,tests/bench/peer_library.c tests/bench/imitation.c tests/support/expect.c) $(PROTO) $(SHARED)
	$(call link,-shared $(USE_LIBRARY))

# The GPU check, as a folder that needs only the driver. The same is made for the simulator.
BUNDLE := $(BUILD)/gpu-check
SIM_BUNDLE := $(BUILD)/sim-check
BUNDLED := tests/cuda/bundle.sh tests/cuda/gpu-check.sh tests/run.sh $(BENCH_REPORT) $(PEER_LIBRARY) $(WHEELS)/built \
           $(wildcard tests/torch/*.py tests/torch/formats/* tests/bench/*.py client/torch/examples/*.py)
$(BUNDLE)/run: $(CUDA_PROGRAM_NAMES:%=$(BUILD)/tests/gpu-%)
$(SIM_BUNDLE)/run: $(CUDA_PROGRAM_NAMES:%=$(BUILD)/tests/sim-%) $(SIM_LIBRARIES) $(wildcard tests/sim/python/*.py)
$(BUNDLE)/run $(SIM_BUNDLE)/run: $(BUILD)/%-check/run: $(BUNDLED)
	@echo "  PACK  $(@D)"
	$(Q)UV=$(UV) PYTHON=$(PYTHON) FASHION_MNIST=$(FASHION_MNIST) tests/cuda/bundle.sh $(BUILD) $* $(CUDA_PROGRAM_NAMES)

.PHONY: gpu-bundle gpu-check
gpu-bundle: ## Build the GPU check as a folder that runs with only the driver
	@test -n '$(NVCC)' || { echo "The GPU check needs a GPU, and nvcc to build it. There is no nvcc here." >&2; exit 1; }
	@packaging/packages.sh install build demo test
	@$(MAKE) $(PARALLEL) $(BUNDLE)/run
ifneq ($(and $(IS_X86),$(filter-out no,$(or $(WHEEL),yes))),)
	$(Q)$(PORTABLE_MAKE) $(BUILD)/portable/lib/$(notdir $(SHARED))
	$(Q)install -s $(BUILD)/portable/lib/$(SONAME) $(BUNDLE)/wheel-library && gzip -f $(BUNDLE)/wheel-library
endif

# A bundle with no objects beside it was built elsewhere, and runs as it is.
gpu-check: $(if $(wildcard $(BUNDLE)/run),$(if $(wildcard $(BUILD)/obj),gpu-bundle),gpu-bundle) ## Test and measure on a real GPU; PARTS chooses among its parts
	@$(BUNDLE)/run --out '$(or $(OUT),$(BUILD)/gpu-results)' $(PARTS)
