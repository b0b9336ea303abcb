/* The listener and its connections, under libmicrohttpd. */
#include "http.h"

#include <errno.h>
#include <event2/listener.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "connection.h"
#include "service/timer.h"

enum {
    MAX_CONNECTIONS = 1024,
    SPARE_DESCRIPTORS = 128, /* for the rest of the process */
    /* All that the library keeps for a connection: a head of 64 KiB, and what is read ahead. */
    CONNECTION_BYTES = 80 << 10,

    IDLE_SECONDS = 120, /* for a client that sends nothing when it should, or takes nothing */
    SWEEP_MS = 1000,
    CLOSING_RUNS = 256,
};

/* Running the library. It sends and closes only while it runs, and can't be run from its own
 * callbacks. */

/* True if it has more to do at once. */
static bool run(HttpServer *server) {
    MHD_run(server->daemon);
    MHD_UNSIGNED_LONG_LONG ms;
    if (MHD_get_timeout(server->daemon, &ms) != MHD_YES)
        return false;
    timer_start(server->due, (int64_t)ms);
    return ms == 0;
}

static void on_due(evutil_socket_t fd, short what, void *server) {
    (void)fd, (void)what;
    run(server);
}

void connection_suspend(Connection *connection) {
    MHD_suspend_connection(connection->peer);
    connection->is_suspended = true;
}

void connection_resume(Connection *connection) {
    if (!connection->is_suspended)
        return;
    connection->is_suspended = false;
    MHD_resume_connection(connection->peer);
    event_active(connection->server->readable, EV_READ, 0);
}

void connection_drop(Connection *connection) {
    if (connection->is_dropped)
        return;
    connection->is_dropped = true;
    connection->server->connection_count--;
    if (connection->exchange)
        exchange_charge_unsent(connection->exchange, 0);
    shutdown(connection->fd, SHUT_RDWR);
    connection_resume(connection);
}

void connection_cut_off(Connection *connection) {
    connection->is_cut_off = true;
    connection_drop(connection);
}

/* The library's callbacks */

static Connection *connection_of(struct MHD_Connection *peer) {
    return MHD_get_connection_info(peer, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

/* Also makes the library tell of the request's end, even if it refuses the rest of the head. */
static void *on_first_line(void *server, const char *target, struct MHD_Connection *peer) {
    (void)server, (void)target;
    connection_of(peer)->began_ms = clock_ms();
    return NULL;
}

static enum MHD_Result on_progress(void *argument, struct MHD_Connection *peer, const char *target,
                                   const char *method, const char *version, const char *piece,
                                   size_t *piece_bytes, void **state) {
    (void)argument, (void)version, (void)state;
    return exchange_advance(connection_of(peer), method, target, piece, piece_bytes);
}

static void on_completed(void *server, struct MHD_Connection *peer, void **state,
                         enum MHD_RequestTerminationCode why) {
    (void)server, (void)state;
    exchange_end(connection_of(peer), why);
}

/* Routes are matched as they were sent, which is how a proxy in front has judged them. */
static size_t keep_escapes(void *argument, struct MHD_Connection *peer, char *text) {
    (void)argument, (void)peer;
    return strlen(text);
}

/* Connections */

static void free_connection(Connection *connection) {
    if (connection->lingering) {
        event_free(connection->lingering);
        close(connection->fd);
    }
    connection->server->connection_count -= !connection->is_dropped;
    LIST_REMOVE(connection, link);
    free(connection);
}

static void on_lingering(evutil_socket_t fd, short what, void *connection) {
    char unread[64 << 10];
    ssize_t bytes = what & EV_READ ? read(fd, unread, sizeof unread) : 0;
    if (bytes == 0 || (bytes < 0 && errno != EAGAIN))
        free_connection(connection);
}

/* Closing on an upload would reset the connection, and the client would lose its response. So we
 * keep the socket, and drop what comes until the client closes it. */
static void linger(Connection *connection) {
    if (connection->is_dropped ||
        (connection->fd = fcntl(connection->fd, F_DUPFD_CLOEXEC, 0)) < 0) {
        free_connection(connection);
        return;
    }
    shutdown(connection->fd, SHUT_WR);
    connection->lingering = event_new(connection->server->events, connection->fd,
                                      EV_READ | EV_PERSIST, on_lingering, connection);
    timer_start(connection->lingering, IDLE_SECONDS * 1000L);
}

static void on_connection(void *argument, struct MHD_Connection *peer, void **context,
                          enum MHD_ConnectionNotificationCode code) {
    HttpServer *server = argument;
    if (code == MHD_CONNECTION_NOTIFY_CLOSED) {
        exchange_end(*context, MHD_REQUEST_TERMINATED_WITH_ERROR);
        linger(*context);
        return;
    }
    Connection *connection = *context = xmalloc(sizeof *connection);
    *connection = (Connection){
        .server = server,
        .fd = MHD_get_connection_info(peer, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
        .peer = peer,
        .since_ms = clock_ms()};
    getnameinfo(MHD_get_connection_info(peer, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr,
                sizeof(struct sockaddr_in6), connection->client, sizeof connection->client, NULL, 0,
                NI_NUMERICHOST);
    LIST_INSERT_HEAD(&server->connections, connection, link);
    server->connection_count++;
}

/* The library misses a close that arrives together with the last bytes of an unfinished request.
 * And it frees some closed connections only in a run after those that are older have gone. */
static void on_sweep(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    HttpServer *server = argument;
    Connection *connection;
    LIST_FOREACH(connection, &server->connections, link) {
        char byte;
        if (!(connection->exchange && connection->exchange->status) &&
            recv(connection->fd, &byte, 1, MSG_PEEK | MSG_DONTWAIT) == 0)
            connection_drop(connection);
    }
    if (!LIST_EMPTY(&server->connections))
        run(server);
}

/* Of the connections that wait for their clients, the one that has waited longest; but any that
 * has no request under way before those that have. NULL if all are being served. */
static Connection *most_idle(const HttpServer *server) {
    Connection *best = NULL, *connection;
    LIST_FOREACH(connection, &server->connections, link) {
        if (connection->is_dropped || (connection->exchange && connection->exchange->on_leave))
            continue;
        if (!best ||
            (!connection->exchange == !best->exchange ? connection->since_ms < best->since_ms
                                                      : !connection->exchange))
            best = connection;
    }
    return best;
}

static bool make_room(HttpServer *server) {
    Connection *idle = most_idle(server);
    if (idle && idle->lingering)
        free_connection(idle);
    else if (idle)
        connection_cut_off(idle);
    /* Now, since the listener does not yield while clients keep coming. */
    run(server);
    return idle;
}

static void on_accept(struct evconnlistener *listener, evutil_socket_t fd, struct sockaddr *address,
                      int address_bytes, void *argument) {
    (void)listener;
    HttpServer *server = argument;
    if (server->connection_count < server->max_connections || make_room(server))
        MHD_add_connection(server->daemon, fd, address, (socklen_t)address_bytes);
    else
        close(fd);
}

/* Listening */

static void resume_accepting(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    evconnlistener_enable(argument);
}

/* Out of descriptors, the listener would stay readable and spin the loop. */
static void on_accept_error(struct evconnlistener *listener, void *argument) {
    (void)argument;
    log_warning("can't accept a connection: %s", strerror(errno));
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting, listener,
                    &(struct timeval){.tv_sec = 1});
}

static bool bind_port(HttpServer *server, const char *host, int port, Error *error) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *addresses;
    int status =
        getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (status != 0)
        return error_set(error, "can't listen on --host %s: %s", host, gai_strerror(status));
    /* A name such as localhost may have an address of a family that this machine lacks. */
    int cause = 0;
    for (struct addrinfo *at = addresses; at && !server->listener && cause != EADDRINUSE;
         at = at->ai_next) {
        getnameinfo(at->ai_addr, at->ai_addrlen, server->address, sizeof server->address, NULL, 0,
                    NI_NUMERICHOST);
        server->listener = evconnlistener_new_bind(server->events, on_accept, server,
                                                   LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_EXEC |
                                                       LEV_OPT_CLOSE_ON_FREE,
                                                   SOMAXCONN, at->ai_addr, (int)at->ai_addrlen);
        cause = errno;
    }
    freeaddrinfo(addresses);
    if (!server->listener && cause == EADDRINUSE)
        return error_set(error, "port %d on %s is already in use; choose another with --port", port,
                         host);
    return server->listener ||
           error_set(error, "can't listen on port %d of %s: %s", port, host, strerror(cause));
}

const char *http_address(const HttpServer *server) {
    return server->address;
}

/* The usual soft limit on descriptors is too low. */
static int allow_connections(void) {
    struct rlimit limit;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    rlim_t wanted = MIN(limit.rlim_max, MAX_CONNECTIONS + SPARE_DESCRIPTORS);
    if (limit.rlim_cur < wanted)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){wanted, limit.rlim_max});
    return MAX((int)wanted - SPARE_DESCRIPTORS, (int)wanted / 2);
}

static struct MHD_Daemon *start_daemon(HttpServer *server) {
    // clang-format off
    return MHD_start_daemon(
        MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL,
        on_progress, server,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, server,
        MHD_OPTION_NOTIFY_COMPLETED, on_completed, server,
        MHD_OPTION_URI_LOG_CALLBACK, on_first_line, server,
        MHD_OPTION_UNESCAPE_CALLBACK, keep_escapes, NULL,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_BYTES,
        MHD_OPTION_CONNECTION_LIMIT, 2U * MAX_CONNECTIONS, /* ours comes first */
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_SECONDS,
        MHD_OPTION_END);
    // clang-format on
}

HttpServer *http_listen(struct event_base *events, const HttpConfig *config, Error *error) {
    HttpServer *server =
        xmemdup(&(HttpServer){.events = events, .config = *config}, sizeof *server);
    if (!bind_port(server, config->host, config->port, error)) {
        free(server);
        return NULL;
    }
    /* Accepted sockets inherit these. */
    int fd = evconnlistener_get_fd(server->listener);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){KERNEL_UNSENT_BYTES}, sizeof(int));

    server->max_connections = allow_connections();
    server->daemon = start_daemon(server);
    REQUIRE(server->daemon);
    int epoll = MHD_get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    server->readable = event_new(events, epoll, EV_READ | EV_PERSIST, on_due, server);
    REQUIRE(server->readable && event_add(server->readable, NULL) == 0);
    server->due = evtimer_new(events, on_due, server);
    server->sweep = timer_every(events, SWEEP_MS, on_sweep, server);
    evconnlistener_set_error_cb(server->listener, on_accept_error);
    return server;
}

void http_close(HttpServer *server) {
    evconnlistener_free(server->listener);
    server->is_closing = true;
    for (int runs = 0; runs < CLOSING_RUNS && run(server);)
        runs++;
    for (Connection *connection = LIST_FIRST(&server->connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, link);
        if (connection->lingering)
            free_connection(connection);
        else
            connection_cut_off(connection);
    }
    MHD_stop_daemon(server->daemon);
    event_free(server->sweep);
    event_free(server->due);
    event_free(server->readable);
    free(server);
}
