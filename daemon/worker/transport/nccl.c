/* An NCCL all-gather of the nodes' totals in mapped host memory, and then our own merge. An
 * all-reduce would give bits that depend on NCCL's choice of algorithm.
 *
 * Every node must gather the same number of bytes, but before the gather none knows what the others
 * ask for. So a gather is as large as the largest exchange so far. If the headers show that this
 * was too little, all see that, and gather again.
 *
 * A call returns before its kernel is enqueued, so the communicator is asked before the stream. */
#include "daemon/worker/sandbox/sandbox.h"
#include "daemon/worker/transport/allreduce.h"
#include "daemon/worker/transport/nccl_library.h"
#include "daemon/worker/transport/transport.h"
#include "proto/cuda_driver.h"

/* One very wide layer should not slow all the others for ever. */
#define LARGEST_USUAL_STRIDE (sizeof(struct partial) + sizeof(double) * 2 * 2048)

static struct {
    const struct worker_config *config;
    struct sbn_cuda_driver cuda;
    struct nccl_library api;
    struct nccl_id id;
    void *stream, *communicator;
    enum { UNMADE, INITIALIZING, WARMING_UP, READY } state;

    char *gathered;
    size_t room, stride, usual_stride;
    const struct partial *own; /* NULL between exchanges */
    struct merge_tree tree;
} nccl;

static sbn_status check_cuda(int result, const char *action, struct sbn_error *error)
{
    return sbn_cuda_driver_check(&nccl.cuda, result, action, error);
}

static sbn_status check_nccl(int result, const char *action, struct sbn_error *error)
{
    if (result == NCCL_SUCCESS || result == NCCL_IN_PROGRESS)
        return SBN_OK;
    const char *detail = nccl.api.last_error(nccl.communicator);
    return sbn_fail(error, SBN_ERR_NETWORK, "NCCL cannot %s: %s%s%s", action,
                    nccl.api.error_text(result), *detail ? ": " : "", detail);
}

static sbn_status find_gpu(int *device, struct sbn_error *error)
{
    int count = 0;
    if (check_cuda(nccl.cuda.device_count(&count), "count the GPUs", error))
        return error->status;
    for (int ordinal = 0; ordinal < count; ordinal++) {
        uint8_t uuid[sizeof nccl.config->gpu];
        if (nccl.cuda.device_at(device, ordinal) == 0 &&
            nccl.cuda.device_uuid(uuid, *device) == 0 &&
            memcmp(uuid, nccl.config->gpu, sizeof uuid) == 0)
            return SBN_OK;
    }
    return sbn_fail(error, SBN_ERR_CUDA,
                    "the rank's GPU is not among the %d that the daemon can see; check its "
                    "CUDA_VISIBLE_DEVICES and its access to /dev/nvidia*",
                    count);
}

static sbn_status take_gpu(struct sbn_error *error)
{
    int device = 0, mode = 0;
    void *context = NULL;
    if (sbn_cuda_driver_load(&nccl.cuda, error) || find_gpu(&device, error) ||
        check_cuda(nccl.cuda.device_attribute(&mode, SBN_CU_COMPUTE_MODE, device), "query the GPU",
                   error))
        return error->status;
    if (mode != SBN_CU_DEFAULT_COMPUTE_MODE)
        return sbn_fail(error, SBN_ERR_CUDA,
                        "the GPU's compute mode is exclusive, so NCCL would lock the trainer out; "
                        "use transport = ucx, or `nvidia-smi -c DEFAULT`");
    int uses_mps = 0;
    if (nccl.cuda.device_attribute(&uses_mps, SBN_CU_MPS_ENABLED, device) == 0 && uses_mps)
        return sbn_fail(error, SBN_ERR_CUDA,
                        "the worker would be a client of MPS, and ending it could wreck the "
                        "trainers' kernels; use transport = ucx");
    if (check_cuda(nccl.cuda.retain_context(&context, device), "make a CUDA context", error) ||
        check_cuda(nccl.cuda.set_context(context), "use the CUDA context", error))
        return error->status;
    return check_cuda(nccl.cuda.create_stream(&nccl.stream, SBN_CU_NON_BLOCKING),
                      "make a CUDA stream", error);
}

static sbn_status load(const struct worker_config *config, struct sbn_error *error)
{
    nccl.config = config;
    nccl.usual_stride = sizeof(struct partial);
    interpose_set_up(&config->ip, false, config->sandbox);
    char interface[64] = "=";
    if (interpose_find_interface(interface + 1, sizeof interface - 1, error))
        return error->status;
    setenv("NCCL_SOCKET_IFNAME", interface, 1);
    if (nccl_library_load(&nccl.api, config->nccl_library, error))
        return error->status;
    return take_gpu(error);
}

static sbn_status get_address(struct worker_address *address, struct sbn_error *error)
{
    snprintf(address->settings, sizeof address->settings, "NCCL %d.%d.%d", nccl.api.version / 10000,
             nccl.api.version / 100 % 100, nccl.api.version % 100);
    if (nccl.config->node != 0)
        return SBN_OK;
    if (check_nccl(nccl.api.get_unique_id(&nccl.id), "make an id", error))
        return error->status;
    address->size = sizeof nccl.id;
    memcpy(address->bytes, &nccl.id, sizeof nccl.id);
    return SBN_OK;
}

static void admit(const struct remote_worker *remotes, int count, uint64_t sequence)
{
    for (int i = 0; i < count; i++)
        if (remotes[i].node == 0)
            memcpy(&nccl.id, remotes[i].address.bytes, sizeof nccl.id);
}

static sbn_status gather(const struct partial *own, size_t stride, struct sbn_error *error)
{
    size_t needed = stride * nccl.config->nodes;
    if (needed > nccl.room) {
        if (nccl.gathered)
            nccl.cuda.free_host(nccl.gathered);
        if (check_cuda(
                nccl.cuda.allocate_host((void **)&nccl.gathered, needed, SBN_CU_PORTABLE_MAPPED),
                "pin memory for NCCL", error))
            return error->status;
        nccl.room = needed;
    }
    nccl.stride = stride;
    char *place = nccl.gathered + stride * nccl.config->node;
    memcpy(place, own, MIN(stride, partial_size(own)));
    return check_nccl(nccl.api.all_gather(place, nccl.gathered, stride, NCCL_BYTES,
                                          nccl.communicator, nccl.stream),
                      "gather", error);
}

static sbn_status poll_completion(bool *complete, struct sbn_error *error)
{
    const char *action = nccl.state == READY ? "gather" : "connect";
    int result = NCCL_IN_PROGRESS;
    *complete = false;
    if (check_nccl(nccl.api.get_async_error(nccl.communicator, &result), action, error) ||
        check_nccl(result, action, error))
        return error->status;
    if (result == NCCL_IN_PROGRESS)
        return SBN_OK;
    int state = nccl.cuda.query_stream(nccl.stream);
    if (state == SBN_CU_NOT_READY)
        return SBN_OK;
    /* A kernel that NCCL gave up on ends normally, with nothing valid in the buffer. */
    if (check_cuda(state, "run NCCL's kernel", error) ||
        check_nccl(nccl.api.get_async_error(nccl.communicator, &result), action, error) ||
        check_nccl(result, action, error))
        return error->status;
    *complete = true;
    return SBN_OK;
}

static sbn_status connect_all(bool *connected, struct sbn_error *error)
{
    *connected = false;
    if (nccl.state == UNMADE) {
        struct nccl_config config = nccl_minimal_config();
        nccl.state = INITIALIZING;
        return check_nccl(nccl.api.init_rank(&nccl.communicator, (int)nccl.config->nodes, nccl.id,
                                             (int)nccl.config->node, &config),
                          "connect", error);
    }
    bool complete;
    sbn_status status = poll_completion(&complete, error);
    if (status || !complete)
        return status;
    /* NCCL makes its connections at the first collective. */
    if (nccl.state == INITIALIZING) {
        nccl.state = WARMING_UP;
        return gather(&(struct partial){0}, sizeof(struct partial), error);
    }
    nccl.state = READY;
    *connected = true;
    return SBN_OK;
}

static sbn_status start(const struct partial *own, struct sbn_error *error)
{
    nccl.own = own;
    return gather(own, nccl.usual_stride, error);
}

static sbn_status find_largest(size_t *largest, struct sbn_error *error)
{
    for (uint32_t node = 0; node < nccl.config->nodes; node++) {
        const struct partial *part = (const struct partial *)(nccl.gathered + node * nccl.stride);
        if (part->tag != nccl.own->tag || part->sequence != nccl.own->sequence ||
            part->sender != node || !partial_is_valid(part))
            return sbn_fail(error, SBN_ERR_NETWORK, "NCCL gathered nonsense from node %u", node);
        *largest = MAX(*largest, partial_size(part));
    }
    return SBN_OK;
}

static sbn_status progress(const struct partial **total, struct sbn_error *error)
{
    *total = NULL;
    bool complete = false;
    size_t largest = 0;
    if (!nccl.own)
        return SBN_OK;
    if (poll_completion(&complete, error) || (complete && find_largest(&largest, error)))
        return error->status;
    if (!complete)
        return SBN_OK;
    if (largest > nccl.stride) {
        nccl.usual_stride = largest <= LARGEST_USUAL_STRIDE ? largest : nccl.usual_stride;
        return gather(nccl.own, largest, error);
    }
    nccl.own = NULL;
    *total = merge_tree_run(&nccl.tree, nccl.gathered, nccl.stride, (int)nccl.config->nodes);
    return *total ? SBN_OK
                  : sbn_fail(error, SBN_ERR_SYSTEM, "the worker is out of memory for an exchange");
}

static int prepare_to_sleep(void)
{
    return TRANSPORT_HAS_NO_EVENTS;
}

const struct transport nccl_transport = {load,  get_address, admit,           connect_all,
                                         start, progress,    prepare_to_sleep};
