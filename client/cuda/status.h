#pragma once

#include "client/error.h"

#include <cuda_runtime_api.h>

/* Turns a runtime error into this thread's failure. `action` completes "cannot ...". */
sbn_status sbn_cuda_status(cudaError_t result, const char *action);
