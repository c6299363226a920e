# The fabric test's stand-ins, and a second run of the tests on the wheel's UCX.
STAND_IN_VERBS := $(BUILD)/tests/sim/libverbs-stand-in.so
$(STAND_IN_VERBS): $(call objects,tests/sim/verbs/verbs.c)
	$(call link,-shared)
NO_EVENTS := $(BUILD)/tests/sim/libno-events.so
$(BUILD)/obj/tests/sim/verbs/no_events.o: FILE_FLAGS = $(call headers,ucx) -fasm
$(NO_EVENTS): $(call objects,tests/sim/verbs/no_events.c)
	$(call link,-shared)
$(BUILD)/tests/cluster-fabric: | $(STAND_IN_VERBS) $(NO_EVENTS)

# The wheel's very builds of UCX and its libraries, packed as the wheel packs them. If they cannot be
# had, the daemon is not made, and the tests report a skip.
WHEEL_UCX := $(BUILD)/tests/wheel-ucx
WHEEL_UCX_PACKAGES := $(abspath $(WHEEL_UCX))/packages
UCX_PINS = $(shell sed -nE 's/^(ucx|rdma-core|libnl) ==(.*) /\1=\2=/p' client/torch/toolchain.txt)
$(WHEEL_UCX_PACKAGES)/fetched: client/torch/toolchain.txt
	$(Q)rm -rf $(WHEEL_UCX)
	$(Q)command -v micromamba >/dev/null && timeout 120 micromamba create --quiet --yes --prefix $(@D) \
	    --override-channels -c conda-forge $(UCX_PINS) >/dev/null && touch $@ || true

WHEEL_UCX_DAEMON := $(WHEEL_UCX)/native/bin/syncbnd
$(WHEEL_UCX_DAEMON): $(WHEEL_UCX_PACKAGES)/fetched packaging/native.sh $(DAEMON_WITHOUT_HTTP) $(WORKER) $(CONTROL)
	$(Q)test ! -e $< || LD_LIBRARY_PATH=$(<D)/lib packaging/native.sh $(BUILD) $(WHEEL_UCX)/native $(DAEMON_WITHOUT_HTTP) $(<D)

WHEEL_UCX_CHECK := $(foreach area,fabric routes,'$(BUILD)/tests/cluster-$(area) $(WHEEL_UCX_DAEMON:$(BUILD)/%=%)')
