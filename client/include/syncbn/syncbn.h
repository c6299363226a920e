/* syncbn: batch normalization across processes, equal to one process on the whole batch.
 *
 * Processes join a group through their node's syncbnd. Calls marked "collective" are made by every
 * rank, in the same order. A group belongs to one thread at a time, and different groups are
 * independent. The library never prints or exits, and allocates nothing per exchange.
 *
 * When an exchange fails, it fails on every rank with the same cause, and so does every later one:
 * leave the group. A collective call with a bad argument fails on its own rank. If every rank's
 * call was bad, the group goes on; if not, the other ranks fail too and are told why.
 *
 * Start every struct from zeros, or from its init function where it has one. */
#ifndef SYNCBN_SYNCBN_H
#define SYNCBN_SYNCBN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SYNCBN_VERSION "0.3.0"

#define SYNCBN_ID_MAX 256    /* bytes, with the terminator */
#define SYNCBN_LAYER_MAX 256 /* bytes in a layer's name, with the terminator */
#define SYNCBN_MAX_CHANNELS 65536
#define SYNCBN_MAX_DIMS 8

/* Errors */

typedef enum {
    SYNCBN_OK = 0,
    SYNCBN_ERR_ARGUMENT, /* an argument or environment variable is wrong */
    SYNCBN_ERR_LIMIT,    /* a size is past a limit */
    SYNCBN_ERR_STATE,    /* the call is out of order, or in a forked child */
    SYNCBN_ERR_SYSTEM,   /* out of memory, descriptors or threads */
    SYNCBN_ERR_DAEMON,   /* the daemon cannot be reached, or cannot keep a worker running */
    SYNCBN_ERR_VERSION,  /* the library and the daemons have no protocol in common */
    SYNCBN_ERR_REFUSED,  /* the rank is taken, or the group has another size */
    SYNCBN_ERR_MISMATCH, /* ranks asked for different things */
    SYNCBN_ERR_TOO_FEW,  /* the whole group holds one value a channel */
    SYNCBN_ERR_TIMEOUT,
    SYNCBN_ERR_PEER,     /* another rank left, died, aborted or made a bad call */
    SYNCBN_ERR_ABORTED,  /* this rank called syncbn_abort */
    SYNCBN_ERR_PROTOCOL, /* a malformed message or segment */
    SYNCBN_ERR_CUDA,     /* a CUDA call failed, or this build has no CUDA */
    SYNCBN_ERR_NETWORK,  /* the nodes cannot reach or trust each other, or the transport failed */
} syncbn_status;

/* This thread's last failure, as a sentence. It is valid until the thread's next failure. */
const char *syncbn_last_error(void);

/* A few words for a code. Any thread. */
const char *syncbn_status_name(syncbn_status status);

/* Groups */

typedef struct syncbn_group syncbn_group;

typedef struct {
    const char *socket; /* NULL: SYNCBN_SOCKET, or else /run/syncbn/syncbnd.sock */

    /* Seconds for the join and each exchange, not counting the time in which the process is
     * suspended. 0: SYNCBN_TIMEOUT, or else 1,800. */
    double timeout;

    /* If set, a thread that waits in the join or an exchange calls it ten times a second, and so
     * does one that waits for the group's CUDA work, except to leave. Returning
     * true ends the wait, and the group, with SYNCBN_ERR_ABORTED. */
    bool (*interrupted)(void *context);
    void *context;
    uint64_t reserved[6];
} syncbn_options;

/* For a framework with a timeout of its own in *seconds, or 0 for the library's default. Replaces
 * that with SYNCBN_TIMEOUT if the variable is set. */
syncbn_status syncbn_default_timeout(double *seconds);

/* Looks for mistakes in the environment. Fails if SYNCBN_TIMEOUT, SYNCBN_CUDA_EXCHANGE or one of
 * the PyTorch package's variables has a bad value. In any case it writes to `warning`, unless that
 * is NULL, which variables are unknown and which were likely meant, or "". */
syncbn_status syncbn_check_variables(char *warning, size_t size);

/* Names the CPU kernels that SYNCBN_CPU or the processor selects, and gives the CUDA release that
 * the GPU kernels were built with, such as 12090, or 0 if there are none. Either place may be NULL.
 */
syncbn_status syncbn_kernels(const char **cpu, int *cuda_version);

/* Tries the daemon that syncbn_join would use, by joining and leaving a group that operators do not
 * see. `options` may be NULL. Writes the HOST:PORT for syncbn_new_id_at, or "" outside a cluster.
 */
syncbn_status syncbn_probe(const syncbn_options *options, char coordinator[SYNCBN_ID_MAX]);

/* Makes a group's id, for one process to hand to the others. Whoever knows it may join. If this
 * node's daemon is part of a cluster, the id names it as the coordinator, and works on every node.
 * Otherwise, or with no daemon running, the id is for one node. */
syncbn_status syncbn_new_id(char id[SYNCBN_ID_MAX]);

/* The same, without asking a daemon. `coordinator` is the HOST:PORT of any daemon in the cluster,
 * or NULL for a group on one node. */
syncbn_status syncbn_new_id_at(char id[SYNCBN_ID_MAX], const char *coordinator);

/* Returns when all `size` ranks have joined. `options` may be NULL. On failure, *group is NULL. */
syncbn_status syncbn_join(syncbn_group **group, const char *id, int rank, int size,
                          const syncbn_options *options);

/* Joins SYNCBN_GROUP, with the rank and size that torchrun, syncbnctl, mpirun or srun set. */
syncbn_status syncbn_join_env(syncbn_group **group);

/* Any thread. All are -1 for NULL. */
int syncbn_rank(const syncbn_group *group);
int syncbn_size(const syncbn_group *group);
int syncbn_node_count(const syncbn_group *group);

/* Once the others have waited 10 s for this rank, or half of their timeout, `locate` is asked where
 * the rank is, and then again every few seconds. It writes a sentence such as "reading shard 7",
 * with its terminator, for the log, the status and the timeout's error. It runs on a thread of the
 * library's, and must not use the group. Subgroups inherit it, and NULL removes it. This function
 * and leaving wait for a call that is running. */
typedef void (*syncbn_locator)(void *context, char *text, size_t size);
void syncbn_set_locator(syncbn_group *group, syncbn_locator locate, void *context);

/* Subgroups. These are collective in `parent`, and return when this rank's subgroup has formed. Its
 * ranks keep their order, and it has the parent's options. It is a group like any other, and may
 * outlive the parent. On failure, *subgroup is NULL. */

/* Ranks with the same colour go together. A negative one succeeds with no subgroup. */
syncbn_status syncbn_split(syncbn_group *parent, int colour, syncbn_group **subgroup);

/* Each `size` consecutive ranks go together. It must divide the parent's size; 0 means all. */
syncbn_status syncbn_split_consecutive(syncbn_group *parent, int size, syncbn_group **subgroup);

/* The ranks of each node go together. */
syncbn_status syncbn_split_by_node(syncbn_group *parent, syncbn_group **subgroup);

/* Waits for the CUDA work that the group has enqueued, and returns the group's failure, if any. */
syncbn_status syncbn_check(syncbn_group *group);

/* The group's failure so far, without waiting. Any thread. */
syncbn_status syncbn_peek(syncbn_group *group);

/* The same, but only if the failure has filled results on this rank's GPU with NaN, or is about to.
 * After syncbn_check, SYNCBN_OK here means that the model can be saved. */
syncbn_status syncbn_peek_results(syncbn_group *group);

/* Stands in for a collective call that the caller has found to be bad, and has the same effect. It
 * returns SYNCBN_ERR_ARGUMENT, with `reason` as the sentence. */
syncbn_status syncbn_reject(syncbn_group *group, const char *reason);

/* Fails the group: this rank's wait ends, and the others are told `reason`. Any thread, at any time
 * before syncbn_leave, but not a signal handler. */
void syncbn_abort(syncbn_group *group, const char *reason);

/* Waits for the group's CUDA work and frees the group, which may be NULL. Other ranks fail only if
 * they go on to an exchange that this one never posted. If a daemon is down, it waits up to 5 s for
 * the others to get this rank's last reply too. */
void syncbn_leave(syncbn_group *group);

/* In place of syncbn_leave, for a process that is about to exit. It frees nothing, since CUDA would
 * wait for the whole device. With an `exit_status` of 0 it waits for the group's CUDA work, which
 * the other ranks need. With any other, work that is left aborts the group at once. Returns what
 * syncbn_peek_results would. A process that goes on may call syncbn_leave to free the group. */
syncbn_status syncbn_leave_at_exit(syncbn_group *group, int exit_status);

/* Exchanges
 *
 * These are collective and take host memory. `layer` names the call: ranks must agree in it, and in
 * the operation, the channel count and eps. An output is written only on success, and may be the
 * same array as an input. */

/* `sum` and `sumsq` are those of x - shift over `count` values a channel. `shift` may be NULL for
 * plain sums. Where the mean is a million deviations from the shift, the sums cannot determine the
 * variance, and the call fails. With a count of 0, no array is read. */
typedef struct {
    size_t channels;
    uint64_t count;
    const double *sum, *sumsq, *shift;
} syncbn_moments;

/* `variance` is biased, and may be NULL. A channel that is not finite has an `invstd` of NaN. */
typedef struct {
    uint64_t count;
    double *mean, *invstd, *variance;
} syncbn_stats;

/* For a backward pass, `sum` is that of dy and `dot` that of dy (x - mean). `dot` may be NULL for
 * zeros, so this also adds up any vector. With a count of 0, so may `sum`. */
typedef struct {
    size_t channels;
    uint64_t count;
    const double *sum, *dot;
} syncbn_sums;

/* `dot` may be NULL. */
typedef struct {
    uint64_t count;
    double *sum, *dot;
} syncbn_totals;

/* Each returns when every rank has posted. */
syncbn_status syncbn_reduce(syncbn_group *group, const char *layer, const syncbn_moments *local,
                            double eps, syncbn_stats *global);
syncbn_status syncbn_sum(syncbn_group *group, const char *layer, const syncbn_sums *local,
                         syncbn_totals *global);

/* The same in two halves, to work in between. A post copies its input and does not wait for the
 * other ranks. Its wait must come before the group's next collective call. */
syncbn_status syncbn_reduce_post(syncbn_group *group, const char *layer,
                                 const syncbn_moments *local, double eps);
syncbn_status syncbn_reduce_wait(syncbn_group *group, syncbn_stats *global);
syncbn_status syncbn_sum_post(syncbn_group *group, const char *layer, const syncbn_sums *local);
syncbn_status syncbn_sum_wait(syncbn_group *group, syncbn_totals *global);

/* The whole layer */

typedef enum { SYNCBN_FLOAT32 = 1, SYNCBN_FLOAT64, SYNCBN_FLOAT16, SYNCBN_BFLOAT16 } syncbn_dtype;
typedef enum { SYNCBN_CHANNELS_FIRST, SYNCBN_CHANNELS_LAST } syncbn_layout;
typedef enum { SYNCBN_HOST, SYNCBN_CUDA } syncbn_device;

/* As `momentum`: the running statistics are the plain average of all batches so far. */
#define SYNCBN_CUMULATIVE (-1.0)

/* Each array has one element a channel, and lives on the batch's device. */
typedef struct {
    const char *name;
    size_t channels;
    bool training; /* if not, the running statistics normalize and nothing is exchanged */
    bool relu;     /* applied last, after the residual */
    double eps;
    double momentum;

    syncbn_dtype parameter_dtype; /* 0: fp64 for an fp64 batch, and otherwise fp32 */
    const void *weight, *bias;    /* either may be NULL */

    syncbn_dtype running_dtype;       /* 0: as the parameters */
    void *running_mean, *running_var; /* in training, both may be NULL */
    int64_t *num_batches_tracked;     /* one number; may be NULL, except for SYNCBN_CUMULATIVE */
} syncbn_layer;

/* A layer in training, with eps 1e-5, momentum 0.1 and no arrays. It keeps the pointer `name`. */
syncbn_layer syncbn_layer_init(const char *name, size_t channels);

/* What the tensors of one call have in common. Ranks may differ in all of it but the channels. */
typedef struct {
    syncbn_dtype dtype;
    int dims;                       /* from 2 */
    int64_t sizes[SYNCBN_MAX_DIMS]; /* N, C and the rest, in either layout; a size of 0 is empty */
    syncbn_layout layout;           /* of the tensors that have no strides */
    syncbn_device device;
    void *stream; /* a cudaStream_t of the current device */

    /* On the host, the kernels can use the caller's threads: `run_on_threads` has up to `count` of
     * them call work(argument), and returns when they have. GOMP_parallel is such a function. No
     * result depends on the number. */
    unsigned threads;
    void (*run_on_threads)(void (*work)(void *), void *argument, unsigned count, unsigned zero);
} syncbn_batch;

/* `strides` count elements, in the order of `sizes`. NULL means dense, in the batch's layout. */
typedef struct {
    const void *data;
    const int64_t *strides;
} syncbn_input;

/* An output may be the very same tensor as an input, but may not overlap one in any other way. */
typedef struct {
    void *data;
    const int64_t *strides;
} syncbn_output;

typedef struct {
    syncbn_input x;
    syncbn_input residual; /* optional; added after normalizing */
    syncbn_output y;
    double *saved;       /* in training, 2 C values for backward: the means, then the invstds */
    bool wants_backward; /* see syncbn_backward_is_wanted */
} syncbn_forward_args;

typedef struct {
    syncbn_input x;
    syncbn_input y; /* only with `relu` */
    syncbn_input grad_y;
    const double *saved; /* only in training */

    /* All optional. The last two are of this rank's batch alone, in the parameters' dtype. */
    syncbn_output grad_x;
    syncbn_output grad_residual;
    void *grad_weight, *grad_bias;
} syncbn_backward_args;

/* In training these are collective, even for an empty batch or when no gradient is wanted. In eval,
 * `group` may be NULL.
 *
 * On the host they return when done. On CUDA they enqueue their kernels and return, and may be
 * captured in a graph; the group's first exchange on CUDA waits, as do all where ranks share a GPU.
 * A failure on the GPU fills the results with NaN, and is returned by the group's next call.
 *
 * A failure leaves the running statistics alone. */
syncbn_status syncbn_forward(syncbn_group *group, const syncbn_layer *layer,
                             const syncbn_batch *batch, const syncbn_forward_args *args);
syncbn_status syncbn_backward(syncbn_group *group, const syncbn_layer *layer,
                              const syncbn_batch *batch, const syncbn_backward_args *args);

/* Fusion */

typedef enum {
    SYNCBN_IDENTITY,
    SYNCBN_RELU,
    SYNCBN_RELU6,
    SYNCBN_LEAKY_RELU,
    SYNCBN_SILU,
    SYNCBN_GELU, /* the exact one, with erf */
    SYNCBN_HARDSWISH,
} syncbn_activation;

/* y = activation(normalized x + residual). Give the same to both calls. */
typedef struct {
    syncbn_activation activation;
    double negative_slope; /* of SYNCBN_LEAKY_RELU; not negative */
    syncbn_input residual; /* optional */

    /* Optional: a byte for each position, which is 0 at padding. Whatever the inputs hold there
     * reaches no result, and the outputs are 0 there. Its strides are those of the batch's
     * dimensions without the channels, and may be 0. */
    syncbn_input mask;
    double *valid; /* with a mask in training: forward writes the number of valid positions here */

    /* Optional in training, for a caller whose own kernels apply the layer. The call writes C
     * centers, C scales, C offsets and C gains: doubles for an fp64 batch, and otherwise floats.
     * Forward's y is (x - center) scale + offset, before the residual and the activation.
     * Backward's grad_x is ((x - center) scale + offset + dy) gain, with dy before them too. */
    void *coefficients;

    /* Optional in training, for a caller that must not change its inputs. Forward starts from this
     * layer's running statistics and counter, and only writes those of the call's own layer. */
    const syncbn_layer *earlier;

    /* For a layer that every rank may have skipped. If all batches are empty, forward then leaves
     * `num_batches_tracked` alone, as it does the running statistics. */
    bool ignores_empty;

    /* Optional in training: 2 C doubles, to which forward copies the weights and then the biases.
     * Backward and syncbn_recompute normalize with that copy, so the layer's own may change. */
    double *parameters;

    /* Optional in backward, where y was used twice. The gradient of y is then the sum of this one
     * and `grad_y`, rounded to their dtype. */
    syncbn_input other_grad_y;
    uint64_t reserved[5];
} syncbn_fusion;

/* The layer with what follows it, in the same passes over the tensors. The layer's `relu` and the
 * arguments' `residual` must not be set. Ranks may differ in what they fuse. With a NULL
 * `fusion`, these are the two calls above.
 *
 * Backward works out the activation's input again, so it needs forward's weight and bias, or their
 * copy in `parameters`, and no y. For the three ReLUs it reads `y` instead if that is given, and
 * then needs no residual.
 *
 * In training, forward's `y` may be NULL. */
syncbn_status syncbn_forward_fused(syncbn_group *group, const syncbn_layer *layer,
                                   const syncbn_batch *batch, const syncbn_forward_args *args,
                                   const syncbn_fusion *fusion);
syncbn_status syncbn_backward_fused(syncbn_group *group, const syncbn_layer *layer,
                                    const syncbn_batch *batch, const syncbn_backward_args *args,
                                    const syncbn_fusion *fusion);

/* syncbn_backward_fused in training, in two halves, to work in between. The post reduces and does
 * not wait for the other ranks. Unless it fails, the wait must come before the group's next
 * collective call. Until then the outputs are incomplete, and no array of the call may change. On
 * CUDA both enqueue on the batch's stream, in one capture or in none. The results have the bits of
 * the whole call, which other ranks may make instead. */
syncbn_status syncbn_backward_post(syncbn_group *group, const syncbn_layer *layer,
                                   const syncbn_batch *batch, const syncbn_backward_args *args,
                                   const syncbn_fusion *fusion);
syncbn_status syncbn_backward_wait(syncbn_group *group);

/* For activation checkpointing. Takes the arguments of an earlier forward call in training, with
 * the `saved` that it wrote, and writes the same y and coefficients again. It makes no reduction
 * and no exchange. It leaves the running statistics alone, or copies the `earlier` ones as they
 * are. `fusion` may be NULL. Not collective. */
syncbn_status syncbn_recompute(const syncbn_layer *layer, const syncbn_batch *batch,
                               const syncbn_forward_args *args, const syncbn_fusion *fusion);

/* Whether any rank set `wants_backward` in the forward call that this one has just made. If none
 * did, all may leave the backward call out. On CUDA it waits for that exchange. Not collective. */
syncbn_status syncbn_backward_is_wanted(syncbn_group *group, bool *wanted);

/* For uneven numbers of steps. Every rank calls it when it has run out of data, and counts as empty
 * until the last has. Then `layers`, the same on all ranks and on `device`, get the running
 * statistics of a rank that missed nothing. Each needs its `running_dtype` set. */
syncbn_status syncbn_sit_out(syncbn_group *group, const syncbn_layer *layers, size_t count,
                             syncbn_device device);

/* Binds the group to the current CUDA device and sets it up there, as its first CUDA call would.
 * Call it before a capture that holds that first call. Not collective. */
syncbn_status syncbn_prepare_cuda(syncbn_group *group);

#ifdef __cplusplus
}
#endif

#endif
