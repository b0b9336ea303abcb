/* Which running server a command means. Every such command takes --url or --run-dir, whichever of
 * the two it needs itself. With neither, it means the server in COPPICE_RUN_DIR, or else this
 * user's only running `coppice serve`. */
#pragma once

#include "base/error.h"

/* Entries of a Flag table. */
/* clang-format off */
#define SERVER_NAME_FLAGS(url, run_dir)                                                            \
    {"--url", "URL", "the server, or just its port (default: your only running server)",           \
     .text = (url)},                                                                               \
    {"--run-dir", "DIR", "the server by its run folder instead (default: COPPICE_RUN_DIR)",        \
     .text = (run_dir)}
/* clang-format on */

/* Both take the values of those flags, or NULL. The caller frees the result, which is NULL on
 * failure. */

/* The server must be this user's, on this machine. */
char *server_find_run_dir(const char *url, const char *run_dir, Error *error);

/* Where no `coppice serve` is found, as for a container or another user's, it is the default
 * address. */
char *server_find_url(const char *url, const char *run_dir, Error *error);
