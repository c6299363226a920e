/* The rest of the runtime that PyTorch calls, and what the simulator must know of Python. */
#include "tests/sim/device.h"
#include "tests/sim/stream.h"

#include <dlfcn.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

int Py_IsInitialized(void);
int PyGILState_Check(void);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *state);

/* PyTorch's operators run as Python functions on the streams' threads, so a thread that waits for
 * them must give up the interpreter. */
static void lend_the_interpreter(bool begins)
{
    static __thread void *state;
    if (begins)
        state = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : NULL;
    else if (state)
        PyEval_RestoreThread(state);
}

__attribute__((constructor)) static void set_up(void)
{
    sim_around_waits = lend_the_interpreter;
}

static __thread cudaError_t launch_error;

/* Returns whether to skip the launch. No kernel of PyTorch's can run here. */
unsigned __cudaPushCallConfiguration(void)
{
    return launch_error = cudaErrorNoKernelImageForDevice;
}

cudaError_t cudaLaunchKernel(void)
{
    return cudaErrorNoKernelImageForDevice;
}

cudaError_t cudaLaunchKernelExC(void)
{
    return cudaErrorNoKernelImageForDevice;
}

cudaError_t cudaPeekAtLastError(void)
{
    return launch_error;
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t error = launch_error;
    launch_error = cudaSuccess;
    return error;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, int *is_missing)
{
    *function = dlsym(RTLD_DEFAULT, name);
    if (is_missing)
        *is_missing = !*function;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total)
{
    struct cudaDeviceProp properties;
    cudaError_t result = cudaGetDeviceProperties(&properties, sim_begin_call_in_context());
    *unused = *total = properties.totalGlobalMem;
    return result;
}

cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned flags)
{
    return cudaMallocHost(memory, size);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device,
                                size_t size, cudaStream_t stream)
{
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    *least = 0;
    *greatest = -1;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
{
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end)
{
    *milliseconds = 1;
    return cudaSuccess;
}

/* With the flag, an event in a capture is recorded by each replay. */
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned is_external)
{
    return is_external ? sim_enqueue(stream, &(struct sim_node){.kind = SIM_RECORD, .event = event})
                       : cudaEventRecord(event, stream);
}

/* What a graph is given to hold, it holds for good. */
cudaError_t cudaUserObjectCreate(void **object, void *subject)
{
    *object = subject;
    return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(void)
{
    return cudaSuccess;
}
