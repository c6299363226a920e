/* Normally: connect, trade hellos, trade greetings, and then frames. Each beat sends an empty
 * frame.
 *
 * TCP goes on sending into a partition, and after one it may take minutes to try again. So a link
 * that is silent for long is dropped, for the dialler to make anew. Time is counted in beats, since
 * a daemon that was itself held up has heard nothing either. */
#include "daemon/peers/link.h"

#include "daemon/peers/dispatch.h"
#include "proto/clock.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BEAT_MILLISECONDS = 500 };
enum { BEATS_TO_CONNECT = 2, BEATS_TO_GREET = 10, BEATS_TO_SILENCE = 4, BEATS_TO_DROP = 8 };
enum { MOST_QUEUED = 64 << 20 };

struct link {
    const struct link_settings *settings;
    void *owner;
    char name[SBN_ADDRESS_MAX + HOST_NAME_SIZE + 32];
    struct address remote;
    uv_tcp_t socket;
    uv_connect_t connecting;
    uv_timer_t beat;
    int open_handles;
    struct channel channel;
    enum { CONNECTING, GREETING, GREETED, CLOSED } state;
    int beats; /* since it began, or once greeted since it was last heard */
    uint64_t heard_at;
    int failure; /* libuv's code, from a call that may not report it at once */
};

static void on_closed(uv_handle_t *handle)
{
    struct link *link = handle->data;
    if (--link->open_handles > 0)
        return;
    channel_close(&link->channel);
    free(link);
}

void link_close(struct link *link)
{
    link->state = CLOSED;
    uv_close((uv_handle_t *)&link->socket, on_closed);
    uv_close((uv_handle_t *)&link->beat, on_closed);
}

static void lose(struct link *link, enum link_loss loss, const struct sbn_error *why)
{
    link_close(link);
    link->settings->events->lost(link->owner, loss, why);
}

static void lose_because(struct link *link, const char *cause)
{
    struct sbn_error why;
    bool greeted = link->state == GREETED;
    const char *here = link->settings->greeting.host;
    if (greeted)
        sbn_error_set(&why, SBN_ERR_NETWORK, "%s has lost %s (%s)", here, link->name, cause);
    else if (link->channel.dialled)
        sbn_error_set(&why, SBN_ERR_NETWORK, "%s cannot reach %s (%s)", here, link->name, cause);
    else
        sbn_error_set(&why, SBN_ERR_NETWORK, "%s did not prove the key (%s)", link->name, cause);
    lose(link, greeted ? LINK_BROKEN : LINK_UNREACHED, &why);
}

static void on_beat(uv_timer_t *timer);

static void fail_soon(struct link *link, int code)
{
    link->failure = code;
    uv_timer_start(&link->beat, on_beat, 0, 0);
}

static void on_written(uv_write_t *request, int status)
{
    /* The read that follows a failure tells more. */
    free(request);
}

static void write_out(struct link *link, const uint8_t *bytes, uint32_t size, bool sealed)
{
    if (link->failure)
        return;
    size_t length = size + (sealed ? CHANNEL_OVERHEAD : 0);
    bool has_room = uv_stream_get_write_queue_size((uv_stream_t *)&link->socket) < MOST_QUEUED;
    uv_write_t *request = has_room ? malloc(sizeof *request + length) : NULL;
    if (!request) {
        fail_soon(link, UV_ENOBUFS);
        return;
    }
    uv_buf_t buffer = {(char *)(request + 1), length};
    if (sealed)
        channel_seal(&link->channel, bytes, size, (uint8_t *)buffer.base);
    else
        memcpy(buffer.base, bytes, size);
    int result = uv_write(request, (uv_stream_t *)&link->socket, &buffer, 1, on_written);
    if (result != 0) {
        free(request);
        fail_soon(link, result);
    }
}

void link_send(struct link *link, const uint8_t *frame, uint32_t size)
{
    write_out(link, frame, size, true);
}

static void on_beat(uv_timer_t *timer)
{
    struct link *link = timer->data;
    link->beats++;
    if (link->failure) {
        lose_because(link, uv_strerror(link->failure));
    } else if (link->state != GREETED) {
        if (link->beats >= (link->state == CONNECTING ? BEATS_TO_CONNECT : BEATS_TO_GREET))
            lose_because(link, link->state == CONNECTING ? "no answer" : "it does not greet");
    } else if (link->beats >= BEATS_TO_DROP) {
        struct sbn_error why;
        sbn_error_set(&why, SBN_ERR_NETWORK, "%s is silent", link->name);
        lose(link, LINK_SILENT, &why);
    } else {
        link_send(link, (const uint8_t *)"", 0);
        if (link->beats == BEATS_TO_SILENCE)
            link->settings->events->silence(link->owner, link->heard_at);
    }
}

static void send_greeting(struct link *link)
{
    uint8_t bytes[GREETING_MAX];
    struct wire wire = wire_for_writing(bytes, sizeof bytes);
    struct greeting ours = link->settings->greeting;
    wire_greeting(&wire, &ours);
    link_send(link, bytes, (uint32_t)wire.at);
}

static void take_greeting(struct link *link, struct span frame)
{
    struct wire wire = wire_for_reading(frame.bytes, frame.size);
    struct greeting theirs;
    struct sbn_error why;
    wire_greeting(&wire, &theirs);
    if (wire.failed) {
        lose_because(link, "its greeting is malformed");
        return;
    }
    link->remote.port = theirs.port;
    snprintf(link->name, sizeof link->name, "%s%s (%s)",
             link->channel.dialled ? "the daemon on " : "node ", theirs.host,
             ADDRESS_TEXT(&link->remote));
    if (greeting_check(&link->settings->greeting, &theirs, link->name, &why)) {
        lose(link, LINK_INCOMPATIBLE, &why);
        return;
    }
    link->state = GREETED;
    link->beats = 0;
    link->settings->events->greeted(link->owner, &theirs);
}

static void take_event(struct link *link, enum channel_event event, struct span frame)
{
    struct sbn_error why;
    if (event == CHANNEL_KEYED) {
        send_greeting(link);
    } else if (event == CHANNEL_FRAME && link->state == GREETING) {
        take_greeting(link, frame);
    } else if (event == CHANNEL_FRAME) {
        if (frame.size > 0 && !link->settings->events->frame(link->owner, frame))
            lose_because(link, "it sent a malformed message");
    } else if (event == CHANNEL_WRONG_KEY) {
        sbn_error_set(&why, SBN_ERR_NETWORK,
                      "%s has a different cluster key from %s; copy one key file to all nodes",
                      link->name, link->settings->greeting.host);
        lose(link, LINK_INCOMPATIBLE, &why);
    } else if (event != CHANNEL_NEEDS_MORE) {
        lose_because(link, event == CHANNEL_STRANGER ? "it is not a syncbnd"
                                                     : "a message was altered on the way");
    }
}

static void lend_buffer(uv_handle_t *handle, size_t wanted, uv_buf_t *buffer)
{
    static char bytes[1 << 16];
    *buffer = uv_buf_init(bytes, sizeof bytes);
}

static void on_read(uv_stream_t *stream, ssize_t length, const uv_buf_t *buffer)
{
    struct link *link = stream->data;
    if (length < 0) {
        lose_because(link,
                     length == UV_EOF ? "the connection was closed" : uv_strerror((int)length));
        return;
    }
    if (length > 0 && link->state == GREETED) {
        if (link->beats >= BEATS_TO_SILENCE)
            link->settings->events->silence(link->owner, 0);
        link->beats = 0;
    }
    link->heard_at = sbn_now();
    struct span input = {(const uint8_t *)buffer->base, (uint32_t)length};
    while (input.size > 0 && link->state != CLOSED) {
        struct span frame = {0};
        uint32_t largest = link->state == GREETED ? DISPATCH_MAX : GREETING_MAX;
        enum channel_event event = channel_read(&link->channel, &input, largest, &frame);
        take_event(link, event, frame);
    }
}

static void begin_greeting(struct link *link)
{
    link->state = GREETING;
    uv_tcp_nodelay(&link->socket, true);
    uv_read_start((uv_stream_t *)&link->socket, lend_buffer, on_read);
    write_out(link, link->channel.hello, sizeof link->channel.hello, false);
}

static void on_connected(uv_connect_t *request, int status)
{
    struct link *link = request->handle->data;
    if (link->state == CLOSED)
        return;
    if (status == 0)
        begin_greeting(link);
    else
        lose_because(link, uv_strerror(status));
}

static struct link *create(const struct link_settings *settings, bool dialled, void *owner)
{
    struct link *link = calloc(1, sizeof *link);
    if (!link)
        return NULL;
    link->settings = settings;
    link->owner = owner;
    channel_open(&link->channel, settings->key, dialled);
    uv_tcp_init(settings->loop, &link->socket);
    uv_timer_init(settings->loop, &link->beat);
    link->socket.data = link->beat.data = link;
    link->open_handles = 2;
    uv_timer_start(&link->beat, on_beat, BEAT_MILLISECONDS, BEAT_MILLISECONDS);
    return link;
}

struct link *link_dial(const struct link_settings *settings, const struct address *from,
                       const struct address *to, const char *name, void *owner)
{
    struct link *link = create(settings, true, owner);
    if (!link)
        return NULL;
    link->remote = *to;
    snprintf(link->name, sizeof link->name, "the daemon at %s", name);
    struct address any_port = *from;
    any_port.port = 0;
    union socket_address source, target;
    address_to_socket(&any_port, &source);
    address_to_socket(to, &target);
    int result = address_is_wildcard(from) ? 0 : uv_tcp_bind(&link->socket, &source.any, 0);
    if (result == 0)
        result = uv_tcp_connect(&link->connecting, &link->socket, &target.any, on_connected);
    if (result != 0)
        fail_soon(link, result);
    return link;
}

static struct address ask_socket(const struct link *link,
                                 int (*ask)(const uv_tcp_t *, struct sockaddr *, int *))
{
    union socket_address socket = {0};
    ask(&link->socket, &socket.any, &(int){sizeof socket});
    return address_from_socket(&socket.any);
}

struct link *link_accept(const struct link_settings *settings, int socket, void *owner)
{
    struct link *link = create(settings, false, owner);
    if (!link || uv_tcp_open(&link->socket, socket) != 0) {
        close(socket);
        if (link)
            link_close(link);
        return NULL;
    }
    link->remote = ask_socket(link, uv_tcp_getpeername);
    link->remote.port = 0;
    address_text(&link->remote, link->name);
    begin_greeting(link);
    return link;
}

struct address link_local_address(const struct link *link)
{
    return ask_socket(link, uv_tcp_getsockname);
}

struct address link_remote_address(const struct link *link)
{
    return link->remote;
}
