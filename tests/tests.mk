SUPPORT := $(call objects,$(wildcard tests/support/*.c))
TEST_LIBS = $(USE_LIBRARY) $(call libraries,cmocka jansson)
$(BUILD)/obj/tests/%.o: FILE_FLAGS = $(shell pkg-config --cflags cmocka jansson)
$(BUILD)/obj/tests/cuda/%.o $(BUILD)/obj/tests/bench/gpu%.o: FILE_FLAGS = $(shell pkg-config --cflags cmocka jansson) $(CUDA_INCLUDES)
programs_in = $(patsubst tests/$1/test_%.c,$(BUILD)/tests/$2-%,$(wildcard tests/$1/test_*.c))

# The simulator builds the CUDA sources that ship against its own headers.
SIM_INCLUDES := -Itests/sim/include
SIM_CXXFLAGS = -x c++ -std=c++17 -include cuda_runtime.h -fno-exceptions -fno-strict-aliasing \
               $(filter-out -Wshadow,$(WARNINGS)) -Wno-unknown-pragmas
simulated = $(call objects,$(addprefix sim/,$1))
$(BUILD)/obj/sim/%.o: %.c $(SETTINGS) | dependencies
	$(call compile,$(SIM_INCLUDES))
$(BUILD)/obj/sim/%.o: %.cu $(SETTINGS)
	@mkdir -p $(@D)
	@echo "  CXX   $< (simulated)"
	$(Q)$(CXX) $(SIM_INCLUDES) $(INCLUDES) $(CXXFLAGS) $(SIM_CXXFLAGS) $(SANITIZERS) -MMD -MP -c $< -o $@
SIM_CLIENT := $(call simulated,$(CLIENT_CUDA_SOURCES) $(wildcard tests/sim/*.c)) $(CLIENT_CORE)
CUDA_SUPPORT_SOURCES := tests/cuda/gpu.c $(wildcard tests/cuda/*.cu)

# Unit tests reach inside. System tests use the shared library, and proto to play a bad client.
UNIT_TESTS := $(call programs_in,unit,unit)
$(BUILD)/tests/unit-%: $(BUILD)/obj/tests/unit/test_%.o $(KERNELS) $(DAEMON_COMMON) $(BUILD)/obj/daemon/worker/round.o
	$(call link,$(TEST_LIBS))

SYSTEM_TESTS := $(call programs_in,system,system)
$(BUILD)/tests/system-%: $(BUILD)/obj/tests/system/test_%.o $(SUPPORT) $(PROTO) $(SHARED)
	$(call link,$(TEST_LIBS))
$(BUILD)/tests/system-values: $(BUILD)/obj/tests/system/cpu_placements.o $(KERNELS)

SIM_TESTS := $(call programs_in,cuda,sim) $(BUILD)/tests/sim-values
SIM_SUPPORT := $(SIM_CLIENT) $(call simulated,$(CUDA_SUPPORT_SOURCES)) $(SUPPORT)
$(BUILD)/tests/sim-%: $(BUILD)/obj/sim/tests/cuda/test_%.o $(SIM_SUPPORT)
	$(call link,$(TEST_LIBS))
$(BUILD)/tests/sim-values: $(BUILD)/obj/tests/system/test_values.o $(call simulated,tests/cuda/gpu_placements.c) $(SIM_SUPPORT)
	$(call link,$(TEST_LIBS))

BENCH := $(BUILD)/tests/bench
BENCH_COMMON := tests/bench/statistics.c tests/bench/shapes.c
$(BENCH): $(call objects,$(filter-out tests/bench/gpu%,$(wildcard tests/bench/*.c))) $(SUPPORT) $(PROTO) $(KERNELS) $(SHARED)
	$(call link,$(TEST_LIBS))
