#include "daemon/protocol/cluster_message.h"

/* Where a pointer's contents are. Reading points it at the storage. Writing only reads them. */
#define PLACE(wire, pointer, storage)                                                              \
    ((wire)->reading ? (*(pointer) = (storage), (void *)(storage)) : (void *)*(pointer))

/* So that no sum of a clock and a span can overflow. */
static void wire_duration(struct wire *wire, uint64_t *nanoseconds)
{
    wire_field(wire, nanoseconds);
    if (wire->reading && *nanoseconds > SBN_LONGEST_TIMEOUT)
        *nanoseconds = SBN_LONGEST_TIMEOUT;
}

static void wire_error(struct wire *wire, struct sbn_error *error)
{
    wire_field(wire, &error->status);
    wire_text(wire, error->text, sizeof error->text);
    if (wire->reading && error->status)
        sbn_error_import(error, error);
}

/* A malformed header travels as it is, for the coordinator to name its rank. */
static void wire_header(struct wire *wire, struct sbn_header *header)
{
    wire_bytes(wire, header, offsetof(struct sbn_header, layer));
    wire_bytes(wire, header->layer, header->layer_length % SBN_LAYER_MAX);
}

static void wire_worker_address(struct wire *wire, struct worker_address *address)
{
    wire_text(wire, address->settings, sizeof address->settings);
    wire_array(wire, &address->size, address->bytes);
}

static void wire_registration(struct wire *wire, struct registration *rank)
{
    wire_number(wire, &rank->size, SBN_MAX_RANKS);
    wire_field(wire, &rank->rank);
    wire_field(wire, &rank->pid);
    wire_field(wire, &rank->nonce);
    wire_number(wire, &rank->departure, DIED);
    wire_number(wire, &rank->has_joined, true);
    wire_number(wire, &rank->fabric_use, FABRIC_FAILED);
    wire_duration(wire, &rank->timeout_ns);
    wire->failed |= rank->rank >= rank->size;
}

static void wire_location(struct wire *wire, struct location *location)
{
    char raw[sizeof location->text];
    wire_field(wire, &location->sequence);
    wire_number(wire, &location->rank, SBN_MAX_RANKS - 1);
    wire_text(wire, wire->reading ? raw : location->text, sizeof raw);
    if (wire->reading)
        sbn_printable(location->text, sizeof location->text, raw);
}

static void wire_progress(struct wire *wire, struct rank_progress *rank)
{
    if (wire->reading)
        *rank = (struct rank_progress){0};
    wire_number(wire, &rank->departure, DIED);
    wire_number(wire, &rank->abandoned, true);
    wire_number(wire, &rank->out_of_turn, true);
    wire_number(wire, &rank->posted, true);
    wire_field(wire, &rank->rejected);
    if (rank->posted) {
        wire_number(wire, &rank->is_incomplete, true);
        wire_duration(wire, &rank->posted_at);
        wire_header(wire, &rank->request);
    }
}

static void wire_report(struct wire *wire, struct exchange_report *report)
{
    wire_field(wire, &report->sequence);
    wire_number(wire, &report->needs_diagnosis, true);
    wire_error(wire, &report->rejection);
    wire_error(wire, &report->abandonment);
    wire_number(wire, &report->count, SBN_MAX_NODE_RANKS);
    for (uint32_t i = 0; i < report->count && !wire->failed; i++)
        wire_progress(wire, &report->ranks[i]);
}

static void wire_rank_set(struct wire *wire, struct rank_set *set)
{
    uint32_t used = sizeof set->bits;
    if (wire->reading)
        *set = (struct rank_set){{0}};
    while (!wire->reading && used > 0 && set->bits[used - 1] == 0)
        used--;
    wire_array(wire, &used, set->bits);
}

static void wire_status(struct wire *wire, struct group_status *status)
{
    wire_field(wire, &status->settled);
    wire_number(wire, &status->waits, true);
    wire_duration(wire, &status->waited_ns);
    wire_header(wire, &status->request);
    wire_rank_set(wire, &status->awaited);
    wire_rank_set(wire, &status->left);
    wire_rank_set(wire, &status->died);
    wire_rank_set(wire, &status->silent);
    wire_error(wire, &status->notice);
    wire_error(wire, &status->stall);
    wire_error(wire, &status->last_refusal);
    for (int i = 0; i < MOST_LOCATED; i++)
        wire_location(wire, &status->locations[i]);
}

static void wire_non_finite(struct wire *wire, struct non_finite firsts[DIRECTIONS])
{
    for (struct non_finite *first = firsts; first < firsts + DIRECTIONS; first++) {
        wire_field(wire, &first->sequence);
        wire_number(wire, &first->rank, SBN_MAX_RANKS - 1);
        wire_field(wire, &first->channel);
        wire_header(wire, &first->request);
    }
}

static void wire_stats(struct wire *wire, struct node_stats *stats)
{
    wire_field(wire, &stats->sample);
    wire_array(wire, &stats->count, stats->shares);
    wire_field(wire, &stats->costly.weight);
    wire_header(wire, &stats->costly.request);
    wire_non_finite(wire, stats->non_finite);
}

static void wire_stragglers(struct wire *wire, struct stragglers *stragglers)
{
    wire_field(wire, &stragglers->typical);
    wire_number(wire, &stragglers->last, SBN_MAX_RANKS - 1);
    wire_field(wire, &stragglers->last_pid);
    wire_field(wire, &stragglers->cost);
    wire_rank_set(wire, &stragglers->late);
    wire_header(wire, &stragglers->costly);
    wire_non_finite(wire, stragglers->non_finite);
    wire_array(wire, &stragglers->count, stragglers->shares);
}

static void wire_reached(struct wire *wire, struct cluster_message *message,
                         struct worker_address *storage)
{
    wire_number(wire, &message->reached.phase, PHASE_CONNECTED);
    if (message->reached.phase != PHASE_OPEN)
        return;
    wire_field(wire, &message->reached.fewest_replies);
    wire_field(wire, &message->reached.most_replies);
    wire_worker_address(wire, PLACE(wire, &message->reached.address, storage));
}

static void wire_advance(struct wire *wire, struct cluster_message *message,
                         struct remote_worker *storage)
{
    wire_number(wire, &message->advance.phase, PHASE_CONNECTED);
    wire_field(wire, &message->advance.resume_at);
    wire_number(wire, &message->advance.replays, true);
    wire_number(wire, &message->advance.remote_count, MAX_REMOTE_WORKERS);
    for (uint32_t i = 0; i < message->advance.remote_count && !wire->failed; i++) {
        struct remote_worker *remote = PLACE(wire, &message->advance.remotes[i], &storage[i]);
        wire_number(wire, &remote->node, SBN_MAX_RANKS - 1);
        wire_field(wire, &remote->ip);
        wire_worker_address(wire, &remote->address);
    }
}

static void wire_why(struct wire *wire, struct cluster_message *message, struct sbn_error *storage)
{
    wire_error(wire, PLACE(wire, &message->why, storage));
    wire->failed |=
        !message->why->status && !(message->type == CLUSTER_END && message->kind == END_FINISHED);
}

static void wire_message(struct wire *wire, struct cluster_message *message,
                         struct cluster_message_storage *storage)
{
    uint32_t type = message->type;
    wire_field(wire, &type);
    message->type = type <= CLUSTER_NO_RANKS ? type : CLUSTER_UNKNOWN;
    wire_text(wire, PLACE(wire, &message->id, storage->id), SBN_ID_MAX);
    wire_field(wire, &message->incarnation);
    wire_field(wire, &message->generation);
    wire_field(wire, &message->node);
    switch (message->type) {
    case CLUSTER_REGISTER:
        wire_registration(wire, &message->registration);
        break;
    case CLUSTER_REACHED:
        wire_reached(wire, message, &storage->address);
        break;
    case CLUSTER_REPORT:
        wire_report(wire, PLACE(wire, &message->report, &storage->report));
        break;
    case CLUSTER_FAULT:
    case CLUSTER_END:
        wire_number(wire, &message->kind, message->type == CLUSTER_END ? END_FAILED : FAULT_FATAL);
        wire_why(wire, message, &storage->why);
        break;
    case CLUSTER_TOPOLOGY:
        wire_span(wire, &message->topology, SBN_TOPOLOGY_MAX);
        break;
    case CLUSTER_REFUSE:
        wire_field(wire, &message->refused_nonce);
        wire_why(wire, message, &storage->why);
        break;
    case CLUSTER_START:
        wire_number(wire, &message->start.size, SBN_MAX_RANKS);
        wire_span(wire, &message->start.topology, SBN_TOPOLOGY_MAX);
        wire_span(wire, &message->start.nonces, SBN_MAX_NODE_RANKS * SBN_NONCE_SIZE);
        wire_error(wire, PLACE(wire, &message->why, &storage->why));
        break;
    case CLUSTER_ADVANCE:
        wire_advance(wire, message, storage->remotes);
        break;
    case CLUSTER_WATCH:
    case CLUSTER_GET_STATS:
        wire_field(wire, &message->watch);
        break;
    case CLUSTER_STATUS:
        wire_status(wire, PLACE(wire, &message->status, &storage->status));
        break;
    case CLUSTER_STATS:
        wire_stats(wire, PLACE(wire, &message->stats, &storage->stats));
        break;
    case CLUSTER_STRAGGLERS:
        wire_stragglers(wire, PLACE(wire, &message->stragglers, &storage->stragglers));
        break;
    case CLUSTER_WAIT:
        wire_field(wire, &message->wait.wait.sequence);
        wire_duration(wire, &message->wait.wait.waited_ns);
        wire_duration(wire, &message->wait.timeout_ns);
        break;
    case CLUSTER_LOCATION:
    case CLUSTER_GET_LOCATION:
        wire_location(wire, PLACE(wire, &message->location, &storage->location));
        break;
    default:
        break;
    }
}

struct span cluster_message_encode(const struct cluster_message *message)
{
    static uint8_t bytes[CLUSTER_MESSAGE_MAX];
    static struct cluster_message_storage untouched;
    struct wire wire = wire_for_writing(bytes, sizeof bytes);
    struct cluster_message copy = *message;
    wire_message(&wire, &copy, &untouched);
    return (struct span){bytes, wire.failed ? 0 : (uint32_t)wire.at};
}

bool cluster_message_decode(struct cluster_message *message,
                            struct cluster_message_storage *storage, struct span frame)
{
    struct wire wire = wire_for_reading(frame.bytes, frame.size);
    *message = (struct cluster_message){0};
    wire_message(&wire, message, storage);
    return !wire.failed && sbn_id_check(message->id, &(struct sbn_error){0}) == SBN_OK;
}

void append_locations(struct sbn_error *sentence, const struct location locations[MOST_LOCATED])
{
    for (int i = 0; i < MOST_LOCATED && *locations[i].text; i++)
        sbn_error_append(sentence, "; rank %u is at: %s", locations[i].rank, locations[i].text);
}

void cluster_message_trace(const struct cluster_message *message, const char *action,
                           const char *preposition, const char *host)
{
    static const char *const names[] = {"a message of a later release",
                                        "REGISTER",
                                        "REACHED",
                                        "REPORT",
                                        "FAULT",
                                        "TOPOLOGY",
                                        "REFUSE",
                                        "START",
                                        "ADVANCE",
                                        "RUN",
                                        "WATCH",
                                        "STATUS",
                                        "END",
                                        "GET_TOPOLOGY",
                                        "GET_STATS",
                                        "STRAGGLERS",
                                        "STATS",
                                        "WAIT",
                                        "LOCATION",
                                        "GET_LOCATION",
                                        "GET_RANKS",
                                        "NO_RANKS"};
    static const char *const departures[] = {"", " has left", " has exited"};
    if (log_threshold() > LOG_LEVEL_DEBUG)
        return;
    struct sbn_error fields = {0};
    if (message->type == CLUSTER_REGISTER)
        sbn_error_append(&fields, ": rank %u of %u%s", message->registration.rank,
                         message->registration.size, departures[message->registration.departure]);
    else if (message->type == CLUSTER_START)
        sbn_error_append(&fields, ": generation %u, node %u", message->generation, message->node);
    else if (message->type == CLUSTER_REACHED || message->type == CLUSTER_ADVANCE)
        sbn_error_append(&fields, ": %s", phases[message->reached.phase].name);
    else if (message->why && message->why->status)
        sbn_error_append(&fields, ": %s", message->why->text);
    char name[SBN_GROUP_NAME_SIZE];
    sbn_id_name(message->id, name);
    log_debug("group %s: %s %s %s %s%s", name, action, names[message->type], preposition, host,
              fields.text);
}
