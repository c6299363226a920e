/* Control messages on a real socket. */
#include "proto/message.h"
#include "proto/util/atomic.h"
#include "tests/support/unit.h"

#include <pthread.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
enum { TRIES = 5000 };
#else
enum { TRIES = 100000 };
#endif
static int far_end = -1;

static void *speak_and_hang_up(void *unused)
{
    for (int i = 0; i < TRIES; i++) {
        int socket;
        while ((socket = __atomic_exchange_n(&far_end, -1, __ATOMIC_SEQ_CST)) < 0)
            sched_yield();
        sbn_message_send(socket, SBN_MESSAGE_RELEASED, NULL, NULL, 0);
        close(socket);
    }
    return NULL;
}

static void last_words_are_never_lost_to_the_hang_up_that_follows(void **state)
{
    pthread_t speaker;
    assert_int_equal(pthread_create(&speaker, NULL, speak_and_hang_up, NULL), 0);
    int lost = 0;
    for (int i = 0; i < TRIES; i++) {
        int ends[2];
        struct sbn_message message;
        struct sbn_error error;
        enum sbn_receipt receipt;
        assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
        if (i % 2)
            sbn_message_send(ends[0], SBN_MESSAGE_STATUS, NULL, NULL, 0);
        sbn_store_release(&far_end, ends[1]);
        for (int polls = 1;
             (receipt = sbn_message_receive(ends[0], &message, &error)) == SBN_NOTHING_YET; polls++)
            if (polls % 32 == 0)
                sched_yield();
        lost += receipt != SBN_RECEIVED;
        close(ends[0]);
    }
    pthread_join(speaker, NULL);
    assert_int_equal(lost, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(last_words_are_never_lost_to_the_hang_up_that_follows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
