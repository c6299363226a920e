# The simulator, and the library built for it from the CUDA sources that ship.
SIM := $(BUILD)/tests/sim
SIM_INCLUDES := -Itests/sim/include
SIM_CXXFLAGS = -x c++ -std=c++17 -include cuda_runtime.h -fPIC -fno-exceptions -fno-strict-aliasing \
               -fvisibility-inlines-hidden -ffp-contract=off $(filter-out -Wshadow,$(WARNINGS)) -Wno-unknown-pragmas
simulated = $(call objects,$(addprefix sim/,$1))
$(BUILD)/obj/sim/%.o: %.c $(SETTINGS) | dependencies
	$(call compile,$(SIM_INCLUDES))
$(BUILD)/obj/sim/%.o: %.cu $(SETTINGS)
	@mkdir -p $(@D)
	@echo "  CXX   $< (simulated)"
	$(Q)$(CXX) $(SIM_INCLUDES) $(INCLUDES) $(CXXFLAGS) $(SIM_CXXFLAGS) $(SANITIZERS) -MMD -MP -c $< -o $@

# One library is both the runtime and the driver.
SIM_CUDA := $(SIM)/libcuda.so.1
$(SIM_CUDA): $(call simulated,$(wildcard tests/sim/*.c))
	$(call link,-shared -Xlinker -soname=$(@F))
USE_SIM = $(SIM_CUDA) -Wl,-rpath,'$$ORIGIN:$$ORIGIN/sim:$$ORIGIN/../tests/sim'

SIM_CLIENT := $(call simulated,$(CLIENT_CUDA_SOURCES)) $(CLIENT_CORE)
SIM_SHARED := $(SIM)/$(SONAME)
$(SIM_SHARED): $(SIM_CLIENT) $(SIM_CUDA) client/libsyncbn-client.map
	$(call link,$(SHARED_FLAGS) $(USE_SIM))

# It has no soname, so that PyTorch still loads NVIDIA's for the calls that this one lacks.
$(SIM)/libnccl.so.2: $(call simulated,$(wildcard tests/sim/nccl/*.c)) $(SIM_CUDA)
	$(call link,-shared $(USE_SIM))
$(SIM)/libpython-runtime.so: $(call simulated,tests/sim/python/runtime.c) $(SIM_CUDA)
	$(call link,-shared $(USE_SIM))
SIM_LIBRARIES := $(SIM_CUDA) $(SIM_SHARED) $(SIM)/libnccl.so.2 $(SIM)/libpython-runtime.so

$(BUILD)/obj/sim/client/examples/%.o: FILE_FLAGS := -DWITH_CUDA
$(BUILD)/tests/sim-trainer: $(call simulated,$(TRAINER_SOURCES)) $(SIM_SHARED)
	$(call link,$(SIM_SHARED) $(USE_SIM) $(call libraries,zlib))
