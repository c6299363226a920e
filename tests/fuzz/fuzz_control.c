/* Control messages, through a real socket, with up to three descriptors. */
#include "proto/message.h"
#include "tests/fuzz/fuzz.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static int ends[2];
    HOLDS(ends[1] || socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    int first_free = dup(ends[0]);
    close(first_free);
    uint8_t count;
    take(&data, &size, &count, 1);
    count %= 4;
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(3 * sizeof(int))];
    } control = {.header = {CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(control.bytes + CMSG_LEN(0), (int[3]){ends[0], ends[0], ends[0]}, 3 * sizeof(int));
    struct msghdr packet = {.msg_iov = &(struct iovec){(void *)data, size},
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = count ? CMSG_SPACE(count * sizeof(int)) : 0};
    HOLDS(sendmsg(ends[0], &packet, 0) == (ssize_t)size);

    struct sbn_message message;
    struct sbn_error error;
    bool received = sbn_message_receive(ends[1], &message, &error) == SBN_RECEIVED;
    if (received && message.type == SBN_MESSAGE_JOIN) {
        const struct sbn_join *join = &message.body.join;
        message.body.join.id[SBN_ID_MAX - 1] = '\0';
        HOLDS(message.descriptors[0] >= 0);
        HOLDS(sbn_join_check(join, &error) ||
              (join->rank >= 0 && join->rank < join->size && join->size <= SBN_MAX_RANKS));
    } else if (received) {
        sbn_status status = sbn_error_import(&error, &message.body.failure);
        HOLDS(status > SBN_OK && status < SBN_STATUS_COUNT && !strchr(error.text, '\n'));
    }
    sbn_message_close_descriptors(&message);
    HOLDS(fcntl(first_free, F_GETFD) < 0);
    return 0;
}
