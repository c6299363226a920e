# The fabric test's stand-in port, and a second run of the tests that depend on UCX's release.
STAND_IN_VERBS := $(BUILD)/tests/sim/libverbs-stand-in.so
$(STAND_IN_VERBS): $(call objects,tests/sim/verbs/verbs.c)
	$(call link,-shared)
$(BUILD)/tests/cluster-fabric: | $(STAND_IN_VERBS)

# NVIDIA's wheel of UCX has no verbs module, so it comes from conda-forge. If it cannot be had, the
# daemon is not made, and the test reports a skip.
NEWEST_UCX := $(BUILD)/tests/newest-ucx
NEWEST_UCX_LIBRARY := $(abspath $(NEWEST_UCX))/packages/lib/libucp.so.0
$(NEWEST_UCX_LIBRARY):
	$(Q)! command -v micromamba >/dev/null || timeout 120 micromamba create --quiet --yes \
	    --prefix $(abspath $(NEWEST_UCX))/packages --override-channels -c conda-forge ucx >/dev/null || true

NEWEST_UCX_DAEMON := $(NEWEST_UCX)/bin/syncbnd
NEWEST_UCX_WORKER := $(WORKER:$(BUILD)/%=$(NEWEST_UCX)/%)
$(NEWEST_UCX_DAEMON): $(DAEMON) $(WORKER) | $(NEWEST_UCX_LIBRARY)
	$(Q)test ! -e $| || { install -D $(WORKER) $(NEWEST_UCX_WORKER) && \
	    patchelf --set-rpath $(dir $|) $(NEWEST_UCX_WORKER) && install -D $< $@; }

NEWEST_UCX_CHECK := $(foreach area,fabric routes,'$(BUILD)/tests/cluster-$(area) $(NEWEST_UCX_DAEMON:$(BUILD)/%=%)')
