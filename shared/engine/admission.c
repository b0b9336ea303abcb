#include "engine/admission.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "backend/host.h"
#include "base/memory.h"
#include "engine/budget.h"

static const double MIB = 1 << 20;

static int64_t footprint_of(Role role, const Footprints *all) {
    Footprint one = role == ROLE_PREFILL  ? all->prefill
                    : role == ROLE_DECODE ? all->decode
                                          : all->others;
    return (int64_t)(one.buffers + one.driver);
}

void admission_publish(Service *cache, const Model *model) {
    const Options *options = &cache->options;
    Backend *backend = model->backend;
    Record *record = cache->lock.record;
    MemoryLimits *limits = &record->limits;
    /* --memory overrides what seems free on a Jetson. */
    bool trusts_cap = options->memory && backend->gpu.integrated;
    limits->free = (int64_t)(trusts_cap ? options->memory : backend->free_bytes(backend));
    const PoolHandle *weights = &model->pools[POOL_WEIGHTS].handle;
    if (host_pool_is_file(weights)) /* the page cache counts as free */
        limits->free = MIN(limits->free, (int64_t)(host_meminfo("MemAvailable") - weights->bytes));
    if (limits->taken)
        return;
    Footprints footprints = budget_footprints(model, options);
    record->weight_bytes = (int64_t)weights->bytes;
    record->pool_bytes =
        (int64_t)(model->pools[POOL_PAGES].handle.bytes + model->pools[POOL_SLOTS].handle.bytes);
    int64_t pools = record->weight_bytes + record->pool_bytes;
    /* The host's pages and slots count as free until they are written. */
    int64_t in_use = backend->is_host ? record->weight_bytes : pools;
    if (!limits->machine) /* else the shares say */
        limits->machine = limits->free + in_use + (int64_t)footprints.others.driver;
    limits->cap = (int64_t)options->memory;
    for (Role role = ROLE_PREFILL; role <= ROLE_DECODE; role++) {
        int count = role == ROLE_PREFILL ? options->prefill_workers : options->decode_workers;
        limits->each[role] = footprint_of(role, &footprints);
        limits->set_aside[role] = count * limits->each[role];
    }
    limits->taken = pools + footprint_of(ROLE_CACHE, &footprints) + record->others;
}

/* What the records say. Without a cache that has loaded, the limits are all 0. */
typedef struct {
    MemoryLimits limits;
    int64_t claimed[_Role_ARRAYSIZE];
    int64_t starting; /* of that, by workers that may not have allocated it yet */
    bool has_others;  /* models, whose folders lie beside this one's */
} Accounts;

static Accounts read_folder(const char *run_dir) {
    Accounts accounts = {0};
    int count;
    Holder *holders = locks_list(run_dir, &count);
    for (const Holder *holder = holders; holder < holders + MAX(count, 0); holder++) {
        const Record *record = &holder->record;
        if (holder->role == ROLE_CACHE && record->limits.taken)
            accounts.limits = record->limits;
        accounts.has_others |= record->others != 0;
        accounts.claimed[holder->role] += record->claimed;
        accounts.starting += record->phase == PHASE_STARTING ? record->claimed : 0;
    }
    free(holders);
    return accounts;
}

/* What is set aside for one role is never given to the other, whose workers may start first. */
static int64_t total_with(const Accounts *accounts, const int64_t more[_Role_ARRAYSIZE]) {
    int64_t total = accounts->limits.taken;
    for (Role role = ROLE_PREFILL; role <= ROLE_DECODE; role++)
        total += MAX(accounts->limits.set_aside[role], accounts->claimed[role] + more[role]);
    return total;
}

/* The other models' shares are `taken` already. This adds the workers that they have beyond those.
 */
static Accounts read_accounts(const char *run_dir) {
    Accounts accounts = read_folder(run_dir);
    FilePath server_dir = file_path("%s/..", run_dir);
    for (int i = 0; i < MAX_MODELS && accounts.has_others && accounts.limits.taken; i++) {
        FilePath folder = model_run_dir(server_dir.text, i);
        if (strcmp(basename(folder.text), basename(run_dir)) == 0)
            continue;
        Accounts other = read_folder(folder.text);
        for (Role role = ROLE_PREFILL; role <= ROLE_DECODE; role++)
            accounts.limits.taken += MAX(other.claimed[role] - other.limits.set_aside[role], 0);
        accounts.starting += other.starting;
    }
    return accounts;
}

static bool check_room(const Accounts *accounts, const int64_t more[_Role_ARRAYSIZE],
                       Error *error) {
    const MemoryLimits *limits = &accounts->limits;
    int64_t now = total_with(accounts, (int64_t[_Role_ARRAYSIZE]){0});
    int64_t growth = total_with(accounts, more) - now;
    int64_t room = MIN(limits->machine - now, limits->free - accounts->starting);
    bool is_capped = limits->cap && limits->cap - now <= room;
    room = MAX(is_capped ? limits->cap - now : room, 0);
    return growth <= room ||
           error_set(error,
                     "%.0f MiB more are needed beside the server's %.0f MiB (a prefill worker "
                     "takes %.0f, a decode worker %.0f), but %s only %.0f MiB more; start the "
                     "server with --prefill-workers and --decode-workers, which set memory aside%s",
                     (double)growth / MIB, (double)now / MIB,
                     (double)limits->each[ROLE_PREFILL] / MIB,
                     (double)limits->each[ROLE_DECODE] / MIB,
                     is_capped ? "--memory allows" : "this machine has", (double)room / MIB,
                     is_capped ? ", or with more --memory" : "");
}

bool admission_claim(Service *worker, const Model *model, Error *error) {
    Record *record = worker->lock.record;
    const Options *options = &worker->options;
    int mutex =
        options_has_several(options)
            ? open(file_path("%s/" SHARES_FILE, options->server_dir).text, O_RDONLY | O_CLOEXEC)
            : locks_open(options->run_dir, ROLE_CACHE, 0);
    flock(mutex, LOCK_EX); /* one at a time, or two could take the same room */
    Accounts accounts = read_accounts(options->run_dir);
    int64_t wanted = accounts.limits.each[worker->role], more[_Role_ARRAYSIZE] = {0};
    if (model) {
        Footprints footprints = budget_footprints(model, options);
        wanted = footprint_of(worker->role, &footprints);
    }
    more[worker->role] = wanted - record->claimed;
    bool ok = !accounts.limits.taken || check_room(&accounts, more, error);
    record->claimed = ok ? wanted : 0;
    file_close(&mutex);
    return ok || error_wrap(error, "this worker doesn't fit");
}

bool admission_has_room(const char *run_dir, const int more[_Role_ARRAYSIZE], Error *error) {
    Accounts accounts = read_accounts(run_dir);
    if (!accounts.limits.taken)
        return error_set(error, "the cache has not loaded the model, so it is not known what fits");
    int64_t bytes[_Role_ARRAYSIZE];
    for (Role role = _Role_MIN; role <= _Role_MAX; role++)
        bytes[role] = more[role] * accounts.limits.each[role];
    return check_room(&accounts, bytes, error) || error_wrap(error, "the workers don't fit");
}
