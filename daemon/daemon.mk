DAEMON := $(BUILD)/bin/syncbnd
CONTROL := $(BUILD)/bin/syncbnctl
WORKER := $(BUILD)/libexec/syncbn/syncbnd-worker
PROGRAMS := $(CONTROL) $(DAEMON) $(WORKER)

daemon_objects = $(call objects,$(wildcard $(patsubst %,daemon/%/*.c,$1)))
DAEMON_COMMON := $(call daemon_objects,common protocol) $(PROTO)
DAEMON_INCLUDES = $(call headers,libuv jansson libsodium libseccomp ucx)
$(BUILD)/obj/daemon/%.o: FILE_FLAGS = $(DAEMON_INCLUDES)
$(BUILD)/obj/daemon/monitor/http.o: FILE_FLAGS += $(call headers,libmicrohttpd)
# UCX's headers use `asm`.
$(BUILD)/obj/daemon/worker/transport/ucx.o: FILE_FLAGS += -fasm

# The wheel's daemon serves no HTTP, whose library would bring a dozen others along.
DAEMON_WITHOUT_HTTP := $(BUILD)/without-http/syncbnd
DAEMON_OBJECTS := $(filter-out %http.o,$(call daemon_objects,syncbnd monitor node coordinator net)) $(DAEMON_COMMON)
$(DAEMON): $(DAEMON_OBJECTS) $(call objects,daemon/monitor/$(if $(WITH_HTTP),http,no_http).c)
	$(call link,$(call libraries,libuv jansson libsodium $(if $(WITH_HTTP),libmicrohttpd)))
$(DAEMON_WITHOUT_HTTP): $(DAEMON_OBJECTS) $(call objects,daemon/monitor/no_http.c)
	$(call link,$(call libraries,libuv jansson libsodium))

# UCX stays out of the daemon, since it hooks signals.
# Libraries that the worker loads must find its own versions of these.
INTERPOSED := accept accept4 connect listen getifaddrs scandir \
              ucs_netlink_is_best_route ucs_netlink_route_exists ucs_netif_get_addr ucs_netif_is_active
UCX_FOLDER = $(filter-out /usr/lib/% /usr/lib64,$(shell pkg-config --variable=libdir ucx))
WORKER_LIBS = $(INTERPOSED:%=-Wl,--export-dynamic-symbol=%) $(call libraries,libseccomp ucx) $(UCX_FOLDER:%=-Wl,-rpath,%)
WORKER_OBJECTS := $(call daemon_objects,worker worker/transport worker/sandbox) $(filter-out %/key_file.o,$(DAEMON_COMMON))
$(WORKER): $(WORKER_OBJECTS)
	$(call link,$(WORKER_LIBS))

$(CONTROL): $(SHARED) $(call daemon_objects,syncbnctl) $(DAEMON_COMMON)
	$(call link,$(USE_LIBRARY) $(call libraries,jansson libsodium))
