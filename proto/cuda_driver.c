#include "proto/cuda_driver.h"

#include <dlfcn.h>
#include <string.h>

sbn_status sbn_load_library(const char *file, const struct sbn_symbol *symbols,
                            struct sbn_error *error)
{
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return sbn_fail(error, SBN_ERR_CUDA, "cannot load %s", dlerror());
    for (; symbols->name; symbols++) {
        void *function = dlsym(library, symbols->name);
        if (!function)
            return sbn_fail(error, SBN_ERR_CUDA, "%s is too old to have %s", file, symbols->name);
        memcpy(symbols->place, &function, sizeof function);
    }
    return SBN_OK;
}

sbn_status sbn_cuda_driver_check(const struct sbn_cuda_driver *driver, int result,
                                 const char *action, struct sbn_error *error)
{
    if (result == 0)
        return SBN_OK;
    const char *text = NULL;
    driver->error_text(result, &text);
    return sbn_fail(error, SBN_ERR_CUDA, "cannot %s: %s (CUDA error %d)", action,
                    text ? text : "unknown error", result);
}

sbn_status sbn_cuda_driver_load(struct sbn_cuda_driver *driver, struct sbn_error *error)
{
    const struct sbn_symbol symbols[] = {
        {"cuInit", &driver->init},
        {"cuGetErrorString", &driver->error_text},
        {"cuDeviceGetCount", &driver->device_count},
        {"cuDeviceGet", &driver->device_at},
        {"cuDeviceGetUuid_v2", &driver->device_uuid},
        {"cuDeviceGetAttribute", &driver->device_attribute},
        {"cuCtxGetDevice", &driver->current_device},
        {"cuDevicePrimaryCtxRetain", &driver->retain_context},
        {"cuCtxGetCurrent", &driver->get_context},
        {"cuCtxSetCurrent", &driver->set_context},
        {"cuMemHostAlloc", &driver->allocate_host},
        {"cuMemFreeHost", &driver->free_host},
        {"cuStreamCreate", &driver->create_stream},
        {"cuStreamQuery", &driver->query_stream},
        {NULL, NULL},
    };
    if (sbn_load_library("libcuda.so.1", symbols, error))
        return SBN_ERR_CUDA;
    return sbn_cuda_driver_check(driver, driver->init(0), "start the CUDA driver", error);
}
