/* The worker polls while exchanges come, yielding in case cores are short. When they stop it sleeps
 * until a rank rings. A GPU cannot ring, so while one may post the worker only naps. */
#include "daemon/worker/loop.h"

#include "daemon/common/log.h"
#include "daemon/common/wording.h"
#include "proto/atomic.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/socket.h>

#define POLL_FOR_HOSTS (1 * SBN_MILLISECOND)
#define POLL_FOR_GPUS (10 * SBN_MILLISECOND)
#define LONGEST_NAP (25 * SBN_MILLISECOND)

/* A nap is this fraction of the silence before it, so it adds under 1% to that. */
enum { NAPS_PER_SILENCE = 128 };

struct loop {
    struct hub *hub;
    uint64_t last_news;
    uint64_t stall_logged; /* the exchange that the log has named */
    bool announced_sleep;
};

static void wake_up(struct loop *loop, uint64_t now)
{
    loop->last_news = now;
    if (loop->announced_sleep)
        hub_announce_sleep(loop->hub, false);
    loop->announced_sleep = false;
}

/* Shows a wait to operators. Returns when to do so next. */
static uint64_t report_wait(struct loop *loop, const struct judgement *judgement, uint64_t now)
{
    struct board *board = loop->hub->board;
    const struct round *round = &loop->hub->round;
    if (!judgement->request) {
        sbn_store(&board->waiting_since, 0);
        return SBN_NEVER;
    }
    for (int rank = 0; rank < round->size; rank++)
        sbn_store(&board->ranks[rank].posted, round->sequence - !round->ranks[rank].posted);
    board->awaited = *judgement->request;
    sbn_store(&board->waiting_since, judgement->waiting_since);

    if (loop->stall_logged == round->sequence)
        return SBN_NEVER;
    if (now - judgement->waiting_since < STALL_WARNING_AFTER)
        return judgement->waiting_since + STALL_WARNING_AFTER;
    struct sbn_error sentence = {0};
    round_describe_wait(round, judgement->request, STALL_WARNING_AFTER, &sentence);
    log_warning("group %s is stalled: %s", board->name, sentence.text);
    loop->stall_logged = round->sequence;
    return SBN_NEVER;
}

/* Returns false if the daemon has gone. */
static bool sleep_for(struct loop *loop, uint64_t longest)
{
    struct pollfd sources[] = {{.fd = WORKER_DOORBELL, .events = POLLIN},
                               {.fd = WORKER_LINK, .events = POLLIN}};
    struct timespec span = sbn_timespec(MIN(longest, SBN_LONGEST_TIMEOUT));
    if (ppoll(sources, 2, &span, NULL) <= 0)
        return true;
    if (sources[0].revents) {
        eventfd_t rings;
        eventfd_read(WORKER_DOORBELL, &rings);
        wake_up(loop, sbn_now());
    }
    char nudges[SBN_MAX_NODE_RANKS];
    return !sources[1].revents || recv(WORKER_LINK, nudges, sizeof nudges, MSG_DONTWAIT) > 0;
}

static bool rest(struct loop *loop, const struct judgement *judgement, uint64_t now)
{
    uint64_t silence = now - loop->last_news;
    bool only_nap = silence >= POLL_FOR_HOSTS && hub_expects_silent_posts(loop->hub);
    if (silence < (only_nap ? POLL_FOR_GPUS : POLL_FOR_HOSTS)) {
        sched_yield();
        return true;
    }
    if (!loop->announced_sleep) {
        /* A rank may have posted just before this, without ringing: look once more. */
        hub_announce_sleep(loop->hub, true);
        loop->announced_sleep = true;
        return true;
    }
    uint64_t report_again_at = report_wait(loop, judgement, now);
    uint64_t longest = sbn_time_left(MIN(judgement->judge_again_at, report_again_at), now);
    if (only_nap)
        longest = MIN(longest, MIN(silence / NAPS_PER_SILENCE, LONGEST_NAP));
    return sleep_for(loop, longest);
}

void loop_run(struct hub *hub)
{
    struct loop loop = {.hub = hub, .last_news = sbn_now()};
    struct sbn_error failure;
    for (;;) {
        uint64_t now = sbn_now();
        if (hub_observe(hub, now))
            wake_up(&loop, now);
        struct judgement judgement = round_judge(&hub->round, now, &failure);
        if (judgement.verdict == VERDICT_FAIL)
            break;
        if (judgement.verdict == VERDICT_MERGE)
            hub_serve(hub, judgement.request);
        else if (!rest(&loop, &judgement, now))
            return;
    }
    hub_fail(hub, &failure);
}
