# How the test programs are built. suites.mk runs them.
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
SCENARIOS := $(call objects,$(wildcard tests/system/values/*.c))
$(addprefix $(BUILD)/tests/,system-values sim-values gpu-values): $(SCENARIOS)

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

include tests/sim/sim.mk tests/cuda/cuda.mk tests/cluster/ucx.mk tests/suites.mk tests/lint.mk \
        tests/cross/cross.mk tests/packages/packages.mk
