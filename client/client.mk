CLIENT_CORE := $(call objects,$(filter-out client/no_gpu.c,$(wildcard client/*.c))) $(KERNELS) \
               $(filter-out %/merge.o %/words.o,$(PROTO))
CLIENT_CUDA_SOURCES := $(wildcard client/cuda/*.c) kernels/cuda/launch.cu
# The slow compilation goes first.
CLIENT := $(call objects,$(if $(NVCC),$(filter %.cu,$(CLIENT_CUDA_SOURCES)) $(filter %.c,$(CLIENT_CUDA_SOURCES)),client/no_gpu.c)) \
          $(CLIENT_CORE)
$(BUILD)/obj/client/cuda/%.o: FILE_FLAGS := $(CUDA_INCLUDES)

SHARED_FILE := $(BUILD)/lib/libsyncbn-client.so.$(VERSION)
SHARED := $(BUILD)/lib/libsyncbn-client.so
STATIC := $(BUILD)/lib/libsyncbn-client.a
LIBRARIES := $(SHARED) $(STATIC) $(BUILD)/lib/pkgconfig/syncbn-client.pc

# It is never unloaded, since its fork handlers and threads may be in use.
SHARED_FLAGS := -shared -Wl,-soname,$(SONAME),--version-script,client/libsyncbn-client.map,-z,nodelete \
                $(if $(SANITIZE),,-Wl,--no-undefined)
$(SHARED_FILE): $(CLIENT) client/libsyncbn-client.map
	$(call link,$(SHARED_FLAGS) $(CUDA_LIBS))

$(SHARED): $(SHARED_FILE)
	@ln -sf $(notdir $<) $(@D)/$(SONAME)
	@ln -sf $(SONAME) $@

# One object, so that only the public names can meet an application's.
OBJCOPY ?= objcopy
$(STATIC): $(CLIENT)
	@mkdir -p $(@D)
	@echo "  AR    $@"
	$(Q)$(CC) -r -nostdlib -Wl,--force-group-allocation -o $(BUILD)/obj/syncbn-client.o $^
	$(Q)$(OBJCOPY) --wildcard --keep-global-symbol='syncbn_*' $(BUILD)/obj/syncbn-client.o
	$(Q)rm -f $@ && $(AR) rcs $@ $(BUILD)/obj/syncbn-client.o

write_pc = sed -e 's|@PREFIX@|$1|; s|@LIBDIR@|$2|; s|@INCLUDEDIR@|$3|; s|@VERSION@|$(VERSION)|' \
               -e 's|@LIBS@|$(CUDA_LIBS) -lm -ldl -pthread|' client/syncbn-client.pc.in
$(BUILD)/lib/pkgconfig/syncbn-client.pc: client/syncbn-client.pc.in $(SETTINGS)
	@mkdir -p $(@D)
	@$(call write_pc,$(abspath $(BUILD)),$(abspath $(BUILD)/lib),$(abspath client/include)) > $@

TRAINER := $(BUILD)/examples/fashion-mnist
TRAINER_SOURCES := $(wildcard client/examples/*.c)
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist
$(BUILD)/obj/client/examples/%.o: FILE_FLAGS := -O3 $(if $(NVCC),-DWITH_CUDA $(CUDA_INCLUDES))
$(TRAINER): $(call objects,$(TRAINER_SOURCES)) $(SHARED)
	$(call link,$(USE_LIBRARY) $(call libraries,zlib) $(CUDA_LIBS))
