#include "daemon/syncbnd/partner.h"

#include "daemon/coordinator/assembly.h"

#include <stdlib.h>
#include <sys/param.h>
#include <utlist.h>

enum { MOST_PARTNERS = 32 };
#define LONGEST_PROBE (300 * SBN_SECOND)

struct partner {
    struct partner *prev, *next;
    struct server *server;
    uv_process_t process;
    char id[SBN_ID_MAX];
};

static void on_closed(uv_handle_t *handle)
{
    free(handle->data);
}

static void on_exit_of_partner(uv_process_t *process, int64_t code, int signal)
{
    struct partner *partner = process->data;
    DL_DELETE(partner->server->partners, partner);
    uv_close((uv_handle_t *)process, on_closed);
}

static int spawn(struct server *server, const char *id, uint64_t timeout_ns)
{
    struct partner *partner = calloc(1, sizeof *partner);
    if (!partner)
        return UV_ENOMEM;
    *partner = (struct partner){.server = server, .process.data = partner};
    snprintf(partner->id, sizeof partner->id, "%s", id);
    char program[PATH_MAX + 16], seconds[32];
    snprintf(program, sizeof program, "%s/syncbnctl", server->folder);
    snprintf(seconds, sizeof seconds, "%f",
             sbn_seconds(MIN(timeout_ns + SBN_SECOND, LONGEST_PROBE)));
    char *arguments[] = {program,     "partner", "--socket", (char *)server->socket_path,
                         "--timeout", seconds,   NULL};
    /* Not as an argument, which other users could read. */
    setenv("SYNCBN_GROUP", id, 1);
    int result = uv_spawn(
        server->loop, &partner->process,
        &(uv_process_options_t){.exit_cb = on_exit_of_partner, .file = program, .args = arguments});
    unsetenv("SYNCBN_GROUP");
    if (result == 0)
        DL_APPEND(server->partners, partner);
    else
        uv_close((uv_handle_t *)&partner->process, on_closed);
    return result;
}

bool partner_provide(struct server *server, struct peer *from, const struct dispatch *dispatch)
{
    const struct seat_news *seat = &dispatch->seat;
    if (dispatch->type != DISPATCH_SEAT || !sbn_id_is_probe(dispatch->id) || seat->size != 2 ||
        seat->rank != 0 || seat->departure != PRESENT || has_roster(dispatch->roster))
        return true;
    int count = 0;
    const struct partner *partner;
    DL_FOREACH (server->partners, partner) {
        if (sbn_id_equal(partner->id, dispatch->id))
            return true;
        count++;
    }
    int result = count < MOST_PARTNERS ? spawn(server, dispatch->id, seat->timeout_ns) : UV_EBUSY;
    if (result == 0)
        return true;
    struct sbn_error why;
    sbn_error_set(&why, SBN_ERR_SYSTEM,
                  "the daemon on %s cannot run syncbnctl for a probe, beside %d others: %s",
                  server->host, count, uv_strerror(result));
    refuse_seat(from, dispatch->id, seat->nonce, &why);
    return false;
}

void partners_stop(struct server *server)
{
    struct partner *partner;
    DL_FOREACH (server->partners, partner)
        uv_process_kill(&partner->process, SIGKILL);
}
