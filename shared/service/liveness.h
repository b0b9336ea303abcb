/* Whether a service is alive. Two signals say so, and both are in its file in the run folder, where
 * anybody can read them, from any container:
 *
 *   the lock    The service holds it, and the kernel frees it when the process dies.
 *   the pulse   Its watchdog thread writes the time there, as long as it makes progress.
 *
 *   lock   pulse     the service is   so
 *   held   recent    live             it gets work
 *   held   old       silent           its requests move on, but what it may write to stays its own
 *   free             gone             all that it had is free
 *
 * The rest of the file is the service's Record of itself, which outlasts it.
 *
 * A late Hello or a failed send proves nothing: a pass may be long, and a socket may reconnect. Two
 * parties do hear of an end from the kernel, and so need not poll: a worker, by its connection to
 * the cache, and `coppice serve`, which is the parent and needs the exit status. */
#pragma once

#include "base/file.h"
#include "base/options.h"
#include "bus.pb.h"

/* Roles */

const char *role_name(Role role);
bool role_parse(const char *name, size_t length, Role *role, Error *error);

/* The gateway and the cache listen on sockets, so a run folder can have only one of each. */
static inline bool role_is_single(Role role) {
    return role == ROLE_GATEWAY || role == ROLE_CACHE;
}

static inline bool role_is_worker(Role role) {
    return role == ROLE_PREFILL || role == ROLE_DECODE;
}

/* Those that --idle-unload empties. */
static inline bool role_holds_model(Role role) {
    return role == ROLE_CACHE || role_is_worker(role);
}

/* Records */

typedef enum {
    PHASE_STARTING,
    PHASE_SERVING,
    PHASE_LEAVING,
    PHASE_STANDBY, /* its model is unloaded, or has no use for its role */
} ServicePhase;

/* See service.h. A digest is 0 where it is not known. */
typedef struct {
    char build[32];
    char model[160];     /* as it was given, for messages */
    uint64_t name;       /* of --model and --revision */
    uint64_t weights;    /* of samples of their files */
    uint64_t vocabulary; /* a tokenizer's or a cache's */
} Identity;

/* See engine/admission.h. All are bytes. */
typedef struct {
    int64_t cap;     /* --memory, or 0 */
    int64_t machine; /* what there was for the whole server when the cache had loaded */
    int64_t free;    /* at its last Hello */
    int64_t each[_Role_ARRAYSIZE], set_aside[_Role_ARRAYSIZE]; /* for one worker, and for all */
    _Atomic int64_t taken; /* by the pools and the other services; 0 until the rest is set */
} MemoryLimits;

/* See death.h. */
typedef struct {
    int32_t faulted; /* the process brought its end on itself */
    int32_t request_count;
    uint64_t requests[MAX_BATCH]; /* that it is working on at this moment */
} DeathNote;

/* Only ever add to its end: a service of another version may read it. */
typedef struct {
    uint64_t boot_id;
    uint64_t container; /* as locks_container() */
    int32_t pid;        /* in its own namespace */
    _Atomic int32_t phase;
    _Atomic int64_t pulse_ms; /* from its watchdog */
    DeathNote note;
    Identity identity;
    MemoryLimits limits;    /* the cache's */
    int64_t claimed;        /* a worker's bytes */
    Error failure;          /* that it exits with, or empty */
    _Atomic bool has_pools; /* a worker's: it may have a cache's memory */
    _Atomic int32_t
        ready_peers; /* the gateway's: those that have joined, while the model is ready */
    int64_t weight_bytes, pool_bytes; /* the cache's: the weights, and its pages and slots */
    char model[96];                   /* its name, where the server has several */
    int32_t task;                     /* its ModelTask */
    int64_t others;                   /* the cache's: the shares of the server's other models */
    _Atomic bool is_unloaded; /* the gateway's: by --idle-unload, or else it is loading again */
} Record;

/* The format and the context that a server chose by its free memory. They are kept in the run
 * folder, because a restarted cache must go on with the same: replies are under way. */
#define CHOICE_FILE "cache.choice"

/* For the service itself */

typedef struct {
    FilePath path;
    int fd;
    Record *record; /* mapped from the file */
} Lock;

/* Fails if the run folder has a gateway or a cache already, and this would be a second. */
bool lock_take(Lock *lock, const char *run_dir, Role role, uint64_t boot_id,
               const Identity *identity, Error *error);

/* After a fault the file stays, so that the gateway can read the note. */
void lock_give(Lock *lock);

/* The watchdog keeps the pulse until a quarter of the timeout has passed without progress. At the
 * whole, it ends the process with a report of the calling thread. It counts its own naps and not
 * the clock, so time in which the process or the machine stood still is no hang. */
void watchdog_start(int timeout_seconds, Record *record);
void watchdog_stop(void);

/* Cheap, and for any thread, with or without a watchdog. A thread pool's jobs count unasked. */
void watchdog_note_progress(void);

/* Whether using the CPU is progress in itself, as it is at first: loading and saving are long, and
 * go through code that notes none. */
void watchdog_trust_cpu_time(bool trusts);

/* For the others */

/* How long a holder's pulse may stop before it counts as silent. */
enum { SILENCE_MS = 2000 };

typedef enum {
    PRESENCE_LIVE,
    PRESENCE_SILENT,  /* paused or stuck: it may yet write to shared memory */
    PRESENCE_STOPPED, /* it has gone, and removed its file */
    PRESENCE_DEAD,
} Presence;

typedef struct {
    Role role;
    Presence presence;
    Record record; /* zero, but for the boot id, when none could be read */
} Holder;

static inline bool holder_is_alive(const Holder *holder) {
    return holder->presence == PRESENCE_LIVE || holder->presence == PRESENCE_SILENT;
}

Holder locks_look(const char *run_dir, Role role, uint64_t boot_id);

/* The record that a child of the caller's has left by dying of a fault. Zero if there is none. */
Record locks_read_last(const char *run_dir, Role role, int pid);

/* The services that hold their locks, silent or not. The caller frees the list. The count is -1 if
 * the folder can't be read. */
Holder *locks_list(const char *run_dir, int *count);

/* The same for a server's run folder and those of its models, with the gateway once. */
Holder *locks_list_all(const char *server_dir, int *count);

/* Removes the files of dead workers and tokenizers, but for one that has only just failed. */
void locks_tidy(const char *run_dir);

/* Whether anybody holds a lock on that file. True if that can't be told. */
bool locks_is_held(const char *path);

/* The same for the lock of the gateway, or of the cache. */
bool locks_has_single(const char *run_dir, Role role);

/* Whether a `coppice serve` has claimed the folder. */
bool locks_is_supervised(const char *run_dir);

/* Differs between containers, even those that share their process ids. */
uint64_t locks_container(void);

/* A descriptor of a service's file, to read or to flock(), or -1. */
int locks_open(const char *run_dir, Role role, uint64_t boot_id);

/* For a cache: waits until no worker that is alive `has_pools`. False if one still has them at
 * `deadline`, by clock_ms(). */
bool locks_wait_for_workers(const char *run_dir, double deadline);

/* The same before a new cache allocates, so that memory is never held twice. It waits for good, and
 * says so in the log. A stop signal ends the wait, with the process. */
void locks_wait_for_pools(const char *run_dir);
