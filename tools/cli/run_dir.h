/* The folder where one server's services keep their sockets and locks. */
#pragma once

#include <stdio.h>
#include <sys/types.h>

#include "base/file.h"

typedef struct {
    char *path;
    int fd;         /* holds a lock on the folder itself, against a second `coppice serve` */
    bool created;   /* by us */
    bool temporary; /* nobody chose it, so nothing in it is anybody else's */
    FilePath link;  /* to a chosen folder, from among the temporary ones; or empty */
    int models;     /* that have folders within it; the caller sets this */
    pid_t janitor;
    int lifeline; /* whose end tells the janitor of ours */
} RunDir;

/* Claims `wanted`, making it if need be, or a new temporary folder if that is NULL. Fails if a
 * server is running there. */
bool run_dir_open(RunDir *dir, const char *wanted, Error *error);

/* Lets commands find the folder and the server's `url`, and leaves a process to remove what is
 * temporary, should this one be killed. */
void run_dir_publish(RunDir *dir, const char *url);

/* Removes what the services left, and the folder if we made it. Call it once they are dead. */
void run_dir_close(RunDir *dir);

/* Finding a server: see server_name.h */

/* `flag`, which is the value of --run-dir or NULL, or else COPPICE_RUN_DIR. NULL for neither. */
const char *run_dir_named(const char *flag);

/* The folders of this user's running servers, as a list of names. */
Buffer run_dir_list(void);

bool run_dir_has_services(const char *path);

/* Where the `coppice serve` in that folder listens, or NULL if there is none. The caller frees it.
 */
char *run_dir_url(const char *path);

/* Reports of deaths */

/* Moves the finished ones to the user's state folder, so that they outlast a temporary run folder.
 * They stay if that can't be done. */
void reports_keep(const char *run_dir);

/* Those that were kept, and those in the run folder that is named, or else in any running server's.
 * `flag` is the value of --run-dir, or NULL. */
void reports_print(const char *flag, FILE *out);
