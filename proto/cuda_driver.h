/* The few calls of NVIDIA's driver that are needed without the CUDA toolkit, loaded at run time. */
#pragma once

#include "proto/status.h"

#include <stddef.h>

enum { SBN_CU_NOT_READY = 600, SBN_CU_COMPUTE_MODE = 20, SBN_CU_DEFAULT_COMPUTE_MODE = 0 };
enum { SBN_CU_MPS_ENABLED = 133 }; /* from CUDA 12.3 on */
enum { SBN_CU_PORTABLE_MAPPED = 3, SBN_CU_NON_BLOCKING = 1 };

/* Each returns 0 for success. */
struct sbn_cuda_driver {
    int (*init)(unsigned flags);
    int (*error_text)(int result, const char **text);
    int (*device_count)(int *count);
    int (*device_at)(int *device, int ordinal);
    int (*device_uuid)(uint8_t uuid[16], int device);
    int (*device_attribute)(int *value, int attribute, int device);
    int (*current_device)(int *device);
    int (*retain_context)(void **context, int device);
    int (*get_context)(void **context);
    int (*set_context)(void *context);
    int (*allocate_host)(void **memory, size_t size, unsigned flags);
    int (*free_host)(void *memory);
    int (*create_stream)(void **stream, unsigned flags);
    int (*query_stream)(void *stream);
};

/* Loads and initializes the driver, for good. */
sbn_status sbn_cuda_driver_load(struct sbn_cuda_driver *driver, struct sbn_error *error);

/* Turns a result into a status. `action` completes "cannot ...". */
sbn_status sbn_cuda_driver_check(const struct sbn_cuda_driver *driver, int result,
                                 const char *action, struct sbn_error *error);

struct sbn_symbol {
    const char *name;
    void *place; /* of a function pointer */
};

/* Loads a library for good, and finds its functions. The list ends with a NULL name. */
sbn_status sbn_load_library(const char *file, const struct sbn_symbol *symbols,
                            struct sbn_error *error);
