/* The worker's own socket calls, on loopback. */
#include "daemon/common/log.h"
#include "daemon/worker/sandbox/interpose.h"
#include "tests/support/unit.h"

#include <errno.h>
#include <poll.h>
#include <unistd.h>

static struct address loopback(uint8_t last)
{
    return (struct address){{[10] = 0xff, 0xff, 127, 0, 0, last}, 0};
}

static int socket_at(struct address address, int flags)
{
    union socket_address bound;
    socklen_t size = address_to_socket(&address, &bound);
    int made = socket(AF_INET, SOCK_STREAM | flags, 0);
    assert_int_equal(bind(made, &bound.any, size), 0);
    return made;
}

static int listener;
static union socket_address port;

/* Takes the socket. */
static bool gets_in(int caller)
{
    int accepted = -1;
    if (connect(caller, &port.any, sizeof port.v4) == 0) {
        assert_int_equal(poll(&(struct pollfd){listener, POLLIN, 0}, 1, 30000), 1);
        accepted = accept(listener, NULL, NULL);
        assert_true(accepted >= 0 ? close(accepted) == 0 : errno == EAGAIN);
    }
    close(caller);
    return accepted >= 0;
}

static void nobody_gets_in_then_only_neighbours_and_then_nobody(void **state)
{
    static struct remote_worker remotes[2];
    struct address own = loopback(1);
    log_begin(LOG_LEVEL_ERROR);
    interpose_set_up(&own, true, SANDBOX_ON);
    listener = socket_at(own, SOCK_NONBLOCK);
    assert_true(listen(listener, 8) == 0 &&
                getsockname(listener, &port.any, &(socklen_t){sizeof port}) == 0);
    assert_false(gets_in(socket_at(loopback(2), 0)));

    remotes[0].ip = loopback(2);
    remotes[1].ip = loopback(4);
    interpose_admit(remotes, 2);
    for (uint8_t last = 1; last <= 5; last++)
        assert_int_equal(gets_in(socket_at(loopback(last), 0)), last % 2 == 0);

    interpose_close();
    assert_false(gets_in(socket_at(loopback(2), 0)));
    assert_int_equal(poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0), 0);
}

static void nothing_listens_on_another_address(void **state)
{
    int everywhere = socket(AF_INET, SOCK_STREAM, 0);
    assert_true(listen(everywhere, 1) < 0 && errno == EACCES);
    close(everywhere);
}

static void an_address_of_a_nat_is_refused(void **state)
{
    struct address outside = {{[10] = 0xff, 0xff, 192, 0, 2, 77}, 0};
    struct sbn_error error;
    char name[16];
    interpose_set_up(&outside, true, SANDBOX_ON);
    assert_int_equal(interpose_find_interface(name, sizeof name, &error), SBN_ERR_NETWORK);
    assert_contains(error.text, "192.0.2.77, which is not one of its addresses");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nobody_gets_in_then_only_neighbours_and_then_nobody),
        cmocka_unit_test(nothing_listens_on_another_address),
        cmocka_unit_test(an_address_of_a_nat_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
