#include "daemon/syncbnd/group.h"

#include <sys/param.h>
#include <utlist.h>

/* A coordinator in reach times a join out itself, and knows who is missing. */
#define COORDINATOR_HEAD_START (SBN_SECOND / 2)

/* While a daemon starts, the reason why it cannot be reached changes fast. */
#define NOTICE_LOG_PAUSE (1 * SBN_SECOND)

/* Returns since when, or 0 if all is well. */
static uint64_t diagnose(const struct group *group, struct sbn_error *notice, uint64_t now)
{
    const struct peer *coordinator = group->coordinator;
    *notice = (struct sbn_error){.status = SBN_OK};
    if (coordinator->silent_since) {
        sbn_error_set(notice, SBN_ERR_NETWORK, "silent: %s (the coordinator, at %s)",
                      coordinator->host, sbn_id_coordinator(group->id));
        return coordinator->silent_since;
    }
    if (!coordinator->up && coordinator->trouble.status) {
        sbn_error_set(notice, coordinator->trouble.status, "the coordinator is %s: %s",
                      coordinator->incompatible ? "incompatible" : "unreachable",
                      coordinator->trouble.text);
        return now;
    }
    if (!group->view.notice.status)
        return 0;
    *notice = group->view.notice;
    return MAX(sbn_time_left(group->viewed_at, group->view.unwell_ns), 1);
}

static void tell_ranks(struct group *group, const struct sbn_error *notice)
{
    if (notice->status == group->notice.status && strcmp(notice->text, group->notice.text) == 0)
        return;
    if (!notice->status && group->notice_logged_at)
        log_info("group %s is no longer held up", group->name);
    group->notice = *notice;
    group->notice_is_logged = !notice->status;
    group->notice_logged_at = notice->status ? group->notice_logged_at : 0;
    const struct member *member;
    DL_FOREACH (group->members, member)
        if (member->connection)
            connection_send(member->connection, SBN_MESSAGE_NOTICE, notice);
}

static uint64_t tell_log(struct group *group, uint64_t now)
{
    if (group->view.stall.status && !group->stall_is_logged)
        log_warning("group %s is stalled: %s", group->name, group->view.stall.text);
    group->stall_is_logged = group->view.stall.status != SBN_OK;
    if (!group->notice.status || group->notice_is_logged)
        return SBN_NEVER;
    if (group->notice_logged_at && now < group->notice_logged_at + NOTICE_LOG_PAUSE)
        return group->notice_logged_at + NOTICE_LOG_PAUSE;
    log_warning("group %s is held up: %s", group->name, group->notice.text);
    group->notice_is_logged = true;
    group->notice_logged_at = now;
    return SBN_NEVER;
}

static uint64_t deadline_of(const struct member *member)
{
    const struct group *group = member->group;
    const struct peer *coordinator = group->coordinator;
    if (member->join_by == SBN_NEVER)
        return group->unwell_since ? group->unwell_since + member->timeout_ns : SBN_NEVER;
    /* A job that runs can outwait a change of keys or releases. One that starts is told at once. */
    if (coordinator->incompatible && !group->has_run)
        return 0;
    bool in_reach = coordinator->up && !coordinator->silent_since;
    return member->join_by + (in_reach ? COORDINATOR_HEAD_START : 0);
}

static void give_up(struct member *member)
{
    struct group *group = member->group;
    struct sbn_error why = group->notice;
    if (!group->coordinator->incompatible || group->has_run)
        sbn_error_set(&why, SBN_ERR_TIMEOUT, "timed out after %g s: %s",
                      sbn_seconds(member->timeout_ns),
                      group->notice.status ? group->notice.text : "the coordinator did not answer");
    if (group->state == GROUP_FORMING)
        member_refuse(member, &why);
    else
        group_give_up(group, &why);
}

uint64_t notices_think(struct group *group, uint64_t now)
{
    struct sbn_error notice;
    uint64_t since = diagnose(group, &notice, now);
    group->unwell_since = since && group->unwell_since ? MIN(since, group->unwell_since) : since;
    tell_ranks(group, &notice);
    uint64_t due_at = tell_log(group, now);
    struct member *member;
    DL_FOREACH (group->members, member) {
        uint64_t deadline = member->connection ? deadline_of(member) : SBN_NEVER;
        if (now >= deadline)
            give_up(member);
        else
            due_at = MIN(due_at, deadline);
    }
    return due_at;
}
