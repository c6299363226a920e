/* Use is counted afresh each time, so no tally can drift. */
#include "daemon/syncbnd/quota.h"

#include "daemon/syncbnd/discard.h"
#include "daemon/syncbnd/group.h"

#include <inttypes.h>
#include <sys/resource.h>
#include <utlist.h>

/* Memory counts at what a group could come to use here: every segment full, a worker with its
 * buffers, and the coordinator's tables. */
#define WORKER_MEMORY (UINT64_C(16) << 20)
enum { COORDINATOR_MEMORY_PER_RANK = 1024, DESCRIPTORS_PER_RANK = 3 };

static uint64_t memory_of_group(int size)
{
    return WORKER_MEMORY + (uint64_t)size * COORDINATOR_MEMORY_PER_RANK;
}

bool quota_exceeds_descriptors(uint64_t connections)
{
    struct rlimit files = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    return connections * DESCRIPTORS_PER_RANK > files.rlim_cur / 8 * 7;
}

sbn_status quota_check_connection(const struct connection *newcomer, struct sbn_error *error)
{
    uint64_t held = 0, limit = newcomer->server->config.limits.connections;
    const struct connection *connection;
    DL_FOREACH (newcomer->server->connections, connection)
        held += connection->uid == newcomer->uid;
    if (held > limit)
        return sbn_fail(error, SBN_ERR_LIMIT,
                        "uid %u has %" PRIu64 " connections to the daemon, which is the limit "
                        "(connections_per_user in [limits])",
                        newcomer->uid, limit);
    if (discards_are_stuck(newcomer->uid))
        return sbn_fail(error, SBN_ERR_LIMIT,
                        "uid %u has sent the daemon too many descriptors that will not close",
                        newcomer->uid);
    if (quota_exceeds_descriptors(held))
        return sbn_fail(error, SBN_ERR_LIMIT,
                        "uid %u would leave the daemon too many open files to serve others; raise "
                        "its limit (ulimit -n)",
                        newcomer->uid);
    return SBN_OK;
}

sbn_status quota_check_join(const struct connection *newcomer, const struct sbn_join *join,
                            struct sbn_error *error)
{
    const struct limits *limits = &newcomer->server->config.limits;
    uint64_t groups = 0, memory = sizeof(struct sbn_segment);
    bool is_new = true;
    const struct group *group;
    DL_FOREACH (newcomer->server->groups, group) {
        int ranks = 0, present = 0;
        const struct member *member;
        DL_FOREACH (group->members, member) {
            ranks += member->uid == newcomer->uid;
            present += member->uid == newcomer->uid && member->connection;
        }
        groups += ranks > 0;
        memory += ranks ? memory_of_group(group->size) + ranks * sizeof(struct sbn_segment) : 0;
        /* A run that has all its ranks is not the one that this rank joins. */
        bool has_room = group->state == GROUP_FORMING || group->state == GROUP_PAUSED;
        is_new &= !(present && has_room && sbn_id_equal(group->id, join->id));
    }
    if (is_new && groups >= limits->groups)
        return sbn_fail(error, SBN_ERR_LIMIT,
                        "uid %u has %" PRIu64 " groups on %s, which is the limit (groups_per_user "
                        "in [limits])",
                        newcomer->uid, limits->groups, newcomer->server->host);
    if (memory + (is_new ? memory_of_group(join->size) : 0) > limits->memory)
        return sbn_fail(error, SBN_ERR_LIMIT,
                        "the groups of uid %u on %s could take more than %" PRIu64
                        " MiB, which is the limit (memory_per_user in [limits])",
                        newcomer->uid, newcomer->server->host, limits->memory >> 20);
    return SBN_OK;
}
