/* The folder where one server's services keep their sockets and locks. */
#pragma once

#include "base/error.h"

typedef struct {
    char *path;
    int fd;         /* holds a lock on the folder itself, against a second `coppice serve` */
    bool created;   /* by us */
    bool temporary; /* nobody chose it, so nothing in it is anybody else's */
} RunDir;

/* Claims `wanted`, making it if need be, or a new temporary folder if that is NULL. Fails if a
 * server is running there. */
bool run_dir_open(RunDir *dir, const char *wanted, Error *error);

/* Removes what the services left, and the folder if we made it. Call it once they are dead. */
void run_dir_close(RunDir *dir);
