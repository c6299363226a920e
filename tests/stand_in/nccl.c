/* A star over TCP, run by a thread. Like NCCL without blocking: a call returns "in progress" before
 * its kernel is in the stream, an error comes through ncclCommGetAsyncError while the kernel ends
 * normally, and tearing anything down hangs. */
#include "daemon/worker/nccl_library.h"
#include "proto/atomic.h"
#include "tests/stand_in/stand_in.h"

#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

enum { SYSTEM_ERROR = 2, REMOTE_ERROR = 6, MOST_RANKS = 16 };

static struct {
    int size, rank, listener;
    struct sockaddr_in root;
    int sockets[MOST_RANKS];
    int state;
    sem_t work;
    char *all;
    size_t count;
    struct stand_in_stream *stream;
    uint64_t first_sequence;
} world;

static bool transfer(int socket, void *bytes, size_t size, bool sends)
{
    for (size_t done = 0; done < size;) {
        ssize_t step = sends ? send(socket, (char *)bytes + done, size - done, MSG_NOSIGNAL)
                             : recv(socket, (char *)bytes + done, size - done, 0);
        if (step <= 0)
            return false;
        done += step;
    }
    return true;
}

static bool connect_star(void)
{
    for (int others = world.rank == 0 ? world.size - 1 : 1; others > 0; others--) {
        int rank = world.rank;
        int link = rank == 0 ? accept(world.listener, NULL, NULL) : socket(AF_INET, SOCK_STREAM, 0);
        if ((rank != 0 && connect(link, (struct sockaddr *)&world.root, sizeof world.root) != 0) ||
            !transfer(link, &rank, sizeof rank, rank != 0))
            return false;
        setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        world.sockets[rank] = link;
    }
    return true;
}

static bool gather(void)
{
    bool is_root = world.rank == 0;
    int first = is_root ? 1 : world.rank, end = is_root ? world.size : first + 1;
    for (int rank = first; rank < end; rank++) {
        size_t count = world.count;
        if (!transfer(world.sockets[rank], &count, sizeof count, !is_root))
            return false;
        REQUIRE(count == world.count);
        if (!transfer(world.sockets[rank], world.all + rank * count, count, !is_root))
            return false;
    }
    for (int rank = first; rank < end; rank++)
        if (!transfer(world.sockets[rank], world.all, world.size * world.count, is_root))
            return false;
    return true;
}

/* Returns whether this gather is to fail. The warm-up has a sequence number of 0. */
static bool is_doomed(void)
{
    uint64_t sequence;
    memcpy(&sequence, world.all + world.rank * world.count + sizeof(uint64_t), sizeof sequence);
    world.first_sequence = world.first_sequence ? world.first_sequence : sequence;
    const char *at = getenv("NCCL_STAND_IN_AT");
    if (is_set_to("NCCL_STAND_IN", "fails-once") && at)
        return world.first_sequence == 1 && sequence == strtoull(at, NULL, 10);
    return is_set_to("NCCL_STAND_IN", "gathers-fail") && sequence > 0;
}

static void *run(void *unused)
{
    usleep(3000);
    bool connected = !is_set_to("NCCL_STAND_IN", "init-fails") && connect_star();
    sbn_store(&world.state, connected ? NCCL_SUCCESS : SYSTEM_ERROR);
    for (unsigned turn = 0;; turn++) {
        while (sem_wait(&world.work) != 0)
            continue;
        if (turn % 3 == 0)
            usleep(200);
        sbn_store(&world.stream->busy, true);
        sbn_store(&world.state, NCCL_SUCCESS);
        bool doomed = is_doomed();
        if (!gather() || doomed) {
            /* The headers stay plausible. */
            if (world.count > 320)
                memset(world.all + 320, 0x3f, world.count - 320);
            sbn_store(&world.state, REMOTE_ERROR);
        }
        sbn_store(&world.stream->busy, false);
    }
    return NULL;
}

int ncclGetVersion(int *version)
{
    *version = 22809;
    return NCCL_SUCCESS;
}

int ncclGetUniqueId(struct nccl_id *id)
{
    struct ifaddrs *entries;
    const char *interface = getenv("NCCL_SOCKET_IFNAME");
    REQUIRE(interface && interface[0] == '=' && getifaddrs(&entries) == 0);
    for (const struct ifaddrs *entry = entries; entry && !world.root.sin_family;
         entry = entry->ifa_next)
        if (entry->ifa_addr && entry->ifa_addr->sa_family == AF_INET &&
            strcmp(entry->ifa_name, interface + 1) == 0)
            memcpy(&world.root, entry->ifa_addr, sizeof world.root);
    freeifaddrs(entries);
    struct sockaddr *root = (struct sockaddr *)&world.root;
    world.listener = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(bind(world.listener, root, sizeof world.root) == 0 &&
            listen(world.listener, MOST_RANKS) == 0 &&
            getsockname(world.listener, root, &(socklen_t){sizeof world.root}) == 0);
    memcpy(id, &world.root, sizeof world.root);
    return NCCL_SUCCESS;
}

static void pry(const char *path)
{
    FILE *file = fopen(path, "re");
    fprintf(stderr, "the stand-in opens the file: %s\n", file ? "it can" : strerror(errno));
    if (file)
        fclose(file);
}

/* What NCCL does for its proxy thread, and a worker's confinement must allow. */
static void prepare_proxy(void)
{
    char path[] = "/dev/shm/stand-in-XXXXXX";
    int queue = mkstemp(path);
    REQUIRE(queue >= 0 && unlink(path) == 0 && fallocate(queue, 0, 0, 4096) == 0);
    REQUIRE(socket(AF_UNIX, SOCK_DGRAM, 0) >= 0);
}

int ncclCommInitRankConfig(void **communicator, int size, struct nccl_id id, int rank,
                           struct nccl_config *config)
{
    REQUIRE(config->magic == 0xcafebeef && config->blocking == 0 && config->max_blocks == 1);
    REQUIRE(stand_in_has_context() && is_set_to("NCCL_RAS_ENABLE", "0") && size <= MOST_RANKS);
    prepare_proxy();
    const char *secret = getenv("NCCL_STAND_IN_PRY");
    if (secret)
        pry(secret);
    memcpy(&world.root, &id, sizeof world.root);
    world.size = size;
    world.rank = rank;
    world.state = NCCL_IN_PROGRESS;
    pthread_t thread;
    REQUIRE(sem_init(&world.work, 0, 0) == 0 && pthread_create(&thread, NULL, run, NULL) == 0);
    *communicator = &world;
    return NCCL_IN_PROGRESS;
}

int ncclCommGetAsyncError(void *communicator, int *result)
{
    REQUIRE(communicator == &world);
    *result = sbn_load(&world.state);
    return NCCL_SUCCESS;
}

int ncclAllGather(const void *own, void *all, size_t count, int type, void *communicator,
                  void *stream)
{
    world.stream = stream;
    REQUIRE(sbn_load(&world.state) == NCCL_SUCCESS && !sbn_load(&world.stream->busy));
    REQUIRE(type == NCCL_BYTES && stand_in_is_pinned(all, world.size * count) &&
            own == (char *)all + world.rank * count);
    world.all = all;
    world.count = count;
    sbn_store(&world.state, NCCL_IN_PROGRESS);
    sem_post(&world.work);
    return NCCL_IN_PROGRESS;
}

const char *ncclGetErrorString(int result)
{
    return result == REMOTE_ERROR ? "a remote error" : "a system error";
}

const char *ncclGetLastError(void *communicator)
{
    return "the stand-in's own words";
}

int ncclCommAbort(void *communicator)
{
    for (;;)
        sleep(1000);
}

int ncclCommDestroy(void *communicator)
{
    return ncclCommAbort(communicator);
}

__attribute__((destructor)) static void hang_at_exit(void)
{
    if (world.size)
        ncclCommAbort(&world);
}
