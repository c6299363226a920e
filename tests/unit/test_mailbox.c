/* The handshake between ranks and the worker's real loop, as threads that share one mapping, so
 * that ThreadSanitizer can see both sides. Pauses fall around the moment at which the worker goes
 * to sleep, and in every other exchange a rank sleeps at once. */
#include "daemon/worker/loop.h"
#include "proto/mailbox.h"
#include "proto/util/atomic.h"
#include "proto/util/clock.h"
#include "tests/support/random.h"
#include "tests/support/unit.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

enum { RANKS = 3, STEPS = 1500, CHANNELS = 19 };

static struct sbn_segment segments[RANKS];
static struct worker_control control = {.config = {.nodes = 1, .ranks = RANKS}};
static int worker_slept, ranks_slept;

static void *be_the_worker(void *unused)
{
    static struct local_ranks local = {.control = &control, .size = RANKS};
    for (int rank = 0; rank < RANKS; rank++)
        local.segments[rank] = &segments[rank];
    local_ranks_resume(&local, 1, false);
    loop_run(&local, NULL, &(struct sbn_error){0});
    abort();
}

static bool exchange(int rank, uint64_t sequence)
{
    struct sbn_segment *segment = &segments[rank];
    struct sbn_slot *slot = sbn_request_slot(segment, sequence);
    slot->header = (struct sbn_header){.operation = SBN_OP_SUMS, .channels = CHANNELS, .arrays = 1};
    for (int c = 0; c < CHANNELS; c++)
        slot->payload[c] = (double)((sequence + c) << rank);
    __atomic_fetch_add(&worker_slept, sbn_load_seq_cst(&segment->worker.sleeps), __ATOMIC_RELAXED);
    sbn_leave_hints(segment, true);
    sbn_post(segment, sequence, WORKER_DOORBELL);
    /* A lost wake-up would show only as a reply that is there when the wait runs out. */
    uint64_t deadline = sbn_now() + 60 * SBN_SECOND;
    struct sbn_rank_polling polling = {.backoff.until = (sequence + rank) % 2 ? SBN_NEVER : 0};
    bool right = sbn_poll_for_reply(segment, sequence, &polling) ||
                 (sbn_await_reply(segment, sequence, deadline) && sbn_now() < deadline);
    for (int c = 0; c < CHANNELS; c++)
        right = right && segment->reply.payload[c] == (double)((sequence + c) * ((1 << RANKS) - 1));
    return right;
}

static void *be_a_rank(void *segment)
{
    int rank = (int)((struct sbn_segment *)segment - segments);
    struct random random = random_from(rank);
    for (uint64_t sequence = 1; sequence <= STEPS; sequence++) {
        if (random_below(&random, 4) == 0)
            sbn_sleep((uint64_t)((0.8 + 0.5 * random_uniform(&random)) * SBN_MILLISECOND));
        if (!exchange(rank, sequence))
            return NULL;
    }
    return segment;
}

static void *abandon_once_asleep(void *segment)
{
    while (!sbn_load_seq_cst(&((struct sbn_segment *)segment)->rank.sleeps))
        sched_yield();
    sbn_abandon(segment, &(struct sbn_error){SBN_ERR_ABORTED, "enough"}, WORKER_DOORBELL);
    return NULL;
}

static void no_wake_up_is_lost_and_nothing_is_read_early(void **state)
{
    pthread_t worker, ranks[RANKS];
    /* The futex word wraps around on the way. */
    for (int rank = 0; rank < RANKS; rank++)
        segments[rank].wakeups = UINT32_MAX;
    assert_true(pthread_create(&worker, NULL, be_the_worker, NULL) == 0 &&
                pthread_detach(worker) == 0);
    for (int rank = 0; rank < RANKS; rank++)
        assert_int_equal(pthread_create(&ranks[rank], NULL, be_a_rank, &segments[rank]), 0);
    for (int rank = 0; rank < RANKS; rank++) {
        void *result;
        assert_true(pthread_join(ranks[rank], &result) == 0 && result);
        ranks_slept += sbn_load_seq_cst(&segments[rank].wakeups) != UINT32_MAX;
    }
    assert_true(worker_slept > 0 && ranks_slept > 0);

    uint64_t deadline = sbn_now() + 60 * SBN_SECOND;
    assert_int_equal(pthread_create(&ranks[0], NULL, abandon_once_asleep, segments), 0);
    assert_false(sbn_await_reply(segments, STEPS + 1, deadline));
    assert_true(sbn_now() < deadline);
    assert_string_equal(segments[0].abandonment.text, "enough");
    pthread_join(ranks[0], NULL);
}

static void a_rank_polls_through_a_peers_jitter_unless_the_group_has_failed(void **state)
{
    struct sbn_rank_polling polling = {0};
    uint64_t now = sbn_now();
    assert_false(sbn_rank_yields(&polling, now - 20 * SBN_MILLISECOND, &now));
    assert_true(sbn_rank_yields(&polling, now - 5 * SBN_MILLISECOND, &now));

    static struct sbn_segment failed;
    failed.rank.abandoned = 1;
    polling = (struct sbn_rank_polling){0};
    assert_false(sbn_poll_for_reply(&failed, 1, &polling));
    assert_int_equal(polling.backoff.calm + polling.backoff.pause, 0); /* it never yielded */
}

int main(void)
{
    int link[2];
    /* Above the numbers that a worker's descriptors have. */
    while (dup(STDERR_FILENO) < WORKER_FIRST_SEGMENT)
        continue;
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, link) != 0 || dup2(link[0], WORKER_SOCKET) < 0 ||
        dup2(eventfd(0, EFD_NONBLOCK), WORKER_DOORBELL) < 0)
        return EXIT_FAILURE;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_wake_up_is_lost_and_nothing_is_read_early),
        cmocka_unit_test(a_rank_polls_through_a_peers_jitter_unless_the_group_has_failed)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
