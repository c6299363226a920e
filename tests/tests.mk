SUPPORT := $(call objects,$(wildcard tests/support/*.c))
TEST_LIBS = $(USE_LIBRARY) $(call libraries,cmocka jansson libsodium)
$(BUILD)/obj/tests/%.o: FILE_FLAGS = $(call headers,cmocka jansson libsodium libuv)
programs_in = $(patsubst tests/$1/test_%.c,$(BUILD)/tests/$2-%,$(wildcard tests/$1/test_*.c))

# Unit tests reach inside. System tests use the shared library, and proto to play a bad client.
UNIT_TESTS := $(call programs_in,unit,unit)
STREAM := $(call objects,daemon/net/secure_stream.c)
UNIT_SUBJECTS := $(STREAM) $(call objects,daemon/coordinator/diagnose.c daemon/worker/transport/partial.c daemon/worker/transport/allreduce.c)
$(BUILD)/tests/unit-%: $(BUILD)/obj/tests/unit/test_%.o $(KERNELS) $(DAEMON_COMMON) $(UNIT_SUBJECTS)
	$(call link,$(TEST_LIBS))

$(BUILD)/tests/unit-interpose: $(call objects,daemon/worker/sandbox/interpose.c)
$(BUILD)/tests/unit-polling: $(call objects,daemon/worker/polling.c)
$(BUILD)/tests/unit-stats: $(call objects,daemon/worker/stats.c daemon/worker/local_ranks.c daemon/worker/payloads.c)
$(BUILD)/tests/unit-mailbox: $(call objects,$(patsubst %,daemon/worker/%.c,affinity loop polling control exchange reporter local_ranks payloads stats))

SYSTEM_TESTS :=  $(call programs_in,system,system)
$(BUILD)/tests/system-sandbox: $(call objects,$(patsubst %,daemon/worker/sandbox/%.c,landlock paths seccomp) daemon/common/log.c)
$(BUILD)/tests/system-sandbox $(BUILD)/tests/cluster-nccl: TEST_LIBS += $(call libraries,libseccomp)
$(BUILD)/tests/system-%: $(BUILD)/obj/tests/system/test_%.o $(SUPPORT) $(PROTO) $(SHARED)
	$(call link,$(TEST_LIBS))
$(BUILD)/tests/system-values $(BUILD)/tests/system-threads: $(BUILD)/obj/tests/system/cpu_placements.o $(KERNELS)

# These play a bad peer too.
CLUSTER_TESTS := $(call programs_in,cluster,cluster)
$(BUILD)/tests/cluster-%: $(BUILD)/obj/tests/cluster/test_%.o $(SUPPORT) $(STREAM) $(DAEMON_COMMON) $(SHARED)
	$(call link,$(TEST_LIBS))

# The model plays the network, processes and clients around these.
MODEL := $(call objects,$(filter-out tests/model/test_%,$(wildcard tests/model/*.c)) tests/support/expect.c \
           $(filter-out %/process.c %/environment.c,$(wildcard daemon/node/*.c)) \
           $(patsubst %,daemon/worker/%.c,local_ranks payloads reporter exchange stats transport/partial transport/allreduce)) \
         $(call daemon_objects,coordinator) $(STREAM) $(DAEMON_COMMON) $(call objects,client/error.c client/stopwatch.c)
MODEL_TESTS := $(call programs_in,model,model)
$(BUILD)/tests/model-%: $(BUILD)/obj/tests/model/test_%.o $(MODEL)
	$(call link,$(TEST_LIBS))

FUZZERS := $(patsubst tests/fuzz/fuzz_%.c,$(BUILD)/tests/fuzz-%,$(wildcard tests/fuzz/fuzz_*.c))
$(BUILD)/tests/fuzz-%: $(BUILD)/obj/tests/fuzz/fuzz_%.o $(MODEL)
	$(call link,-fsanitize=fuzzer $(call libraries,libsodium))
$(BUILD)/tests/fuzz-config: $(call objects,tests/fuzz/fuzz_config.c daemon/syncbnd/config.c daemon/syncbnd/ini_file.c) \
                            $(STREAM) $(filter-out %/key_file.o,$(DAEMON_COMMON))
	$(call link,-fsanitize=fuzzer $(call libraries,libsodium libuv))

# A daemon whose workers keep no statistics.
BARE := $(BUILD)/tests/bare
$(BARE)/libexec/syncbn/syncbnd-worker: $(filter-out %/worker/stats.o,$(WORKER_OBJECTS)) $(BUILD)/obj/tests/bench/no_stats.o
	$(call link,$(WORKER_LIBS))
$(BARE)/bin/syncbnd: $(DAEMON) $(BARE)/libexec/syncbn/syncbnd-worker
	$(Q)install -D $< $@

BENCH := $(BUILD)/tests/bench
BENCH_COMMON := tests/bench/statistics.c tests/bench/shapes.c
$(BENCH): $(call objects,$(filter-out $(addprefix tests/bench/,gpu% mpi% no_% peer_% report%),$(wildcard tests/bench/*.c)) daemon/net/connection.c) \
          $(SUPPORT) $(STREAM) $(DAEMON_COMMON) $(KERNELS) $(SHARED)
	$(call link,$(TEST_LIBS) $(call libraries,libuv))

BENCH_REPORT := $(BUILD)/tests/bench-report
$(BENCH_REPORT): $(call objects,tests/bench/report.c tests/bench/statistics.c tests/support/expect.c) $(SHARED)
	$(call link,$(TEST_LIBS))

MPI_BENCH := $(BUILD)/tests/bench-mpi
MPI_INCLUDES = $(call headers,ompi-c)
$(BUILD)/obj/tests/bench/mpi_rank.o: FILE_FLAGS = $(MPI_INCLUDES)
$(MPI_BENCH): $(call objects,$(patsubst %,tests/bench/%.c,mpi_rank statistics exchanger) tests/support/expect.c) $(SHARED)
	$(call link,$(USE_LIBRARY) $(call libraries,ompi-c jansson))

$(BUILD)/tests/long-cpu: $(call objects,tests/long/huge.c tests/system/cpu_placements.c) $(KERNELS) $(SUPPORT) $(PROTO) $(SHARED)
	$(call link,$(TEST_LIBS))

include tests/sim/sim.mk tests/cuda/cuda.mk tests/cluster/ucx.mk tests/cross/cross.mk tests/packages/packages.mk

HOST_TESTS := $(UNIT_TESTS) $(MODEL_TESTS) $(SYSTEM_TESTS) $(CLUSTER_TESTS)
CMOCKA_TESTS := $(HOST_TESTS) $(SIM_TESTS)
SANITIZED := $(BUILD)/sanitized
INSTRUMENTED := NVCC= CFLAGS='-O1 -g -DNO_FORCED_INLINING' CXXFLAGS='-O1 -g'
THREAD_TEST := $(BUILD)/threads/tests/unit-mailbox
BUILT_FUZZERS := $(FUZZERS:$(BUILD)/%=$(BUILD)/fuzz/%)
FUZZ_SECONDS ?= 600
# Each rank would otherwise compile PyTorch's modules anew.
PYTHON_SETTINGS := env -u PYTHONDONTWRITEBYTECODE BUILD=$(BUILD) PYTHONPYCACHEPREFIX=$(abspath $(BUILD))/pycache
PYTEST := $(PYTHON_SETTINGS) $(VENV)/bin/pytest --quiet --tap --show-capture=stderr
# Older releases of these two sanitizers' runtimes cannot cope with the random addresses of newer kernels.
FIXED_LAYOUT := setarch --addr-no-randomize

.PHONY: test test-programs cmocka-programs test-torch test-service test-wheel test-long test-rest fuzz-programs fuzzers fuzz bench lint lint-python format

cmocka-programs: $(PROGRAMS) $(CMOCKA_TESTS) $(SIM_LIBRARIES)
	@:
test-programs: all cmocka-programs $(TRAINER) $(BENCH) $(BENCH_REPORT) $(addprefix $(BUILD)/tests/,sim-trainer long-cpu) \
               $(VENV)/installed $(NEWEST_UCX_DAEMON) $(SIM_BUNDLE)/run $(if $(NVCC),$(BUNDLE)/run)

test: ## Install what is missing, and run the tests, also under ASan and UBSan
	@packaging/packages.sh install build demo test
	@$(MAKE) $(PARALLEL) test-programs
	@$(MAKE) $(PARALLEL) cmocka-programs BUILD=$(SANITIZED) SANITIZE=address,undefined $(INSTRUMENTED)
	@$(MAKE) $(PARALLEL) $(THREAD_TEST) BUILD=$(BUILD)/threads SANITIZE=thread $(INSTRUMENTED) CPPFLAGS=-Wno-tsan
	@$(MAKE) $(PARALLEL) fuzzers
	@CUDA_ARCHS='$(CUDA_ARCHS)' TEST_JOBS=$${TEST_JOBS:-3} tests/run.sh '$(PYTEST)' $(SIM_CHECKS) \
	    $(HOST_TESTS) $(NEWEST_UCX_CHECK) 'tests/products.sh $(BUILD) $(if $(NVCC),cuda)' \
	    $(filter-out %/sim-values,$(CMOCKA_TESTS:$(BUILD)/%=$(SANITIZED)/%)) '$(FIXED_LAYOUT) $(THREAD_TEST)' \
	    '$(FIXED_LAYOUT) tests/fuzz/run.sh 4 $(BUILT_FUZZERS)'

test-torch: ## Run only the PyTorch package's tests, on the CPU and on the simulator
	@packaging/packages.sh install build demo test
	@$(MAKE) $(PARALLEL) $(VENV)/installed $(SIM_BUNDLE)/run
	@TEST_JOBS=$${TEST_JOBS:-3} tests/run.sh '$(PYTEST)' $(SIM_TORCH_CHECKS)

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

test-wheel: ## As root: check the wheel, and train with it on the oldest and the newest Debian
	@packaging/packages.sh install test service
	@$(MAKE) wheel
	@TEST_SECONDS=3600 tests/run.sh 'tests/wheel/run.sh $(BUILD)'

test-long: ## Test at full length: chaos, endurance, the model, huge tensors (13 GB, 40 minutes)
	@packaging/packages.sh install build test
	@$(MAKE) $(PARALLEL) all cmocka-programs $(BUILD)/tests/long-cpu $(BUILD)/tests/sim-huge $(VENV)/installed $(SIM_BUNDLE)/run
	@$(MAKE) $(PARALLEL) cmocka-programs BUILD=$(SANITIZED) SANITIZE=address,undefined $(INSTRUMENTED)
	@TEST_SECONDS=7200 tests/run.sh '$(BUILD)/tests/cluster-recovery 1000' '$(BUILD)/tests/system-endurance long' \
	    '$(BUILD)/tests/model-groups 50000' $(BUILD)/tests/long-cpu $(BUILD)/tests/sim-huge '$(PYTEST) -m long' \
	    $(SANITIZED)/tests/sim-values 'env SYNCBN_CUDA_EXCHANGE=words $(SANITIZED)/tests/sim-values' \
	    $(call sim_check,torch-own torch-shared,PYTEST_ADDOPTS=-msimulated) $(call sim_check,torch-own.words torch-shared.words) \
	    'tests/sim/mutations.sh $(BUILD)'

# One at a time, since two of them boot a system under one name.
test-rest: ## As root: run every suite that `make test` leaves out, but the GPU check
	@failed=; for suite in long aarch64 wheel service packages; do $(MAKE) test-$$suite || failed="$$failed test-$$suite"; done; \
	    test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

bench: ## Measure syncbn beside its peers and the hardware, as a table and as build/bench.json
	@packaging/packages.sh install build test bench
	@$(MAKE) $(PARALLEL) all $(BENCH) $(BENCH_REPORT) $(MPI_BENCH) $(BARE)/bin/syncbnd $(VENV)/installed
	@bash -o pipefail -c '$(PYTHON_SETTINGS) tests/bench/run.sh $(BUILD) $(VENV)/bin/python | $(BENCH_REPORT) $(BUILD)/bench.json'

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
	shellcheck -x .ci/run packaging/*sh packaging/*/*.sh tests/*.sh tests/*/*.sh
	tests/includes.sh
	@$(MAKE) $(PARALLEL) --keep-going --output-sync lint-python \
	    $(addprefix tidy/,$(filter-out $(if $(IS_X86),,$(X86_SOURCES)),$(filter %.c %.cu,$(SOURCES))))

format: $(VENV)/filled ## Rewrite the sources with clang-format and ruff
	@clang-format -i $(SOURCES)
	@$(VENV)/bin/ruff format --quiet client tests
