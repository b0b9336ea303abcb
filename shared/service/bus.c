#include "service/bus.h"

#include <errno.h>
#include <pb_decode.h>
#include <pb_encode.h>
#include <stdio.h>
#include <unistd.h>
#include <zmq.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/profile.h"
#include "base/random.h"

enum {
    DRAIN_LIMIT = 64, /* messages before other events get a turn */
    RECONNECT_MS = 20,
    LINGER_MS = 100,
    KEPT_PAYLOAD_BYTES = 1 << 20, /* a larger buffer is not kept for the next message */
};

struct Bus {
    BusConfig config;
    bool listening;
    FilePath path;
    void *zmq, *socket;
    struct event *readable, *recheck;
    Buffer frame, payload;
    Envelope received;
    uint8_t encoded[Envelope_size];
};

static void begin_span(const char *verb, const Envelope *envelope) {
    static const char *const names[] = {
#define NAME(unused, allocation, rule, type, names, tag) [tag] = NAME_##rule(names),
#define NAME_SINGULAR(name) #name
#define NAME_ONEOF(names) NAME_OF_MEMBER names
#define NAME_OF_MEMBER(oneof, name, path) #name
        Envelope_FIELDLIST(NAME, 0)};
    pb_size_t tag = envelope->which_body;
    profile_begin(tag < COUNT_OF(names) && names[tag] ? names[tag] : "message", envelope->request);
    profile_describe("%s", verb);
    profile_label(envelope->request, envelope->request_ids);
}

static int get_option(const Bus *bus, int name) {
    int value = 0;
    size_t size = sizeof value;
    zmq_getsockopt(bus->socket, name, &value, &size);
    return value;
}

static void set_option(const Bus *bus, int name, int value) {
    REQUIRE(zmq_setsockopt(bus->socket, name, &value, sizeof value) == 0);
}

/* ZeroMQ's descriptor signals edges, and any call on the socket may swallow one. A timer, unlike
 * an activated event, lets the loop poll its other descriptors first. */
static void recheck_if_readable(Bus *bus) {
    if (get_option(bus, ZMQ_EVENTS) & ZMQ_POLLIN)
        evtimer_add(bus->recheck, &(struct timeval){0});
}

/* Copies the next frame to `out`, and says whether the message has more. */
static bool receive_frame(Bus *bus, Buffer *out) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    while (zmq_msg_recv(&frame, bus->socket, ZMQ_DONTWAIT) < 0 && errno == EINTR)
        continue;
    buffer_truncate(out, 0);
    buffer_add(out, zmq_msg_data(&frame), zmq_msg_size(&frame));
    bool more = zmq_msg_more(&frame);
    zmq_msg_close(&frame);
    return more;
}

static bool receive_message(Bus *bus, Message *message) {
    *message = (Message){.envelope = &bus->received};
    if (bus->listening) {
        if (!receive_frame(bus, &bus->frame))
            return false;
        memcpy(&message->peer, bus->frame.data, MIN(bus->frame.length, sizeof message->peer));
    }
    if (!receive_frame(bus, &bus->frame))
        return false;
    bool surplus = false;
    while (receive_frame(bus, &bus->payload))
        surplus = true;
    message->payload = bus->payload.data;
    message->payload_bytes = bus->payload.length;
    pb_istream_t stream = pb_istream_from_buffer((uint8_t *)bus->frame.data, bus->frame.length);
    return !surplus && pb_decode(&stream, Envelope_fields, &bus->received);
}

static void drain(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    Bus *bus = argument;
    for (int i = 0; i < DRAIN_LIMIT && (get_option(bus, ZMQ_EVENTS) & ZMQ_POLLIN); i++) {
        Message message;
        if (receive_message(bus, &message)) {
            begin_span(SPAN_HANDLED, message.envelope);
            bus->config.handler(bus->config.context, &message);
            profile_end();
        } else {
            log_warning("dropped a malformed message on %s", bus->path.text);
        }
        if (bus->payload.capacity > KEPT_PAYLOAD_BYTES)
            buffer_free(&bus->payload);
    }
    recheck_if_readable(bus);
}

static Bus *open_bus(const BusConfig *config, bool listening, uint64_t boot_id, Error *error) {
    Bus *bus = xcalloc(1, sizeof *bus);
    bus->config = *config;
    bus->path = file_path("%s/%s.sock", config->run_dir, config->name);
    bus->zmq = zmq_ctx_new();
    bus->socket = zmq_socket(bus->zmq, listening ? ZMQ_ROUTER : ZMQ_DEALER);
    REQUIRE(bus->socket);
    set_option(bus, ZMQ_LINGER, LINGER_MS);
    /* The gateway bounds the work in flight, so no queue needs a limit that would drop tokens. */
    set_option(bus, ZMQ_SNDHWM, 0);
    set_option(bus, ZMQ_RCVHWM, 0);
    if (listening) {
        set_option(bus, ZMQ_ROUTER_MANDATORY, 1);
        set_option(bus, ZMQ_ROUTER_HANDOVER, 1);
    } else {
        set_option(bus, ZMQ_IMMEDIATE, 1);
        set_option(bus, ZMQ_RECONNECT_IVL, RECONNECT_MS);
        REQUIRE(zmq_setsockopt(bus->socket, ZMQ_ROUTING_ID, &boot_id, sizeof boot_id) == 0);
    }

    FilePath address = file_path("ipc://%s", bus->path.text);
    if ((listening ? zmq_bind : zmq_connect)(bus->socket, address.text) != 0) {
        error_format(error, "can't open the socket %s: %s", bus->path.text, zmq_strerror(errno));
        bus_close(bus);
        return NULL;
    }
    bus->listening = listening;
    bus->readable =
        event_new(config->events, get_option(bus, ZMQ_FD), EV_READ | EV_PERSIST, drain, bus);
    bus->recheck = evtimer_new(config->events, drain, bus);
    REQUIRE(bus->readable && bus->recheck && event_add(bus->readable, NULL) == 0);
    recheck_if_readable(bus);
    return bus;
}

Bus *bus_listen(const BusConfig *config, Error *error) {
    return open_bus(config, true, 0, error);
}

uint64_t bus_new_boot_id(void) {
    return random_entropy() | 1; /* ZeroMQ reserves routing ids that begin with a zero byte */
}

Bus *bus_connect(const BusConfig *config, uint64_t boot_id, Error *error) {
    return open_bus(config, false, boot_id, error);
}

static bool send_frame(Bus *bus, const void *data, size_t bytes, int flags) {
    int status;
    do
        status = zmq_send(bus->socket, bytes ? data : "", bytes, flags | ZMQ_DONTWAIT);
    while (status < 0 && errno == EINTR);
    return status >= 0;
}

bool bus_send(Bus *bus, uint64_t peer, const Envelope *envelope, const void *payload,
              size_t bytes) {
    begin_span(SPAN_SENT, envelope);
    profile_end();
    pb_ostream_t stream = pb_ostream_from_buffer(bus->encoded, sizeof bus->encoded);
    REQUIRE(pb_encode(&stream, Envelope_fields, envelope));
    bool sent = (!bus->listening || send_frame(bus, &peer, sizeof peer, ZMQ_SNDMORE)) &&
                send_frame(bus, bus->encoded, stream.bytes_written, ZMQ_SNDMORE) &&
                send_frame(bus, payload, bytes, 0);
    recheck_if_readable(bus);
    return sent;
}

bool bus_send_failure(Bus *bus, uint64_t peer, uint64_t request, bool bad_request,
                      const Error *error) {
    Envelope envelope = {.request = request, .which_body = Envelope_failure_tag};
    envelope.failure.bad_request = bad_request;
    snprintf(envelope.failure.text, sizeof envelope.failure.text, "%s", error->text);
    return bus_send(bus, peer, &envelope, NULL, 0);
}

void bus_close(Bus *bus) {
    if (!bus)
        return;
    if (bus->readable) {
        event_free(bus->readable);
        event_free(bus->recheck);
    }
    zmq_close(bus->socket);
    zmq_ctx_term(bus->zmq);
    if (bus->listening)
        unlink(bus->path.text);
    buffer_free(&bus->frame);
    buffer_free(&bus->payload);
    free(bus);
}
