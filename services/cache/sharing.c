#include "sharing.h"

#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/version.h"
#include "bus/descriptors.h"

/* A worker's connection, kept open so that it sees the cache go. */
typedef struct Link {
    struct event *closed;
    LIST_ENTRY(Link) all;
} Link;

struct Sharing {
    Service *service;
    const Model *model;
    Bus *bus;
    struct event *listener;
    LIST_HEAD(, Link) links;
};

static void close_link(evutil_socket_t fd, short what, void *argument) {
    (void)what;
    Link *link = argument;
    LIST_REMOVE(link, all);
    event_free(link->closed);
    close(fd);
    free(link);
}

static void on_connection(evutil_socket_t listener, short what, void *argument) {
    (void)what;
    Sharing *sharing = argument;
    int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (connection < 0)
        return;
    int fds[POOL_COUNT];
    for (int i = 0; i < POOL_COUNT; i++)
        fds[i] = sharing->model->pools[i].handle.fd;
    if (!descriptors_send(connection, fds, fds[0] < 0 ? 0 : POOL_COUNT)) {
        close(connection);
        return;
    }
    Link *link = xcalloc(1, sizeof *link);
    link->closed = event_new(sharing->service->events, connection, EV_READ, close_link, link);
    REQUIRE(link->closed && event_add(link->closed, NULL) == 0);
    LIST_INSERT_HEAD(&sharing->links, link, all);
}

static void on_attach(void *context, const Message *message) {
    Sharing *sharing = context;
    const Model *model = sharing->model;
    if (message->envelope->which_body != Envelope_attach_tag)
        return;
    const char *version = message->envelope->attach.version;
    if (strcmp(version, coppice_version) != 0) {
        Error error;
        error_format(&error, "a worker of version %s can't attach to a cache of version %s",
                     version, coppice_version);
        log_warning("%s", error.text);
        bus_send_failure(sharing->bus, message->peer, 0, false, &error);
        return;
    }
    Envelope answer = {.which_body = Envelope_attached_tag, .attached.pools_count = POOL_COUNT};
    snprintf(answer.attached.backend, sizeof answer.attached.backend, "%s", model->backend->name);
    for (int i = 0; i < POOL_COUNT; i++) {
        const PoolHandle *handle = &model->pools[i].handle;
        SharedPool *shared = &answer.attached.pools[i];
        shared->kind = handle->kind;
        shared->bytes = handle->bytes;
        memcpy(shared->ipc_handle, handle->ipc_handle, sizeof shared->ipc_handle);
    }
    bus_send(sharing->bus, message->peer, &answer, &model->plan, sizeof model->plan);
}

Sharing *sharing_open(Service *service, const Model *model, Error *error) {
    const char *run_dir = service->options.run_dir;
    Sharing *sharing = xcalloc(1, sizeof *sharing);
    sharing->service = service;
    sharing->model = model;
    BusConfig config = {service->events, run_dir, role_name(ROLE_CACHE), on_attach, sharing};
    sharing->bus = bus_listen(&config, error);
    int listener = sharing->bus ? descriptors_listen(run_dir, error) : -1;
    if (listener < 0) {
        bus_close(sharing->bus);
        free(sharing);
        return NULL;
    }
    sharing->listener =
        event_new(service->events, listener, EV_READ | EV_PERSIST, on_connection, sharing);
    REQUIRE(sharing->listener && event_add(sharing->listener, NULL) == 0);
    return sharing;
}

void sharing_close(Sharing *sharing) {
    for (Link *link = LIST_FIRST(&sharing->links), *next; link; link = next) {
        next = LIST_NEXT(link, all);
        close_link(event_get_fd(link->closed), 0, link);
    }
    int listener = event_get_fd(sharing->listener);
    event_free(sharing->listener);
    descriptors_unlisten(sharing->service->options.run_dir, listener);
    bus_close(sharing->bus);
    free(sharing);
}
