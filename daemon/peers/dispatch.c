#include "daemon/peers/dispatch.h"

#include "proto/clock.h"

/* Where a pointer's contents are: when reading, in the room. Writing only reads them. */
#define PLACE(wire, pointer, spare)                                                                \
    ((wire)->reading ? (*(pointer) = (spare), (void *)(spare)) : (void *)*(pointer))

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

static void wire_card(struct wire *wire, struct card *card)
{
    wire_text(wire, card->settings, sizeof card->settings);
    wire_u32(wire, &card->size, sizeof card->bytes);
    wire_bytes(wire, card->bytes, wire->failed ? 0 : card->size);
}

static void wire_seat(struct wire *wire, struct seat_news *seat)
{
    wire_u32(wire, &seat->size, SBN_MAX_RANKS);
    wire_field(wire, &seat->rank);
    wire_field(wire, &seat->pid);
    wire_field(wire, &seat->nonce);
    wire_u8(wire, &seat->departure, DIED);
    wire_duration(wire, &seat->timeout_ns);
    wire_field(wire, &seat->time_left_ns);
    wire->failed |= seat->rank >= seat->size ||
                    (seat->time_left_ns > SBN_LONGEST_TIMEOUT && seat->time_left_ns != SBN_NEVER);
}

static void wire_attendance(struct wire *wire, struct attendance *at)
{
    if (wire->reading)
        *at = (struct attendance){0};
    wire_u8(wire, &at->departure, DIED);
    wire_u8(wire, &at->abandoned, true);
    wire_u8(wire, &at->gpu_timed_out, true);
    wire_u8(wire, &at->out_of_turn, true);
    wire_u8(wire, &at->posted, true);
    wire_field(wire, &at->rejected);
    if (at->posted) {
        wire_duration(wire, &at->posted_at);
        wire_header(wire, &at->request);
    }
}

static void wire_report(struct wire *wire, struct report *report)
{
    wire_field(wire, &report->sequence);
    wire_u8(wire, &report->concerned, true);
    wire_error(wire, &report->rejection);
    wire_error(wire, &report->abandonment);
    wire_u32(wire, &report->count, SBN_MAX_NODE_RANKS);
    for (uint32_t i = 0; i < report->count && !wire->failed; i++)
        wire_attendance(wire, &report->ranks[i]);
}

static void wire_rank_set(struct wire *wire, struct rank_set *set)
{
    uint32_t used = sizeof set->bits;
    if (wire->reading)
        *set = (struct rank_set){{0}};
    while (!wire->reading && used > 0 && set->bits[used - 1] == 0)
        used--;
    wire_u32(wire, &used, sizeof set->bits);
    wire_bytes(wire, set->bits, used);
}

static void wire_view(struct wire *wire, struct view *view)
{
    wire_field(wire, &view->settled);
    wire_u8(wire, &view->waits, true);
    wire_duration(wire, &view->waited_ns);
    wire_header(wire, &view->request);
    wire_rank_set(wire, &view->awaited);
    wire_rank_set(wire, &view->left);
    wire_rank_set(wire, &view->died);
    wire_rank_set(wire, &view->silent);
    wire_error(wire, &view->notice);
    wire_duration(wire, &view->unwell_ns);
    wire_error(wire, &view->stall);
    wire_error(wire, &view->last_refusal);
}

static void wire_non_finite(struct wire *wire, struct non_finite firsts[DIRECTIONS])
{
    for (struct non_finite *first = firsts; first < firsts + DIRECTIONS; first++) {
        wire_field(wire, &first->sequence);
        wire_u32(wire, &first->rank, SBN_MAX_RANKS - 1);
        wire_field(wire, &first->channel);
        wire_header(wire, &first->request);
    }
}

static void wire_tally(struct wire *wire, struct tally *tally)
{
    wire_field(wire, &tally->round);
    wire_u32(wire, &tally->count, SBN_MAX_NODE_RANKS);
    wire_bytes(wire, tally->shares, wire->failed ? 0 : tally->count * sizeof *tally->shares);
    wire_field(wire, &tally->costly.weight);
    wire_header(wire, &tally->costly.request);
    wire_non_finite(wire, tally->non_finite);
}

static void wire_pace(struct wire *wire, struct pace *pace)
{
    wire_field(wire, &pace->typical);
    wire_u32(wire, &pace->last, SBN_MAX_RANKS - 1);
    wire_field(wire, &pace->last_pid);
    wire_field(wire, &pace->cost);
    wire_rank_set(wire, &pace->late);
    wire_header(wire, &pace->costly);
    wire_non_finite(wire, pace->non_finite);
    wire_u32(wire, &pace->count, MOST_SHARES);
    wire_bytes(wire, pace->shares, wire->failed ? 0 : pace->count * sizeof *pace->shares);
}

static void wire_reached(struct wire *wire, struct dispatch *dispatch, struct dispatch_room *room)
{
    wire_u8(wire, &dispatch->reached.phase, PHASE_CONNECTED);
    if (dispatch->reached.phase != PHASE_OPEN)
        return;
    wire_field(wire, &dispatch->reached.fewest_replies);
    wire_field(wire, &dispatch->reached.most_replies);
    wire_card(wire, PLACE(wire, &dispatch->reached.card, &room->card));
}

static void wire_advance(struct wire *wire, struct dispatch *dispatch, struct dispatch_room *room)
{
    wire_u8(wire, &dispatch->advance.phase, PHASE_CONNECTED);
    wire_field(wire, &dispatch->advance.resume_at);
    wire_u8(wire, &dispatch->advance.replays, true);
    wire_u32(wire, &dispatch->advance.contact_count, MAX_CONTACTS);
    for (uint32_t i = 0; i < dispatch->advance.contact_count && !wire->failed; i++) {
        struct contact *contact = PLACE(wire, &dispatch->advance.contacts[i], &room->contacts[i]);
        wire_u32(wire, &contact->node, SBN_MAX_RANKS - 1);
        wire_field(wire, &contact->address);
        wire_card(wire, &contact->card);
    }
}

static void wire_plan(struct wire *wire, struct dispatch *dispatch)
{
    wire_u32(wire, &dispatch->plan.size, SBN_MAX_RANKS);

    wire_span(wire, &dispatch->plan.directory, SBN_DIRECTORY_MAX);
    wire_span(wire, &dispatch->plan.nonces, SBN_MAX_NODE_RANKS * SBN_NONCE_SIZE);
}

static void wire_body(struct wire *wire, struct dispatch *dispatch, struct dispatch_room *room)
{
    switch (dispatch->type) {
    case DISPATCH_SEAT:
        wire_seat(wire, &dispatch->seat);
        break;
    case DISPATCH_REACHED:
        wire_reached(wire, dispatch, room);
        break;
    case DISPATCH_REPORT:
        wire_report(wire, PLACE(wire, &dispatch->report, &room->report));
        break;
    case DISPATCH_TROUBLE:
        wire_u8(wire, &dispatch->trouble.kind, TROUBLE_FATAL);
        wire_error(wire, PLACE(wire, &dispatch->trouble.why, &room->error));
        wire->failed |= dispatch->trouble.why->status == SBN_OK;
        break;
    case DISPATCH_DIRECTORY:
        wire_span(wire, &dispatch->directory, SBN_DIRECTORY_MAX);
        break;
    case DISPATCH_REFUSE:
        wire_field(wire, &dispatch->refuse.nonce);
        wire_error(wire, PLACE(wire, &dispatch->refuse.why, &room->error));
        wire->failed |= dispatch->refuse.why->status == SBN_OK;
        break;
    case DISPATCH_PLAN:
        wire_plan(wire, dispatch);
        break;
    case DISPATCH_ADVANCE:
        wire_advance(wire, dispatch, room);
        break;
    case DISPATCH_WATCH:
        wire_field(wire, &dispatch->watch);
        break;
    case DISPATCH_VIEW:
        wire_view(wire, PLACE(wire, &dispatch->view, &room->view));
        break;
    case DISPATCH_WHICH_TALLY:
        wire_field(wire, &dispatch->round);
        break;
    case DISPATCH_TALLY:
        wire_tally(wire, PLACE(wire, &dispatch->tally, &room->tally));
        break;
    case DISPATCH_PACE:
        wire_pace(wire, PLACE(wire, &dispatch->pace, &room->pace));
        break;
    case DISPATCH_END:
        wire_u8(wire, &dispatch->end.kind, END_FAILED);
        wire_error(wire, PLACE(wire, &dispatch->end.why, &room->error));
        wire->failed |= dispatch->end.kind != END_OVER && dispatch->end.why->status == SBN_OK;
        break;
    default:
        break;
    }
}

static void wire_dispatch(struct wire *wire, struct dispatch *dispatch, struct dispatch_room *room)
{
    uint32_t type = dispatch->type;
    wire_field(wire, &type);
    dispatch->type = type > 0 && type < DISPATCH_UNKNOWN ? type : DISPATCH_UNKNOWN;
    wire_text(wire, PLACE(wire, &dispatch->id, room->id), SBN_ID_MAX);
    wire_field(wire, &dispatch->roster);
    wire_field(wire, &dispatch->epoch);
    wire_field(wire, &dispatch->node);
    wire_body(wire, dispatch, room);
}

size_t dispatch_encode(const struct dispatch *dispatch, uint8_t *bytes)
{
    struct wire wire = wire_for_writing(bytes, DISPATCH_MAX);
    static struct dispatch_room untouched;
    struct dispatch copy = *dispatch;
    wire_dispatch(&wire, &copy, &untouched);
    return wire.failed ? 0 : wire.at;
}

bool dispatch_decode(struct dispatch *dispatch, struct dispatch_room *room, const uint8_t *bytes,
                     size_t size)
{
    struct wire wire = wire_for_reading(bytes, size);
    *dispatch = (struct dispatch){0};
    wire_dispatch(&wire, dispatch, room);
    return !wire.failed && sbn_id_check(dispatch->id, &(struct sbn_error){0}) == SBN_OK;
}
