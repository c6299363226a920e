#include "daemon/node/wait.h"

#include "daemon/node/lifecycle.h"
#include "daemon/node/ranks.h"

/* The coordinator needs only the node's longest wait, and any that has run out. */
static bool is_news(const struct wait_report *report, const struct waits *waits, uint64_t now)
{
    uint64_t since = now - waits->sent_at;
    if (has_expired(report))
        return !has_expired(&waits->sent) || since >= SBN_WAIT_REPORTS / 8;
    return since >= SBN_WAIT_REPORTS * 3 / 4 ||
           report->wait.waited_ns > waits->sent.wait.waited_ns + since + SBN_WAIT_REPORTS;
}

static void give_up(struct rank *rank, const struct sbn_error *why)
{
    if (rank->group->lifecycle.state == GROUP_FORMING)
        ranks_refuse(rank, why);
    else
        lifecycle_give_up(rank->group, why);
}

static void end_for_lost_coordinator(struct rank *rank)
{
    const struct group *group = rank->group;
    const struct topology *topology = &group->placement.topology;
    const struct peer *coordinator = group->coordinator;
    struct rank_set lost = {{0}};
    for (int number = 0; number < group->size && topology->nodes; number++) {
        const struct node_name *name = &topology->names[topology->node_of_rank[number]];
        if (strcmp(ADDRESS_TEXT(&name->address), sbn_id_coordinator(group->id)) == 0)
            rank_set_add(&lost, number);
    }
    struct sbn_error why = {.status = SBN_ERR_PEER};
    append_ranks(&why, &lost);
    sbn_error_append(&why, "%s on %s cannot go on: the private daemon at %s has ended for good",
                     *why.text ? "" : "the ranks",
                     *coordinator->host ? coordinator->host : "its node",
                     sbn_id_coordinator(group->id));
    give_up(rank, &why);
}

void wait_take_report(struct rank *rank, const struct sbn_wait *wait, uint64_t now)
{
    struct group *group = rank->group;
    struct waits *waits = &group->waits;
    const struct peer *coordinator = group->coordinator;
    const struct sbn_error *notice = &group->notice.told;
    struct cluster_message message = group_message(group, CLUSTER_WAIT);
    message.wait = (struct wait_report){{wait->sequence, MIN(wait->waited_ns, SBN_LONGEST_TIMEOUT)},
                                        rank->timeout_ns};
    if (group->lifecycle.state == GROUP_ENDED)
        return;
    wait_clock_advance(&waits->clock, wait, now);
    if (rank->is_registered && is_news(&message.wait, waits, now)) {
        send_to_coordinator(group, &message);
        waits->sent = message.wait;
        waits->sent_at = now;
    }

    bool is_lost = group->node->is_private &&
                   peer_has_ended(coordinator, coordinator->was_closed) &&
                   (*coordinator->host || group->placement.topology.nodes);
    /* A coordinator that has only just gone may be back in time to say who is missing. */
    bool is_unheard = !peer_is_heard(coordinator) &&
                      (wait->sequence == 0 || coordinator->silent_since ||
                       (notice->status && now - group->notice.since >= SBN_RECOVERY_GRACE));
    uint64_t grace = is_unheard ? SBN_NODE_GRACE : SBN_NODE_RECOVERY_GRACE;
    struct sbn_error why;
    if (wait_clock_has_run(&waits->clock, &waits->lost_since, is_lost, SBN_RETURN_TIMEOUT)) {
        end_for_lost_coordinator(rank);
    } else if (wait->waited_ns >= rank->timeout_ns + grace) {
        sbn_set_timeout(&why, rank->timeout_ns, "%s",
                        notice->status ? notice->text
                        : coordinator->up
                            ? "the coordinator did not answer"
                            : "the coordinator has not been reached, or its name not resolved");
        give_up(rank, &why);
    } else if (has_expired(&message.wait)) {
        /* Any message shows the rank that its daemon is finding the cause. */
        rank->client->send(rank->client, SBN_MESSAGE_NOTICE, notice, -1);
    }
}

bool wait_is_live(const struct group *group, uint64_t now)
{
    /* The other nodes may lack a reply that this one's ranks have, and cannot start without it. */
    if (group->lifecycle.state == GROUP_STARTING)
        return true;
    FOR_EACH (rank, group->ranks.list)
        if (rank->client && rank->departure == LEFT)
            return true;
    /* With no rank left here, only the worker can tell the other nodes what they posted. */
    return !ranks_have_clients(group) || wait_clock_is_live(&group->waits.clock, now);
}

void wait_ask_location(struct group *group, const struct location *location)
{
    group->waits.located_in = location->sequence;
    FOR_EACH (rank, group->ranks.list) {
        if (rank->client && rank->number == (int)location->rank) {
            rank->owes_location = true;
            rank->client->send(rank->client, SBN_MESSAGE_GET_LOCATION, NULL, -1);
        }
    }
}

void wait_pass_location(struct rank *rank, const char *text)
{
    struct location location = {rank->group->waits.located_in, rank->number, ""};
    struct cluster_message message = group_message(rank->group, CLUSTER_LOCATION);
    snprintf(location.text, sizeof location.text, "%.*s", SBN_LOCATION_MAX - 1, text);
    message.location = &location;
    if (rank->owes_location)
        send_to_coordinator(rank->group, &message);
    rank->owes_location = false;
}
