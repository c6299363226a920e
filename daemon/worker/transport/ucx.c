/* The schedule's messages as UCX active messages, on whatever fabric it finds. The daemon sets the
 * variables that UCX reads, since it reads some before main.
 *
 * Connecting: every worker has been told whom to let in. Each makes an endpoint to each neighbour
 * and sends a handshake; hearing one, it sends a second. With both in hand, traffic has passed each
 * way, and the ports can close.
 *
 * Sends into a partition go on succeeding, so that is the coordinator's to notice. */
#include "daemon/worker/sandbox/sandbox.h"
#include "daemon/worker/transport/allreduce.h"
#include "daemon/worker/transport/transport.h"

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

enum { HANDSHAKE_MESSAGE, PARTIAL_MESSAGE };

struct handshake {
    uint64_t tag;
    uint32_t sender;
    uint32_t heard_you;
};

struct neighbour {
    const struct remote_worker *remote;
    ucp_ep_h endpoint;
    bool heard, answered, heard_back;
};

static struct {
    const struct worker_config *config;
    ucp_worker_h worker;
    int events;
    struct allreduce all;
    struct neighbour neighbours[SCHEDULE_MAX_NEIGHBOURS];
    struct handshake handshakes[2];
    bool dialled;
    int unfinished_sends;
    const struct partial *total; /* until the sends are finished too */
    struct sbn_error failure;    /* the first, since callbacks cannot return one */
} ucx;

/* UCX's statuses are as vague as "Input/output error", and only its log has the cause. Its own
 * thread logs too. */
static _Thread_local struct sbn_error logged_errors;

__attribute__((format(printf, 6, 0))) static ucs_log_func_rc_t
on_log(const char *file, unsigned line, const char *function, ucs_log_level_t level,
       const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    char text[SBN_TEXT_MAX];
    if (level <= UCS_LOG_LEVEL_ERROR && vsnprintf(text, sizeof text, format, arguments) > 0)
        sbn_error_append(&logged_errors, "%s%s", *logged_errors.text ? "; " : "", text);
    return UCS_LOG_FUNC_RC_CONTINUE;
}

static const char *cause_of(ucs_status_t status)
{
    return *logged_errors.text ? logged_errors.text : ucs_status_string(status);
}

static void fail_with(const struct neighbour *neighbour, const char *action, ucs_status_t status)
{
    if (ucx.failure.status)
        return;
    struct address address = neighbour->remote->ip;
    address.port = 0;
    sbn_error_set(&ucx.failure, SBN_ERR_NETWORK, "UCX %s the worker at %s: %s", action,
                  ADDRESS_TEXT(&address), cause_of(status));
}

static sbn_status failure_so_far(struct sbn_error *error)
{
    if (ucx.failure.status)
        *error = ucx.failure;
    return ucx.failure.status;
}

static void on_endpoint_error(void *neighbour, ucp_ep_h endpoint, ucs_status_t status)
{
    fail_with(neighbour, "lost", status);
}

static void on_sent(void *request, ucs_status_t status, void *neighbour)
{
    ucx.unfinished_sends--;
    if (status != UCS_OK)
        fail_with(neighbour, "cannot send to", status);
    ucp_request_free(request);
}

static void send_message(struct neighbour *to, unsigned kind, const void *message, size_t size)
{
    if (ucx.failure.status)
        return;
    /* A rendezvous would cost another round trip. */
    ucp_request_param_t parameters = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                      UCP_OP_ATTR_FIELD_USER_DATA |
                                                      UCP_OP_ATTR_FIELD_FLAGS,
                                      .flags = UCP_AM_SEND_FLAG_EAGER,
                                      .cb.send = on_sent,
                                      .user_data = to};
    ucs_status_ptr_t request =
        ucp_am_send_nbx(to->endpoint, kind, NULL, 0, message, size, &parameters);
    if (UCS_PTR_IS_ERR(request))
        fail_with(to, "cannot send to", UCS_PTR_STATUS(request));
    else if (request)
        ucx.unfinished_sends++;
}

static void send_partial(void *context, int neighbour, const struct partial *message)
{
    send_message(&ucx.neighbours[neighbour], PARTIAL_MESSAGE, message, partial_size(message));
}

static ucs_status_t on_partial(void *argument, const void *header, size_t header_size, void *data,
                               size_t size, const ucp_am_recv_param_t *parameters)
{
    if (!ucx.failure.status && !(parameters->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        allreduce_deliver(&ucx.all, data, size, &ucx.failure);
    return UCS_OK;
}

static ucs_status_t on_handshake(void *argument, const void *header, size_t header_size, void *data,
                                 size_t size, const ucp_am_recv_param_t *parameters)
{
    struct handshake handshake;
    if (size != sizeof handshake || (parameters->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    memcpy(&handshake, data, sizeof handshake);
    int index = schedule_find_neighbour(&ucx.all.schedule, (int)handshake.sender);
    if (index >= 0 && handshake.tag == ucx.all.tag) {
        ucx.neighbours[index].heard = true;
        ucx.neighbours[index].heard_back |= handshake.heard_you != 0;
    }
    return UCS_OK;
}

static ucs_status_t set_handler(unsigned kind, ucp_am_recv_callback_t handler)
{
    ucp_am_handler_param_t parameters = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                       UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                                       UCP_AM_HANDLER_PARAM_FIELD_CB,
                                         .id = kind,
                                         .flags = UCP_AM_FLAG_WHOLE_MSG,
                                         .cb = handler};
    return ucp_worker_set_am_recv_handler(ucx.worker, &parameters);
}

static sbn_status load(const struct worker_config *config, struct sbn_error *error)
{
    ucx.config = config;
    interpose_set_up(&config->ip, true, config->sandbox);
    char interface[64];
    if (interpose_find_interface(interface, sizeof interface, error))
        return error->status;

    static ucp_context_h context;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                             .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
    ucp_worker_params_t threads = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucs_log_push_handler(on_log);
    ucs_status_t status = ucp_init(&features, NULL, &context);
    interpose_show_other_interfaces();
    if (status == UCS_OK) {
        *logged_errors.text = '\0';
        status = ucp_worker_create(context, &threads, &ucx.worker);
    }
    if (status == UCS_OK)
        status = ucp_worker_get_efd(ucx.worker, &ucx.events);
    if (status == UCS_OK)
        status = set_handler(HANDSHAKE_MESSAGE, on_handshake);
    if (status == UCS_OK)
        status = set_handler(PARTIAL_MESSAGE, on_partial);
    if (status != UCS_OK)
        return sbn_fail(error, SBN_ERR_NETWORK, "UCX cannot start: %s", cause_of(status));
    *logged_errors.text = '\0';
    return SBN_OK;
}

/* UCX aborts when it meets a peer that differs in these. */
static void describe_settings(char *out, size_t size)
{
    static const char *const names[] = {"UCX_TLS", "UCX_UNIFIED_MODE", "UCX_ADDRESS_VERSION",
                                        "UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"};
    unsigned major, minor, release;
    ucp_get_version(&major, &minor, &release);
    struct sbn_error text = {0};
    sbn_error_append(&text, "UCX %u.%u on IPv%d", major, minor,
                     address_is_v4(&ucx.config->ip) ? 4 : 6);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (getenv(names[i]))
            sbn_error_append(&text, ", %s=%s", names[i], getenv(names[i]));
    snprintf(out, size, "%.*s", (int)size - 1, text.text);
}

static sbn_status get_address(struct worker_address *address, struct sbn_error *error)
{
    ucp_address_t *own;
    size_t size;
    ucs_status_t status = ucp_worker_get_address(ucx.worker, &own, &size);
    if (status != UCS_OK)
        return sbn_fail(error, SBN_ERR_NETWORK, "UCX has no address: %s",
                        ucs_status_string(status));
    if (size > sizeof address->bytes)
        return sbn_fail(error, SBN_ERR_LIMIT,
                        "UCX's address has %zu bytes, and the limit is %zu; name fewer devices in "
                        "UCX_NET_DEVICES",
                        size, sizeof address->bytes);
    memcpy(address->bytes, own, size);
    address->size = (uint32_t)size;
    ucp_worker_release_address(ucx.worker, own);
    describe_settings(address->settings, sizeof address->settings);
    return SBN_OK;
}

static void admit(const struct remote_worker *remotes, int count, uint64_t sequence)
{
    const struct worker_config *config = ucx.config;
    allreduce_init(&ucx.all, (int)config->node, (int)config->nodes, config->tag, sequence,
                   send_partial, NULL);
    for (int i = 0; i < count; i++) {
        int index = schedule_find_neighbour(&ucx.all.schedule, (int)remotes[i].node);
        if (index >= 0)
            ucx.neighbours[index].remote = &remotes[i];
    }
    for (uint32_t heard = 0; heard < 2; heard++)
        ucx.handshakes[heard] = (struct handshake){config->tag, config->node, heard};
    interpose_admit(remotes, count);
}

static void dial(struct neighbour *neighbour)
{
    if (!neighbour->remote) {
        sbn_error_set(&ucx.failure, SBN_ERR_PROTOCOL, "the coordinator left out a neighbour");
        return;
    }
    ucp_ep_params_t parameters = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (const ucp_address_t *)neighbour->remote->address.bytes,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_endpoint_error, neighbour}};
    ucs_status_t status = ucp_ep_create(ucx.worker, &parameters, &neighbour->endpoint);
    if (status != UCS_OK)
        fail_with(neighbour, "cannot connect to", status);
    send_message(neighbour, HANDSHAKE_MESSAGE, &ucx.handshakes[0], sizeof *ucx.handshakes);
}

static sbn_status connect_all(bool *connected, struct sbn_error *error)
{
    int count = ucx.all.schedule.neighbour_count;
    for (int i = 0; i < count && !ucx.dialled && !ucx.failure.status; i++)
        dial(&ucx.neighbours[i]);
    ucx.dialled = true;
    while (ucp_worker_progress(ucx.worker))
        continue;

    bool all_heard = true;
    for (int i = 0; i < count; i++) {
        struct neighbour *neighbour = &ucx.neighbours[i];
        if (neighbour->heard && !neighbour->answered)
            send_message(neighbour, HANDSHAKE_MESSAGE, &ucx.handshakes[1], sizeof *ucx.handshakes);
        neighbour->answered = neighbour->heard;
        all_heard &= neighbour->heard_back;
    }
    *connected = all_heard && ucx.unfinished_sends == 0;
    if (*connected) {
        interpose_close();
        *logged_errors.text = '\0';
    }
    return failure_so_far(error);
}

static sbn_status start(const struct partial *own, struct sbn_error *error)
{
    allreduce_start(&ucx.all, own);
    return failure_so_far(error);
}

static sbn_status progress(const struct partial **total, struct sbn_error *error)
{
    *total = NULL;
    bool busy;
    do {
        busy = ucp_worker_progress(ucx.worker) != 0;
        if (!ucx.total && allreduce_advance(&ucx.all, &ucx.total, error))
            return error->status;
        /* The next exchange overwrites what the sends read. A total that is complete counts even
         * if a neighbour has gone since. */
        if (ucx.total && ucx.unfinished_sends == 0) {
            *total = ucx.total;
            ucx.total = NULL;
            return SBN_OK;
        }
    } while (busy && !ucx.failure.status);
    return failure_so_far(error);
}

static int prepare_to_sleep(void)
{
    ucs_status_t status = ucp_worker_arm(ucx.worker);
    if (status == UCS_OK)
        return ucx.events;
    return status == UCS_ERR_BUSY ? TRANSPORT_HAS_WORK : TRANSPORT_HAS_NO_EVENTS;
}

const struct transport ucx_transport = {load,  get_address, admit,           connect_all,
                                        start, progress,    prepare_to_sleep};
