#include "engine/shares.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/version.h"
#include "checkpoint/hub_cache.h"
#include "engine/budget.h"
#include "model/device.h"
#include "model/tower_files.h"

static const double GIB = 1 << 30;

enum { LOCK_POLL_MS = 10 };

/* Dividing */

/* A model while it is planned. The sizes are bytes. */
typedef struct {
    ModelSetup setup;
    Model model;
    Checkpoint *checkpoint;
    double least, needs, spare; /* `spare` is what its pools could use beyond its needs */
    bool is_swapped;
} Claim;

typedef struct {
    Claim *claims[MAX_MODELS]; /* by `least`, ascending, so the swapped ones are last */
    int count;
    Allowance allowed;
} Division;

/* With SIZE_MAX free, the budget believes this cap, and counts every process in full. */
static Options capped(const Claim *claim, double bytes) {
    Options options = claim->setup.options;
    options.memory = (uint64_t)bytes + 1;
    return options;
}

/* One that fails here gets nothing, and its own cache says why. */
static bool open_claim(Claim *claim, Backend *backend) {
    Options *options = &claim->setup.options;
    Error error;
    AUTO_FREE char *path = checkpoint_locate(options->model, options->revision, &error);
    claim->model.backend = backend;
    claim->checkpoint = path ? checkpoint_open(path, backend, options, &error) : NULL;
    if (!claim->checkpoint ||
        !checkpoint_add_tower(claim->checkpoint, path, backend, options, &error))
        return false;
    if (!options_was_named(options, "context"))
        options->context = MIN(options->context, claim->checkpoint->plan.config.max_positions);
    Options ample = capped(claim, 1e18);
    Needs needs;
    bool ok = budget_least(&claim->model, claim->checkpoint, &ample, SIZE_MAX, &needs, &error);
    claim->least = ok ? needs_total(&needs) : 0;
    return ok;
}

static int by_least(const void *left, const void *right) {
    const Claim *a = *(Claim *const *)left, *b = *(Claim *const *)right;
    return (a->least > b->least) - (a->least < b->least);
}

/* The smallest stay in memory, as many as fit beside the largest. Gives what all then need. */
static double choose_swapped(const Division *division) {
    Claim *largest = division->claims[division->count - 1];
    double total = largest->least;
    for (int i = 0; i < division->count - 1; i++) {
        Claim *claim = division->claims[i];
        if (total + claim->least <= division->allowed.bytes)
            total += claim->least;
        else
            claim->is_swapped = largest->is_swapped = true;
    }
    return total;
}

static bool refuse(const Division *division, Error *error) {
    AUTO(buffer_free) Buffer each = {0};
    double total = 0;
    for (int i = division->count - 1; i >= 0; i--) {
        const Claim *claim = division->claims[i];
        buffer_printf(&each, "%s%.60s %.2f", each.length ? ", " : "",
                      basename(options_model_name(&claim->setup.options)), claim->least / GIB);
        total += claim->least;
    }
    bool each_fits = division->claims[division->count - 1]->least <= division->allowed.bytes;
    return error_set(error, "the models need %.2f GiB together (%s), but %s %.2f GiB; try %s",
                     total / GIB, each.data,
                     division->allowed.capped ? "--memory allows" : "this machine has only",
                     division->allowed.bytes / GIB,
                     each_fits ? "a lower --context, or --idle-unload to load each in its turn"
                               : "a lower --context or a smaller model");
}

static bool settle(Claim *claim, double bytes, MemoryShare *share, Error *error) {
    Options options = capped(claim, bytes);
    Needs needs;
    log_set_model(options_model_name(&claim->setup.options));
    if (!budget_settle(&claim->model, claim->checkpoint, &options, SIZE_MAX, error) ||
        !budget_needs(&claim->model, &options, SIZE_MAX, &needs, error))
        return false;
    claim->needs = needs_total(&needs);
    claim->spare = budget_spare_bytes(&claim->model, &options, needs.context);
    *share = (MemoryShare){.quant = options.quant, options.context};
    return true;
}

/* Each may take an even part of the slack, and passes on what it has no use for. The swapped ones
 * count as one, and come last. */
static bool settle_all(const Division *division, double least, Shares *shares, Error *error) {
    const Claim *largest = division->claims[division->count - 1];
    double slack = MAX(division->allowed.for_weights - least, 0);
    int takers = largest->is_swapped;
    for (int i = 0; i < division->count; i++)
        takers += !division->claims[i]->is_swapped;
    for (int i = 0; i < division->count; i++) {
        Claim *claim = division->claims[i];
        double bytes = (claim->is_swapped ? largest : claim)->least + slack / takers;
        if (!settle(claim, bytes, &shares->of[claim->setup.options.model_index], error))
            return false;
        if (!claim->is_swapped) {
            slack -= claim->needs - claim->least;
            takers--;
        }
    }
    return true;
}

static void share_out_spare(const Division *division, Shares *shares) {
    double needs = 0, spare = 0, swapped_needs = 0, swapped_most = 0;
    for (int i = 0; i < division->count; i++) {
        const Claim *claim = division->claims[i];
        if (claim->is_swapped) {
            swapped_needs = MAX(swapped_needs, claim->needs);
            swapped_most = MAX(swapped_most, claim->needs + claim->spare);
        } else {
            needs += claim->needs, spare += claim->spare;
        }
    }
    double room = budget_room(&division->allowed, needs + swapped_needs);
    spare += swapped_most - swapped_needs;
    double part = room < spare ? MAX(room, 0) / MAX(spare, 1) : 1;
    for (int i = 0; i < division->count; i++) {
        const Claim *claim = division->claims[i];
        int index = claim->setup.options.model_index;
        shares->swapped |= (uint32_t)claim->is_swapped << index;
        shares->of[index].bytes = claim->is_swapped
                                      ? MIN(claim->needs + claim->spare,
                                            swapped_needs + part * (swapped_most - swapped_needs))
                                      : claim->needs + part * claim->spare;
    }
}

static bool divide(Division *division, bool may_swap, Shares *shares, Error *error) {
    qsort(division->claims, division->count, sizeof(Claim *), by_least);
    double least = choose_swapped(division);
    if (least > division->allowed.bytes ||
        (division->claims[division->count - 1]->is_swapped && !may_swap))
        return refuse(division, error);
    if (!settle_all(division, least, shares, error))
        return false;
    share_out_spare(division, shares);
    return true;
}

bool shares_divide(Backend *backend, const Options *server, size_t free_bytes, Shares *shares,
                   Error *error) {
    AUTO_FREE Claim *claims = xcalloc(server->model_count, sizeof *claims);
    Division division = {.allowed = budget_allowance(backend, server->memory, free_bytes)};
    *shares = (Shares){
        .machine = MAX(budget_allowance(backend, 0, free_bytes).bytes, division.allowed.bytes)};
    for (int i = 0; i < server->model_count; i++) {
        model_setup(&claims[i].setup, server, i);
        log_set_model(options_name_at(server, i));
        if (open_claim(&claims[i], backend))
            division.claims[division.count++] = &claims[i];
    }
    bool ok = !division.count || divide(&division, server->idle_unload, shares, error);
    for (int i = 0; i < server->model_count; i++)
        checkpoint_close(claims[i].checkpoint);
    log_set_model(NULL);
    return ok;
}

/* The file */

static uint64_t digest_request(const Options *server) {
    AUTO(buffer_free) Buffer text = {0};
    buffer_printf(&text, "%s %d %.0f %d", coppice_build, server->backend, (double)server->memory,
                  server->idle_unload > 0);
    for (int i = 0; i < server->model_count; i++) {
        Options own = options_of_model(server, i, true);
        buffer_printf(&text, "\n%s %s %d %d %d", own.model, own.revision, own.quant, own.kv_type,
                      own.context);
    }
    return XXH3_64bits(text.data, text.length);
}

/* With no gateway and no other cache, the file is an earlier server's. */
static bool recall(const Service *cache, int fd, Shares *shares, bool *is_current, Error *error) {
    int count;
    AUTO_FREE Holder *holders = locks_list_all(cache->options.server_dir, &count);
    bool has_company = false, is_any_loaded = false;
    for (int i = 0; i < count; i++) {
        has_company |=
            role_is_single(holders[i].role) && holders[i].record.boot_id != cache->boot_id;
        is_any_loaded |= holders[i].record.limits.taken != 0;
    }
    bool is_read = has_company && pread(fd, shares, sizeof *shares, 0) == sizeof *shares;
    *is_current = is_read && shares->request == digest_request(&cache->server);
    return *is_current || !is_any_loaded ||
           error_set(error, "the other models have shared out the memory by other options; give "
                            "every service the same, or stop the server and start it again");
}

static bool divide_and_record(const Service *cache, Backend *backend, int fd, Shares *shares,
                              Error *error) {
    bool ok = shares_divide(backend, &cache->server, backend->free_bytes(backend), shares, error);
    log_set_model(options_model_label(&cache->options));
    shares->request = digest_request(&cache->server);
    return ok && (pwrite(fd, shares, sizeof *shares, 0) == sizeof *shares ||
                  error_set(error, "can't write " SHARES_FILE ": %s", strerror(errno)));
}

Backend *shares_open_device(const Service *cache, Shares *shares, Error *error) {
    const Options *options = &cache->options;
    FilePath path = file_path("%s/" SHARES_FILE, options->server_dir);
    AUTO(file_close) int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (fd < 0) {
        error_format(error, "can't write %s: %s", path.text, strerror(errno));
        return NULL;
    }
    while (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        watchdog_note_progress();
        usleep(LOCK_POLL_MS * 1000);
    }
    bool is_current;
    if (!recall(cache, fd, shares, &is_current, error))
        return NULL;
    if (is_current)
        file_close(&fd);
    Backend *backend = device_open(options->backend, options, error);
    if (!backend || is_current || divide_and_record(cache, backend, fd, shares, error))
        return backend;
    backend->close(backend);
    return NULL;
}

Options shares_apply(const Shares *shares, const Options *options) {
    const MemoryShare *share = &shares->of[options->model_index];
    Options held = *options;
    if (share->bytes) {
        held.quant = share->quant;
        held.context = share->context;
        held.memory = (uint64_t)share->bytes + 1;
    } else { /* its files have been mended since */
        held.memory = (uint64_t)MAX(MIN(shares->machine, options->memory ?: shares->machine) -
                                        shares_of_others(shares, options->model_index),
                                    1);
    }
    return held;
}

double shares_of_others(const Shares *shares, int model) {
    double resident = 0, swapped = 0;
    for (int i = 0; i < MAX_MODELS; i++) {
        if (i != model && shares->swapped >> i & 1)
            swapped = MAX(swapped, shares->of[i].bytes);
        else if (i != model)
            resident += shares->of[i].bytes;
    }
    return resident + (shares->swapped >> model & 1 ? 0 : swapped);
}
