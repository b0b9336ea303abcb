/* What http.c and exchange.c share. */
#pragma once

#include <microhttpd.h>
#include <netdb.h>
#include <sys/queue.h>

#include "http.h"

enum { KERNEL_UNSENT_BYTES = 128 << 10 }; /* of a connection */

struct HttpServer {
    struct event_base *events;
    HttpConfig config;
    char address[NI_MAXHOST];
    struct evconnlistener *listener;
    struct MHD_Daemon *daemon;
    struct event *readable, *due, *sweep;

    LIST_HEAD(, Connection) connections;
    int connection_count, max_connections;
    size_t body_bytes, unsent_bytes;
    bool is_closing;
};

struct Connection {
    LIST_ENTRY(Connection) link;
    HttpServer *server;
    int fd;
    struct MHD_Connection *peer; /* until it lingers */
    struct event *lingering;
    Exchange *exchange;
    double since_ms; /* when it began to wait for its client: for a head, a body or a read */
    double began_ms; /* when the first line of its request came; 0 between requests */
    char client[INET6_ADDRSTRLEN + 16]; /* with any scope */
    bool is_suspended, is_dropped;
    bool is_cut_off; /* by us, to make room */
};

/* Only from the library's callbacks. It then neither watches the socket nor times it out. */
void connection_suspend(Connection *connection);
void connection_resume(Connection *connection);

/* The connection ends, and is freed, in a later run of the library. */
void connection_drop(Connection *connection);
void connection_cut_off(Connection *connection); /* the same, by our choice */

/* Called for the head, for each piece of the body, and then until it has given a response. None
 * can be given in the middle of a body. */
enum MHD_Result exchange_advance(Connection *connection, const char *method, const char *target,
                                 const char *piece, size_t *piece_bytes);

/* Logs the connection's request and frees its exchange, if it has either. */
void exchange_end(Connection *connection, enum MHD_RequestTerminationCode why);

/* Sets how much of its response counts against the server's bound. */
void exchange_charge_unsent(Exchange *exchange, size_t bytes);
