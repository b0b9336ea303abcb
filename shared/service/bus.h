/* Messages between services: nanopb over ZeroMQ, delivered from a libevent loop. */
#pragma once

#include <event2/event.h>

#include "base/error.h"
#include "bus.pb.h"
#include "image/prompt.h"

/* In a profile, a message is a span with its name in the Envelope, and one of these details. */
#define SPAN_SENT "sent"
#define SPAN_HANDLED "handled"

typedef struct Bus Bus;

/* Valid until the handler returns. */
typedef struct {
    uint64_t peer; /* the sender's boot id at a listening end; 0 at a connecting end */
    const Envelope *envelope;
    const void *payload; /* aligned for any type, and followed by a NUL */
    size_t payload_bytes;
} Message;

typedef void BusHandler(void *context, const Message *message);

typedef struct {
    struct event_base *events;
    const char *run_dir;
    const char *name; /* of the service that listens */
    BusHandler *handler;
    void *context;
} BusConfig;

Bus *bus_listen(const BusConfig *config, Error *error);

/* Random, and fit to name a connecting end. */
uint64_t bus_new_boot_id(void);

/* Connects in the background, and again whenever the listener returns. */
Bus *bus_connect(const BusConfig *config, uint64_t boot_id, Error *error);

/* Never blocks. False when the peer is not connected; nothing is queued for it then, so a
 * restarted service gets no stale work. A connecting end ignores `peer`. */
bool bus_send(Bus *bus, uint64_t peer, const Envelope *envelope, const void *payload, size_t bytes);

bool bus_send_failure(Bus *bus, uint64_t peer, uint64_t request, bool bad_request,
                      const Error *error);

/* Not from inside its own handler. */
void bus_close(Bus *bus);

/* The high half of a request's number names the gateway that chose it. */
static inline uint32_t gateway_of(uint64_t request) {
    return (uint32_t)(request >> 32);
}

/* The bytes of the payload that come before any images. */
static inline size_t message_body_bytes(const Message *message) {
    return message->payload_bytes -
           (message->envelope ? (size_t)message->envelope->image_bytes : 0);
}

static inline PromptImages message_images(const Message *message) {
    return prompt_images_at((const char *)message->payload + message_body_bytes(message),
                            message->envelope->image_count);
}

/* The payload as token ids. */
static inline const int32_t *message_ids(const Message *message, int *count) {
    *count = (int)(message_body_bytes(message) / sizeof(int32_t));
    return message->payload;
}
