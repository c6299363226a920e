DAEMON := $(BUILD)/bin/syncbnd
CONTROL := $(BUILD)/bin/syncbnctl
WORKER := $(BUILD)/libexec/syncbn/syncbnd-worker
PROGRAMS := $(CONTROL) $(DAEMON) $(WORKER)

DAEMON_COMMON := $(call objects,$(wildcard daemon/common/*.c)) $(PROTO)
$(BUILD)/obj/daemon/%.o: FILE_FLAGS = $(shell pkg-config --cflags libuv jansson libsodium)

$(DAEMON): $(call objects,$(wildcard daemon/syncbnd/*.c)) $(DAEMON_COMMON)
	$(call link,$(call libraries,libuv jansson))

$(WORKER): $(call objects,$(wildcard daemon/worker/*.c)) $(DAEMON_COMMON)
	$(call link,$(call libraries,libsodium))

$(CONTROL): $(SHARED) $(call objects,$(wildcard daemon/syncbnctl/*.c)) $(DAEMON_COMMON)
	$(call link,$(USE_LIBRARY) $(call libraries,jansson))
