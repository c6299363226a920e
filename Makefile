# `make help` lists the targets. Everything built goes under $(BUILD).

BUILD ?= build
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
CFLAGS ?= -O2 -g
CXXFLAGS ?= -O2 -g
# Empty for a build without CUDA. The last build's counts too, since `sudo make install` has another PATH.
SETTINGS := $(BUILD)/obj/settings
NVCC ?= $(firstword $(shell command -v nvcc) \
                    $(wildcard $(filter %/nvcc,$(file < $(SETTINGS))) /usr/local/cuda/bin/nvcc))
override NVCC := $(if $(NVCC),$(if $(shell $(NVCC) --version | grep -E 'release (1[2-9]|[2-9][0-9])'),$(NVCC)))

WITH_HTTP := $(filter-out no,$(or $(HTTP),yes))

VERSION := $(shell sed -n 's/.*define SYNCBN_VERSION "\(.*\)"/\1/p' client/include/syncbn/syncbn.h)
SONAME := libsyncbn-client.so.0

MAKEFLAGS += --no-builtin-rules --no-print-directory
.DELETE_ON_ERROR:
.SECONDARY:
.DEFAULT_GOAL := all
Q := $(if $(V),,@)
# For the targets that do their own set-up, unless -j was given.
PARALLEL = $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))

WARNINGS := -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion -Wno-unused-parameter -Wformat=2 \
            -Wno-format-nonliteral $(if $(WERROR),-Werror)
INCLUDES := -I. -Iclient/include -D_GNU_SOURCE -DSBN_VERSION='"$(VERSION)"'
SANITIZERS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
# Fused multiply-adds would make the merge's bits depend on the compiler and the processor.
OUR_CFLAGS = -std=c17 -fPIC -pthread -fno-math-errno -ffp-contract=off -fstack-protector-strong \
             $(WARNINGS) -Wstrict-prototypes -Wmissing-prototypes $(SANITIZERS)
LINK = $(CC) -pthread $(SANITIZERS) -Wl,--as-needed,-z,relro,-z,now $(LDFLAGS)
headers = $(patsubst -I%,-isystem %,$(shell pkg-config --cflags $1))
libraries = $(shell pkg-config --libs $1)
objects = $(patsubst %,$(BUILD)/obj/%.o,$(basename $1))

define link
	@mkdir -p $(@D)
	@echo "  LD    $@"
	$(Q)$(LINK) -o $@ $(filter %.o,$^) $(filter %.so,$^) $1 -lm -ldl
endef
# For programs one folder below $(BUILD), or below the prefix once installed.
USE_LIBRARY := -Wl,-rpath,'$$ORIGIN/../lib'

# Objects are rebuilt when a setting changes.
CURRENT_SETTINGS = $(CC) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) $(SANITIZE) $(NVCC) $(CUDA_ARCHS) $(VERSION) $(WITH_HTTP)
$(SETTINGS): FORCE
	@mkdir -p $(@D)
	@echo '$(CURRENT_SETTINGS)' | cmp -s - $@ || echo '$(CURRENT_SETTINGS)' > $@

define compile
	@mkdir -p $(@D)
	@echo "  CC    $<"
	$(Q)$(CC) $1 $(INCLUDES) $(CPPFLAGS) $(CFLAGS) $(OUR_CFLAGS) $(FILE_FLAGS) -MMD -MP -c $< -o $@
endef
$(BUILD)/obj/%.o: %.c $(SETTINGS) | dependencies
	$(compile)

PROTO := $(call objects,$(wildcard proto/*.c proto/util/*.c))
# Where operations may trap, GCC does not vectorize a choice between two values without AVX-512.
$(call objects,proto/merge.c proto/words.c client/reduce.c): FILE_FLAGS := -O3 -fno-trapping-math

include kernels/kernels.mk client/client.mk daemon/daemon.mk client/torch/torch.mk packaging/packaging.mk tests/tests.mk
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)

.PHONY: all dependencies demo clean help FORCE

all: $(PROGRAMS) $(LIBRARIES) ## Build the daemon, syncbnctl and the library
ifeq ($(NVCC),)
	@echo "Built without CUDA, since there is no nvcc of CUDA 12 or later: the library has CPU kernels only."
endif

dependencies:
	@CC='$(CC)' packaging/packages.sh check core $(if $(filter native,$(MAKECMDGOALS)),,$(if $(WITH_HTTP),http))

demo: ## Install what is missing, and train on Fashion-MNIST with four processes
	@packaging/packages.sh install build demo
	@$(MAKE) $(PARALLEL) all $(TRAINER)
	$(CONTROL) run -n 4 -- $(TRAINER) $(FASHION_MNIST)

clean: ## Remove everything built
	rm -rf '$(BUILD)'

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(filter-out %.d,$(MAKEFILE_LIST)) | expand -t 12
