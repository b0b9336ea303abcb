/* Orders to a running `coppice serve`, over a socket in its run folder. Each is one line of text,
 * as it was typed, and is answered by "ok" or an error once it has been carried out. */
#pragma once

#include "service/liveness.h"

enum { MAX_LINE_BYTES = 1024 };

typedef struct {
    int workers[_Role_ARRAYSIZE]; /* 0: as many as now */
    bool restarts[_Role_ARRAYSIZE];
    char model[MAX_LINE_BYTES]; /* empty for all */
} Order;

/* A non-blocking socket, or -1. */
int control_listen(const char *run_dir, Error *error);

/* The connection of a client with a valid order, or -1 when none waits. */
int control_accept(int listener, Order *order);

/* `failure` is NULL for success. It closes the connection. */
void control_answer(int client, const char *failure);

/* Whether the client has stopped waiting. */
bool control_has_left(int client);
