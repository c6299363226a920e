SUPPORT := $(call objects,$(wildcard tests/support/*.c))
TEST_LIBS = $(USE_LIBRARY) $(call libraries,cmocka jansson libsodium)
$(BUILD)/obj/tests/%.o: FILE_FLAGS = $(call headers,cmocka jansson libsodium libuv)
$(BUILD)/obj/tests/cuda/%.o $(BUILD)/obj/tests/bench/gpu%.o: FILE_FLAGS = $(call headers,cmocka jansson libsodium libuv) $(CUDA_INCLUDES)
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
PEER_FORMATS := $(call objects,$(patsubst %,daemon/peers/%.c,wire channel greeting dispatch directory))
UNIT_SUBJECTS := $(PEER_FORMATS) $(call objects,daemon/coordinator/round.c daemon/worker/partial.c daemon/worker/allreduce.c)
$(BUILD)/tests/unit-%: $(BUILD)/obj/tests/unit/test_%.o $(KERNELS) $(DAEMON_COMMON) $(UNIT_SUBJECTS)
	$(call link,$(TEST_LIBS))

$(BUILD)/tests/unit-gate: $(BUILD)/obj/daemon/worker/gate.o
$(BUILD)/tests/unit-polling: $(BUILD)/obj/daemon/worker/polling.o
$(BUILD)/tests/unit-tally: $(BUILD)/obj/daemon/worker/tally.o
$(BUILD)/tests/unit-handshake: $(call objects,$(patsubst %,daemon/worker/%.c,loop polling link exchange reporter hub tally))

SYSTEM_TESTS :=  $(call programs_in,system,system)
$(BUILD)/tests/system-confinement: $(call objects,$(wildcard daemon/worker/confine_*.c))
$(BUILD)/tests/system-confinement: TEST_LIBS += $(call libraries,libseccomp)
$(BUILD)/tests/system-%: $(BUILD)/obj/tests/system/test_%.o $(SUPPORT) $(PROTO) $(SHARED)
	$(call link,$(TEST_LIBS))
$(BUILD)/tests/system-values $(BUILD)/tests/system-threads: $(BUILD)/obj/tests/system/cpu_placements.o $(KERNELS)

# These play a bad peer too.
CLUSTER_TESTS := $(call programs_in,cluster,cluster)
$(BUILD)/tests/cluster-%: $(BUILD)/obj/tests/cluster/test_%.o $(SUPPORT) $(PEER_FORMATS) $(DAEMON_COMMON) $(SHARED)
	$(call link,$(TEST_LIBS))

# The model plays the links, processes and clients around these.
MODEL := $(call objects,$(filter-out tests/model/test_%,$(wildcard tests/model/*.c)) tests/support/expect.c \
           $(patsubst %,daemon/syncbnd/%.c,group orders notices shift enrolment meter history) \
           $(patsubst %,daemon/worker/%.c,hub reporter exchange tally partial allreduce)) \
         $(call daemon_objects,coordinator) $(PEER_FORMATS) $(DAEMON_COMMON) $(call objects,client/error.c)
MODEL_TESTS := $(call programs_in,model,model)
$(BUILD)/tests/model-%: $(BUILD)/obj/tests/model/test_%.o $(MODEL)
	$(call link,$(TEST_LIBS))

FUZZERS := $(patsubst tests/fuzz/fuzz_%.c,$(BUILD)/tests/fuzz-%,$(wildcard tests/fuzz/fuzz_*.c))
$(BUILD)/tests/fuzz-%: $(BUILD)/obj/tests/fuzz/fuzz_%.o $(MODEL)
	$(call link,-fsanitize=fuzzer $(call libraries,libsodium))
$(BUILD)/tests/fuzz-config: $(call objects,tests/fuzz/fuzz_config.c daemon/syncbnd/config.c daemon/syncbnd/ini_file.c) \
                            $(PEER_FORMATS) $(filter-out %/key_file.o,$(DAEMON_COMMON))
	$(call link,-fsanitize=fuzzer $(call libraries,libsodium inih))

STAND_INS := $(addprefix $(BUILD)/tests/stand-in/,libcuda.so.1 libnccl.so.2)
STAND_IN_FLAGS = -shared -Wl,-soname,$(@F),-rpath,'$$ORIGIN' $(filter %.so.1,$^)
$(BUILD)/tests/stand-in/libcuda.so.1: $(BUILD)/obj/tests/stand_in/cuda.o
	$(call link,$(STAND_IN_FLAGS))
$(BUILD)/tests/stand-in/libnccl.so.2: $(BUILD)/obj/tests/stand_in/nccl.o $(BUILD)/tests/stand-in/libcuda.so.1
	$(call link,$(STAND_IN_FLAGS))

SIM_TESTS := $(call programs_in,cuda,sim) $(BUILD)/tests/sim-values
SIM_SUPPORT := $(SIM_CLIENT) $(call simulated,$(CUDA_SUPPORT_SOURCES)) $(SUPPORT)
$(BUILD)/tests/sim-%: $(BUILD)/obj/sim/tests/cuda/test_%.o $(SIM_SUPPORT)
	$(call link,$(TEST_LIBS))
$(BUILD)/tests/sim-values: $(BUILD)/obj/tests/system/test_values.o $(call simulated,tests/cuda/gpu_placements.c) $(SIM_SUPPORT)
	$(call link,$(TEST_LIBS))

SIM_CONTROL := $(BUILD)/tests/sim-syncbnctl
SIM_EXPORTS := -Wl,--export-dynamic-symbol=cudaMallocHost,--export-dynamic-symbol=cudaFree
$(SIM_CONTROL): $(call daemon_objects,syncbnctl common) $(SIM_CLIENT)
	$(call link,$(SIM_EXPORTS) $(call libraries,jansson libsodium))

# A daemon whose workers keep no figures.
BARE := $(BUILD)/tests/bare
$(BARE)/libexec/syncbn/syncbnd-worker: $(filter-out %/tally.o,$(WORKER_OBJECTS)) $(BUILD)/obj/tests/bench/no_tally.o
	$(call link,$(WORKER_LIBS))
$(BARE)/bin/syncbnd: $(DAEMON) $(BARE)/libexec/syncbn/syncbnd-worker
	$(Q)install -D $< $@

BENCH := $(BUILD)/tests/bench
BENCH_COMMON := tests/bench/statistics.c tests/bench/shapes.c
$(BENCH): $(call objects,$(filter-out $(addprefix tests/bench/,gpu% mpi% no_% report%),$(wildcard tests/bench/*.c)) daemon/peers/link.c) \
          $(SUPPORT) $(PEER_FORMATS) $(DAEMON_COMMON) $(KERNELS) $(SHARED)
	$(call link,$(TEST_LIBS) $(call libraries,libuv))

BENCH_REPORT := $(BUILD)/tests/bench-report
$(BENCH_REPORT): $(call objects,tests/bench/report.c tests/bench/statistics.c tests/support/expect.c) $(SHARED)
	$(call link,$(TEST_LIBS))

MPI_BENCH := $(BUILD)/tests/bench-mpi
MPI_INCLUDES = $(call headers,ompi-c)
$(BUILD)/obj/tests/bench/mpi_rank.o: FILE_FLAGS = $(MPI_INCLUDES)
$(MPI_BENCH): $(call objects,$(patsubst %,tests/bench/%.c,mpi_rank statistics exchanger) tests/support/expect.c) $(SHARED)
	$(call link,$(USE_LIBRARY) $(call libraries,ompi-c jansson))

GPU_BENCH_SOURCES := tests/bench/gpu.c tests/bench/gpu_trip.cu $(BENCH_COMMON)
$(BUILD)/tests/sim-bench: $(call simulated,$(GPU_BENCH_SOURCES)) $(SIM_SUPPORT)
	$(call link,$(TEST_LIBS))
$(BUILD)/obj/sim/client/examples/%.o: FILE_FLAGS := -DWITH_CUDA
$(BUILD)/tests/sim-trainer: $(call simulated,$(TRAINER_SOURCES)) $(SIM_CLIENT)
	$(call link,$(call libraries,zlib))

$(BUILD)/tests/long-cpu: $(call objects,tests/long/huge.c tests/system/cpu_placements.c) $(KERNELS) $(SUPPORT) $(PROTO) $(SHARED)
	$(call link,$(TEST_LIBS))
$(BUILD)/tests/long-sim: $(call objects,tests/long/huge.c) $(call simulated,tests/cuda/gpu_placements.c) $(SIM_SUPPORT)
	$(call link,$(TEST_LIBS))

# For a real GPU. Like an application, these have a CUDA runtime of their own beside the library's.
GPU_SUPPORT := $(call objects,$(CUDA_SUPPORT_SOURCES)) $(SUPPORT)
GPU_PROGRAMS := $(call programs_in,cuda,gpu) $(addprefix $(BUILD)/tests/gpu-,values bench probe) $(BENCH_REPORT)
$(BUILD)/tests/gpu-%: $(BUILD)/obj/tests/cuda/test_%.o $(GPU_SUPPORT) $(PROTO) $(SHARED)
	$(call link,$(TEST_LIBS) $(CUDA_LIBS))
$(BUILD)/tests/gpu-values: $(call objects,tests/system/test_values.c tests/cuda/gpu_placements.c) $(GPU_SUPPORT) $(PROTO) $(SHARED)
	$(call link,$(TEST_LIBS) $(CUDA_LIBS))
$(BUILD)/tests/gpu-bench: $(call objects,$(GPU_BENCH_SOURCES)) $(GPU_SUPPORT) $(CLIENT)
	$(call link,$(TEST_LIBS) $(CUDA_LIBS))
$(BUILD)/tests/gpu-probe: $(BUILD)/obj/tests/cuda/probe.o
	$(call link,$(CUDA_LIBS))

BUNDLE := $(BUILD)/gpu-check
PYTEST_PACKAGES = $(shell grep ^pytest tests/torch/requirements.txt)
$(BUNDLE)/run: tests/cuda/gpu-check.sh tests/run.sh $(PROGRAMS) $(GPU_PROGRAMS) $(WHEELS)/built \
               $(wildcard tests/torch/*.py tests/bench/*.py)
	@echo "  PACK  $(BUNDLE)"
	$(Q)rm -rf $(BUNDLE)
	$(Q)for program in $(patsubst $(BUILD)/%,%,$(PROGRAMS) $(GPU_PROGRAMS)); do \
	    install -D -s $(BUILD)/$$program $(BUNDLE)/$$program || exit; done
	$(Q)ldd $(PROGRAMS) $(GPU_PROGRAMS) | awk '$$2 == "=>" && $$1 !~ /^lib(c|m|dl|rt|pthread)\./ {print $$3}' | \
	    sort -u | xargs -n 1 install -D -s -t $(BUNDLE)/lib
	$(Q)$(UV) pip install --quiet --link-mode copy --python $(PYTHON) --python-version 3.9 --target $(BUNDLE)/python $(PYTEST_PACKAGES)
	$(Q)$(UV) pip install --quiet --link-mode copy --python $(PYTHON) --target $(BUNDLE)/python --no-deps $(WHEELS)/*.whl
	$(Q)cp --parents pyproject.toml tests/torch/*.py tests/bench/*.py $(BUNDLE)
	$(Q)install tests/run.sh $(BUNDLE)/tests && install $< $@

CMOCKA_TESTS := $(UNIT_TESTS) $(MODEL_TESTS) $(SYSTEM_TESTS) $(CLUSTER_TESTS) $(SIM_TESTS)
SANITIZED := $(BUILD)/sanitized
INSTRUMENTED := NVCC= CFLAGS='-O1 -g' CXXFLAGS='-O1 -g'
THREAD_TEST := $(BUILD)/threads/tests/unit-handshake
BUILT_FUZZERS := $(FUZZERS:$(BUILD)/%=$(BUILD)/fuzz/%)
FUZZ_SECONDS ?= 600
# Each rank would otherwise compile PyTorch's modules anew.
PYTHON_SETTINGS := env -u PYTHONDONTWRITEBYTECODE BUILD=$(BUILD) PYTHONPYCACHEPREFIX=$(abspath $(BUILD))/pycache
PYTEST := $(PYTHON_SETTINGS) $(VENV)/bin/pytest --quiet --tap --show-capture=stderr
# Older releases of these two sanitizers' runtimes cannot cope with the random addresses of newer kernels.
FIXED_LAYOUT := setarch --addr-no-randomize

.PHONY: test test-programs cmocka-programs test-torch test-service test-long fuzz-programs fuzzers fuzz bench gpu-bundle gpu-check lint lint-python format

cmocka-programs: $(PROGRAMS) $(CMOCKA_TESTS) $(STAND_INS) $(SIM_CONTROL)
	@:
test-programs: all cmocka-programs $(TRAINER) $(BENCH) $(BENCH_REPORT) $(addprefix $(BUILD)/tests/,sim-bench sim-trainer long-cpu) \
               $(VENV)/installed $(if $(NVCC),$(BUNDLE)/run)

test: ## Install what is missing, and run the tests, also under ASan and UBSan
	@packaging/packages.sh install build demo test
	@$(MAKE) $(PARALLEL) test-programs
	@$(MAKE) $(PARALLEL) cmocka-programs BUILD=$(SANITIZED) SANITIZE=address,undefined $(INSTRUMENTED)
	@$(MAKE) $(PARALLEL) $(THREAD_TEST) BUILD=$(BUILD)/threads SANITIZE=thread $(INSTRUMENTED) CPPFLAGS=-Wno-tsan
	@$(MAKE) $(PARALLEL) fuzzers
	@CUDA_ARCHS='$(CUDA_ARCHS)' TEST_JOBS=$${TEST_JOBS:-3} tests/run.sh '$(PYTEST)' \
	    $(CMOCKA_TESTS) 'tests/products.sh $(BUILD) $(if $(NVCC),cuda)' \
	    $(CMOCKA_TESTS:$(BUILD)/%=$(SANITIZED)/%) '$(FIXED_LAYOUT) $(THREAD_TEST)' \
	    '$(FIXED_LAYOUT) tests/fuzz/run.sh 4 $(BUILT_FUZZERS)'

test-torch: ## Run only the PyTorch package's tests
	@packaging/packages.sh install build demo test
	@$(MAKE) $(PARALLEL) $(VENV)/installed
	@tests/run.sh '$(PYTEST)'

fuzz-programs: $(FUZZERS)
	@:
fuzzers:
	@$(MAKE) fuzz-programs BUILD=$(BUILD)/fuzz SANITIZE=address,undefined,fuzzer-no-link $(INSTRUMENTED) CC=clang

fuzz: ## Run each fuzzer for FUZZ_SECONDS (600)
	@packaging/packages.sh install build test
	@$(MAKE) $(PARALLEL) fuzzers
	@TEST_SECONDS=1000000 tests/run.sh '$(FIXED_LAYOUT) tests/fuzz/run.sh $(FUZZ_SECONDS) $(BUILT_FUZZERS)'

test-service: ## As root: install the packages in a fresh Debian, boot it, and train through restarts
	@packaging/packages.sh install build demo deb service
	@tests/run.sh 'tests/service/run.sh $(BUILD)'

test-long: ## Test at full length: chaos, endurance, the model, huge tensors (13 GB, 40 minutes)
	@packaging/packages.sh install build test
	@$(MAKE) $(PARALLEL) all cmocka-programs $(BUILD)/tests/long-cpu $(BUILD)/tests/long-sim $(VENV)/installed
	@TEST_SECONDS=7200 tests/run.sh '$(BUILD)/tests/cluster-recovery 1000' '$(BUILD)/tests/system-endurance long' \
	    '$(BUILD)/tests/model-groups 50000' $(BUILD)/tests/long-cpu $(BUILD)/tests/long-sim '$(PYTEST) -m long'

bench: ## Measure syncbn beside its peers and the hardware, as a table and as build/bench.json
	@packaging/packages.sh install build test bench
	@$(MAKE) $(PARALLEL) all $(BENCH) $(BENCH_REPORT) $(MPI_BENCH) $(BARE)/bin/syncbnd $(VENV)/installed
	@bash -o pipefail -c '($(BENCH) && $(PYTHON_SETTINGS) $(VENV)/bin/python tests/bench/pytorch.py) | $(BENCH_REPORT) $(BUILD)/bench.json'

gpu-bundle: ## Build the GPU check as a folder that runs with only the driver
	@test -n '$(NVCC)' || { echo "The GPU check needs a GPU, and nvcc to build it. There is no nvcc here." >&2; exit 1; }
	@packaging/packages.sh install build test
	@$(MAKE) $(PARALLEL) $(BUNDLE)/run

# A bundle with no objects beside it was built elsewhere, and runs as it is.
gpu-check: $(if $(wildcard $(BUNDLE)/run),$(if $(wildcard $(BUILD)/obj),gpu-bundle),gpu-bundle) ## Test and measure on a real GPU
	@$(BUNDLE)/run

SOURCES = $(shell find proto kernels client daemon tests -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
# With the simulator's headers, the CUDA sources are checked on any machine.
TIDY_FLAGS = $(SIM_INCLUDES) $(INCLUDES) $(DAEMON_INCLUDES) -DWITH_CUDA $(WARNINGS)
tidy/%.c: FORCE
	$(Q)$(CC) -fsyntax-only $(TIDY_FLAGS) $(OUR_CFLAGS) $(FILE_FLAGS) -Werror $*.c
	$(Q)clang-tidy --quiet $*.c -- -std=c17 $(TIDY_FLAGS) $(FILE_FLAGS) -fno-caret-diagnostics
tidy/%.cu: FORCE
	$(Q)clang-tidy --quiet $*.cu -- $(TIDY_FLAGS) $(SIM_CXXFLAGS) -fno-caret-diagnostics
tidy/tests/bench/mpi_rank.c: FILE_FLAGS = $(MPI_INCLUDES)
tidy/kernels/cpu/avx2.c: FILE_FLAGS := $(AVX2_FLAGS)
tidy/kernels/cpu/avx512.c: FILE_FLAGS := $(AVX512_FLAGS)

lint-python: $(VENV)/filled
	$(VENV)/bin/ruff format --check --quiet client tests
	$(VENV)/bin/ruff check --quiet client tests
	$(VENV)/bin/mypy

lint: ## Check format, clang-tidy, warnings, ruff, mypy, shell scripts and the direction of includes
	@packaging/packages.sh install build demo test bench lint
	@clang-format --dry-run --Werror $(SOURCES)
	shellcheck -x .ci/run packaging/*sh tests/*.sh tests/*/*.sh
	tests/includes.sh
	@$(MAKE) $(PARALLEL) --keep-going --output-sync lint-python \
	    $(addprefix tidy/,$(filter-out $(if $(IS_X86),,$(X86_SOURCES)),$(filter %.c %.cu,$(SOURCES))))

format: $(VENV)/filled ## Rewrite the sources with clang-format and ruff
	@clang-format -i $(SOURCES)
	@$(VENV)/bin/ruff format --quiet client tests
